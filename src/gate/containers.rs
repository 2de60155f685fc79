//! Binding Docker's containers, and stopping those that outlive their job.

use std::collections::BTreeSet;
use std::thread;
use std::time::Duration;

use super::Gate;
use crate::container::api;
use crate::error::{Error, Result};
use crate::host::descriptors::Budget;
use crate::host::{cgroups, users};
use crate::policy::config::Config;
use crate::policy::containers::start::Start;
use crate::policy::containers::{Binding, Container, Containers, Replacement};
use crate::policy::decision::Command;
use crate::policy::event::What;
use crate::policy::processes::{GpuProcess, check_enforcing};
use crate::policy::records::JobKey;
use crate::policy::world::World;

/// Someone is waiting at a terminal.
const START_LOCK_TIMEOUT: Duration = Duration::from_secs(10);
/// As in `docker stop`. A scheduler waits only so long for its hook.
const LONGEST_GRACE: Duration = Duration::from_secs(10);

impl Gate {
    pub fn stored_containers(&self) -> Result<Containers> {
        let file = self.store.containers();
        match file.load_if_valid()? {
            Some(stored) => Ok(stored),
            // A damaged file must not open every GPU to every container.
            None => Ok(Containers {
                are_followed: file.stamp()?.is_some(),
                ..Containers::default()
            }),
        }
    }

    /// There are none unless containers are followed.
    pub fn followed_containers(&self, config: &Config) -> Result<Containers> {
        if config.follow_caller {
            let stored = self.stored_containers()?;
            if stored.are_followed {
                return Ok(stored);
            }
        }
        Ok(Containers::default())
    }

    /// Writes a container's record and rule, and returns the record before and after. The caller
    /// must hold the container's lock.
    pub fn bind_container(&self, start: &Start) -> Result<(Option<Container>, Container)> {
        let before = self.stored_containers()?.by_id.remove(&start.id);
        let command = Command::StartContainer(start);
        let mut transaction = self.begin(self.gpus_for(&command), START_LOCK_TIMEOUT)?;
        let mut containers = transaction.commit(command)?.world.containers;
        match containers.by_id.remove(&start.id) {
            Some(bound) => Ok((before, bound)),
            None => Err(Error::failed("the container was not bound")),
        }
    }

    /// Undoes [`Gate::bind_container`].
    pub fn restore_container(&self, bound: Container, before: Option<Container>) -> Result<()> {
        self.replace_containers(vec![Replacement {
            old: bound,
            new: before,
        }])
    }

    fn replace_containers(&self, replacements: Vec<Replacement>) -> Result<()> {
        if !replacements.is_empty() {
            self.transact(Command::ReplaceContainers(replacements))?;
        }
        Ok(())
    }

    /// Begins to follow containers. Those that exist keep the rights that they have.
    pub fn adopt_containers(&self) -> Result<()> {
        self.transact(Command::FollowContainers(existing()?))
            .map(drop)
    }

    /// With no proxy to keep them true, the records would mislead if it came back.
    pub fn forget_containers(&self) -> Result<()> {
        let _lock = self.store.lock(START_LOCK_TIMEOUT)?;
        self.store.containers().remove()
    }

    /// True also if that cannot be told.
    pub(super) fn may_have_containers(&self, job: &JobKey) -> bool {
        let Ok(containers) = self.stored_containers() else {
            return true;
        };
        let mut containers = containers.by_id.values();
        containers.any(|container| container.is_bound_to(job))
    }

    /// For a job's end hook. It returns once the job's GPUs are free of its containers.
    pub fn stop_containers_of(&self, job: &JobKey) -> Result<()> {
        if !self.may_have_containers(job) {
            return Ok(());
        }
        self.unbind_where(|container| container.is_bound_to(job))
    }

    /// Unbinds those containers whose job has ended. One that has a GPU open is stopped first, and
    /// stays bound until that has worked, so that it is tried again.
    fn unbind_where(&self, is_wanted: impl Fn(&Container) -> bool) -> Result<()> {
        let world = self.world()?;
        let mut left: Vec<&Container> = world.containers.by_id.values().collect();
        left.retain(|container| is_wanted(container) && container.has_lost_its_job(&world));
        if left.is_empty() {
            return Ok(());
        }
        // After this none of them can open a GPU, so none is missed.
        self.transact(Command::Sync)?;
        let on_a_gpu = self.containers_to_stop(&left, &world)?;
        let grace = world.config.grace.min(LONGEST_GRACE);
        thread::scope(|scope| {
            let stops: Vec<_> = left
                .iter()
                .filter(|container| on_a_gpu.contains(&container.id))
                .map(|container| scope.spawn(move || self.stop_container(container, grace)))
                .collect();
            let others = left
                .iter()
                .filter(|container| !on_a_gpu.contains(&container.id));
            let unbound = self.replace_containers(others.map(|old| unbinding(old)).collect());
            let stopped = stops.into_iter().filter_map(|stop| stop.join().ok());
            stopped.fold(unbound, Result::and)
        })
    }

    fn containers_to_stop(&self, among: &[&Container], world: &World) -> Result<BTreeSet<String>> {
        if !world.follows_containers() || check_enforcing(world).is_err() {
            return Ok(BTreeSet::new());
        }
        let owners = among.iter().filter_map(|container| container.owner());
        let owners: BTreeSet<u32> = owners.map(|owner| owner.uid).collect();
        let is_wanted = |uid| owners.contains(&uid);
        let found = self.find_processes(world, Some(&is_wanted), Budget::UNLIMITED)?;
        let judged = GpuProcess::all(&found.processes, world);
        let refused = judged.iter().filter(|found| !found.refused.is_empty());
        let containers = refused.filter_map(|found| world.containers.around(&found.process.cgroup));
        Ok(containers.map(|container| container.id.clone()).collect())
    }

    fn stop_container(&self, container: &Container, grace: Duration) -> Result<()> {
        let _lock = self.store.lock_container(&container.id)?;
        let Binding::Job { job, user, .. } = &container.binding else {
            return Ok(());
        };
        // Someone else may have stopped it, or started it anew.
        if self.stored_containers()?.by_id.get(&container.id) != Some(container) {
            return Ok(());
        }
        self.machine.stop_container(&container.id, grace)?;
        self.replace_containers(vec![unbinding(container)])?;
        self.record(What::ContainerStop {
            container: container.name.clone(),
            user: user.clone(),
            job: job.clone(),
        })
    }

    /// The daemon's part: what no hook has done, and dropping records that are of no more use.
    pub fn tidy_containers(&self) -> Result<()> {
        let stored = self.stored_containers()?.by_id;
        if stored.is_empty() {
            return Ok(());
        }
        let unbound = self.unbind_where(|_| true);
        let is_stopped = |container: &Container| !cgroups::exists(container.cgroup.as_str());
        let mut existing = None;
        if api::is_running() && stored.values().any(is_stopped) {
            let ids = api::list()?.into_iter().map(|listed| listed.id);
            existing = Some(ids.collect::<BTreeSet<_>>());
        }
        let mut replacements = Vec::new();
        for old in stored.into_values() {
            if existing.as_ref().is_some_and(|ids| !ids.contains(&old.id)) {
                replacements.push(Replacement { old, new: None });
            } else if let Binding::User { user } = &old.binding
                && users::shell_and_home(user.uid).is_some()
                && users::by_uid(user.uid) != *user
            {
                // The uid is someone else's by now.
                let binding = Binding::Nobody { owner: None };
                let new = Some(Container {
                    binding,
                    ..old.clone()
                });
                replacements.push(Replacement { old, new });
            }
        }
        self.replace_containers(replacements).and(unbound)
    }
}

/// A record for each container that Docker has, which changes none of its rights.
pub fn existing() -> Result<Vec<Container>> {
    let mut existing = Vec::new();
    for listed in api::list()? {
        if let Some(details) = api::inspect(&listed.id)? {
            existing.push(Container {
                name: details.name().to_owned(),
                cgroup: Container::cgroup_of(&details.id, details.cgroup_parent())?,
                id: details.id,
                binding: Binding::Unchanged,
            });
        }
    }
    Ok(existing)
}

fn unbinding(container: &Container) -> Replacement {
    let owner = container.owner().cloned();
    Replacement {
        old: container.clone(),
        new: Some(Container {
            binding: Binding::Nobody { owner },
            ..container.clone()
        }),
    }
}
