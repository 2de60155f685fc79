//! Borrowed GPUs that have been given back, and that their borrower may still have open.

use std::collections::BTreeSet;

use crate::policy::cleanup::{Cleanup, Step};
use crate::policy::inventory::GpuUnit;
use crate::policy::records::Grant;
use crate::policy::world::World;

pub struct Leftover<'a> {
    pub cleanup: &'a Cleanup,
    pub grant: &'a Grant,
    pub units: BTreeSet<GpuUnit>,
}

impl Leftover<'_> {
    /// How many of the GPUs a process was seen to have open.
    pub fn count_kept(&self, world: &World) -> usize {
        let processes = self.cleanup.awaited().iter();
        let gpus = processes.flat_map(|process| &process.gpus);
        let ids: Vec<_> = gpus.map(|gpu| gpu.id.clone()).collect();
        let open = world.inventory.resolve_all(&ids);
        let is_open = |unit: &&GpuUnit| open.iter().any(|other| other.overlaps(**unit));
        self.units.iter().filter(is_open).count()
    }
}

/// Until a clean-up has looked, all the GPUs of its grant count.
pub fn all(world: &World) -> Vec<Leftover<'_>> {
    let mut all = Vec::new();
    for cleanup in &world.cleanups {
        let Some(grant) = cleanup
            .grant
            .as_ref()
            .filter(|grant| grant.borrowed.is_some())
        else {
            continue;
        };
        if !cleanup.due.is_from_this_boot(&world.now) {
            continue;
        }
        let ids = match &cleanup.step {
            Step::CancelPlaceholder => continue,
            Step::Linger { processes, .. } => {
                let gpus = processes.iter().flat_map(|process| &process.gpus);
                gpus.map(|gpu| gpu.id.clone()).collect()
            }
            _ => grant.gpus.clone(),
        };
        let units = world.inventory.resolve_all(&ids).into_iter();
        all.push(Leftover {
            cleanup,
            grant,
            units: units.map(|unit| GpuUnit::whole(unit.gpu)).collect(),
        });
    }
    all
}
