//! Pausing and resuming. Neither may depend on a record that might be unreadable.

use std::time::Duration;

use super::Gate;
use crate::error::Result;
use crate::policy::decision::Command;
use crate::policy::event::{Event, What};
use crate::policy::records::Account;

const PAUSE_LOCK_TIMEOUT: Duration = Duration::from_secs(2);

impl Gate {
    /// Detaches the filter. This is the way out when all else is stuck, so it does not insist on
    /// the lock.
    pub fn pause(&self, by: Account, reason: String) -> Result<()> {
        self.require_set_up()?;
        self.store.set_paused(true)?;
        let lock = self.store.lock(PAUSE_LOCK_TIMEOUT);
        self.kernel.detach()?;
        drop(lock);
        self.record(What::Pause { by, reason })
    }

    /// Returns whether the gate was paused.
    pub fn resume(&self, by: Account) -> Result<bool> {
        self.require_set_up()?;
        let was_paused = self.store.is_paused()?;
        let mut transaction = self.begin(
            self.gpus_for(&Command::Sync),
            super::transaction::LOCK_TIMEOUT,
        )?;
        self.store.set_paused(false)?;
        let synced = transaction.commit(Command::Sync);
        drop(transaction);
        if was_paused {
            self.record(What::Resume { by })?;
        }
        synced.map(|_| was_paused)
    }

    pub(super) fn record(&self, what: What) -> Result<()> {
        let events = [Event::new(what, &self.machine.now()?)];
        self.log(&events);
        (self.listener)(&events);
        Ok(())
    }
}
