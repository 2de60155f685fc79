//! A made-up Slurm, and what becomes of placeholder jobs in it.

use std::collections::BTreeSet;
use std::time::Duration;

use super::machine::{Fake, Temper};
use super::rig::*;
use crate::error::{Error, Result};
use crate::policy::config::Config;
use crate::policy::fixtures::{self, ALICE, BOB, HOUR, account, request};
use crate::policy::inventory::{GpuUnit, Index, Inventory};
use crate::policy::records::{Job, JobKey, Tree};
use crate::policy::world::World;
use crate::scheduler::{Controller, Hook, OwnFilter, Pace, Review, Scheduler, StartJob, Wiring};

const PLACEHOLDER: &str = "900";

#[derive(Default)]
pub struct QueueState {
    pub is_down: bool,
    pub jobs: BTreeSet<String>,
}

pub struct FakeQueue(pub Fake);

fn not_needed<T>() -> Result<T> {
    Err(Error::failed("the gate never asks this"))
}

impl Scheduler for FakeQueue {
    fn name(&self) -> &'static str {
        "slurm"
    }

    fn drain_advice(&self) -> &'static str {
        "drain the node"
    }

    fn title(&self) -> &'static str {
        "Slurm"
    }

    fn hooks(&self) -> &'static [Hook] {
        &[]
    }

    fn is_in_use(&self) -> bool {
        true
    }

    fn tree(&self) -> Result<Tree> {
        Ok(fixtures::world("").resolved.trees["slurm"].clone())
    }

    fn own_filter(&self, _: &Inventory) -> Result<OwnFilter> {
        not_needed()
    }

    fn wiring(&self, _: &Config, _: &Inventory) -> Result<Wiring> {
        not_needed()
    }

    fn reload(&self) -> Result<()> {
        not_needed()
    }

    fn check_running_jobs(&self, _: &Inventory) -> Result<()> {
        not_needed()
    }

    fn running_jobs(&self, _: &World, _: StartJob) -> Result<Vec<Job>> {
        not_needed()
    }

    fn run_test_job(&self, _: &[&str]) -> Result<String> {
        not_needed()
    }

    fn controller(&self) -> Option<&dyn Controller> {
        Some(self)
    }
}

impl Controller for FakeQueue {
    fn review(&self, world: &World) -> Result<Review> {
        let queue = &self.0.state().queue;
        if queue.is_down {
            return Err(Error::failed("slurmctld is down"));
        }
        let mut review = Review {
            finished: world.jobs.clone(),
            ..Review::default()
        };
        review
            .finished
            .retain(|job| !queue.jobs.contains(&job.key.id));
        if queue.jobs.contains(PLACEHOLDER) {
            review
                .placeholders
                .push((PLACEHOLDER.to_owned(), "gpu-gate:alice".to_owned()));
        }
        Ok(review)
    }

    fn pace(&self) -> Pace {
        Pace {
            pause: HOUR,
            hooks_miss_allocations: false,
        }
    }

    /// It always gets GPU 2.
    fn start_placeholder(&self, _: usize, _: Duration, _: &str, world: &World) -> Result<Job> {
        self.0
            .write("the queue")?
            .queue
            .jobs
            .insert(PLACEHOLDER.to_owned());
        Ok(Job {
            gpus: vec![world.inventory.id(GpuUnit::whole(Index(2)))],
            ..Job::new(
                JobKey::new("slurm", PLACEHOLDER),
                "Slurm",
                account(0),
                world.now.since_boot,
            )
        })
    }

    fn set_time_left(&self, _: &Job, _: Duration) -> Result<()> {
        Ok(())
    }

    fn cancel_borrowers_job(&self, id: &str, _: u32) -> Result<()> {
        self.0.write("the queue")?.queue.jobs.remove(id);
        Ok(())
    }

    fn cancel_placeholder(&self, id: &str, _: &str) -> Result<()> {
        self.0.write("the queue")?.queue.jobs.remove(id);
        Ok(())
    }
}

impl Rig {
    pub fn reserve(&self) -> Result<u64> {
        Ok(self.gate.reserve(request(ALICE, "0"), 1)?.grant.id)
    }

    pub fn has_placeholder(&self) -> bool {
        self.fake.state().queue.jobs.contains(PLACEHOLDER)
    }
}

#[test]
fn a_cancellation_stays_owed_through_an_outage_and_a_restart() {
    let mut rig = Rig::new("");
    let id = rig.reserve().unwrap();
    assert_eq!(rig.opens(ALICE), [2]);
    rig.fake.state().queue.is_down = true;
    assert_eq!(rig.revoke(id, false).unwrap().world.cleanups.len(), 1);
    assert_eq!(rig.opens(ALICE), NONE);
    rig.restart();
    rig.upkeep();
    assert!(rig.has_placeholder());

    rig.fake.state().queue.is_down = false;
    rig.upkeep();
    let world = rig.gate.world().unwrap();
    assert!(!rig.has_placeholder() && world.cleanups.is_empty() && world.jobs.is_empty());
}

#[test]
fn a_placeholder_keeps_its_gpus_out_of_the_queue_until_they_are_empty() {
    let rig = Rig::new("[grants]\non_expiry = 'terminate'");
    rig.reserve().unwrap();
    rig.hold(ALICE, 2, Temper::IgnoresTerm);
    rig.wait(HOUR);
    rig.upkeep();
    assert!(rig.has_placeholder());
    rig.wait(Duration::from_secs(30));
    rig.upkeep();
    rig.upkeep();
    assert!(!rig.has_placeholder());
}

#[test]
fn a_job_made_by_hand_under_a_schedulers_name_outlasts_that_schedulers_review() {
    let rig = Rig::new("");
    let lost = rig.start_job("1", BOB, "0").unwrap();
    let by_hand = Job {
        key: JobKey::new("slurm", "2"),
        is_manual: true,
        ..lost
    };
    rig.gate.choose_job(&|_| Ok(by_hand.clone())).unwrap();
    rig.fake.state().queue.jobs.clear();
    rig.upkeep();
    assert_eq!(rig.gate.world().unwrap().jobs, [by_hand]);
}
