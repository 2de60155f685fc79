//! Who holds what according to the event log, and the events that it lacks.
//!
//! A record and its event are two writes, so a crash or a full disk can lose the event. Jobs also
//! vanish at a reboot with no hook. The daemon therefore compares the two, and appends what is
//! missing.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::event::{Event, ExpiryCause, JobEndCause, LoggedGrant, LoggedJob, What};
use super::world::World;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Holders {
    /// By id. JSON has only text for keys.
    grants: BTreeMap<String, LoggedGrant>,
    jobs: BTreeMap<String, LoggedJob>,
}

/// GPUs' labels are left out, since they change when the driver renumbers the GPUs.
fn is_same_job(one: &LoggedJob, other: &LoggedJob) -> bool {
    one.started == other.started
        && one.user == other.user
        && one
            .gpus
            .iter()
            .map(|gpu| &gpu.id)
            .eq(other.gpus.iter().map(|gpu| &gpu.id))
}

impl Holders {
    pub fn apply(&mut self, event: &Event) {
        match &event.what {
            What::Grant { grant } | What::Extend { grant, .. } | What::Rebase { grant } => {
                self.grants.insert(grant.id.to_string(), grant.clone());
            }
            What::Revoke { grant, .. } | What::Expire { grant, .. } => {
                self.grants.remove(&grant.id.to_string());
            }
            What::JobStart { job } => {
                self.jobs.insert(job.key.qualified_id(), job.clone());
            }
            What::JobEnd { job, .. } => {
                self.jobs.remove(&job.key.qualified_id());
            }
            _ => {}
        }
    }

    /// The events after which the log agrees with the records. Empty if it does already.
    pub fn missing_events(&self, world: &World) -> Vec<Event> {
        let missing = self
            .missing_for_grants(world)
            .into_iter()
            .chain(self.missing_for_jobs(world));
        missing
            .map(|what| Event {
                is_late: true,
                ..Event::new(what, &world.now)
            })
            .collect()
    }

    fn missing_for_grants(&self, world: &World) -> Vec<What> {
        let mut gone = self.grants.clone();
        let mut missing = Vec::new();
        for stored in &world.grants {
            let grant = LoggedGrant::of(stored, world);
            // Ids start again after a damaged file has been set aside.
            match self.grants.get(&grant.id.to_string()) {
                Some(logged) if logged.granted_at == grant.granted_at => {
                    gone.remove(&grant.id.to_string());
                    if logged.end != grant.end {
                        missing.push(What::Rebase { grant });
                    }
                }
                _ => missing.push(What::Grant { grant }),
            }
        }
        let ends = gone.into_values().map(|grant| What::Expire {
            grant,
            cause: ExpiryCause::Unknown,
        });
        ends.chain(missing).collect()
    }

    fn missing_for_jobs(&self, world: &World) -> Vec<What> {
        let mut gone = self.jobs.clone();
        let mut missing = Vec::new();
        for stored in &world.jobs {
            let job = LoggedJob::of(stored, &world.inventory);
            let name = job.key.qualified_id();
            if gone
                .get(&name)
                .is_some_and(|logged| is_same_job(logged, &job))
            {
                gone.remove(&name);
            } else {
                missing.push(What::JobStart { job });
            }
        }
        let ends = gone.into_values().map(|job| What::JobEnd {
            job,
            cause: JobEndCause::Unreported,
        });
        ends.chain(missing).collect()
    }
}
