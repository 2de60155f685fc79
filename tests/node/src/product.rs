//! gpu-gate on the node: its package, its setup and its grants.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use crate::spec::variable;
use crate::{Guard, Node, Output, quote};

const DEB: &str = "/var/lib/node/gpu-gate.deb";
/// The checksum of the installed package.
const INSTALLED: &str = "/var/lib/node/installed";
/// Present from the end of a setup until it is undone.
const SET_UP: &str = "/var/lib/node/set-up";
const REFUSED: &str = "[[ $(setpriv --reuid=1999 gpu-probe /dev/nvidia0) == *': errno 1 '* ]]";

/// A grant that is revoked, with the rest of its user's, when dropped.
pub struct Grant<'a> {
    pub id: u64,
    /// What `gpu-gate grant --json` printed.
    pub json: serde_json::Value,
    _guard: Guard<'a>,
}

impl Node {
    /// Makes sure that the package on the node is the one that was last built.
    pub fn install(&self) {
        let deb = package();
        let checksum = Output::of(Command::new("sha256sum").arg(&deb), "sha256sum", &[]).text();
        let checksum = &checksum[..64];
        let current = format!("[[ $(<{INSTALLED}) == {checksum} ]] && command -v gpu-gate");
        if self.try_run(&current).success() {
            return;
        }
        self.put(DEB, fs::read(&deb).expect("cannot read the package"));
        // The old build undoes its own setup, so that the new one starts from a clean node.
        self.run(&format!(
            "if command -v gpu-gate; then gpu-gate setup --undo --yes || true; fi
             rm -f {SET_UP}; dpkg -i {DEB}; echo {checksum} >{INSTALLED}"
        ));
    }

    /// Installs the package and runs its setup, unless both are in force.
    pub fn gate(&self) {
        self.install();
        self.run(&format!(
            "if [[ -e {SET_UP} ]] && systemctl -q is-active gpu-gate.service && {REFUSED}; then
                 exit
             fi
             systemctl reset-failed
             gpu-gate setup --yes
             {REFUSED} || gpu-gate resume
             touch {SET_UP}"
        ));
    }

    /// Undoes the setup, if there is one.
    pub fn ungate(&self) {
        self.run(&format!(
            "if command -v gpu-gate && {{ [[ -e {SET_UP} ]] || {REFUSED}; }}; then
                 gpu-gate setup --undo --yes
             fi
             rm -f {SET_UP}"
        ));
    }

    /// Lifts the filter until the guard is dropped.
    #[track_caller]
    pub fn pause(&self) -> Guard<'_> {
        self.change("gpu-gate pause", "gpu-gate resume")
    }

    #[track_caller]
    pub fn grant(&self, user: &str, gpus: &str, duration: &str) -> Grant<'_> {
        let _guard = self.revoke_later(user);
        let [user, gpus, duration] = [user, gpus, duration].map(quote);
        let json = self.json(&format!(
            "gpu-gate grant {user} --gpus {gpus} --for {duration} --json"
        ));
        let id = json["id"].as_u64().expect("a grant has a numeric id");
        Grant { id, json, _guard }
    }

    /// Revokes whatever grants a user has when the guard is dropped.
    #[track_caller]
    pub fn revoke_later(&self, user: &str) -> Guard<'_> {
        // They may have ended or been revoked already.
        self.defer(&format!("gpu-gate revoke --user {} || true", quote(user)))
    }
}

/// `NODE_DEB`, or else the newest package in `target/debian`.
fn package() -> PathBuf {
    if let Some(path) = variable("NODE_DEB") {
        return path.into();
    }
    let built = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../target/debian");
    let entries = fs::read_dir(built).into_iter().flatten().flatten();
    entries
        .filter(|entry| {
            let name = entry.file_name().to_string_lossy().into_owned();
            name.starts_with("gpu-gate_") && name.ends_with(".deb")
        })
        .max_by_key(|entry| entry.metadata().and_then(|file| file.modified()).ok())
        .expect("no package in target/debian: run `make deb`, or set NODE_DEB")
        .path()
}
