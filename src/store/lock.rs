//! The lock under which records and maps change, those of containers, and those that show that
//! `setup` or NVML is running.

use std::fs::{File, OpenOptions, Permissions, TryLockError};
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use nix::fcntl::{FcntlArg, fcntl};

use super::{RUNTIME, Store};
use crate::error::{Cannot, Error, Result};
use crate::host::{self, disk};

const SETTING_UP: &str = "setting-up";
const CONTAINER_LOCK_TIMEOUT: Duration = Duration::from_secs(60);

/// Nothing slow may run while this is held: no NSS, no scheduler, no GPU driver.
pub struct Lock(File);

impl Drop for Lock {
    fn drop(&mut self) {
        // Closing is not enough while another thread's child has yet to exec.
        let _ = self.0.unlock();
    }
}

/// Makes the hooks keep records while `setup` waits to attach. It is a lock rather than a flag, so
/// that it ends with a `setup` that is killed.
pub struct SettingUp {
    path: PathBuf,
    _locked: File,
}

impl Drop for SettingUp {
    fn drop(&mut self) {
        let _ = disk::remove(&self.path);
    }
}

impl Store {
    fn open_lock(&self, path: &Path) -> Result<File> {
        disk::make_directory(&self.path(RUNTIME))?;
        // Whoever can open the file can hold the lock, so only root can open it.
        OpenOptions::new()
            .create(true)
            .truncate(false)
            .write(true)
            .mode(0o600)
            .open(path)
            .cannot(|| format!("open {}", path.display()))
    }

    /// The child that asks NVML holds a lock on this file for as long as it lives.
    pub fn open_nvml_lock(&self) -> Result<File> {
        self.open_lock(&self.runtime("nvml.lock"))
    }

    pub fn lock(&self, timeout: Duration) -> Result<Lock> {
        let path = self.runtime("lock");
        let file = self.open_lock(&path)?;
        let mut outcome = Err(TryLockError::WouldBlock);
        host::wait_until(timeout, || {
            outcome = file.try_lock();
            !matches!(outcome, Err(TryLockError::WouldBlock))
        });
        match outcome {
            Ok(()) => Ok(Lock(file)),
            Err(TryLockError::WouldBlock) => {
                let message = format!("another process has held {} for too long", path.display());
                let fix =
                    "find it with `lslocks`; if it is the daemon, `systemctl restart gpu-gate`";
                Err(Error::failed(message).fix(fix))
            }
            Err(TryLockError::Error(error)) => {
                Err(error).cannot(|| format!("lock {}", path.display()))
            }
        }
    }

    /// Whoever starts or stops a container holds this. It is one byte of a file, which the id
    /// chooses, so nothing is left to clear up.
    pub fn lock_container(&self, id: &str) -> Result<Lock> {
        let file = self.open_lock(&self.runtime("containers.lock"))?;
        let place = id
            .get(..15)
            .and_then(|start| i64::from_str_radix(start, 16).ok());
        let byte = libc::flock {
            l_type: libc::F_WRLCK as _,
            l_whence: libc::SEEK_SET as _,
            l_start: place.unwrap_or_default(),
            l_len: 1,
            l_pid: 0,
        };
        let try_lock = || fcntl(&file, FcntlArg::F_OFD_SETLK(&byte)).is_ok();
        if !host::wait_until(CONTAINER_LOCK_TIMEOUT, try_lock) {
            return Err(
                Error::failed("someone else is still starting or stopping this container")
                    .fix("try again"),
            );
        }
        Ok(Lock(file))
    }

    pub fn begin_setup(&self) -> Result<SettingUp> {
        let path = self.runtime(SETTING_UP);
        disk::replace(&path, b"", 0o600)?;
        let locked = File::open(&path).and_then(|file| {
            file.lock()?;
            // A job's wrapper must be able to ask, but no user may get in first.
            file.set_permissions(Permissions::from_mode(0o644))?;
            Ok(file)
        });
        let _locked = locked.cannot(|| format!("lock {}", path.display()))?;
        Ok(SettingUp { path, _locked })
    }

    pub(super) fn is_setup_under_way(&self) -> bool {
        let Ok(file) = File::open(self.runtime(SETTING_UP)) else {
            return false;
        };
        matches!(file.try_lock_shared(), Err(TryLockError::WouldBlock))
    }
}
