//! Submitting the job of `check --job` to a scheduler that takes none from root.

use std::ffi::OsStr;
use std::fs;
use std::os::unix::fs::chown;

use tempfile::TempDir;

use crate::error::{Cannot, Result};
use crate::host::{command::Program, users};

/// A directory of the account that submits: whoever logged in, or `nobody` for root.
pub struct TestJob {
    directory: TempDir,
    uid: u32,
    gid: u32,
}

impl TestJob {
    /// Makes the directory, with one file in it. `content` is given the directory's path.
    pub fn with_file(name: &str, content: impl FnOnce(&str) -> String) -> Result<Self> {
        let mut user = users::operator();
        if user.uid == 0 {
            user = users::require("nobody")?;
        }
        let uid = user.uid;
        let gid = users::primary_gid(&user.name)?.unwrap_or(uid);
        let directory =
            make_directory(name, content, uid, gid).cannot(|| "make a directory for the job")?;
        Ok(Self {
            directory,
            uid,
            gid,
        })
    }

    pub fn path(&self, name: &str) -> String {
        self.directory.path().join(name).display().to_string()
    }

    pub fn run(&self, program: Program, arguments: &[impl AsRef<OsStr>]) -> Result<String> {
        program.user(self.uid, self.gid).args(arguments).run()
    }

    /// Reads a file as the account and not as root, since the account could have put a link there.
    pub fn read(&self, name: &str) -> Result<String> {
        self.run(Program::new("cat"), &[self.path(name)])
    }
}

/// The file is written before the account owns the directory, so that nobody can swap it.
fn make_directory(
    name: &str,
    content: impl FnOnce(&str) -> String,
    uid: u32,
    gid: u32,
) -> std::io::Result<TempDir> {
    let directory = tempfile::Builder::new()
        .prefix("gpu-gate-check-")
        .tempdir_in("/tmp")?;
    let file = directory.path().join(name);
    fs::write(&file, content(&directory.path().to_string_lossy()))?;
    chown(&file, Some(uid), Some(gid))?;
    chown(directory.path(), Some(uid), Some(gid))?;
    Ok(directory)
}
