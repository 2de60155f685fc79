//! Processes with no right that are still at work on a GPU which a job has been given.

use std::time::Duration;

use super::cleanup::{self, Step};
use super::config::OnConflict;
use super::event::{LoggedJob, LoggedProcess, Signal, What};
use super::inventory::{GpuUnit, Inventory};
use super::processes::{GpuProcess, SeenProcess, check_enforcing};
use super::records::{Job, JobKey};
use super::world::World;

/// A scheduler waits only so long for its hook.
const LONGEST_GRACE: Duration = Duration::from_secs(5);

/// A first test, which needs no rules. It is false for nearly every job.
pub fn may_have_any(job: &Job, seen: &[SeenProcess], inventory: &Inventory) -> bool {
    let units = inventory.resolve_all(&job.gpus);
    let is_jobs_own = |process: &SeenProcess| {
        let cgroup = process.cgroup.trim_start_matches('/');
        job.cgroups.iter().any(|path| {
            let rest = cgroup.strip_prefix(path.as_str());
            rest.is_some_and(|rest| rest.is_empty() || rest.starts_with('/'))
        })
    };
    seen.iter()
        .filter(|process| !is_jobs_own(process))
        .flat_map(|process| &process.devices)
        .filter_map(|&device| inventory.owner_of(device))
        .any(|open| units.iter().any(|unit| unit.overlaps(open)))
}

fn is_in_the_way(found: &GpuProcess, units: &[GpuUnit]) -> bool {
    // Whoever works on one slice has its GPU open too, and is not in the way on the others.
    let is_only_a_parent = |misused: &GpuUnit| {
        let mut slices = found.units.iter().filter(|unit| unit.slice.is_some());
        misused.slice.is_none() && slices.any(|slice| slice.gpu == misused.gpu)
    };
    found
        .misused()
        .filter(|misused| !is_only_a_parent(misused))
        .any(|misused| units.iter().any(|unit| unit.overlaps(misused)))
}

/// The caller sends the signals that the events name.
pub fn resolve(world: &mut World, jobs: &[JobKey], seen: &[SeenProcess]) -> Vec<What> {
    if world.is_open_to_all() {
        return Vec::new();
    }
    let judged = GpuProcess::all(seen, world);
    let may_end =
        world.config.on_conflict == OnConflict::Terminate && check_enforcing(world).is_ok();
    let mut events = Vec::new();
    for key in jobs {
        let Some(job) = world.job(key) else {
            continue;
        };
        let units = world.inventory.resolve_all(&job.gpus);
        let (mut ended, mut left) = (Vec::new(), Vec::new());
        for found in judged.iter().filter(|found| is_in_the_way(found, &units)) {
            let process = LoggedProcess::of(found, &world.inventory);
            if may_end && found.is_reclaimable() {
                ended.push(process);
            } else {
                left.push(process);
            }
        }
        if ended.is_empty() && left.is_empty() {
            continue;
        }
        let job = LoggedJob::of(job, &world.inventory);
        events.push(What::Conflict {
            job: job.clone(),
            ended: ended.clone(),
            left,
        });
        events.extend(terminate(world, ended, &job));
    }
    events
}

fn terminate(world: &mut World, mut targets: Vec<LoggedProcess>, job: &LoggedJob) -> Vec<What> {
    if targets.is_empty() {
        return Vec::new();
    }
    let signalled: Vec<_> = world
        .cleanups
        .iter()
        .flat_map(|cleanup| cleanup.targets())
        .map(|target| target.id)
        .collect();
    let grace = world.config.grace.min(LONGEST_GRACE);
    cleanup::add(world, None, "gpu-gate", Step::Kill(targets.clone()), grace);
    // Their owner's other processes may have the same GPUs open, and work elsewhere.
    if let Some(added) = world.cleanups.last_mut() {
        added.is_only_for_targets = true;
    }
    // A second SIGTERM makes many programs give up saving their work.
    targets.retain(|target| !signalled.contains(&target.id));
    let kill = |process| What::Kill {
        process,
        signal: Signal::Term,
        by: "gpu-gate".to_owned(),
        reason: format!("{job} has been given its GPU"),
    };
    targets.into_iter().map(kill).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::policy::fixtures::{ALICE, BOB, lend, process, start, world};

    const TERMINATE: &str = "[jobs]\non_conflict = 'terminate'\n";

    /// How many processes are ended and how many are left, once bob's job has GPU 0.
    fn outcome(world: &mut World, seen: SeenProcess) -> (usize, usize) {
        start(world, "1", BOB, "0");
        let events = resolve(world, &[JobKey::new("slurm", "1")], &[seen]);
        let Some(What::Conflict { ended, left, .. }) = events.first() else {
            return (0, 0);
        };
        assert_eq!(events.len(), 1 + ended.len());
        (ended.len(), left.len())
    }

    #[test]
    fn a_process_in_the_way_is_ended_only_if_the_config_says_so() {
        assert_eq!(outcome(&mut world(""), process(ALICE, &[0])), (0, 1));
        let mut world = world(TERMINATE);
        assert_eq!(outcome(&mut world, process(ALICE, &[0])), (1, 0));
        assert_eq!(world.cleanups[0].due.left(&world.now), LONGEST_GRACE);
    }

    #[test]
    fn a_process_elsewhere_or_with_a_right_or_in_an_audit_is_in_nobodys_way() {
        let with_rule = format!("{TERMINATE}[[access]]\nusers = 'alice'\ngpus = '0'\n");
        let mut ruled = world(&with_rule);
        let audit = format!("mode = 'audit'\n{TERMINATE}");
        assert_eq!(outcome(&mut ruled, process(ALICE, &[0])), (0, 0));
        assert_eq!(outcome(&mut world(&audit), process(ALICE, &[0])), (0, 0));
        assert_eq!(outcome(&mut world(TERMINATE), process(ALICE, &[1])), (0, 0));
    }

    #[test]
    fn the_owners_work_on_another_gpu_outlasts_the_grace_period() {
        let mut world = world(TERMINATE);
        let (in_the_way, mut elsewhere) = (process(ALICE, &[0, 1]), process(ALICE, &[1]));
        elsewhere.id.pid += 1;
        outcome(&mut world, in_the_way.clone());
        world.now.since_boot += LONGEST_GRACE;
        let seen = cleanup::Observation {
            cleanups: world.cleanups.clone(),
            processes: vec![in_the_way.clone(), elsewhere],
            ..Default::default()
        };
        let events = cleanup::advance(&mut world, &seen);
        assert!(matches!(&events[..], [What::Kill { process, .. }] if process.id == in_the_way.id));
    }

    #[test]
    fn one_that_may_work_only_on_a_gpu_of_its_own_is_reported_and_spared() {
        let mut world = world(TERMINATE);
        lend(&mut world, ALICE, "0,1");
        assert_eq!(outcome(&mut world, process(ALICE, &[0, 1])), (0, 1));
    }
}
