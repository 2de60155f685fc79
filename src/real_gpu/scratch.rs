//! The real filter on a new, empty cgroup below this process's own.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use rustix::mount::{MountFlags, MountPropagationFlags, UnmountFlags, mount, mount_change, unmount};
use rustix::thread::{UnshareFlags, unshare_unsafe};
use tempfile::TempDir;

use crate::error::{Cannot, Error, Result};
use crate::filter::Filter;
use crate::host::{self, cgroups, process::Process};
use crate::policy::rules::Rules;

pub struct Scratch {
    cgroup: PathBuf,
    pins: TempDir,
}

impl Scratch {
    /// Fails where this process may not use BPF. A filter that the kernel rejects is a panic.
    pub fn new() -> Result<Self> {
        if !host::is_root() {
            return Err(Error::failed("loading BPF needs root"));
        }
        if !Path::new("/sys/kernel/btf/vmlinux").exists() {
            return Err(Error::failed("this kernel has no BTF"));
        }
        cgroups::root()?;
        let pid = std::process::id();
        let scratch = Self {
            cgroup: cgroups::directory(&Process::read(pid)?.cgroup).join(format!("gpu-gate-test-{pid}")),
            pins: tempfile::tempdir().cannot(|| "make a directory")?,
        };
        mount_privately(scratch.pins.path()).cannot(|| "mount a BPF file system")?;
        fs::create_dir(&scratch.cgroup).cannot(|| "make a cgroup")?;
        scratch.filter().load().inspect_err(|error| assert!(error.message.contains("maps"), "{error}"))?;
        Ok(scratch)
    }

    fn filter(&self) -> Filter {
        Filter::at(&self.cgroup, &self.pins.path().join("filter"))
    }

    pub fn put_in_force(&self, rules: &Rules) -> Result<()> {
        let mut maps = self.filter().maps().unwrap();
        let present = maps.read().unwrap();
        maps.write(&present, rules).unwrap();
        self.filter().attach()
    }

    pub fn adopt(&self, pid: u32) {
        fs::write(self.cgroup.join("cgroup.procs"), pid.to_string()).unwrap();
    }
}

/// The host never sees this mount, and the pins in it go with the process even if that is killed.
#[allow(unsafe_code)]
fn mount_privately(directory: &Path) -> rustix::io::Result<()> {
    // SAFETY: the call is unsafe only with the flag that splits the table of descriptors.
    unsafe { unshare_unsafe(UnshareFlags::NEWNS) }?;
    mount_change("/", MountPropagationFlags::PRIVATE | MountPropagationFlags::REC)?;
    mount("bpf", directory, "bpf", MountFlags::empty(), None)
}

impl Drop for Scratch {
    fn drop(&mut self) {
        let _ = self.filter().unload();
        let _ = unmount(self.pins.path(), UnmountFlags::DETACH);
        let is_gone = || fs::remove_dir(&self.cgroup).is_ok() || !self.cgroup.exists();
        if !host::wait_until(Duration::from_secs(10), is_gone) {
            eprintln!("could not remove {}", self.cgroup.display());
        }
    }
}
