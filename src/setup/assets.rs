//! The files that the package holds. They are embedded, so that a binary alone can install them.

use std::fs;
use std::path::{Path, PathBuf};

use crate::error::{Cannot, Result};
use crate::scheduler;
use crate::wiring::Change;

/// Units, hooks and rules all name this path, so every way of installing uses it.
pub const BINARY: &str = "/usr/bin/gpu-gate";

macro_rules! embedded {
    ($($directory:literal: $source:literal $name:literal,)*) => {
        &[$((
            concat!($directory, "/", $name),
            include_str!(concat!("../../", $source, "/", $name)),
        )),*]
    };
}

const FILES: &[(&str, &str)] = embedded![
    "/usr/lib/systemd/system": "systemd" "gpu-gate.service",
    "/usr/lib/systemd/system": "systemd" "gpu-gate-docker.service",
    "/usr/lib/systemd/system": "systemd" "gpu-gate-docker.socket",
    "/usr/lib/systemd/system": "systemd" "gpu-gate-early.service",
    "/usr/lib/systemd/system": "systemd" "gpu-gate-metrics.service",
    "/usr/lib/systemd/system": "systemd" "gpu-gate-metrics.timer",
    "/usr/lib/udev/rules.d": "systemd" "70-gpu-gate.rules",
    "/usr/share/dbus-1/system.d": "systemd" "org.gpugate.Gate1.conf",
    "/usr/share/dbus-1/interfaces": "systemd" "org.gpugate.Gate1.xml",
    "/usr/share/polkit-1/actions": "systemd" "org.gpugate.Gate1.policy",
    "/usr/share/polkit-1/rules.d": "systemd" "org.gpugate.Gate1.rules",
    "/var/lib/polkit-1/localauthority/10-vendor.d": "systemd" "org.gpugate.Gate1.pkla",
    "/usr/share/gpu-gate": "config" "config.toml",
    "/usr/share/gpu-gate": "config" "alerts.yml",
    "/usr/share/gpu-gate": "config/pbs" "gpu_gate.py",
];

/// Everything but the PAM module, as changes below `root`.
pub fn under(root: &Path) -> Result<Vec<Change>> {
    let place = |path: &str| -> PathBuf { root.join(path.trim_start_matches('/')) };
    let own_binary = fs::read("/proc/self/exe").cannot(|| "read gpu-gate's own binary")?;
    let mut changes = vec![Change::file(place(BINARY), own_binary, 0o755)];
    changes.extend(
        FILES
            .iter()
            .map(|(path, content)| Change::file(place(path), *content, 0o644)),
    );
    changes.extend(scheduler::hooks().map(|hook| Change::Link {
        path: place(&hook.path()),
        target: "../../bin/gpu-gate".into(),
    }));
    Ok(changes)
}
