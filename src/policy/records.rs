//! What is stored. Fields may be added with a default; any other change needs a new format number.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::borrow::{Borrowed, Run, hours::Hours};
use super::cgroup::Pattern;
use super::cleanup::Cleanup;
use super::deadline::Deadline;
use super::drain::Drain;
use super::inventory::{GpuId, GpuUnit, Inventory};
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

    /// `slurm.41`: the key as one string, for a map that is stored as JSON.
    pub fn qualified_id(&self) -> String {
        format!("{}.{}", self.scheduler, self.id)
    }
}

/// Names one process for good: a later process with the same pid has another start time.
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
    /// `gpu-gate job start` made it, so it stays until `job end`, whatever a scheduler says.
    #[serde(default, skip_serializing_if = "is_false")]
    pub is_manual: bool,
    /// Set if `gpu-gate run` started it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub run: Option<Run>,
}

fn is_false(flag: &bool) -> bool {
    !flag
}

impl Job {
    pub fn new(key: JobKey, title: &str, user: Account, started: Duration) -> Self {
        Self {
            key,
            title: title.to_owned(),
            user,
            cgroups: Vec::new(),
            gpus: Vec::new(),
            started,
            until: None,
            cgroup_id: None,
            ends_with: None,
            numbering: None,
            exempts_root: false,
            from_queue: false,
            is_partial: false,
            is_manual: false,
            run: None,
        }
    }

    /// Those that it may open.
    pub fn units(&self, inventory: &Inventory) -> Vec<GpuUnit> {
        if self.is_unconfined() {
            inventory.whole_gpus().collect()
        } else {
            inventory.resolve_all(&self.gpus)
        }
    }
}

/// `Slurm job 41 of bob`
pub fn name_job(title: &str, key: &JobKey, user: &Account) -> String {
    format!("{title} job {} of {user}", printable(&key.id))
}

impl std::fmt::Display for Job {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&name_job(&self.title, &self.key, &self.user))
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
    /// Its holder has been told that the end is near.
    #[serde(default, skip_serializing_if = "is_false")]
    pub is_warned: bool,
    /// The id of a later boot than its own, in which it was still found to be live.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub live_in_boot: Option<String>,
    /// Set if its holder took it for themselves.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub borrowed: Option<Borrowed>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub group: Option<GroupGrant>,
}

/// A grant to a group is one grant for each member. They all have this, and end together.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct GroupGrant {
    pub name: String,
    /// The id of the first member's grant.
    pub first_id: u64,
}

impl Grant {
    /// The same for all the grants that were made to a group at once.
    pub fn shared_id(&self) -> u64 {
        self.group.as_ref().map_or(self.id, |group| group.first_id)
    }

    /// Whether `id` is its own, or that of the group's grant that it is part of.
    pub fn answers_to(&self, id: u64) -> bool {
        self.id == id || self.shared_id() == id
    }

    /// `grant 7 to @class` for each member's grant.
    pub fn shared_name(&self) -> String {
        match &self.group {
            Some(group) => format!("grant {} to @{}", group.first_id, printable(&group.name)),
            None => self.to_string(),
        }
    }

    pub fn is_held_by(&self, job: &Job) -> bool {
        let owner = if self.borrowed.is_some() {
            self.user.uid
        } else {
            0
        };
        self.placeholder.as_ref() == Some(&job.key)
            && job.user.uid == owner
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

/// One file holds the grants and the clean-ups, so that a grant ends and its clean-up is stored in
/// a single write.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Grants {
    pub last_id: u64,
    pub grants: Vec<Grant>,
    #[serde(default)]
    pub last_cleanup_id: u64,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub cleanups: Vec<Cleanup>,
    #[serde(default, skip_serializing_if = "Hours::is_empty")]
    pub hours: Hours,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub drains: Vec<Drain>,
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
    /// The GPUs that it hands out. It is asked only on a host where people borrow.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub gpus: Option<Vec<GpuId>>,
}

/// The config in force, with the uids, UUIDs and cgroups that its names stood for when they were
/// last looked up. With these, early boot and job hooks need neither NSS nor a scheduler.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct ResolvedConfig {
    /// The text of the last good config file.
    pub config: String,
    pub uid_min: Option<u32>,
    pub users: BTreeMap<String, Account>,
    pub groups: BTreeMap<String, BTreeSet<Account>>,
    /// With these, a login need not look up every group of the config.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub group_ids: BTreeMap<String, u32>,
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
    /// People whose uid is one of those for login screens. While there is any, none of those uids
    /// is a system user's.
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    pub among_greeters: BTreeSet<Account>,
}

impl ResolvedConfig {
    pub fn member_with_uid(&self, group: &str, uid: u32) -> Option<&Account> {
        let first = Account {
            uid,
            name: String::new(),
        };
        self.groups
            .get(group)?
            .range(first..)
            .next()
            .filter(|member| member.uid == uid)
    }
}
