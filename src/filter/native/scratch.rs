//! A child cgroup with the filter on it, and device nodes to try. All of it goes when dropped.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use rustix::fs::{CWD, FileType, Mode, OFlags, makedev, mkdirat, mknodat, openat};
use rustix::mount::{MountFlags, UnmountFlags, mount, unmount};

use crate::filter::Filter;
use crate::host::cgroups;
use crate::policy::inventory::Device;
use crate::policy::rules::Rules;

pub struct Scratch {
    /// The cgroup's name, just below the root.
    pub name: String,
    pub filter: Filter,
    directory: tempfile::TempDir,
}

impl Scratch {
    pub fn new(purpose: &str) -> Self {
        assert!(crate::host::is_root(), "this needs root");
        let name = format!("gpu-gate-{purpose}-{}", std::process::id());
        let directory = tempfile::tempdir().unwrap();
        fs::set_permissions(&directory, fs::Permissions::from_mode(0o755)).unwrap();
        // Mounts of its own, since the host's may be missing or forbid device nodes.
        for (place, kind) in [("pins", "bpf"), ("nodes", "tmpfs")] {
            fs::create_dir(directory.path().join(place)).unwrap();
            mount(kind, directory.path().join(place), kind, MountFlags::empty(), None).unwrap();
        }
        fs::create_dir(cgroups::directory(&name)).unwrap();
        let filter = Filter::at(&cgroups::directory(&name), &directory.path().join("pins/filter"));
        let scratch = Self { name, filter, directory };
        scratch.filter.load().unwrap();
        scratch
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
            mknodat(CWD, &path, FileType::CharacterDevice, Mode::empty(), makedev(major, minor)).unwrap();
            fs::set_permissions(&path, fs::Permissions::from_mode(0o666)).unwrap();
        }
        path
    }

    /// A command that runs its arguments in a cgroup below the scratch one, which is made if need be.
    pub fn enter(&self, cgroup: &str) -> Command {
        // Step by step, since the whole path may be longer than a path can be.
        let mut directory =
            openat(CWD, cgroups::directory(&self.name), OFlags::PATH | OFlags::CLOEXEC, Mode::empty()).unwrap();
        for name in cgroup.split('/').filter(|name| !name.is_empty()) {
            let _ = mkdirat(&directory, name, Mode::from(0o755));
            directory = openat(&directory, name, OFlags::PATH | OFlags::CLOEXEC, Mode::empty()).unwrap();
        }
        let procs = openat(&directory, "cgroup.procs", OFlags::WRONLY | OFlags::CLOEXEC, Mode::empty()).unwrap();
        let mut command = Command::new("sh");
        command.args(["-ec", "echo $$ >&0; exec \"$@\" </dev/null", "sh"]).stdin(procs);
        command
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        let _ = self.filter.unload();
        let top = cgroups::directory(&self.name);
        let _ = Command::new("find").arg(&top).args(["-depth", "-type", "d", "-delete"]).status();
        for place in ["pins", "nodes"] {
            let _ = unmount(self.directory.path().join(place), UnmountFlags::DETACH);
        }
        assert!(std::thread::panicking() || !Path::exists(&top), "{} is left behind", top.display());
    }
}
