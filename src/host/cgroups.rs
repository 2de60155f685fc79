//! The cgroup v2 tree.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use rustix::io::Errno;

use crate::error::{Cannot, Error, Result};

const UNIFIED: &str = "/sys/fs/cgroup";
const HYBRID: &str = "/sys/fs/cgroup/unified";
const CGROUP2_MAGIC: u32 = 0x6367_7270;

fn is_v2(path: &str) -> bool {
    rustix::fs::statfs(path).is_ok_and(|found| found.f_type as u32 == CGROUP2_MAGIC)
}

/// Where the tree is mounted.
pub fn root() -> Result<&'static Path> {
    [UNIFIED, HYBRID]
        .into_iter()
        .find(|path| is_v2(path))
        .map(Path::new)
        .ok_or_else(|| {
            Error::failed("this host has no cgroup v2 tree")
                .fix("boot with systemd.unified_cgroup_hierarchy=1 on the kernel command line")
        })
}

/// Whether the controllers, and with them the schedulers' jobs, are in v1 trees.
pub fn is_hybrid() -> bool {
    !is_v2(UNIFIED)
}

pub fn directory(path: &str) -> PathBuf {
    root()
        .unwrap_or(Path::new(UNIFIED))
        .join(path.trim_start_matches('/'))
}

pub fn exists(path: &str) -> bool {
    directory(path).is_dir()
}

/// Opens a cgroup's events, if any process is in or below it. Polling the file for `POLLPRI` then
/// shows when that changes.
pub fn watch_if_populated(path: &str) -> Result<Option<File>> {
    let path = directory(path).join("cgroup.events");
    let read = File::open(&path).and_then(|file| Ok((io::read_to_string(&file)?, file)));
    match read {
        Ok((events, file)) => Ok(events.contains("populated 1").then_some(file)),
        Err(error)
            if matches!(
                Errno::from_io_error(&error),
                Some(Errno::NOENT | Errno::NODEV)
            ) =>
        {
            Ok(None)
        }
        Err(error) => Err(error).cannot(|| format!("read {}", path.display())),
    }
}

/// The directory of each cgroup on `path` that exists, from just below the root.
pub fn along(path: &str) -> impl Iterator<Item = fs::Metadata> {
    let mut directory = directory("");
    path.split('/')
        .filter(|name| !name.is_empty())
        .map_while(move |name| {
            directory.push(name);
            fs::metadata(&directory).ok()
        })
}

/// The ids of those cgroups. A cgroup's id is its inode number.
pub fn ids(path: &str) -> Vec<u64> {
    along(path).map(|directory| directory.ino()).collect()
}
