//! What the last transaction knew, in a small file.
//!
//! A job's hook reads this instead of every rule, grant and job, so its cost does not grow with
//! theirs. It is only a cache: without it, a hook reads the records themselves.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use super::Gate;
use super::gpus::FoundGpus;
use crate::error::Result;
use crate::policy::config::Config;
use crate::policy::inventory::Index;
use crate::policy::records::Tree;
use crate::policy::world::World;
use crate::store::Stamp;

/// Of the stored grants and the stored config.
pub(super) type Stamps = [Option<Stamp>; 2];

#[derive(Serialize, Deserialize)]
pub(super) struct Summary {
    /// The rest describes the records only while these match.
    stamps: Stamps,
    pub gpus: FoundGpus,
    /// Without its `[[access]]` and `[[borrow]]` rules.
    pub config: Config,
    pub trees: BTreeMap<String, Tree>,
    /// The GPUs of which some grant has a part.
    pub lent: BTreeSet<Index>,
    /// Whether any borrowed grant, or its cleanup, is tied to a job.
    #[serde(default)]
    pub has_tied_grants: bool,
}

impl Gate {
    pub(super) fn stamps(&self) -> Result<Stamps> {
        Ok([
            self.store.grants().stamp()?,
            self.store.resolved_config().stamp()?,
        ])
    }

    /// The records may have changed since.
    pub(super) fn last_summary(&self) -> Option<Summary> {
        self.store.summary().load_if_valid().ok()?
    }

    pub(super) fn is_current(&self, summary: &Summary) -> bool {
        // Where the stored config is lost the config file stands in, and that has no stamp here.
        summary.stamps[1].is_some() && self.stamps() == Ok(summary.stamps)
    }

    pub(super) fn current_summary(&self) -> Option<Summary> {
        self.last_summary()
            .filter(|summary| self.is_current(summary))
    }

    /// The caller must hold the lock, and have made the kernel agree with `world`.
    pub(super) fn save_summary(&self, world: &World, gpus: FoundGpus) -> Result<()> {
        let lent = world
            .grants
            .iter()
            .flat_map(|grant| world.inventory.resolve_all(&grant.gpus));
        let ended = world
            .cleanups
            .iter()
            .filter_map(|cleanup| cleanup.grant.as_ref());
        let mut grants = world.grants.iter().chain(ended);
        self.store.summary().overwrite(&Summary {
            stamps: self.stamps()?,
            gpus,
            config: world.config.without_rules(),
            trees: world.resolved.trees.clone(),
            lent: lent.map(|unit| unit.gpu).collect(),
            has_tied_grants: grants
                .any(|grant| grant.borrowed.is_some() && grant.placeholder.is_some()),
        })
    }
}
