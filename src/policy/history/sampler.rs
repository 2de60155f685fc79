//! What the event log is told of the load of the GPUs that are held.
//!
//! A sample is logged if it differs from the last, and every few minutes in any case. After a power
//! cut, the last one shows until when the host was up.

use std::collections::BTreeSet;
use std::time::Duration;

use crate::policy::event::What;
use crate::policy::inventory::{GpuId, GpuUnit};
use crate::policy::records::JobKey;
use crate::policy::world::World;

/// A little under the minute between two upkeeps, so that each upkeep takes a sample.
pub const SAMPLE_EVERY: Duration = Duration::from_secs(55);
const LOG_EVERY: Duration = Duration::from_secs(290);
/// A longer silence means that the daemon was down.
pub const SAMPLE_LASTS: Duration = Duration::from_secs(420);

#[derive(Default)]
pub struct Sampler {
    /// Since boot.
    pub next_sample: Duration,
    last_logged: Option<(Duration, Sample)>,
}

#[derive(PartialEq, Eq)]
pub struct Sample {
    busy: BTreeSet<String>,
    idle: BTreeSet<String>,
    /// A new holder makes the load unknown until the next event, so it calls for one.
    jobs: Vec<JobKey>,
    grants: Vec<u64>,
}

/// The driver is left alone unless something has been held for a while.
pub fn is_worth_sampling(world: &World) -> bool {
    let now = &world.now;
    let mut jobs = world.jobs.iter();
    jobs.any(|job| !job.gpus.is_empty() && job.started + SAMPLE_EVERY <= now.since_boot)
        || world
            .live_grants()
            .any(|grant| now.utc.duration_since(grant.granted_at).unsigned_abs() >= SAMPLE_EVERY)
}

impl Sample {
    pub fn of(world: &World, load_percent: impl Fn(GpuUnit) -> Option<u32>) -> Self {
        let mut sample = Self {
            busy: BTreeSet::new(),
            idle: BTreeSet::new(),
            jobs: Vec::new(),
            grants: Vec::new(),
        };
        let mut held: Vec<&GpuId> = Vec::new();
        for job in world.jobs.iter().filter(|job| !job.gpus.is_empty()) {
            sample.jobs.push(job.key.clone());
            held.extend(&job.gpus);
        }
        for grant in world.live_grants() {
            sample.grants.push(grant.id);
            held.extend(&grant.gpus);
        }
        // A slice has no load of its own.
        for id in held.into_iter().filter(|id| id.slice.is_none()) {
            let Some(load) = world.inventory.resolve(id).and_then(&load_percent) else {
                continue;
            };
            if load == 0 {
                sample.idle.insert(id.gpu.clone());
            } else {
                sample.busy.insert(id.gpu.clone());
            }
        }
        sample
    }
}

impl Sampler {
    /// `None` if the log says as much already.
    pub fn event_for(&self, sample: &Sample, now: Duration) -> Option<What> {
        if let Some((at, last)) = &self.last_logged
            && last == sample
            && now < *at + LOG_EVERY
        {
            return None;
        }
        Some(What::Load {
            busy: sample.busy.iter().cloned().collect(),
            idle: sample.idle.iter().cloned().collect(),
        })
    }

    pub fn note_logged(&mut self, sample: Sample, now: Duration) {
        self.last_logged = Some((now, sample));
    }
}
