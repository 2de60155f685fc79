//! Pausing and resuming. Neither may depend on a record that might be unreadable.

use std::time::Duration;

use super::Gate;
use crate::error::Result;
use crate::host::journal::OrWarn;
use crate::policy::deadline::Deadline;
use crate::policy::decision::Command;
use crate::policy::event::{Event, What};
use crate::policy::records::Account;

const PAUSE_LOCK_TIMEOUT: Duration = Duration::from_secs(2);

impl Gate {
    /// Detaches the filter. This is the way out when all else is stuck, so it does not insist on
    /// the lock. With a `length`, the caller must see that [`Gate::resume_if_due`] is called then.
    pub fn pause(&self, by: Account, reason: String, length: Option<Duration>) -> Result<()> {
        self.require_set_up()?;
        let now = self.machine.now()?;
        let end = length.map(|length| Deadline::after(length, &now));
        match &end {
            Some(end) => self.store.pause_end().save_anywhere(end)?,
            None => _ = self.store.pause_end().remove().or_warn(),
        }
        self.store.set_paused(true)?;
        let lock = self.store.lock(PAUSE_LOCK_TIMEOUT);
        self.kernel.detach()?;
        drop(lock);
        let until = end.map(|end| end.utc);
        self.record(What::Pause { by, reason, until })
    }

    /// `None` unless the gate is paused for a set time.
    pub fn pause_end(&self) -> Result<Option<Deadline>> {
        if !self.store.is_paused()? {
            return Ok(None);
        }
        self.store.pause_end().load_if_valid()
    }

    /// Ends a pause whose time is up. The timer of an earlier pause may call this too.
    pub fn resume_if_due(&self, by: Account) -> Result<()> {
        let now = self.machine.now()?;
        if self.pause_end()?.is_some_and(|end| end.has_passed(&now)) {
            self.resume(by)?;
        }
        Ok(())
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
        synced?;
        Ok(was_paused)
    }

    pub(super) fn record(&self, what: What) -> Result<()> {
        let events = [Event::new(what, &self.machine.now()?)];
        self.log(&events);
        (self.listener)(&events);
        Ok(())
    }
}
