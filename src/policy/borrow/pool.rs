//! Which GPUs a `[[borrow]]` rule offers, and through which queue.

use crate::error::{Error, Result};
use crate::policy::config::BorrowRule;
use crate::policy::inventory::GpuUnit;
use crate::policy::lending::gpus_of_services;
use crate::policy::records::Tree;
use crate::policy::world::World;
use crate::text;

pub const SLURM: &str = "slurm";

pub struct Pool {
    /// Those that the waiting list hands out.
    pub own: Vec<GpuUnit>,
    /// Those that only Slurm hands out.
    pub in_slurm: Vec<GpuUnit>,
}

/// A scheduler that has not said which GPUs it has may have any.
fn is_managed_by(tree: &Tree, unit: GpuUnit, world: &World) -> bool {
    tree.gpus.as_ref().is_none_or(|ids| {
        let managed = world.inventory.resolve_all(ids);
        managed.iter().any(|other| other.overlaps(unit))
    })
}

impl Pool {
    pub fn of(rule: &BorrowRule, world: &World) -> Self {
        let set_aside = gpus_of_services(world);
        let trees = &world.resolved.trees;
        let mut pool = Self {
            own: Vec::new(),
            in_slurm: Vec::new(),
        };
        let units = world.access_units(&rule.scope).into_iter();
        for unit in units.filter(|unit| unit.slice.is_none()) {
            let mut managers = trees
                .iter()
                .filter(|(_, tree)| is_managed_by(tree, unit, world));
            match managers.next() {
                None if !set_aside.contains(&unit) => pool.own.push(unit),
                Some((name, _)) if name == SLURM => pool.in_slurm.push(unit),
                _ => {}
            }
        }
        pool
    }
}

/// Refuses the rules that name a MIG slice, or a GPU of a scheduler that we cannot queue in.
pub fn check(world: &World) -> Result<()> {
    for rule in &world.config.borrow {
        let refuse = |why: String| {
            Error::invalid(format!(
                "line {}: this [[borrow]] rule {why}",
                rule.scope.line
            ))
        };
        let units = world.access_units(&rule.scope);
        if units.iter().any(|unit| unit.slice.is_some()) {
            return Err(
                refuse("names a MIG slice".to_owned()).fix("only whole GPUs can be borrowed")
            );
        }
        for (name, tree) in &world.resolved.trees {
            let mut shared = units.clone();
            shared.retain(|&unit| is_managed_by(tree, unit, world));
            if name != SLURM && tree.gpus.is_some() && !shared.is_empty() {
                return Err(refuse(format!(
                    "offers {}, which {} hands out",
                    text::gpus(shared),
                    tree.title
                ))
                .fix("name only GPUs that the scheduler does not have"));
            }
        }
    }
    Ok(())
}
