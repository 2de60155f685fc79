//! The waiting list, and the answer to a request for GPUs.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{GpuView, GrantView, JobView};
use crate::policy::borrow::estimate::{self, Estimate};
use crate::policy::borrow::{Hold, Kind, Waiter};
use crate::policy::records::ProcessId;
use crate::policy::world::World;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct WaiterView {
    /// From 1.
    pub place: usize,
    pub ticket: u64,
    pub kind: Kind,
    pub user: String,
    pub uid: u32,
    pub pid: u32,
    pub count: usize,
    /// Empty if any will do.
    pub gpus: Vec<GpuView>,
    pub seconds: Option<u64>,
    pub reason: String,
    pub seconds_waited: u64,
    /// If everyone before it uses all their time.
    pub starts_in_seconds: Option<u64>,
    /// The limit of its user's own that it waits for.
    pub limit: Option<String>,
}

impl WaiterView {
    pub fn all(world: &World) -> Vec<Self> {
        let waiters = world.waiting.waiters.iter().zip(estimate::starts(world));
        (1..)
            .zip(waiters)
            .map(|(place, (waiter, estimate))| Self::of(place, waiter, estimate, world))
            .collect()
    }

    fn of(place: usize, waiter: &Waiter, estimate: Estimate, world: &World) -> Self {
        let (starts_in_seconds, limit) = match estimate {
            Estimate::Within(time) => (Some(time.as_secs()), None),
            Estimate::Unknown => (None, None),
            Estimate::AtLimit(limit) => (None, Some(limit)),
        };
        Self {
            place,
            ticket: waiter.ticket,
            kind: waiter.kind,
            user: waiter.user.name.clone(),
            uid: waiter.user.uid,
            pid: waiter.requester.process.pid,
            count: waiter.count,
            gpus: GpuView::of_ids(&waiter.gpus, &world.inventory),
            seconds: waiter.length.map(|length| length.as_secs()),
            reason: waiter.reason.clone(),
            seconds_waited: world
                .now
                .since_boot
                .saturating_sub(waiter.asked_at)
                .as_secs(),
            starts_in_seconds,
            limit,
        }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(tag = "state", rename_all = "snake_case")]
pub enum Progress {
    Granted {
        grant: GrantView,
    },
    Running {
        job: JobView,
        visible_devices: String,
    },
    Waiting {
        waiter: WaiterView,
    },
    /// Slurm has the GPUs, so the caller is to ask it.
    AskSlurm {
        node: String,
        seconds: u64,
    },
}

impl Progress {
    fn of_hold(hold: Hold, world: &World) -> Self {
        match hold {
            Hold::Grant(grant, _) => Self::Granted {
                grant: GrantView::of(grant, world),
            },
            Hold::Run(job, run) => Self::Running {
                job: JobView::of(job, world),
                visible_devices: run.visible_devices.clone(),
            },
        }
    }

    /// Of the first request whose ticket and process fit. `None` if it is neither served nor waiting.
    pub fn find(world: &World, fits: impl Fn(u64, ProcessId) -> bool) -> Option<Self> {
        let mut holds = Hold::all(world).filter(|hold| hold.end().is_from_this_boot(&world.now));
        if let Some(hold) = holds.find(|hold| fits(hold.ticket(), hold.requester().process)) {
            return Some(Self::of_hold(hold, world));
        }
        let mut waiters = world.waiting.waiters.iter();
        let at = waiters.position(|waiter| fits(waiter.ticket, waiter.requester.process))?;
        Some(Self::Waiting {
            waiter: WaiterView::all(world).swap_remove(at),
        })
    }

    pub fn ask_slurm(node: String, length: Duration) -> Self {
        Self::AskSlurm {
            node,
            seconds: length.as_secs(),
        }
    }
}
