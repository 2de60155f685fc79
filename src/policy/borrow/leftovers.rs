//! Borrowed GPUs that have been given back, and that their borrower may still have open.

use std::collections::BTreeSet;

use crate::policy::cleanup::{Cleanup, Step};
use crate::policy::inventory::{GpuId, GpuUnit};
use crate::policy::records::Grant;
use crate::policy::world::World;

pub struct Leftover<'a> {
    pub cleanup: &'a Cleanup,
    pub grant: &'a Grant,
    /// The GPUs of the grant that a process was seen to have open. Until the clean-up has looked,
    /// all of them.
    pub units: BTreeSet<GpuUnit>,
}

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
        if !cleanup.due.is_from_this_boot(&world.now) || cleanup.step == Step::CancelPlaceholder {
            continue;
        }
        let mut units = whole_gpus(&grant.gpus, world);
        if cleanup.has_looked() {
            let gpus = cleanup.awaited().iter().flat_map(|process| &process.gpus);
            let ids: Vec<GpuId> = gpus.map(|gpu| gpu.id.clone()).collect();
            let open = whole_gpus(&ids, world);
            units.retain(|unit| open.contains(unit));
        }
        all.push(Leftover {
            cleanup,
            grant,
            units,
        });
    }
    all
}

fn whole_gpus(ids: &[GpuId], world: &World) -> BTreeSet<GpuUnit> {
    let units = world.inventory.resolve_all(ids).into_iter();
    units.map(|unit| GpuUnit::whole(unit.gpu)).collect()
}

/// A program that stays on a GPU is found again after each of its owner's later holds on that GPU.
/// This drops the clean-ups that only watch what newer ones watch, so that they do not pile up.
pub fn drop_repeats(world: &mut World) {
    let mut watched = BTreeSet::new();
    let mut repeats = BTreeSet::new();
    for left in all(world).iter().rev() {
        if !matches!(left.cleanup.step, Step::Linger { .. }) {
            continue;
        }
        let count_before = watched.len();
        watched.extend(left.grant.gpus.iter().map(|id| (&left.grant.user, &id.gpu)));
        if watched.len() == count_before {
            repeats.insert(left.cleanup.id);
        }
    }
    world
        .cleanups
        .retain(|cleanup| !repeats.contains(&cleanup.id));
}
