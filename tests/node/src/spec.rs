//! What kind of node to boot.

use std::env;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

/// A node's release and virtual hardware.
#[derive(Clone, Debug)]
pub struct Spec {
    /// Nodes with different names run side by side.
    pub name: String,
    /// How many such nodes there are. A test takes whichever is free.
    pub pool: u32,
    pub release: String,
    pub cpus: u32,
    /// Ties the guest's clock to its instruction count, on one CPU, so that timings repeat.
    pub icount: bool,
    /// These come after the defaults, so `preempt=none` overrides `preempt=full`.
    pub kernel_args: String,
    pub qemu_args: Vec<String>,
    pub link: Option<Link>,
}

/// One end of a cable between two nodes, on a loopback port. The guest sees it as `eth1`.
#[derive(Clone, Copy, Debug)]
pub enum Link {
    Listen(u16),
    Connect(u16),
}

impl Spec {
    /// Reads the `NODE_*` variables.
    pub fn from_env() -> Self {
        let release = variable("NODE_RELEASE").unwrap_or_else(|| "trixie".into());
        let qemu_args = variable("NODE_QEMU_ARGS").unwrap_or_default();
        Self {
            name: variable("NODE_NAME").unwrap_or_else(|| release.clone()),
            pool: variable("NODE_POOL")
                .map_or(1, |pool| pool.parse().expect("NODE_POOL is not a number")),
            release,
            cpus: variable("NODE_CPUS")
                .map_or(2, |cpus| cpus.parse().expect("NODE_CPUS is not a number")),
            icount: variable("NODE_ICOUNT").is_some_and(|value| value != "0"),
            kernel_args: variable("NODE_KERNEL_ARGS").unwrap_or_default(),
            qemu_args: qemu_args.split_whitespace().map(Into::into).collect(),
            link: None,
        }
    }

    /// Each node of the pool. The first has the plain name.
    pub fn members(&self) -> Vec<Self> {
        let mut members = Vec::new();
        for number in 1..=self.pool {
            let name = match number {
                1 => self.name.clone(),
                _ => format!("{}-{number}", self.name),
            };
            members.push(Self {
                name,
                pool: 1,
                ..self.clone()
            });
        }
        members
    }

    pub(crate) fn is_arm64(&self) -> bool {
        self.release == "arm64"
    }

    pub fn is_like_rhel(&self) -> bool {
        self.release == "rhel-like"
    }

    /// The directory with this release's disk and kernel, built first if its inputs changed.
    pub fn image(&self) -> PathBuf {
        let built = Command::new(Path::new(env!("CARGO_MANIFEST_DIR")).join("image/build.sh"))
            .arg(&self.release)
            .arg(cache())
            .stderr(Stdio::inherit())
            .output()
            .expect("cannot run image/build.sh");
        assert!(
            built.status.success(),
            "cannot build the {} image",
            self.release
        );
        String::from_utf8_lossy(&built.stdout).trim().into()
    }
}

pub(crate) fn variable(name: &str) -> Option<String> {
    env::var(name).ok().filter(|value| !value.is_empty())
}

/// Where images, nodes and downloads are kept.
pub fn cache() -> PathBuf {
    variable("XDG_CACHE_HOME")
        .map(PathBuf::from)
        .or_else(|| Some(env::home_dir()?.join(".cache")))
        .expect("neither XDG_CACHE_HOME nor HOME is set")
        .join("gpu-gate")
}
