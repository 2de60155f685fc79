//! What the rest of the program asks of the operating system.

#![forbid(unsafe_code)]

pub mod cgroups;
pub mod command;
pub mod descriptors;
pub mod directory;
pub mod disk;
pub mod journal;
pub mod output;
pub mod process;
pub mod systemd;
pub mod terminals;
pub mod users;

use std::path::Path;
use std::sync::{Mutex, MutexGuard, OnceLock, PoisonError};
use std::time::Duration;
use std::{fs, io};

use rustix::time::{ClockId, clock_gettime};

use crate::error::{Cannot, Error, Kind, Result};
use crate::policy::time::Now;

const SHORTEST_PAUSE: Duration = Duration::from_millis(1);
const LONGEST_PAUSE: Duration = Duration::from_millis(50);

pub fn since_boot() -> Duration {
    clock_gettime(ClockId::Boottime)
        .try_into()
        .unwrap_or_default()
}

pub fn boot_id() -> Result<&'static str> {
    const PATH: &str = "/proc/sys/kernel/random/boot_id";
    static ID: OnceLock<String> = OnceLock::new();
    if let Some(id) = ID.get() {
        return Ok(id);
    }
    let id = fs::read_to_string(PATH).cannot(|| format!("read {PATH}"))?;
    Ok(ID.get_or_init(|| id.trim().to_owned()))
}

pub fn now() -> Result<Now> {
    Ok(Now {
        since_boot: since_boot(),
        boot_id: boot_id()?.to_owned(),
        utc: jiff::Timestamp::now(),
    })
}

/// For text that people or programs have had a hand in, where one stray byte must not lose the
/// rest.
pub fn read_lossy(path: impl AsRef<Path>) -> io::Result<String> {
    fs::read(path).map(|bytes| String::from_utf8_lossy(&bytes).into_owned())
}

pub fn name() -> String {
    rustix::system::uname()
        .nodename()
        .to_string_lossy()
        .into_owned()
}

pub fn kernel_release() -> String {
    rustix::system::uname()
        .release()
        .to_string_lossy()
        .into_owned()
}

pub fn is_root() -> bool {
    rustix::process::geteuid().is_root()
}

pub fn require_root() -> Result<()> {
    if is_root() {
        return Ok(());
    }
    Err(Error::new(Kind::NotAuthorized, "only root may do this").fix("run it again with sudo"))
}

/// Locks a mutex whose data stays usable if another thread has panicked.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Checks `done` until it holds or `limit` has passed, and returns whether it held.
pub fn wait_until(limit: Duration, done: impl FnMut() -> bool) -> bool {
    wait_with_pauses(limit, |waited| waited, done)
}

/// As [`wait_until`], but it checks more often, so as to return soon after `done` holds.
pub fn wait_closely_until(limit: Duration, done: impl FnMut() -> bool) -> bool {
    wait_with_pauses(limit, |waited| waited / 8, done)
}

fn wait_with_pauses(
    limit: Duration,
    pause_after: fn(Duration) -> Duration,
    mut done: impl FnMut() -> bool,
) -> bool {
    let began = since_boot();
    while !done() {
        let waited = since_boot().saturating_sub(began);
        if waited >= limit {
            return false;
        }
        std::thread::sleep(pause_after(waited).clamp(SHORTEST_PAUSE, LONGEST_PAUSE));
    }
    true
}
