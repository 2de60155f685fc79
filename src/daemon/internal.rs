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
use crate::gate::{self, config_file, standing};
use crate::host::process::Process;
use crate::host::{journal::OrWarn, users};
use crate::report::advice::login_notice;
use crate::{scheduler, store};

pub struct Internal {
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
        // One who has hung up cannot be identified.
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
        Ok(unblock(move || greet(&user, terminal, &process)).await?)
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
        Ok(unblock(move || claim(&process)).await?)
    }

    /// Puts the config file in force, and returns warnings about it.
    async fn reload(
        &self,
        #[zbus(connection)] bus: &Connection,
        #[zbus(header)] header: Header<'_>,
    ) -> Result<Vec<String>, BusError> {
        let _call = self.authorizer.root(bus, &header).await?;
        let queue = self.queue.clone();
        let reload = move || {
            let world =
                standing::reload().map_err(|error| error.context("the running rules stay"))?;
            tracing::info!(event = "reload", "the config is reloaded");
            super::upkeep::drop_finished_jobs();
            queue.request();
            Ok::<_, Error>(
                config_file::unknown_names(&world)
                    .iter()
                    .map(Error::to_string)
                    .collect(),
            )
        };
        Ok(unblock(reload).await?)
    }
}

fn greet(user: &str, terminal: bool, process: &Process) -> Result<String> {
    standing::refresh_user(user).or_warn();
    if !terminal || store::PAUSED.is_set() {
        return Ok(String::new());
    }
    let caller = crate::policy::verdict::Opener {
        uid: users::require(user)?.uid,
        ..process.opener()
    };
    Ok(login_notice(&caller, &gate::look()))
}

fn claim(caller: &Process) -> Result<String> {
    let world = gate::surroundings();
    for scheduler in scheduler::all(&world.config) {
        if let Some(job) = scheduler.job_of(caller, &world)? {
            // A job that repeats the call must not keep others from the lock.
            if store::jobs::load(&job.key).as_ref() != Some(&job) {
                gate::jobs::start(&job)?;
            }
            return Ok(job.visible_devices(&world.inventory, gate::is_open_to_all(&world.config)));
        }
    }
    Err(Error::new(
        Kind::NotAuthorized,
        "the caller is in no job's slot",
    ))
}
