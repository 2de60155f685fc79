//! People taking GPUs for themselves, within the admin's limits.
//!
//! `borrow` makes a grant, and `run` a job. The filter knows nothing of either's origin.

pub mod estimate;
pub mod hours;
pub mod idle;
pub mod leftovers;
pub mod limits;
pub mod pool;
pub mod round;
mod serve;
pub mod slurm;
mod start;
mod supply;

#[cfg(test)]
mod tests;

use std::time::Duration;

use serde::{Deserialize, Serialize};

pub use self::supply::Survey;
use super::deadline::Deadline;
use super::inventory::{GpuId, GpuUnit};
use super::records::{Account, Grant, Job, JobKey, ProcessId};
use super::world::World;

/// The scheduler's name in a run's record.
pub const RUN: &str = "run";

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Kind {
    Borrow,
    Run,
}

/// The process that has asked for GPUs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Requester {
    pub process: ProcessId,
    /// Whether it is sent SIGURG when its wait is over.
    pub wants_signal: bool,
}

/// A request, whether or not it has had to wait yet.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Waiter {
    /// It passes to the grant or the run, so that no crash can have a request served twice.
    pub ticket: u64,
    pub kind: Kind,
    pub user: Account,
    pub requester: Requester,
    pub count: usize,
    /// Empty if any will do.
    pub gpus: Vec<GpuId>,
    /// Without it, the rule decides.
    pub length: Option<Duration>,
    pub reason: String,
    /// Since boot.
    pub asked_at: Duration,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct WaitingList {
    pub last_ticket: u64,
    /// First come, first served.
    pub waiters: Vec<Waiter>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Borrowed {
    pub ticket: u64,
    pub requester: Requester,
    /// From its start, with every extension.
    pub length: Duration,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Run {
    pub ticket: u64,
    /// It is moved into the run's scope, and becomes the command.
    pub requester: Requester,
    pub end: Deadline,
    pub reason: String,
    /// Its `CUDA_VISIBLE_DEVICES`.
    pub visible_devices: String,
    pub is_warned: bool,
    /// It has been idle, and its scope is to be stopped.
    pub is_stopping: bool,
}

pub fn run_key(ticket: u64) -> JobKey {
    JobKey::new(RUN, &ticket.to_string())
}

/// GPUs that someone has borrowed, in either way.
#[derive(Clone, Copy, Debug)]
pub enum Hold<'a> {
    Grant(&'a Grant, &'a Borrowed),
    Run(&'a Job, &'a Run),
}

impl<'a> Hold<'a> {
    /// Those whose time is up are included until their record goes.
    pub fn all(world: &'a World) -> impl Iterator<Item = Self> {
        let grants = world.grants.iter();
        let jobs = world.jobs.iter();
        let grants = grants.filter_map(|grant| Some(Self::Grant(grant, grant.borrowed.as_ref()?)));
        grants.chain(jobs.filter_map(|job| Some(Self::Run(job, job.run.as_ref()?))))
    }

    pub fn ticket(self) -> u64 {
        match self {
            Self::Grant(_, borrowed) => borrowed.ticket,
            Self::Run(_, run) => run.ticket,
        }
    }

    pub fn requester(self) -> Requester {
        match self {
            Self::Grant(_, borrowed) => borrowed.requester,
            Self::Run(_, run) => run.requester,
        }
    }

    pub fn user(self) -> &'a Account {
        match self {
            Self::Grant(grant, _) => &grant.user,
            Self::Run(job, _) => &job.user,
        }
    }

    pub fn gpus(self) -> &'a [GpuId] {
        match self {
            Self::Grant(grant, _) => &grant.gpus,
            Self::Run(job, _) => &job.gpus,
        }
    }

    pub fn units(self, world: &World) -> Vec<GpuUnit> {
        world.inventory.resolve_all(self.gpus())
    }

    pub fn end(self) -> &'a Deadline {
        match self {
            Self::Grant(grant, _) => &grant.end,
            Self::Run(_, run) => &run.end,
        }
    }

    /// A grant from before a reboot that only the wall clock calls over holds nothing.
    pub fn is_current(self, world: &World) -> bool {
        self.end().is_from_this_boot(&world.now) || !self.end().has_passed(&world.now)
    }
}

impl std::fmt::Display for Hold<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Grant(grant, _) => grant.fmt(f),
            Self::Run(job, _) => job.fmt(f),
        }
    }
}
