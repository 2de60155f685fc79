//! The records on disk: the name of every file, and the lock under which they change.
//!
//! Anyone may read them, which is how `status` and `why` work without the daemon.

#![forbid(unsafe_code)]

pub mod events;
mod file;
mod io;
mod jobs;
mod lock;

use std::path::{Path, PathBuf};

pub use self::file::Stored;
#[cfg(test)]
pub use self::file::decode;
#[cfg(test)]
pub use self::io::Access;
pub use self::io::Stamp;
pub use self::lock::Lock;
use crate::error::Result;
use crate::host;
use crate::policy::borrow::{WaitingList, idle::Activity};
use crate::policy::containers::Containers;
use crate::policy::deadline::Deadline;
use crate::policy::records::{Grants, ProcessId, ResolvedConfig};
use crate::policy::world::Switch;

/// What outlasts a reboot.
pub const STATE: &str = "/var/lib/gpu-gate";
/// What must not.
pub const RUNTIME: &str = "/run/gpu-gate";
const CONFIG_DIRECTORY: &str = "/etc/gpu-gate";
pub const CONFIG: &str = "/etc/gpu-gate/config.toml";
/// `setup --root` keeps its flag and its ledger in `/etc`, since a node that boots from an image may
/// start with an empty `/var`.
pub const IMAGE_FLAG: &str = "/etc/gpu-gate/enabled";
const IMAGE_LEDGER: &str = "/etc/gpu-gate/setup.json";

/// Nothing is attached without this file. `setup` makes it in the state directory, and a boot from
/// an image makes it in the runtime directory.
const ENABLED: &str = "enabled";
const NEEDS_UPKEEP: &str = "needs-upkeep";
/// It is in `/run`, so that pausing works on a full disk and a reboot shuts the gate again.
const PAUSED: &str = "paused";
const SPILL: &str = "spill.";

pub struct Store {
    /// `/`, or a scratch directory that stands in for it.
    root: PathBuf,
    boot_id: String,
    #[cfg(test)]
    pub before_access: io::Interceptor,
}

impl Store {
    pub fn of_host() -> Result<Self> {
        Ok(Self::new(Path::new("/"), host::boot_id()?))
    }

    pub fn new(root: &Path, boot_id: &str) -> Self {
        Self {
            root: root.to_owned(),
            boot_id: boot_id.to_owned(),
            #[cfg(test)]
            before_access: Box::new(|_, _| Ok(())),
        }
    }

    /// Where one of the host's paths lies below the root.
    pub fn path(&self, absolute: &str) -> PathBuf {
        self.root.join(absolute.trim_start_matches('/'))
    }

    fn state(&self, name: &str) -> PathBuf {
        self.path(STATE).join(name)
    }

    fn runtime(&self, name: &str) -> PathBuf {
        self.path(RUNTIME).join(name)
    }

    fn spill_prefix(&self) -> String {
        format!("{SPILL}{}.", self.boot_id)
    }

    /// A file that outlasts a reboot. While the disk is full, a change to it can wait in `/run`.
    fn state_file<T>(&self, name: &str) -> Stored<'_, T> {
        Stored::new(
            self,
            self.state(name),
            self.runtime(&format!("unsaved.{name}")),
        )
    }

    /// A file for this boot. Any user can fill `/run` through `/run/lock`, so one that does not fit
    /// goes to the state directory, under a name that means nothing after a reboot.
    fn runtime_file<T>(&self, name: &str) -> Stored<'_, T> {
        let spill = self.spill_prefix() + &name.replace('/', "+");
        Stored::new(self, self.runtime(name), self.state(&spill))
    }

    pub fn grants(&self) -> Stored<'_, Grants> {
        self.state_file("grants.json")
    }

    pub fn resolved_config(&self) -> Stored<'_, ResolvedConfig> {
        self.state_file("standing.json")
    }

    pub fn containers(&self) -> Stored<'_, Containers> {
        self.state_file("containers.json")
    }

    /// When the pause ends, if it has an end.
    pub fn pause_end(&self) -> Stored<'_, Deadline> {
        self.runtime_file("pause-end.json")
    }

    // Where a file below is generic, a higher layer defines what it holds.

    /// The image's ledger if there is one, and otherwise the host's.
    pub fn setup_ledger<T>(&self) -> Result<Stored<'_, T>> {
        let image = self.image_ledger();
        if image.stamp()?.is_some() {
            return Ok(image);
        }
        Ok(self.host_ledger())
    }

    pub fn host_ledger<T>(&self) -> Stored<'_, T> {
        self.state_file("setup.json")
    }

    pub fn image_ledger<T>(&self) -> Stored<'_, T> {
        let fallback = self.runtime("unsaved.image-setup.json");
        Stored::new(self, self.path(IMAGE_LEDGER), fallback)
    }

    pub fn denials<T>(&self) -> Stored<'_, T> {
        self.state_file("denials.json")
    }

    pub fn slurm_gres<T>(&self) -> Stored<'_, T> {
        self.state_file("slurm-gres.json")
    }

    pub fn log_checkpoint<T>(&self) -> Stored<'_, T> {
        self.state_file("events-checkpoint.json")
    }

    pub fn slurm_node<T>(&self) -> Stored<'_, T> {
        self.runtime_file("slurm.json")
    }

    pub fn slice_names<T>(&self) -> Stored<'_, T> {
        self.runtime_file("slices.json")
    }

    pub fn waiting_list(&self) -> Stored<'_, WaitingList> {
        self.runtime_file("waiting.json")
    }

    pub fn activity(&self) -> Stored<'_, Activity> {
        self.runtime_file("activity.json")
    }

    pub fn nvml<T>(&self) -> Stored<'_, T> {
        self.runtime_file("nvml.json")
    }

    /// The last process that got stuck while reading one of the driver's files.
    pub fn stuck_reader(&self) -> Stored<'_, ProcessId> {
        self.runtime_file("stuck-reader.json")
    }

    pub fn summary<T>(&self) -> Stored<'_, T> {
        self.runtime_file("summary.json")
    }

    pub fn switch(&self) -> Result<Switch> {
        if self.stamp(&self.state(ENABLED))?.is_none()
            && self.stamp(&self.runtime(ENABLED))?.is_none()
        {
            Ok(Switch::NotSetUp)
        } else if self.is_paused()? {
            Ok(Switch::Paused)
        } else {
            Ok(Switch::On)
        }
    }

    pub fn is_set_up(&self) -> Result<bool> {
        Ok(self.switch()? != Switch::NotSetUp)
    }

    pub fn is_paused(&self) -> Result<bool> {
        Ok(self.stamp(&self.runtime(PAUSED))?.is_some())
    }

    pub fn enable(&self) -> Result<()> {
        self.set_flag(&self.state(ENABLED), true)
    }

    pub fn is_enabled_in_image(&self) -> Result<bool> {
        Ok(self.stamp(&self.path(IMAGE_FLAG))?.is_some())
    }

    /// This has no effect until [`Store::enable_if_image_is`] is called.
    pub fn enable_in_image(&self) -> Result<()> {
        self.set_flag(&self.path(IMAGE_FLAG), true)
    }

    /// The flag goes in `/run`, so that the gate shuts even if `/var` cannot be written.
    pub fn enable_if_image_is(&self) -> Result<()> {
        if self.is_enabled_in_image()? {
            self.set_flag(&self.runtime(ENABLED), true)?;
        }
        Ok(())
    }

    pub fn disable(&self) -> Result<()> {
        self.set_flag(&self.runtime(ENABLED), false)?;
        self.disable_on_disk()
    }

    /// This leaves `/run` alone, which in a chroot may be that of another host.
    pub fn disable_on_disk(&self) -> Result<()> {
        self.set_flag(&self.state(ENABLED), false)
    }

    pub fn disable_in_image(&self) -> Result<()> {
        // On a read-only /etc, even removing a file that is not there fails.
        if self.is_enabled_in_image()? {
            self.set_flag(&self.path(IMAGE_FLAG), false)?;
        }
        Ok(())
    }

    pub fn set_paused(&self, on: bool) -> Result<()> {
        self.set_flag(&self.runtime(PAUSED), on)
    }

    /// Whether a hook has changed only its own job's rule, though others may have to change too.
    pub fn needs_upkeep(&self) -> Result<bool> {
        Ok(self.stamp(&self.runtime(NEEDS_UPKEEP))?.is_some())
    }

    pub fn set_needs_upkeep(&self, on: bool) -> Result<()> {
        self.set_flag(&self.runtime(NEEDS_UPKEEP), on)
    }

    fn set_flag(&self, path: &Path, on: bool) -> Result<()> {
        if on {
            self.replace(path, b"")
        } else {
            self.remove(path)
        }
    }

    /// A cluster's configuration also runs our hooks on hosts that are not gated. There they do
    /// nothing.
    pub fn hooks_are_active(&self) -> Result<bool> {
        // In this order, since `setup` enables the gate before it lets go.
        Ok(self.is_setup_under_way() || self.is_set_up()?)
    }

    /// True the first time that it is asked about a name in each boot.
    pub fn is_first_time(&self, name: &str) -> bool {
        let path = self.runtime(&format!("once.{name}"));
        if self.stamp(&path).is_ok_and(|stamp| stamp.is_some()) {
            return false;
        }
        let _ = self.replace(&path, b"");
        true
    }

    /// State files that were damaged and have been set aside.
    pub fn damaged_files(&self) -> Result<Vec<PathBuf>> {
        let mut names = self.list(&self.path(STATE))?;
        names.retain(|name| name.contains(file::DAMAGED));
        Ok(names.iter().map(|name| self.state(name)).collect())
    }

    pub fn remove_spills_of_earlier_boots(&self) -> Result<()> {
        for name in self.list(&self.path(STATE))? {
            if name.starts_with(SPILL) && !name.starts_with(&self.spill_prefix()) {
                self.remove(&self.state(&name))?;
            }
        }
        Ok(())
    }

    /// Drops what only a working gate can keep true. Grants, events and past denials stay.
    pub fn forget_setup(&self) -> Result<()> {
        // A revocation that waits in `/run` gets one last chance to reach the disk.
        let _ = self.grants().flush();
        let _ = std::fs::remove_dir_all(self.path(RUNTIME));
        self.forget_stored_setup()
    }

    /// The part of [`Store::forget_setup`] that is on the disk.
    pub fn forget_stored_setup(&self) -> Result<()> {
        self.resolved_config().remove()?;
        self.containers().remove()?;
        self.setup_ledger::<()>()?.remove()?;
        self.host_ledger::<()>().remove()?;
        self.slurm_gres::<()>().remove()?;
        for name in self.list(&self.path(STATE))? {
            if name.starts_with(SPILL) {
                self.remove(&self.state(&name))?;
            }
        }
        let _ = std::fs::remove_dir(self.path(STATE));
        let _ = std::fs::remove_dir(self.path(CONFIG_DIRECTORY));
        Ok(())
    }
}
