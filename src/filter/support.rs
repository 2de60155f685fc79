//! Whether this host can run the filter, and if not, what it lacks.

use std::fs;
use std::os::fd::AsFd;
use std::path::Path;

use super::sys;
use crate::error::{Cannot, Error, Result};
use crate::host;

const OLDEST_KERNEL: (u32, u32) = (5, 10);
const BPF_FS_MAGIC: u32 = 0xcafe_4a11;

/// Fails if the host lacks something that the pinned filter needs. It changes nothing.
pub fn check() -> Result<()> {
    check_kernel()?;
    if !rustix::fs::statfs("/sys/fs/bpf").is_ok_and(|found| found.f_type as u32 == BPF_FS_MAGIC) {
        return Err(
            Error::failed("the BPF file system is not mounted").fix("mount -t bpf bpf /sys/fs/bpf")
        );
    }
    Ok(())
}

/// As [`check`], for a filter that is not to be pinned.
pub fn check_kernel() -> Result<()> {
    host::cgroups::root()?;
    if usize::BITS < 64 {
        return Err(
            Error::failed("the filter reads 64-bit kernels only").fix("use a 64-bit system")
        );
    }
    if !Path::new("/sys/kernel/btf/vmlinux").exists() {
        return Err(
            Error::failed("this kernel has no BTF: /sys/kernel/btf/vmlinux is missing").fix(
                "boot Linux 5.10 or later, built with CONFIG_DEBUG_INFO_BTF=y, \
                 as distributions' kernels are",
            ),
        );
    }
    if fs::read_to_string("/sys/kernel/security/lockdown")
        .is_ok_and(|modes| modes.contains("[confidentiality]"))
    {
        return Err(
            Error::failed("the kernel's lockdown=confidentiality forbids the filter")
                .fix("boot with lockdown=integrity instead"),
        );
    }
    Ok(())
}

/// Has the kernel verify the filter, and keeps nothing. Needs root.
///
/// Vendors add features to old kernels, so the version only explains a failure.
pub fn try_loading() -> Result<()> {
    let Err(error) = load_and_drop() else {
        return Ok(());
    };
    let release = host::kernel_release();
    let mut numbers = release
        .split(|c: char| !c.is_ascii_digit())
        .map(|number| number.parse().unwrap_or(0));
    if (numbers.next().unwrap_or(0), numbers.next().unwrap_or(0)) < OLDEST_KERNEL {
        return Err(error
            .context(format!("Linux {release} is too old for the filter"))
            .fix("boot Linux 5.10 or later"));
    }
    Err(error)
}

fn load_and_drop() -> Result<()> {
    let mut object = super::create_maps()?;
    super::load_program(&mut object)?;
    Ok(())
}

/// Fails where attaching would. Needs root.
pub fn check_room_at_root() -> Result<()> {
    let root = host::cgroups::root()?;
    match query(root).cannot(|| format!("list the device filters of {}", root.display()))? {
        (_, true) => Ok(()),
        (_, false) => Err(Error::failed(format!(
            "another device filter is attached to {}, and allows none beside it",
            root.display()
        ))
        .fix(
            "find it with `bpftool cgroup tree`, and have it attached with \
             BPF_F_ALLOW_MULTI or further down",
        )),
    }
}

/// Whether any program has attached a device filter to this very cgroup. Needs root.
pub fn has_device_filter(cgroup: &Path) -> bool {
    query(cgroup).is_ok_and(|(count, _)| count > 0)
}

fn query(cgroup: &Path) -> std::io::Result<(u32, bool)> {
    sys::query_filters(fs::File::open(cgroup)?.as_fd())
}

/// Whether a seccomp filter, such as an older udevd's, keeps this process from BPF altogether.
pub fn is_forbidden_by_seccomp() -> bool {
    let has_filter = fs::read_to_string("/proc/self/status")
        .is_ok_and(|status| status.contains("\nSeccomp:\t2"));
    // With no path to open, a call that gets through fails for that reason.
    has_filter
        && sys::open_pin(Path::new(""))
            .is_err_and(|error| matches!(error.raw_os_error(), Some(libc::EPERM | libc::ENOSYS)))
}
