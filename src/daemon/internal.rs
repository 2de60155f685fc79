//! Calls from our own module, units and hooks. This interface may change in any release.

use std::sync::Arc;

use zbus::message::Header;
use zbus::{Connection, interface};
use zruntime::unblock;

use super::authorizer::Authorizer;
use super::queue::Reviewer;
use super::unplaced_logins::{self, Sweeper};
use crate::bus::wire::BusError;
use crate::error::{Error, Kind, Result};
use crate::gate::Gate;
use crate::host::process::Process;
use crate::host::{journal::OrWarn, users};
use crate::policy::verdict::Opener;
use crate::policy::world::Switch;
use crate::report::advice::login_notice;
use crate::{hooks, scheduler};

pub struct Internal {
    pub gate: &'static Gate,
    pub authorizer: Arc<Authorizer>,
    pub sweeper: Sweeper,
    pub queue: Arc<Reviewer>,
}

#[interface(name = "org.gpugate.Gate1.Internal")]
impl Internal {
    /// A session is opening in the calling process. Returns the notice for its terminal.
    async fn login(
        &self,
        user: String,
        terminal: bool,
        #[zbus(connection)] bus: &Connection,
        #[zbus(header)] header: Header<'_>,
    ) -> Result<String, BusError> {
        let caller = async {
            let call = self.authorizer.root(bus, &header).await?;
            Process::read(call.pid)
        };
        // A caller that has hung up cannot be identified, so the sweeper looks for its login.
        let mut process = caller.await.inspect_err(|_| self.sweeper.request(bus))?;
        if unplaced_logins::is_unplaced(&process) {
            let name = user.clone();
            let account = unblock(move || users::require(&name)).await?;
            unplaced_logins::place(bus, &account, std::slice::from_ref(&process))
                .await
                .or_warn();
            self.sweeper.request(bus);
            process = Process::read(process.id.pid)?;
        }
        let gate = self.gate;
        Ok(unblock(move || greet(gate, &user, terminal, &process)).await?)
    }

    /// Gives the calling job its rule, and returns its `CUDA_VISIBLE_DEVICES`. The call carries
    /// no data, since the caller is the job's owner. It is refused to a process in no such job.
    async fn claim(
        &self,
        #[zbus(connection)] bus: &Connection,
        #[zbus(header)] header: Header<'_>,
    ) -> Result<String, BusError> {
        let call = self.authorizer.anyone(bus, &header).await?;
        let process = Process::read(call.pid)?;
        let gate = self.gate;
        Ok(unblock(move || claim(gate, &process)).await?)
    }

    /// Puts the config file in force, and returns warnings about it.
    async fn reload(
        &self,
        #[zbus(connection)] bus: &Connection,
        #[zbus(header)] header: Header<'_>,
    ) -> Result<Vec<String>, BusError> {
        let _call = self.authorizer.root(bus, &header).await?;
        let gate = self.gate;
        let warnings = unblock(move || reload(gate)).await?;
        self.queue.request();
        Ok(warnings)
    }
}

fn reload(gate: &Gate) -> Result<Vec<String>> {
    let world = gate
        .reload()
        .map_err(|error| error.context("the running rules stay"))?;
    gate.drop_finished_jobs().or_warn();
    Ok(gate
        .unknown_names(&world)
        .iter()
        .map(Error::to_string)
        .collect())
}

fn greet(gate: &Gate, name: &str, terminal: bool, process: &Process) -> Result<String> {
    let known = gate.note_login(name).or_warn().flatten();
    if !terminal {
        return Ok(String::new());
    }
    let user = match known {
        Some(user) => user,
        None => users::require(name)?,
    };
    let world = gate.world_of_login(&user, &process.cgroup)?;
    if world.switch != Switch::On {
        return Ok(String::new());
    }
    Ok(login_notice(
        &Opener {
            uid: user.uid,
            ..process.opener()
        },
        &world,
    ))
}

fn claim(gate: &'static Gate, caller: &Process) -> Result<String> {
    let world = gate.world_for_hooks()?;
    for scheduler in scheduler::all(&world.config) {
        let Some(job) = scheduler.job_of(caller, &world)? else {
            continue;
        };
        // A job that repeats the call must not keep others from the lock.
        if gate.store.job(&job.key)?.as_ref() != Some(&job) {
            let started = gate.start_job(&|_| Ok(job.clone()));
            // A job with no GPU loses nothing by having no rule.
            if job.gpus.is_empty() {
                started.or_warn();
            } else {
                hooks::empty_gpus_for(gate, &started?);
            }
        }
        return Ok(job.visible_devices(&world.inventory, world.is_open_to_all()));
    }
    Err(Error::new(
        Kind::NotAuthorized,
        "the caller is in no job's slot",
    ))
}
