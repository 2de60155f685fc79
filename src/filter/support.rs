//! Whether this host can run the filter, and if not, what it lacks.

use std::fs;
use std::path::Path;

use crate::error::{Cannot, Error, Result};
use crate::host;

const OLDEST_KERNEL: (u32, u32) = (5, 10);
const BPF_FS_MAGIC: u32 = 0xcafe_4a11;

/// Looks, and changes nothing.
pub fn check() -> Result<()> {
    host::cgroups::root()?;
    let release = rustix::system::uname().release().to_string_lossy().into_owned();
    let mut numbers = release.split(|c: char| !c.is_ascii_digit()).map(|number| number.parse().unwrap_or(0));
    if (numbers.next().unwrap_or(0), numbers.next().unwrap_or(0)) < OLDEST_KERNEL {
        return Err(Error::failed(format!("Linux {release} is too old for the filter")).fix("boot Linux 5.10 or later"));
    }
    if usize::BITS < 64 {
        return Err(Error::failed("the filter reads 64-bit kernels only").fix("use a 64-bit system"));
    }
    if !Path::new("/sys/kernel/btf/vmlinux").exists() {
        return Err(Error::failed("this kernel has no BTF: /sys/kernel/btf/vmlinux is missing")
            .fix("boot a kernel built with CONFIG_DEBUG_INFO_BTF=y, as distributions' kernels are"));
    }
    if fs::read_to_string("/sys/kernel/security/lockdown").is_ok_and(|modes| modes.contains("[confidentiality]")) {
        return Err(Error::failed("the kernel's lockdown=confidentiality forbids the filter")
            .fix("boot with lockdown=integrity instead"));
    }
    if !rustix::fs::statfs("/sys/fs/bpf").is_ok_and(|found| found.f_type as u32 == BPF_FS_MAGIC) {
        return Err(Error::failed("the BPF file system is not mounted").fix("mount -t bpf bpf /sys/fs/bpf"));
    }
    Ok(())
}

/// Has the kernel verify the filter, and keeps nothing. Needs root.
pub fn try_loading() -> Result<()> {
    let mut object = aya::EbpfLoader::new().load(super::OBJECT).cannot(|| "create the filter's maps")?;
    super::load_program(&mut object).map(drop)
}
