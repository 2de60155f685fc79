//! What happened. Events are stored in the event log, so fields may be added with a default, and
//! nothing else may change. Each holds all that is needed to describe it, even after the driver
//! has renumbered the GPUs or an account has been deleted.

use std::fmt::{self, Display};
use std::time::Duration;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::borrow::{Waiter, idle::Inactivity};
use super::deadline::Deadline;
use super::inventory::{GpuId, GpuUnit, Inventory};
use super::processes::{GpuProcess, name_program};
use super::records::{Account, Grant, GroupGrant, Job, JobKey, ProcessId, name_job};
use super::time::Now;
use super::world::World;
use crate::text::printable;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Event {
    pub time: Timestamp,
    pub boot_id: String,
    pub since_boot: Duration,
    /// It happened at some earlier time, and was found missing from the log at this one.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_late: bool,
    #[serde(flatten)]
    pub what: What,
}

impl Event {
    pub fn new(what: What, now: &Now) -> Self {
        Self {
            time: now.utc,
            boot_id: now.boot_id.clone(),
            since_boot: now.since_boot,
            is_late: false,
            what,
        }
    }

    pub fn moment(&self) -> Now {
        Now {
            since_boot: self.since_boot,
            boot_id: self.boot_id.clone(),
            utc: self.time,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "event", rename_all = "snake_case")]
pub enum What {
    Grant {
        grant: LoggedGrant,
    },
    Extend {
        grant: LoggedGrant,
        by: Account,
    },
    /// The grant's end was stored afresh after a reboot or a step of the wall clock.
    Rebase {
        grant: LoggedGrant,
    },
    Revoke {
        grant: LoggedGrant,
        by: Account,
        reason: String,
    },
    ExpiresSoon {
        grant: LoggedGrant,
    },
    Expire {
        grant: LoggedGrant,
        cause: ExpiryCause,
    },
    Suspend {
        grant: LoggedGrant,
        gpus: Vec<LoggedGpu>,
        job: LoggedJob,
    },
    Unsuspend {
        grant: LoggedGrant,
        gpus: Vec<LoggedGpu>,
    },
    JobStart {
        job: LoggedJob,
    },
    JobEnd {
        job: LoggedJob,
        cause: JobEndCause,
    },
    /// These processes still have a GPU open whose grant has ended.
    Left {
        grant: LoggedGrant,
        processes: Vec<LoggedProcess>,
    },
    Kill {
        process: LoggedProcess,
        signal: Signal,
        by: String,
        reason: String,
    },
    Pause {
        by: Account,
        reason: String,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        until: Option<Timestamp>,
    },
    Resume {
        by: Account,
    },
    Reload,
    /// Someone has joined the waiting list.
    Wait {
        waiter: Waiter,
    },
    StopWaiting {
        waiter: Waiter,
        cause: WaitEnd,
    },
    RunEndsSoon {
        job: LoggedJob,
        end: Deadline,
    },
    /// Borrowed GPUs have done no work for a while.
    Idle {
        /// `grant 7 to alice`, or the name of a run.
        hold: String,
        user: Account,
        gpus: Vec<LoggedGpu>,
        state: Inactivity,
        seconds: u64,
        action: IdleAction,
    },
    /// A sample of the held GPUs, by their stored names. The load of any other is unknown.
    Load {
        busy: Vec<String>,
        idle: Vec<String>,
    },
    Drain {
        gpus: Vec<LoggedGpu>,
        by: Account,
        reason: String,
    },
    Undrain {
        gpus: Vec<LoggedGpu>,
        by: Account,
    },
    /// Docker has been asked to start a container that has GPUs of this user's.
    ContainerStart {
        container: String,
        user: Account,
    },
    /// A container was stopped, since it had a GPU open when its job ended.
    ContainerStop {
        container: String,
        user: Account,
        job: JobKey,
    },
    /// Processes with no right were at work on a GPU when a job was given it.
    Conflict {
        job: LoggedJob,
        /// Those that are being ended.
        ended: Vec<LoggedProcess>,
        left: Vec<LoggedProcess>,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum WaitEnd {
    Served,
    /// The process has ended, or has given up.
    Left,
    /// The rules no longer allow the request.
    Refused,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum IdleAction {
    Warned,
    Ended,
}

impl What {
    /// Whether it changes what a listing of the grants shows.
    pub fn changes_grants(&self) -> bool {
        matches!(
            self,
            Self::Grant { .. }
                | Self::Extend { .. }
                | Self::Rebase { .. }
                | Self::Revoke { .. }
                | Self::Expire { .. }
                | Self::Suspend { .. }
                | Self::Unsuspend { .. }
        )
    }

    pub fn changes_waiting_list(&self) -> bool {
        matches!(self, Self::Wait { .. } | Self::StopWaiting { .. })
    }

    pub fn changes_jobs(&self) -> bool {
        matches!(self, Self::JobStart { .. } | Self::JobEnd { .. })
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ExpiryCause {
    TimeIsUp,
    PlaceholderEnded,
    /// The grant was found to be gone, and the log did not say why.
    Unknown,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum JobEndCause {
    /// Its end hook ran, or the process that it ends with is gone.
    Ended,
    /// A new record has the same id.
    Replaced,
    /// It was found to be over, though no hook had said so.
    Unreported,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Signal {
    #[serde(rename = "SIGTERM")]
    Term,
    #[serde(rename = "SIGKILL")]
    Kill,
}

impl Display for Signal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Term => "SIGTERM",
            Self::Kill => "SIGKILL",
        })
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct LoggedGpu {
    #[serde(flatten)]
    pub id: GpuId,
    /// What messages called it then: `2`, `2/1.0`, or its stored name if it was missing.
    pub label: String,
    /// For a slice, how many its GPU had.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub of_slices: Option<usize>,
}

impl LoggedGpu {
    pub fn of(unit: GpuUnit, inventory: &Inventory) -> Self {
        Self {
            id: inventory.id_with_slice_uuid(unit),
            label: unit.to_string(),
            of_slices: unit.slice.map(|_| inventory.gpu(unit).slices.len()),
        }
    }

    pub fn of_ids(ids: &[GpuId], inventory: &Inventory) -> Vec<Self> {
        let mut gpus = Vec::new();
        for id in ids {
            let logged = match inventory.resolve(id) {
                Some(unit) => Self {
                    id: id.clone(),
                    ..Self::of(unit, inventory)
                },
                None => Self {
                    id: id.clone(),
                    label: id.gpu.clone(),
                    of_slices: None,
                },
            };
            gpus.push(logged);
        }
        gpus
    }
}

impl Display for LoggedGpu {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.label)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct LoggedGrant {
    pub id: u64,
    pub user: Account,
    pub gpus: Vec<LoggedGpu>,
    pub end: Deadline,
    pub granted_by: Account,
    pub granted_at: Timestamp,
    pub reason: String,
    pub placeholder: Option<JobKey>,
    /// Its account no longer exists, so its uid may be someone else's.
    pub is_orphaned: bool,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_borrowed: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub group: Option<GroupGrant>,
}

impl LoggedGrant {
    pub fn of(grant: &Grant, world: &World) -> Self {
        Self {
            id: grant.id,
            user: grant.user.clone(),
            gpus: LoggedGpu::of_ids(&grant.gpus, &world.inventory),
            end: grant.end.clone(),
            granted_by: grant.granted_by.clone(),
            granted_at: grant.granted_at,
            reason: grant.reason.clone(),
            placeholder: grant.placeholder.clone(),
            is_orphaned: world.is_orphaned(grant),
            is_borrowed: grant.borrowed.is_some(),
            group: grant.group.clone(),
        }
    }

    /// See [`Grant::shared_id`].
    pub fn shared_id(&self) -> u64 {
        self.group.as_ref().map_or(self.id, |group| group.first_id)
    }
}

/// `grant 7 to alice`
impl Display for LoggedGrant {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "grant {} to {}", self.id, self.user)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct LoggedJob {
    #[serde(flatten)]
    pub key: JobKey,
    pub title: String,
    pub user: Account,
    pub gpus: Vec<LoggedGpu>,
    /// Since boot.
    pub started: Duration,
}

impl LoggedJob {
    pub fn of(job: &Job, inventory: &Inventory) -> Self {
        Self {
            key: job.key.clone(),
            title: job.title.clone(),
            user: job.user.clone(),
            gpus: LoggedGpu::of_ids(&job.gpus, inventory),
            started: job.started,
        }
    }
}

/// `Slurm job 41 of bob`
impl Display for LoggedJob {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&name_job(&self.title, &self.key, &self.user))
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct LoggedProcess {
    #[serde(flatten)]
    pub id: ProcessId,
    pub user: Account,
    /// The owner controls it, so escape it before printing.
    pub program: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub container: Option<String>,
    /// Those that it has no right to.
    pub gpus: Vec<LoggedGpu>,
}

impl LoggedProcess {
    pub fn of(found: &GpuProcess, inventory: &Inventory) -> Self {
        Self {
            id: found.process.id,
            user: found.process.user.clone(),
            program: found.process.name.clone(),
            container: found.process.container.clone(),
            gpus: found
                .offences()
                .into_iter()
                .map(|unit| LoggedGpu::of(unit, inventory))
                .collect(),
        }
    }
}

/// `python (pid 812) of alice`
impl Display for LoggedProcess {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "{} (pid {}) of {}",
            printable(&name_program(&self.program, self.container.as_deref())),
            self.id.pid,
            self.user
        )
    }
}
