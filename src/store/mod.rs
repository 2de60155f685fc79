//! The records on disk, and the one lock under which they and the kernel's maps change.
//!
//! Anyone may read them, which is how `status` and `why` work without the daemon.

#![forbid(unsafe_code)]

pub mod file;
pub mod jobs;
pub mod spill;

use std::fs::{self, File, OpenOptions, Permissions, TryLockError};
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::path::Path;
use std::time::Duration;

pub use self::file::Stored;
use crate::error::{Cannot, Error, Result};
use crate::host;
use crate::host::disk::{make_directory, remove, replace};
use crate::policy::records::{Grants, ResolvedConfig};

/// What outlasts a reboot.
pub const STATE: &str = "/var/lib/gpu-gate";
/// What must not.
pub const RUNTIME: &str = "/run/gpu-gate";

pub const GRANTS: Stored<Grants> = Stored::at("/var/lib/gpu-gate/grants.json");
pub const STANDING: Stored<ResolvedConfig> = Stored::at("/var/lib/gpu-gate/standing.json");

/// Nothing is attached until `setup` has set this.
pub const ENABLED: Flag = Flag("/var/lib/gpu-gate/enabled");
/// In `/run`, so that pausing works on a full disk and a reboot shuts the gate again.
pub const PAUSED: Flag = Flag("/run/gpu-gate/paused");

pub struct Flag(&'static str);

impl Flag {
    pub fn is_set(&self) -> bool {
        Path::new(self.0).exists()
    }

    pub fn set(&self, on: bool) -> Result<()> {
        if on {
            replace(Path::new(self.0), b"", 0o644)
        } else {
            remove(Path::new(self.0))
        }
    }
}

/// Makes the hooks keep records while `setup` waits to attach. It is a lock rather than a flag, so
/// that it ends with a `setup` that is killed.
pub struct SettingUp {
    _locked: File,
}

impl SettingUp {
    const PATH: &str = "/run/gpu-gate/setting-up";

    pub fn begin() -> Result<Self> {
        replace(Path::new(Self::PATH), b"", 0o600)?;
        let lock = || {
            let file = File::open(Self::PATH)?;
            file.lock()?;
            // A job's wrapper must be able to ask, but no user may get in first.
            file.set_permissions(Permissions::from_mode(0o644))
                .map(|()| Self { _locked: file })
        };
        lock().cannot(|| format!("lock {}", Self::PATH))
    }

    fn is_under_way() -> bool {
        File::open(Self::PATH)
            .is_ok_and(|file| matches!(file.try_lock_shared(), Err(TryLockError::WouldBlock)))
    }
}

impl Drop for SettingUp {
    fn drop(&mut self) {
        let _ = remove(Path::new(Self::PATH));
    }
}

/// A cluster's configuration also runs our hooks on hosts that are not gated. There they do nothing.
pub fn hooks_are_active() -> bool {
    // In this order, since `setup` enables the gate before it lets go.
    SettingUp::is_under_way() || ENABLED.is_set()
}

/// Held while records and maps change. Nothing slow may run meanwhile.
pub struct Lock(File);

impl Lock {
    pub fn take(patience: Duration) -> Result<Self> {
        let path = Path::new(RUNTIME).join("lock");
        make_directory(Path::new(RUNTIME))?;
        // Whoever can open the file can hold the lock, so only root can open it.
        let file = OpenOptions::new()
            .create(true)
            .truncate(false)
            .write(true)
            .mode(0o600)
            .open(&path);
        let file = file.cannot(|| format!("open {}", path.display()))?;
        let mut outcome = Err(TryLockError::WouldBlock);
        host::wait_until(patience, || {
            outcome = file.try_lock();
            !matches!(outcome, Err(TryLockError::WouldBlock))
        });
        match outcome {
            Ok(()) => Ok(Self(file)),
            Err(TryLockError::WouldBlock) => Err(Error::failed(format!(
                "another process has held {} for too long",
                path.display()
            ))
            .fix("find it with `lslocks`; if it is the daemon, `systemctl restart gpu-gate`")),
            Err(TryLockError::Error(error)) => {
                Err(error).cannot(|| format!("lock {}", path.display()))
            }
        }
    }
}

impl Drop for Lock {
    fn drop(&mut self) {
        // Closing is not enough while another thread's child has yet to exec.
        let _ = self.0.unlock();
    }
}

/// State files that were damaged and have been set aside.
pub fn damaged_files() -> Vec<String> {
    let entries = fs::read_dir(STATE).into_iter().flatten().flatten();
    entries
        .map(|entry| entry.path().display().to_string())
        .filter(|path| path.contains(file::DAMAGED))
        .collect()
}
