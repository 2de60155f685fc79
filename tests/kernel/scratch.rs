//! A new cgroup with the filter loaded for it, and device nodes to try.
//! All of it is removed when it is dropped.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use rustix::fs::{CWD, FileType, Mode, OFlags, makedev, mkdirat, mknodat, openat};
use rustix::mount::{
    MountFlags, MountPropagationFlags, UnmountFlags, mount, mount_change, unmount,
};
use rustix::thread::{UnshareFlags, unshare_unsafe};

use crate::error::{Cannot, Error, Result};
use crate::filter::Filter;
use crate::host::{self, cgroups};
use crate::policy::inventory::Device;
use crate::policy::rules::Rules;

/// Places in the scratch directory, each with its file system. They are mounted anew, since the
/// host may have no BPF file system, and may forbid device nodes in its temporary directory.
const MOUNTS: [(&str, &str); 2] = [("pins", "bpf"), ("nodes", "tmpfs")];

pub struct Scratch {
    /// From the root of the tree.
    pub cgroup: String,
    pub filter: Filter,
    directory: tempfile::TempDir,
}

impl Scratch {
    /// Fails where this process may not use BPF. A filter that the kernel rejects is a panic.
    pub fn below(parent: &str, purpose: &str) -> Result<Self> {
        if !host::is_root() {
            return Err(Error::failed("loading BPF needs root"));
        }
        if !Path::new("/sys/kernel/btf/vmlinux").exists() {
            return Err(Error::failed("this kernel has no BTF"));
        }
        cgroups::root()?;
        let cgroup = format!("{parent}/gpu-gate-{purpose}-{}", std::process::id())
            .trim_start_matches('/')
            .to_owned();
        let directory = tempfile::tempdir().cannot(|| "make a directory")?;
        let filter = Filter::at(
            &cgroups::directory(&cgroup),
            &directory.path().join("pins/filter"),
        );
        let scratch = Self {
            cgroup,
            filter,
            directory,
        };
        mount_privately(scratch.directory.path()).cannot(|| "mount a BPF file system")?;
        fs::create_dir(cgroups::directory(&scratch.cgroup)).cannot(|| "make a cgroup")?;
        if let Err(error) = scratch.filter.load() {
            // Where BPF is forbidden, making the maps is what fails.
            assert!(error.message.contains("maps"), "{error}");
            return Err(error);
        }
        Ok(scratch)
    }

    pub fn write(&self, rules: &Rules) {
        let mut maps = self.filter.maps().unwrap();
        let present = maps.read().unwrap();
        maps.write(&present, rules).unwrap();
    }

    /// A node that anyone may open. The filter runs whether or not a driver is behind it.
    pub fn node(&self, Device { major, minor }: Device) -> PathBuf {
        let path = self.directory.path().join(format!("nodes/{major}.{minor}"));
        if !path.exists() {
            mknodat(
                CWD,
                &path,
                FileType::CharacterDevice,
                Mode::empty(),
                makedev(major, minor),
            )
            .unwrap();
            fs::set_permissions(&path, fs::Permissions::from_mode(0o666)).unwrap();
        }
        path
    }

    /// Which devices a new process may read. `test -r` asks the kernel, which runs the filter.
    pub fn may_read(
        &self,
        cgroup: &str,
        uid: u32,
        in_namespaces: bool,
        devices: &[Device],
    ) -> Vec<bool> {
        let mut command = self.enter(cgroup);
        command.args([
            "setpriv",
            "--reuid",
            &uid.to_string(),
            "--regid",
            "65534",
            "--clear-groups",
        ]);
        if in_namespaces {
            command.args(["unshare", "--user", "--map-root-user", "--cgroup"]);
        }
        command.args([
            "sh",
            "-c",
            "for node; do test -r $node; printf $?; done",
            "sh",
        ]);
        let output = command
            .args(devices.iter().map(|&device| self.node(device)))
            .output()
            .unwrap();
        assert!(output.status.success(), "{output:?}");
        output.stdout.iter().map(|&status| status == b'0').collect()
    }

    /// A command that runs its arguments in a cgroup below the scratch one. That cgroup is made
    /// if it does not exist.
    pub fn enter(&self, cgroup: &str) -> Command {
        // Step by step, since the whole path may be longer than a path can be.
        let mut directory = openat(
            CWD,
            cgroups::directory(&self.cgroup),
            OFlags::PATH | OFlags::CLOEXEC,
            Mode::empty(),
        )
        .unwrap();
        for name in cgroup.split('/').filter(|name| !name.is_empty()) {
            let _ = mkdirat(&directory, name, Mode::from(0o755));
            directory = openat(
                &directory,
                name,
                OFlags::PATH | OFlags::CLOEXEC,
                Mode::empty(),
            )
            .unwrap();
        }
        let procs = openat(
            &directory,
            "cgroup.procs",
            OFlags::WRONLY | OFlags::CLOEXEC,
            Mode::empty(),
        )
        .unwrap();
        let mut command = Command::new("sh");
        command
            .args(["-ec", "echo $$ >&0; exec \"$@\" </dev/null", "sh"])
            .stdin(procs);
        command
    }
}

/// Only this thread and its children see these mounts, and the pins go with them even after a kill.
#[allow(unsafe_code)]
fn mount_privately(directory: &Path) -> std::io::Result<()> {
    // SAFETY: the call is unsafe only with the flag that splits the table of descriptors.
    unsafe { unshare_unsafe(UnshareFlags::NEWNS) }?;
    mount_change(
        "/",
        MountPropagationFlags::PRIVATE | MountPropagationFlags::REC,
    )?;
    fs::set_permissions(directory, fs::Permissions::from_mode(0o755))?;
    for (place, kind) in MOUNTS {
        fs::create_dir(directory.join(place))?;
        mount(kind, directory.join(place), kind, MountFlags::empty(), None)?;
    }
    Ok(())
}

impl Drop for Scratch {
    fn drop(&mut self) {
        let _ = self.filter.unload();
        for (place, _) in MOUNTS {
            let _ = unmount(self.directory.path().join(place), UnmountFlags::DETACH);
        }
        let top = cgroups::directory(&self.cgroup);
        let is_gone = host::wait_until(Duration::from_secs(10), || {
            let _ = Command::new("find")
                .arg(&top)
                .args(["-depth", "-type", "d", "-delete"])
                .output();
            !top.exists()
        });
        assert!(
            is_gone || std::thread::panicking(),
            "{} is left behind",
            top.display()
        );
    }
}
