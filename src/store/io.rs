//! The store's only access to the disk. Only a file that is not there counts as absent; any other
//! failure is an error. Unit tests make each access fail in turn.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Read};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use serde::{Deserialize, Serialize};

use super::Store;
use crate::error::{Cannot, Result};
use crate::host::disk;

pub(super) const MODE: u32 = 0o644;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    Read,
    Write,
}

#[cfg(test)]
pub type Interceptor = Box<dyn Fn(Access, &Path) -> io::Result<()> + Send + Sync>;

/// Differs whenever a file has been replaced or written to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Stamp {
    inode: u64,
    pub(super) size: u64,
    changed: (i64, i64),
}

impl Store {
    #[cfg(test)]
    fn intercept(&self, access: Access, path: &Path) -> io::Result<()> {
        (self.before_access)(access, path)
    }

    #[cfg(not(test))]
    fn intercept(&self, _: Access, _: &Path) -> io::Result<()> {
        Ok(())
    }

    /// `None` if there is no such file.
    pub(super) fn reading<T>(
        &self,
        path: &Path,
        read: impl FnOnce() -> io::Result<T>,
    ) -> Result<Option<T>> {
        match self.intercept(Access::Read, path).and_then(|()| read()) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            other => other
                .map(Some)
                .cannot(|| format!("read {}", path.display())),
        }
    }

    pub(super) fn writing(&self, path: &Path, write: impl FnOnce() -> Result<()>) -> Result<()> {
        self.intercept(Access::Write, path)
            .cannot(|| format!("write {}", path.display()))?;
        write()
    }

    pub(super) fn read(&self, path: &Path) -> Result<Option<Vec<u8>>> {
        self.reading(path, || fs::read(path))
    }

    pub fn read_at_most(&self, path: &Path, limit: usize) -> Result<Option<Vec<u8>>> {
        self.reading(path, || {
            let mut bytes = Vec::new();
            File::open(path)?
                .take(limit as u64)
                .read_to_end(&mut bytes)?;
            Ok(bytes)
        })
    }

    /// One of the host's own files, such as `/etc/subuid`. It is empty if it is absent.
    pub fn read_host_file(&self, absolute: &str) -> Result<String> {
        let bytes = self.read(&self.path(absolute))?.unwrap_or_default();
        Ok(String::from_utf8_lossy(&bytes).into_owned())
    }

    /// The names in a directory, in no order.
    pub(super) fn list(&self, directory: &Path) -> Result<Vec<String>> {
        let names = self.reading(directory, || {
            let mut names = Vec::new();
            for entry in fs::read_dir(directory)? {
                names.push(entry?.file_name().to_string_lossy().into_owned());
            }
            Ok(names)
        })?;
        Ok(names.unwrap_or_default())
    }

    pub fn stamp(&self, path: &Path) -> Result<Option<Stamp>> {
        let metadata = self.reading(path, || fs::metadata(path))?;
        Ok(metadata.map(|file| Stamp {
            inode: file.ino(),
            size: file.len(),
            changed: (file.ctime(), file.ctime_nsec()),
        }))
    }

    pub(super) fn replace(&self, path: &Path, bytes: &[u8]) -> Result<()> {
        self.writing(path, || disk::replace_own(path, bytes, MODE))
    }

    pub(super) fn remove(&self, path: &Path) -> Result<()> {
        if path
            .symlink_metadata()
            .is_err_and(|error| error.kind() == ErrorKind::NotFound)
        {
            return Ok(());
        }
        self.writing(path, || disk::remove(path))
    }
}
