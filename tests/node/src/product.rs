//! gpu-gate on the node: its package, its setup and its grants.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use crate::spec::variable;
use crate::{Guard, Node, Output, quote};

/// Where the node keeps the package that it has installed.
pub const DEB: &str = "/var/lib/node/gpu-gate.deb";
const RPM: &str = "/var/lib/node/gpu-gate.rpm";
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
    /// `NODE_PACKAGE`, or else the one that make has built for this kind of node.
    pub fn package(&self) -> PathBuf {
        if let Some(path) = variable("NODE_PACKAGE") {
            return path.into();
        }
        let spec = self.machine().spec();
        let (directory, command) = if spec.is_like_rhel() {
            ("rpm", "make rpm")
        } else if spec.is_arm64() {
            ("aarch64-unknown-linux-gnu/debian", "make deb ARCH=aarch64")
        } else {
            ("debian", "make deb")
        };
        let target = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../target");
        let mut files = fs::read_dir(target.join(directory)).into_iter().flatten();
        match files.next() {
            Some(Ok(file)) => file.path(),
            _ => panic!("no package in target/{directory}: run `{command}`, or set NODE_PACKAGE"),
        }
    }

    /// Makes sure that the package on the node is the one that was last built.
    pub fn install(&self) {
        let package = self.package();
        let checksum = Output::of(Command::new("sha256sum").arg(&package), "sha256sum", &[]).text();
        let checksum = &checksum[..64];
        let current = format!("[[ $(<{INSTALLED}) == {checksum} ]] && command -v gpu-gate");
        if self.try_run(&current).success() {
            return;
        }
        // rpm does not know that Debian's packages meet the dependencies.
        let (copy, installer) = if self.machine().spec().is_like_rhel() {
            (RPM, "rpm --upgrade --nodeps --force")
        } else {
            (DEB, "dpkg -i")
        };
        self.put(copy, fs::read(&package).expect("cannot read the package"));
        // The old build undoes its own setup, so that the new one starts from a clean node.
        self.run(&format!(
            "if command -v gpu-gate; then gpu-gate setup --undo --yes || true; fi
             rm -f {SET_UP}; {installer} {copy}; echo {checksum} >{INSTALLED}"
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
