//! The daemon's regular pass: acting on time, and mending whatever differs from the records.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::Gate;
use super::transaction::LOCK_TIMEOUT;
use crate::error::Result;
use crate::filter::Attached;
use crate::host::journal::OrWarn;
use crate::policy::decision::Command;
use crate::policy::history::counter::Counter;
use crate::policy::replay::Holders;
use crate::policy::world::{Switch, World};
use crate::store::events::Cursor;

/// The log replayed up to some place, so that no pass needs to start from its beginning.
#[derive(Clone, Default, Serialize, Deserialize)]
struct Checkpoint {
    cursor: Cursor,
    holders: Holders,
    #[serde(default)]
    counter: Counter,
}

impl Gate {
    /// Expires grants, and brings the kernel and the event log in line with the records.
    pub fn upkeep(&self) -> Result<World> {
        // Most of the log is replayed before the lock is taken.
        let stored = self.store.log_checkpoint::<Checkpoint>().load_if_valid();
        let checkpoint = stored.and_then(|stored| {
            let mut checkpoint = stored.unwrap_or_default();
            let stored_cursor = checkpoint.cursor.clone();
            self.replay(&mut checkpoint)?;
            Ok((checkpoint, stored_cursor))
        });

        let mut transaction = self.begin(self.gpus_for(&Command::Expire), LOCK_TIMEOUT)?;
        if self.store.switch()? == Switch::On && self.kernel.attached() == Attached::Nothing {
            tracing::warn!("the filter was not attached, and is being attached again");
        }
        self.flush_unsaved_records().or_warn();
        self.store.set_needs_upkeep(false).or_warn();
        let world = transaction.commit(Command::Expire)?.world;
        let Some((mut checkpoint, stored_cursor)) = checkpoint.or_warn() else {
            return Ok(world);
        };
        let completed = self.complete_log(&mut checkpoint, &world);
        drop(transaction);

        if completed.or_warn().is_some() && checkpoint.cursor != stored_cursor {
            self.save_checkpoint(&checkpoint, &stored_cursor).or_warn();
        }
        Ok(world)
    }

    /// Moves to the disk what was changed while it was full.
    fn flush_unsaved_records(&self) -> Result<()> {
        self.store.grants().flush()?;
        self.store.containers().flush()?;
        self.store.resolved_config().flush()
    }

    pub fn has_unsaved_records(&self) -> Result<bool> {
        Ok(self.store.grants().is_in_fallback()?
            || self.store.resolved_config().is_in_fallback()?)
    }

    /// For how long each user has held GPUs since the boot.
    pub fn gpu_seconds(&self) -> Result<BTreeMap<String, u64>> {
        let stored = self.store.log_checkpoint::<Checkpoint>().load_if_valid()?;
        let mut checkpoint = stored.unwrap_or_default();
        let now = self.machine.now()?;
        self.replay(&mut checkpoint)?;
        Ok(checkpoint.counter.seconds_by_user(&now))
    }

    fn replay(&self, checkpoint: &mut Checkpoint) -> Result<()> {
        checkpoint.cursor = self.store.read_events(&checkpoint.cursor, |event| {
            checkpoint.holders.apply(&event);
            checkpoint.counter.apply(&event);
        })?;
        Ok(())
    }

    fn complete_log(&self, checkpoint: &mut Checkpoint, world: &World) -> Result<()> {
        self.replay(checkpoint)?;
        let missing = checkpoint.holders.missing_events(world);
        if !missing.is_empty() {
            self.store.append_events(&missing)?;
            self.replay(checkpoint)?;
        }
        Ok(())
    }

    fn save_checkpoint(&self, checkpoint: &Checkpoint, stored_cursor: &Cursor) -> Result<()> {
        // After a power cut the checkpoint must not be ahead of the log.
        self.store.sync_events(stored_cursor)?;
        self.store.log_checkpoint().overwrite(checkpoint)?;
        self.store.remove_old_events()
    }
}
