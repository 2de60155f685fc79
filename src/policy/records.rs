//! What is stored. Fields may be added with a default; any other change needs a new format number.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::cgroup::Pattern;
use super::inventory::GpuId;
use super::time::Now;
use super::visible::Numbering;
use crate::text::printable;

/// A user is a uid. The name is what NSS called it when the record was made.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Account {
    pub uid: u32,
    pub name: String,
}

impl std::fmt::Display for Account {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&printable(&self.name))
    }
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct JobKey {
    pub scheduler: String,
    pub id: String,
}

impl JobKey {
    pub fn new(scheduler: &str, id: &str) -> Self {
        Self {
            scheduler: scheduler.to_owned(),
            id: id.to_owned(),
        }
    }
}

/// One process, which a later one with the same pid is not.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct ProcessId {
    pub pid: u32,
    /// In clock ticks since boot.
    pub started: u64,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Job {
    #[serde(flatten)]
    pub key: JobKey,
    /// What messages call its scheduler.
    pub title: String,
    pub user: Account,
    /// Every path that it may run under. They need not exist yet.
    pub cgroups: Vec<Pattern>,
    pub gpus: Vec<GpuId>,
    /// Since boot. Of two jobs with one cgroup, the later has it.
    pub started: Duration,
    /// Its time limit when it started, for people to see. It decides nothing.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub until: Option<Timestamp>,
    /// For schedulers that reuse paths: the GPUs go only to the cgroup with this id.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cgroup_id: Option<u64>,
    /// For schedulers with no end hook: the job is over when this process is.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub ends_with: Option<ProcessId>,
    /// Absent where the gate cannot disturb its variables: they hold UUIDs, or numbers that follow
    /// the scheduler's own filter.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub numbering: Option<Numbering>,
    /// The scheduler's root helper runs inside the job's cgroup, and needs to see every GPU.
    #[serde(default, skip_serializing_if = "is_false")]
    pub exempts_root: bool,
    /// No hook has run for it yet. It was found in the scheduler's queue.
    #[serde(default, skip_serializing_if = "is_false")]
    pub from_queue: bool,
    /// It may have more GPUs than these. The scheduler could not be asked when it started.
    #[serde(default, skip_serializing_if = "is_false")]
    pub is_partial: bool,
}

fn is_false(flag: &bool) -> bool {
    !flag
}

impl Job {
    pub fn new(key: JobKey, title: &str, user: Account, started: Duration) -> Self {
        let (cgroups, gpus) = Default::default();
        Self {
            key,
            title: title.to_owned(),
            user,
            cgroups,
            gpus,
            started,
            until: None,
            cgroup_id: None,
            ends_with: None,
            numbering: None,
            exempts_root: false,
            from_queue: false,
            is_partial: false,
        }
    }
}

/// `Slurm job 41 of bob`
impl std::fmt::Display for Job {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(
            f,
            "{} job {} of {}",
            self.title,
            printable(&self.key.id),
            self.user
        )
    }
}

/// How long after a boot the wall clock may still be wrong, and waiting to be set.
const CLOCK_SETTLES: Duration = Duration::from_secs(600);

/// When a grant ends, on both clocks.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Deadline {
    /// Counts after a reboot.
    pub utc: Timestamp,
    /// Counts during the boot with this id, so that a step of the wall clock changes nothing.
    pub since_boot: Duration,
    pub boot_id: String,
}

impl Deadline {
    pub fn after(length: Duration, now: &Now) -> Self {
        Self {
            utc: now.utc.checked_add(length).unwrap_or(Timestamp::MAX),
            since_boot: now.since_boot.saturating_add(length),
            boot_id: now.boot_id.clone(),
        }
    }

    pub fn left(&self, now: &Now) -> Duration {
        if self.boot_id == now.boot_id {
            self.since_boot.saturating_sub(now.since_boot)
        } else {
            self.utc
                .duration_since(now.utc)
                .try_into()
                .unwrap_or_default()
        }
    }

    /// Rounded up, so that a new grant of an hour shows an hour.
    pub fn seconds_left(&self, now: &Now) -> u64 {
        let left = self.left(now);
        left.as_secs()
            .saturating_add((left.subsec_nanos() > 0).into())
    }

    /// When it ends, as the wall clock now has it.
    pub fn wall_clock_end(&self, now: &Now) -> Timestamp {
        self.corrected(now).map_or(self.utc, |end| end.utc)
    }

    /// The same end as both clocks have it now, if a reboot or a step has set them apart.
    fn corrected(&self, now: &Now) -> Option<Self> {
        let left = self.left(now);
        let current = Self::after(left, now);
        let stepped = !left.is_zero() && current.utc.duration_since(self.utc).abs().as_secs() >= 5;
        let rebooted = self.boot_id != now.boot_id;
        (if rebooted {
            now.since_boot >= CLOCK_SETTLES
        } else {
            stepped
        })
        .then_some(current)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Grant {
    pub id: u64,
    pub user: Account,
    pub gpus: Vec<GpuId>,
    pub end: Deadline,
    pub granted_by: Account,
    pub granted_at: Timestamp,
    pub reason: String,
    /// Jobs that held its GPUs when it was forced. They do not suspend it.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub shares_with: Vec<JobKey>,
    /// The job that holds its GPUs in the scheduler. The two end together.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub placeholder: Option<JobKey>,
    /// When that job started, since boot. A later job with the same id is not the placeholder.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub placeholder_started: Option<Duration>,
}

impl Grant {
    pub fn is_held_by(&self, job: &Job) -> bool {
        self.placeholder.as_ref() == Some(&job.key)
            && job.user.uid == 0
            && self
                .placeholder_started
                .is_none_or(|started| started == job.started)
    }
}

/// `grant 7 to alice`
impl std::fmt::Display for Grant {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "grant {} to {}", self.id, self.user)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Grants {
    pub last_id: u64,
    pub grants: Vec<Grant>,
}

impl Grants {
    /// Ties each grant to this boot's clock, and its UTC end to the wall clock as it is now.
    pub fn rebase_deadlines(&mut self, now: &Now) {
        for grant in &mut self.grants {
            if let Some(end) = grant.end.corrected(now) {
                grant.end = end;
            }
        }
    }
}

/// The cgroup under which a scheduler starts its jobs.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Tree {
    pub title: String,
    /// How a user of this site asks for a GPU.
    pub queue_command: String,
    /// Absent while the scheduler has not shown where it is.
    pub cgroup: Option<Pattern>,
    /// The scheduler's own account, which like root may open every GPU there.
    pub exempt_uid: u32,
    /// If the tree is left to the scheduler's own filter, the GPUs that it manages.
    #[serde(rename = "left_to_scheduler")]
    pub enforced_by_scheduler: Option<Vec<GpuId>>,
}

/// The config in force and the slow answers that it depends on, so that early boot and job hooks
/// need neither NSS nor a scheduler.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct ResolvedConfig {
    /// The text of the last good config file.
    pub config: String,
    pub uid_min: Option<u32>,
    pub users: BTreeMap<String, Account>,
    pub groups: BTreeMap<String, BTreeSet<Account>>,
    /// What each GPU list of the config meant when it was loaded, so that the loss of one GPU does
    /// not shift a rule on to the next.
    pub gpu_lists: BTreeMap<String, Vec<GpuId>>,
    /// By scheduler.
    pub trees: BTreeMap<String, Tree>,
    /// Accounts with a grant that no longer exist. Their uid may be someone else's by now.
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    pub orphans: BTreeSet<Account>,
    /// Real accounts whose uid lies in someone else's range of subordinate uids.
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    pub among_subuids: BTreeSet<Account>,
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::policy::fixtures::{self, ALICE, HOUR};

    #[test]
    fn a_clock_that_is_wrong_at_boot_does_not_lengthen_a_grant_for_good() {
        let mut world = fixtures::world("");
        fixtures::lend(&mut world, ALICE, "0");
        let (mut stored, right) = (
            Grants {
                last_id: 1,
                grants: world.grants,
            },
            world.now.utc,
        );
        let mut left_at = |since_boot, utc| {
            let now = Now {
                since_boot,
                boot_id: "next".into(),
                utc,
            };
            stored.rebase_deadlines(&now);
            stored.grants[0].end.left(&now)
        };
        left_at(Duration::from_secs(5), right - HOUR * 1000);
        assert_eq!(left_at(CLOCK_SETTLES, right), HOUR);
        assert_eq!(
            left_at(CLOCK_SETTLES, right - HOUR * 1000),
            HOUR,
            "by now a step changes nothing"
        );
    }
}
