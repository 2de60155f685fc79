//! Noticing that the filter's pins have been removed or replaced, and having them made again.
//!
//! The daemon's sandbox has a mount of its own for the pins. After `rm -r`, or a new mount of the
//! BPF file system, that still leads to the old ones. So another process must mend the filter, and
//! the daemon must then start afresh.

use std::fs::File;
use std::os::fd::{AsFd, BorrowedFd};
use std::path::Path;

use crate::error::{Cannot, Result};
use crate::filter::Filter;
use crate::host::command::Program;
use crate::setup::assets::BINARY;

/// The host's own mounts, which are those of its first process.
const HOSTS_ROOT: &str = "/proc/1/root";
const HOSTS_MOUNTS: &str = "/proc/1/mountinfo";

pub struct Pins {
    filter: Filter,
    at_start: Option<(u64, u64)>,
    mounts: File,
}

impl Pins {
    pub fn new() -> Result<Self> {
        let filter = Filter::of_host()?;
        Ok(Self {
            at_start: filter
                .identity_under(Path::new("/"))
                .cannot(|| "find the filter")?,
            mounts: File::open(HOSTS_MOUNTS).cannot(|| format!("open {HOSTS_MOUNTS}"))?,
            filter,
        })
    }

    /// Has an exceptional condition, in the sense of `poll`, whenever the host's mounts have
    /// changed.
    pub fn mounts(&self) -> BorrowedFd<'_> {
        self.mounts.as_fd()
    }

    pub fn are_replaced(&self) -> bool {
        let on_host = self.filter.identity_under(Path::new(HOSTS_ROOT));
        on_host.is_ok_and(|identity| identity != self.at_start)
    }

    /// Does not return if it succeeds. Until then the daemon stays, since its mount may be all that
    /// keeps the old filter attached.
    pub fn mend_and_exit(&self) -> Result<()> {
        Program::new(BINARY)
            .args(["sync", "--here"])
            .through_systemd()
            .run()?;
        tracing::warn!(
            "the filter's pins were removed or replaced; it is loaded again, \
             and the daemon restarts"
        );
        std::process::exit(0)
    }
}
