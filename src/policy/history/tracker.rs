//! Following the event log, to know who has each GPU at each moment.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use self::seats::Seats;
use super::boots::milliseconds;
use super::sampler::SAMPLE_LASTS;
use super::{Ending, Holder, Load, Milliseconds, Sink};
use crate::policy::deadline::Deadline;
use crate::policy::event::{
    Event, ExpiryCause, JobEndCause, LoggedGpu, LoggedGrant, LoggedJob, What,
};
use crate::policy::records::JobKey;
use crate::policy::time::Now;

mod seats;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Tracker {
    boot_id: String,
    boot_start: Milliseconds,
    now: Milliseconds,
    /// By [`grant_name`] or [`JobKey::qualified_id`].
    holds: BTreeMap<String, Hold>,
    seats: Seats,
    /// The kernel ends a grant on time, however late the log says so.
    deadlines: BTreeSet<(Milliseconds, String)>,
    /// After this, the last sample of the load says nothing.
    load_lasts_until: Option<Milliseconds>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
struct Hold {
    holder: Holder,
    gpus: Vec<LoggedGpu>,
    /// Absent for a job.
    end: Option<Deadline>,
    placeholder: Option<JobKey>,
}

fn grant_name(grant: &LoggedGrant) -> String {
    grant.id.to_string()
}

impl Tracker {
    /// `boot_start` is when the event's boot began.
    pub fn apply(&mut self, event: &Event, boot_start: Milliseconds, sink: &mut impl Sink) {
        self.advance(&event.moment(), boot_start, sink);
        sink.event(self.now);
        match &event.what {
            What::Grant { grant } => {
                self.close(&grant_name(grant), Ending::Unreported, sink);
                let age = event.time.duration_since(grant.granted_at).as_millis();
                let age = if event.is_late { age.max(0) } else { 0 };
                self.open_grant(grant, self.now - age as Milliseconds, sink);
            }
            What::Extend { grant, .. } | What::Rebase { grant } => self.move_end(grant, sink),
            What::Revoke { grant, by, .. } if *by == grant.user => {
                self.close(&grant_name(grant), Ending::Released, sink);
            }
            What::Revoke { grant, .. } => self.close(&grant_name(grant), Ending::Revoked, sink),
            What::Expire { grant, cause } => {
                let ending = match cause {
                    ExpiryCause::TimeIsUp => Ending::Expired,
                    ExpiryCause::PlaceholderEnded => Ending::PlaceholderEnded,
                    ExpiryCause::Unknown => Ending::Unreported,
                };
                self.close(&grant_name(grant), ending, sink);
            }
            What::Suspend { grant, gpus, .. } => {
                let name = grant_name(grant);
                self.seats
                    .leave(&name, gpus, self.now, Ending::Suspended, sink);
            }
            What::Unsuspend { grant, gpus } => {
                let name = grant_name(grant);
                if let Some(hold) = self.holds.get(&name) {
                    self.seats.take(&name, &hold.holder, gpus, self.now, sink);
                }
            }
            What::JobStart { job } => self.start_job(job, event.is_late, sink),
            What::JobEnd { job, cause } => self.end_job(job, *cause, sink),
            What::ContainerStart { container, user } => sink.container(container, user, self.now),
            What::Load { busy, idle } => {
                let busy = busy.iter().map(|gpu| (gpu.as_str(), Load::Busy));
                let idle = idle.iter().map(|gpu| (gpu.as_str(), Load::Idle));
                self.seats
                    .set_loads(&busy.chain(idle).collect(), self.now, sink);
                self.load_lasts_until = Some(self.now + milliseconds(SAMPLE_LASTS));
            }
            _ => {}
        }
    }

    /// Reports what is still held at `now`.
    pub fn finish(mut self, now: &Now, boot_start: Milliseconds, sink: &mut impl Sink) {
        self.advance(now, boot_start, sink);
        self.seats.clear(self.now, None, sink);
    }

    fn advance(&mut self, moment: &Now, boot_start: Milliseconds, sink: &mut impl Sink) {
        if moment.boot_id != self.boot_id {
            self.reboot(&moment.boot_id, boot_start, sink);
        }
        // Two hooks can append their events in the wrong order.
        let target = self
            .now
            .max(self.boot_start + milliseconds(moment.since_boot));
        while self.deadlines.first().is_some_and(|(end, _)| *end < target)
            && let Some((end, name)) = self.deadlines.pop_first()
        {
            self.pass_time(end, sink);
            self.close(&name, Ending::Expired, sink);
        }
        self.pass_time(target, sink);
    }

    fn pass_time(&mut self, target: Milliseconds, sink: &mut impl Sink) {
        if let Some(end) = self.load_lasts_until.take_if(|end| *end <= target) {
            self.seats.set_loads(&BTreeMap::new(), end, sink);
        }
        self.now = self.now.max(target);
    }

    /// Nothing is held while the host is down, and only unreserved grants outlast that.
    fn reboot(&mut self, boot_id: &str, boot_start: Milliseconds, sink: &mut impl Sink) {
        self.seats.clear(self.now, Some(Ending::HostDown), sink);
        sink.new_boot();
        let holds = std::mem::take(&mut self.holds);
        *self = Self {
            boot_id: boot_id.to_owned(),
            boot_start,
            now: boot_start,
            ..Self::default()
        };
        for (name, hold) in holds {
            if hold.end.is_some() && hold.placeholder.is_none() {
                self.open(name, hold, boot_start, sink);
            }
        }
    }

    fn time_of(&self, end: &Deadline) -> Milliseconds {
        if end.boot_id == self.boot_id {
            self.boot_start + milliseconds(end.since_boot)
        } else {
            end.utc.as_millisecond()
        }
    }

    /// `start` is in the past if the log has learnt of the hold late.
    fn open(&mut self, name: String, hold: Hold, start: Milliseconds, sink: &mut impl Sink) {
        let start = start.max(self.boot_start);
        let end = hold.end.as_ref().map(|end| self.time_of(end));
        if let Some(end) = end.filter(|&end| end <= self.now) {
            seats::report_past(&hold.holder, &hold.gpus, start, end, sink);
            return;
        }
        self.seats
            .take(&name, &hold.holder, &hold.gpus, self.now, sink);
        if start < self.now {
            self.seats.backdate(&name, &hold.gpus, start, sink);
        }
        self.deadlines.extend(end.map(|end| (end, name.clone())));
        self.holds.insert(name, hold);
    }

    fn close(&mut self, name: &str, ending: Ending, sink: &mut impl Sink) {
        let Some(hold) = self.holds.remove(name) else {
            return;
        };
        if let Some(end) = &hold.end {
            self.deadlines.remove(&(self.time_of(end), name.to_owned()));
        }
        self.seats.leave(name, &hold.gpus, self.now, ending, sink);
    }

    fn open_grant(&mut self, grant: &LoggedGrant, start: Milliseconds, sink: &mut impl Sink) {
        // The grant stands for its placeholder, so that the two count once.
        if let Some(name) = grant.placeholder.as_ref().map(JobKey::qualified_id)
            && let Some(job) = self.holds.remove(&name)
        {
            self.seats.forget(&name, &job.gpus);
        }
        let hold = Hold {
            holder: Holder {
                scheduler: None,
                id: grant.shared_id().to_string(),
                user: grant.user.clone(),
                group: grant.group.as_ref().map(|group| group.name.clone()),
                reason: grant.reason.clone(),
            },
            gpus: grant.gpus.clone(),
            end: Some(grant.end.clone()),
            placeholder: grant.placeholder.clone(),
        };
        self.open(grant_name(grant), hold, start, sink);
    }

    fn move_end(&mut self, grant: &LoggedGrant, sink: &mut impl Sink) {
        let name = grant_name(grant);
        let Some(hold) = self.holds.get_mut(&name) else {
            return self.open_grant(grant, self.now, sink);
        };
        if let Some(old) = hold.end.replace(grant.end.clone()) {
            self.deadlines.remove(&(self.time_of(&old), name.clone()));
        }
        self.deadlines.insert((self.time_of(&grant.end), name));
    }

    fn grants_held_by(&self, job: &JobKey) -> Vec<String> {
        let holds = self.holds.iter();
        holds
            .filter(|(_, hold)| hold.placeholder.as_ref() == Some(job))
            .map(|(name, _)| name.clone())
            .collect()
    }

    fn start_job(&mut self, job: &LoggedJob, is_late: bool, sink: &mut impl Sink) {
        let name = job.key.qualified_id();
        // An allocation that was found in the queue starts again when its hook runs.
        let is_known = |hold: &Hold| hold.holder.user == job.user && hold.gpus == job.gpus;
        if self.holds.get(&name).is_some_and(is_known) {
            return;
        }
        self.close(&name, Ending::Finished, sink);
        if job.gpus.is_empty() || (is_late && !self.grants_held_by(&job.key).is_empty()) {
            return;
        }
        let hold = Hold {
            holder: Holder {
                scheduler: Some(job.key.scheduler.clone()),
                id: job.key.id.clone(),
                user: job.user.clone(),
                group: None,
                reason: String::new(),
            },
            gpus: job.gpus.clone(),
            end: None,
            placeholder: None,
        };
        let start = if is_late {
            self.boot_start + milliseconds(job.started)
        } else {
            self.now
        };
        self.open(name, hold, start, sink);
    }

    fn end_job(&mut self, job: &LoggedJob, cause: JobEndCause, sink: &mut impl Sink) {
        let ending = match cause {
            JobEndCause::Ended => Ending::Finished,
            JobEndCause::Unreported => Ending::Unreported,
            JobEndCause::Replaced => return,
        };
        let name = job.key.qualified_id();
        if self.holds.contains_key(&name) {
            self.close(&name, ending, sink);
        } else if !job.gpus.is_empty() {
            for grant in self.grants_held_by(&job.key) {
                self.close(&grant, Ending::PlaceholderEnded, sink);
            }
        }
    }
}
