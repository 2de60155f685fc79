//! What the rest of the program asks of the operating system.

#![forbid(unsafe_code)]

pub mod cgroups;
pub mod command;
pub mod disk;
pub mod journal;
pub mod output;
pub mod process;
pub mod systemd;
pub mod terminals;
pub mod users;

use std::path::Path;
use std::sync::OnceLock;
use std::time::Duration;
use std::{fs, io};

use rustix::time::{ClockId, clock_gettime};

use crate::error::{Error, Kind, Result};
use crate::policy::time::Now;

pub fn since_boot() -> Duration {
    clock_gettime(ClockId::Boottime)
        .try_into()
        .unwrap_or_default()
}

/// Empty if it cannot be read, which is then tried again the next time.
pub fn boot_id() -> &'static str {
    static ID: OnceLock<String> = OnceLock::new();
    if ID.get().is_none()
        && let Ok(id) = fs::read_to_string("/proc/sys/kernel/random/boot_id")
    {
        ID.get_or_init(|| id.trim().to_owned());
    }
    ID.get().map_or("", String::as_str)
}

pub fn now() -> Now {
    Now {
        since_boot: since_boot(),
        boot_id: boot_id().to_owned(),
        utc: jiff::Timestamp::now(),
    }
}

/// For text that people or programs have had a hand in, where one stray byte must not lose the rest.
pub fn read_lossy(path: impl AsRef<Path>) -> io::Result<String> {
    fs::read(path).map(|bytes| String::from_utf8_lossy(&bytes).into_owned())
}

pub fn name() -> String {
    rustix::system::uname()
        .nodename()
        .to_string_lossy()
        .into_owned()
}

pub fn is_root() -> bool {
    rustix::process::geteuid().is_root()
}

pub fn require_root() -> Result<()> {
    is_root().then_some(()).ok_or_else(|| {
        Error::new(Kind::NotAuthorized, "only root may do this").fix("run it again with sudo")
    })
}

/// Checks `done` until it holds or `limit` has passed, and returns whether it held.
pub fn wait_until(limit: Duration, mut done: impl FnMut() -> bool) -> bool {
    let deadline = since_boot() + limit;
    let mut pause = Duration::from_millis(1);
    while !done() {
        if since_boot() >= deadline {
            return false;
        }
        std::thread::sleep(pause);
        pause = (pause * 2).min(Duration::from_millis(50));
    }
    true
}
