//! Keeping the stored record of each scheduler's cgroup tree and GPUs up to date.

use std::collections::BTreeMap;

use super::{OwnFilter, Scheduler};
use crate::error::Result;
use crate::host::cgroups;
use crate::host::journal::OrWarn;
use crate::policy::config::Config;
use crate::policy::inventory::{GpuId, Inventory};
use crate::policy::records::Tree;

/// Asks each scheduler where its jobs are, and updates its entry in `trees`.
///
/// Fails if the config leaves jobs to a scheduler that cannot enforce. Every tree is updated even
/// then, and the gate enforces for that scheduler.
pub fn update_trees(
    schedulers: &[Box<dyn Scheduler>],
    trees: &mut BTreeMap<String, Tree>,
    config: &Config,
    inventory: &Inventory,
) -> Result<()> {
    let mut outcome = Ok(());
    for scheduler in schedulers {
        let name = scheduler.name();
        let old = trees.remove(name);
        let is_in_use = scheduler.is_in_use();
        let Some(mut tree) = current_tree(scheduler.as_ref(), is_in_use, old.as_ref()) else {
            continue;
        };
        tree.gpus = if config.borrow.is_empty() {
            None
        } else if is_in_use {
            let units = scheduler.gpus(inventory).or_warn();
            let ids = units.map(|units| units.into_iter().map(|unit| inventory.id(unit)).collect());
            ids.or_else(|| old.as_ref()?.gpus.clone())
        } else {
            Some(Vec::new())
        };
        tree.enforced_by_scheduler = None;
        if is_in_use && config.enforced_by_scheduler.contains(name) {
            let old_gpus = old.and_then(|old| old.enforced_by_scheduler);
            match managed_gpus(scheduler.as_ref(), old_gpus, inventory) {
                Ok(gpus) => tree.enforced_by_scheduler = Some(gpus),
                Err(error) => {
                    let setting = format!("[{name}] cannot have enforced_by = \"scheduler\"");
                    outcome = Err(error.context(setting));
                }
            }
        }
        trees.insert(name.to_owned(), tree);
    }
    outcome
}

/// A scheduler's tree. What the scheduler cannot say at present is taken from the old one.
fn current_tree(scheduler: &dyn Scheduler, is_in_use: bool, old: Option<&Tree>) -> Option<Tree> {
    if !is_in_use {
        // Its jobs may outlive its daemon, so the tree stays for as long as its cgroup does.
        let cgroup = old?.cgroup.as_ref()?;
        if !cgroups::exists(cgroup.as_str()) {
            return None;
        }
        return old.cloned();
    }
    let Some(mut tree) = scheduler.tree().or_warn() else {
        return old.cloned();
    };
    if tree.cgroup.is_none()
        && let Some(old) = old
    {
        tree.cgroup = old.cgroup.clone();
    }
    Some(tree)
}

/// The GPUs that a scheduler's own filter manages. `old_gpus` is its last answer.
fn managed_gpus(
    scheduler: &dyn Scheduler,
    old_gpus: Option<Vec<GpuId>>,
    inventory: &Inventory,
) -> Result<Vec<GpuId>> {
    match scheduler.own_filter(inventory) {
        Ok(OwnFilter::On(units)) => Ok(units.into_iter().map(|unit| inventory.id(unit)).collect()),
        Ok(OwnFilter::Off(why)) => Err(why),
        // It cannot say, as while the driver is unloaded.
        Err(error) => old_gpus.ok_or(error),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::error::Error;
    use crate::policy::cgroup::Pattern;
    use crate::policy::fixtures::{SLURM_TREE, inventory, world};
    use crate::policy::records::Job;
    use crate::policy::world::World;
    use crate::scheduler::{Hook, StartJob, Wiring, slurm};

    /// A Slurm that runs, but cannot say where its jobs are.
    struct FakeSlurm(fn(&Inventory) -> Result<OwnFilter>);

    impl Scheduler for FakeSlurm {
        fn name(&self) -> &'static str {
            slurm::NAME
        }
        fn title(&self) -> &'static str {
            "Slurm"
        }
        fn drain_advice(&self) -> &'static str {
            "drain the node"
        }
        fn hooks(&self) -> &'static [Hook] {
            &[]
        }
        fn is_in_use(&self) -> bool {
            true
        }
        fn tree(&self) -> Result<Tree> {
            Err(Error::failed("it is restarting"))
        }
        fn own_filter(&self, inventory: &Inventory) -> Result<OwnFilter> {
            self.0(inventory)
        }
        fn wiring(&self, _: &Config, _: &Inventory) -> Result<Wiring> {
            Ok(Wiring::default())
        }
        fn reload(&self) -> Result<()> {
            Ok(())
        }
        fn check_running_jobs(&self, _: &Inventory) -> Result<()> {
            Ok(())
        }
        fn running_jobs(&self, _: &World, _: StartJob) -> Result<Vec<Job>> {
            Ok(Vec::new())
        }
        fn run_test_job(&self, _: &[&str]) -> Result<String> {
            Ok(String::new())
        }
    }

    #[test]
    fn jobs_stay_with_a_scheduler_that_cannot_answer_but_not_with_one_whose_filter_is_off() {
        let world = world("[slurm]\nenforced_by = 'scheduler'");
        let mut trees = world.resolved.trees.clone();
        // Whether the update succeeds, and how many GPUs are then left to Slurm.
        let mut update = |own_filter| {
            let schedulers: [Box<dyn Scheduler>; 1] = [Box::new(FakeSlurm(own_filter))];
            let outcome = update_trees(&schedulers, &mut trees, &world.config, &inventory());
            let tree = &trees[slurm::NAME];
            assert_eq!(tree.cgroup, Pattern::parse(SLURM_TREE).ok());
            (
                outcome.is_ok(),
                tree.enforced_by_scheduler.as_ref().map(Vec::len),
            )
        };
        assert_eq!(update(|_| Err(Error::failed("no driver"))), (false, None));
        assert_eq!(
            update(|all| Ok(OwnFilter::On(all.whole_gpus().collect()))),
            (true, Some(4))
        );
        assert_eq!(
            update(|_| Err(Error::invalid("no such GPU"))),
            (true, Some(4))
        );
        assert_eq!(
            update(|_| Ok(OwnFilter::Off(Error::failed("it is off")))),
            (false, None)
        );
    }
}
