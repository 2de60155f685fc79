//! Putting the proxy's socket in the place of Docker's, and back.
//!
//! A socket goes on listening under any name, so neither step restarts Docker or edits its units.
//! Each swap is one `rename`, so no client finds the name missing.

use std::fs;
use std::io;
use std::os::unix::fs::{MetadataExt, chown};
use std::path::{Path, PathBuf};

use rustix::fs::{XattrFlags, getxattr, removexattr, setxattr};

use crate::error::{Cannot, Result};

pub const PUBLIC: &str = "/run/docker.sock";
pub const SOCKET_UNIT: &str = "gpu-gate-docker.socket";
pub const SERVICE_UNIT: &str = "gpu-gate-docker.service";
/// Only root can enter it.
const PRIVATE: &str = "/run/gpu-gate-docker";
const ACL: &str = "system.posix_acl_access";

struct Places {
    public: PathBuf,
    /// Where systemd listens for the proxy.
    proxys: PathBuf,
    dockers: PathBuf,
    /// A second name of the proxy's socket that was last made public.
    taken: PathBuf,
}

fn is_same_file(one: &Path, other: &Path) -> bool {
    let identity = |path| fs::metadata(path).map(|file| (file.dev(), file.ino())).ok();
    identity(one).is_some() && identity(one) == identity(other)
}

/// Gives `to` the owner, mode and ACL of `from`.
fn copy_access(from: &Path, to: &Path) -> io::Result<()> {
    let file = fs::metadata(from)?;
    chown(to, Some(file.uid()), Some(file.gid()))?;
    let _ = removexattr(to, ACL);
    fs::set_permissions(to, file.permissions())?;
    let mut acl = vec![0; 65_536];
    if let Ok(length) = getxattr(from, ACL, &mut acl[..]) {
        setxattr(to, ACL, &acl[..length], XattrFlags::empty())?;
    }
    Ok(())
}

impl Places {
    fn new(public: &Path, private: &Path) -> Self {
        Self {
            public: public.to_owned(),
            proxys: private.join("proxy.sock"),
            dockers: private.join("docker.sock"),
            taken: private.join("taken.sock"),
        }
    }

    fn of_host() -> Self {
        Self::new(Path::new(PUBLIC), Path::new(PRIVATE))
    }

    fn is_taken(&self) -> bool {
        is_same_file(&self.public, &self.taken)
    }

    fn link(&self, file: &Path, name: &Path) -> io::Result<()> {
        let spare = self.taken.with_extension("new");
        let _ = fs::remove_file(&spare);
        fs::hard_link(file, &spare)?;
        fs::rename(&spare, name)
    }

    fn take(&self) -> io::Result<()> {
        // What is public may be a dead socket of an earlier proxy's.
        self.give_back()?;
        self.link(&self.public, &self.dockers)?;
        copy_access(&self.public, &self.proxys)?;
        self.link(&self.proxys, &self.taken)?;
        self.link(&self.proxys, &self.public)
    }

    fn give_back(&self) -> io::Result<()> {
        if self.is_taken() {
            copy_access(&self.public, &self.dockers)?;
            self.link(&self.dockers, &self.public)?;
        }
        Ok(())
    }
}

pub fn take() -> Result<()> {
    let taken = Places::of_host().take();
    taken.cannot(|| format!("put the proxy at {PUBLIC}"))
}

pub fn give_back() -> Result<()> {
    let given = Places::of_host().give_back();
    given.cannot(|| format!("give {PUBLIC} back to Docker"))
}

/// Whether Docker's clients reach the proxy. Only root can tell.
pub fn is_taken() -> bool {
    let places = Places::of_host();
    is_same_file(&places.public, &places.proxys)
}

/// Where Docker itself listens.
pub fn dockers_own() -> PathBuf {
    let places = Places::of_host();
    if places.is_taken() {
        places.dockers
    } else {
        places.public
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::PermissionsExt;

    use super::*;

    #[test]
    fn dockers_socket_outlasts_every_order_of_swaps_and_its_mode_is_kept() {
        let root = tempfile::tempdir().unwrap();
        let places = Places::new(&root.path().join("public"), root.path());
        let make = |path: &Path, content| {
            let _ = fs::remove_file(path);
            fs::write(path, content).unwrap();
        };
        let public = || {
            let mode = fs::metadata(&places.public).unwrap().mode() & 0o777;
            format!("{} {mode:o}", fs::read_to_string(&places.public).unwrap())
        };
        make(&places.public, "docker");
        fs::set_permissions(&places.public, fs::Permissions::from_mode(0o606)).unwrap();
        // The first proxy goes without giving anything back.
        for proxy in ["first", "second"] {
            make(&places.proxys, proxy);
            for _ in 0..2 {
                places.take().unwrap();
                assert_eq!(public(), format!("{proxy} 606"));
            }
        }
        for _ in 0..2 {
            places.give_back().unwrap();
            assert_eq!(public(), "docker 606");
        }
        places.take().unwrap();
        make(&places.public, "restarted");
        places.give_back().unwrap();
        assert!(public().starts_with("restarted"));
    }
}
