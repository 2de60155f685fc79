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
    /// Puts one file in the directory first, while nobody else can.
    pub fn with_file(name: &str, content: impl FnOnce(&str) -> String) -> Result<Self> {
        let user = Some(users::operator())
            .filter(|user| user.uid != 0)
            .map_or_else(|| users::require("nobody"), Ok)?;
        let (uid, gid) = (
            user.uid,
            users::primary_gid(&user.name)?.unwrap_or(user.uid),
        );
        let make = || {
            let directory = tempfile::Builder::new()
                .prefix("gpu-gate-check-")
                .tempdir_in("/tmp")?;
            let file = directory.path().join(name);
            fs::write(&file, content(&directory.path().to_string_lossy()))?;
            [&file, directory.path()]
                .into_iter()
                .try_for_each(|path| chown(path, Some(uid), Some(gid)))?;
            std::io::Result::Ok(directory)
        };
        Ok(Self {
            directory: make().cannot(|| "make a directory for the job")?,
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

    /// Reads as the account, which could have put a link there.
    pub fn read(&self, name: &str) -> Result<String> {
        self.run(Program::new("cat"), &[self.path(name)])
    }
}
