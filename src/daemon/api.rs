//! `org.gpugate.Gate1`, as `systemd/org.gpugate.Gate1.xml` describes it.

use std::sync::Arc;
use std::time::Duration;

use zbus::message::Header;
use zbus::object_server::SignalEmitter;
use zbus::{Connection, interface};
use zruntime::unblock;

use super::authorizer::Authorizer;
use super::denials::Log;
use super::queue::{Asker, Reviewer};
use crate::bus::wire::{BusError, Dictionary, Options, dictionaries};
use crate::error::{Cannot, Error, Result};
use crate::gate::{self, grants, holders};
use crate::host::{self, journal::OrWarn, users};
use crate::policy::lending::{Request, Wanted};
use crate::policy::select::GpuList;
use crate::policy::world::World;
use crate::report::status::Status;
use crate::report::{GrantView, JobView};

pub struct GateInterface {
    pub authorizer: Arc<Authorizer>,
    pub denials: Arc<Log>,
    pub queue: Arc<Reviewer>,
}

impl GateInterface {
    /// Anyone may ask for these.
    async fn report<T: Send + 'static>(
        &self,
        bus: &Connection,
        header: &Header<'_>,
        make: impl FnOnce() -> Result<T> + Send + 'static,
    ) -> Result<T, BusError> {
        let _call = self.authorizer.anyone(bus, header).await?;
        let _turn = self.authorizer.reporting.lock().await;
        Ok(unblock(make).await?)
    }

    /// For a report that shows jobs. `make` gets a note if some may be missing.
    async fn report_on_jobs<T: Send + 'static>(
        &self,
        bus: &Connection,
        header: &Header<'_>,
        make: impl FnOnce(Option<String>) -> Result<T> + Send + 'static,
    ) -> Result<T, BusError> {
        let call = self.authorizer.anyone(bus, header).await?;
        let (asker, asked) = (
            if call.uid == 0 {
                Asker::RootsReport
            } else {
                Asker::UsersReport
            },
            host::since_boot(),
        );
        let queue = self.queue.clone();
        let _turn = self.authorizer.reporting.lock().await;
        Ok(unblock(move || make(queue.catch_up(asker, asked))).await?)
    }
}

/// The world, after any change of the driver or of MIG has reached the kernel.
fn current() -> World {
    let before = gate::look();
    crate::gpu::nvml::learn_names(&before.inventory);
    gate::reconcile_if_free()
        .or_warn()
        .flatten()
        .unwrap_or(before)
}

fn json(value: &impl serde::Serialize) -> Result<String> {
    serde_json::to_string(value).cannot(|| "encode the report")
}

fn grant(user: &str, gpus: &[String], seconds: u64, options: &Options, by: u32) -> Result<u64> {
    let count = options.count("count")?;
    let wanted = match count {
        Some(_) if !gpus.is_empty() => {
            return Err(Error::invalid("give either a list of GPUs or a count"));
        }
        Some(count) => Wanted::AnyFree(count),
        None => Wanted::These(GpuList::parse(&gpus.join(","))?),
    };
    let request = Request {
        user: users::require(user)?,
        wanted,
        length: Duration::from_secs(seconds),
        by: users::by_uid(by),
        reason: options.text("reason")?,
        force: options.flag("force")?,
    };
    let made = match (options.flag("reserve")?, count) {
        (false, _) => grants::make(&request),
        (true, Some(count)) => grants::reserve(request, count),
        (true, None) => Err(
            Error::invalid("the scheduler picks the GPUs that it reserves")
                .fix("give a count instead of a list"),
        ),
    };
    made.map(|grant| grant.id)
}

#[interface(name = "org.gpugate.Gate1")]
impl GateInterface {
    #[zbus(out_args("id"))]
    async fn grant(
        &self,
        user: String,
        gpus: Vec<String>,
        seconds: u64,
        options: Dictionary,
        #[zbus(connection)] bus: &Connection,
        #[zbus(header)] header: Header<'_>,
    ) -> Result<u64, BusError> {
        let call = self.authorizer.admin(bus, &header).await?;
        let (options, by) = (
            Options::new(options, &["reason", "force", "count", "reserve"])?,
            call.person(),
        );
        let queue = self.queue.clone();
        let grant = move || {
            // If the queue does not answer, the grant goes ahead: a job wins over it anyway.
            queue.catch_up(Asker::Grant, host::since_boot());
            let made = grant(&user, &gpus, seconds, &options, by);
            if made.is_err() && options.flag("reserve") == Ok(true) {
                queue.request();
            }
            made
        };
        Ok(unblock(grant).await?)
    }

    async fn revoke(
        &self,
        id: u64,
        options: Dictionary,
        #[zbus(connection)] bus: &Connection,
        #[zbus(header)] header: Header<'_>,
    ) -> Result<(), BusError> {
        let call = self.authorizer.admin(bus, &header).await?;
        let (options, by) = (
            Options::new(options, &["reason", "reclaim"])?,
            call.person(),
        );
        let (reason, reclaim) = (options.text("reason")?, options.flag("reclaim")?);
        let revoked =
            unblock(move || grants::revoke(id, &users::by_uid(by), &reason, reclaim)).await;
        // Its placeholder is cancelled by now, unless the queue did not answer.
        self.queue.request();
        Ok(revoked?)
    }

    async fn extend(
        &self,
        id: u64,
        seconds: u64,
        #[zbus(connection)] bus: &Connection,
        #[zbus(header)] header: Header<'_>,
    ) -> Result<(), BusError> {
        let call = self.authorizer.admin(bus, &header).await?;
        let by = call.person();
        Ok(unblock(move || {
            grants::extend(id, Duration::from_secs(seconds), &users::by_uid(by)).map(drop)
        })
        .await?)
    }

    #[zbus(out_args("signalled"))]
    async fn reclaim(
        &self,
        options: Dictionary,
        #[zbus(connection)] bus: &Connection,
        #[zbus(header)] header: Header<'_>,
    ) -> Result<u64, BusError> {
        let call = self.authorizer.admin(bus, &header).await?;
        Options::new(options, &[])?;
        let by = call.person();
        Ok(unblock(move || holders::reclaim_all(&users::by_uid(by))).await? as u64)
    }

    #[zbus(out_args("grants"))]
    async fn list_grants(
        &self,
        #[zbus(connection)] bus: &Connection,
        #[zbus(header)] header: Header<'_>,
    ) -> Result<Vec<Dictionary>, BusError> {
        self.report(bus, &header, || {
            dictionaries(&GrantView::all(&gate::look()))
        })
        .await
    }

    #[zbus(out_args("jobs"))]
    async fn list_jobs(
        &self,
        #[zbus(connection)] bus: &Connection,
        #[zbus(header)] header: Header<'_>,
    ) -> Result<Vec<Dictionary>, BusError> {
        self.report_on_jobs(bus, &header, |_| dictionaries(&JobView::all(&gate::look())))
            .await
    }

    #[zbus(out_args("gpus"))]
    async fn list_gpus(
        &self,
        #[zbus(connection)] bus: &Connection,
        #[zbus(header)] header: Header<'_>,
    ) -> Result<Vec<Dictionary>, BusError> {
        self.report_on_jobs(bus, &header, |_| {
            dictionaries(&Status::gather(&current(), true).gpus)
        })
        .await
    }

    #[zbus(out_args("json"))]
    async fn status_json(
        &self,
        #[zbus(connection)] bus: &Connection,
        #[zbus(header)] header: Header<'_>,
    ) -> Result<String, BusError> {
        let status = |doubt| {
            let mut status = Status::gather(&current(), true);
            status.notes.extend(doubt);
            json(&status)
        };
        self.report_on_jobs(bus, &header, status).await
    }

    #[zbus(out_args("json"))]
    async fn denials_json(
        &self,
        seconds: u64,
        #[zbus(connection)] bus: &Connection,
        #[zbus(header)] header: Header<'_>,
    ) -> Result<String, BusError> {
        let denials = self.denials.clone();
        self.report(bus, &header, move || {
            json(
                &denials
                    .current()
                    .summaries(Duration::from_secs(seconds), &gate::look()),
            )
        })
        .await
    }

    #[zbus(signal)]
    pub async fn grants_changed(emitter: &SignalEmitter<'_>) -> zbus::Result<()>;

    #[zbus(signal)]
    pub async fn jobs_changed(emitter: &SignalEmitter<'_>) -> zbus::Result<()>;
}
