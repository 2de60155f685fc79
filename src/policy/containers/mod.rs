//! Whose GPUs each Docker container has.
//!
//! Docker's daemon starts a container outside the login or job that asked for it. So each start is
//! recorded first, and the container's cgroup gets a rule that follows from who asked.

pub mod start;

#[cfg(test)]
mod tests;

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::cgroup::{Pattern, unit_of};
use super::config::{Access, Config};
use super::records::{Account, Job, JobKey};
use super::world::World;
use crate::error::Result;

pub const DOCKERS_CGROUPS: &str = "system.slice/docker-*";

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Containers {
    /// Set once `setup` has recorded the containers that were there before it. Until then, no
    /// record gives or takes anything.
    pub are_followed: bool,
    pub by_id: BTreeMap<String, Container>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Container {
    pub id: String,
    /// As it was when the container was last started.
    pub name: String,
    pub cgroup: Pattern,
    pub binding: Binding,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "to", rename_all = "snake_case")]
pub enum Binding {
    /// It has what this user's logins have, from moment to moment.
    User { user: Account },
    Job {
        job: JobKey,
        user: Account,
        boot_id: String,
    },
    /// It has what an `[[access]]` rule gives this cgroup, from which it was started.
    Service { cgroup: String },
    /// It has what `[[access]]` rules give the container of this name, from which it was started.
    Container { name: String },
    /// It has what it would have on a host that does not follow containers.
    Unchanged,
    /// It has no GPU. `owner` is the user of a job that has ended.
    Nobody { owner: Option<Account> },
}

/// A change to one record, which is made only if that is still `old`.
#[derive(Clone, Debug)]
pub struct Replacement {
    pub old: Container,
    pub new: Option<Container>,
}

impl Container {
    /// `parent` is the slice that it was created with, or empty.
    pub fn cgroup_of(id: &str, parent: &str) -> Result<Pattern> {
        let slice = match parent {
            "" => "system",
            _ => parent.trim_end_matches(".slice"),
        };
        // To systemd, `a-b.slice` lies in `a.slice`, and `-.slice` is the root.
        let mut path = String::new();
        if slice != "-" {
            let ends = slice.match_indices('-').map(|(at, _)| at);
            for end in ends.chain([slice.len()]) {
                path += &format!("{}.slice/", &slice[..end]);
            }
        }
        Pattern::parse(&format!("{path}docker-{id}.scope"))
    }

    pub fn owner(&self) -> Option<&Account> {
        match &self.binding {
            Binding::User { user } | Binding::Job { user, .. } => Some(user),
            Binding::Nobody { owner } => owner.as_ref(),
            Binding::Service { .. } | Binding::Container { .. } | Binding::Unchanged => None,
        }
    }

    /// The job that it is bound to, while that runs.
    pub fn job<'a>(&self, world: &'a World) -> Option<&'a Job> {
        let Binding::Job { job, user, boot_id } = &self.binding else {
            return None;
        };
        world
            .job(job)
            .filter(|job| job.user.uid == user.uid && *boot_id == world.now.boot_id)
    }

    /// The rule for the nearest cgroup above it, beyond which it gets no GPU.
    pub fn ceiling<'a>(&self, config: &'a Config) -> Option<&'a Access> {
        let mut matches = Vec::new();
        for rule in &config.access {
            for path in rule
                .cgroups
                .iter()
                .filter(|path| path.contains(&self.cgroup))
            {
                matches.push((path.key().len(), rule));
            }
        }
        // The filter takes the longest key.
        let (_, nearest) = matches.into_iter().max_by_key(|(length, _)| *length)?;
        Some(nearest)
    }

    pub fn is_bound_to(&self, key: &JobKey) -> bool {
        matches!(&self.binding, Binding::Job { job, .. } if job == key)
    }

    pub fn has_lost_its_job(&self, world: &World) -> bool {
        matches!(self.binding, Binding::Job { .. }) && self.job(world).is_none()
    }
}

impl Containers {
    /// The one that a process in this cgroup is in.
    pub fn around(&self, cgroup: &str) -> Option<&Container> {
        let container = self.by_id.get(id_around(cgroup)?)?;
        container.cgroup.matches(cgroup).then_some(container)
    }

    /// Records those that have no record yet.
    pub fn follow(&mut self, existing: Vec<Container>) {
        self.are_followed = true;
        for container in existing {
            self.by_id.entry(container.id.clone()).or_insert(container);
        }
    }

    pub fn replace(&mut self, Replacement { old, new }: Replacement) {
        if self.by_id.get(&old.id) != Some(&old) {
            return;
        }
        match new {
            Some(new) => self.by_id.insert(old.id, new),
            None => self.by_id.remove(&old.id),
        };
    }
}

/// The id of the container that a cgroup lies in. Only root can make a scope at that level.
pub fn id_around(cgroup: &str) -> Option<&str> {
    unit_of(cgroup)
        .strip_prefix("docker-")?
        .strip_suffix(".scope")
}
