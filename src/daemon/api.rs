//! `org.gpugate.Gate1`, as `systemd/org.gpugate.Gate1.xml` describes it.

use std::sync::Arc;
use std::time::Duration;

use zbus::message::Header;
use zbus::object_server::SignalEmitter;
use zbus::{Connection, interface};
use zruntime::unblock;

use super::authorizer::{Authorizer, Call};
use super::borrowers::{self, Borrower};
use super::changes::{Admin, GRANT_OPTIONS};
use super::denials::Log;
use super::history;
use super::lender::Lender;
use super::queue::Reviewer;
use super::reports::{Reports, Request};
use crate::bus::wire::{BusError, Dictionary, Options, dictionaries};
use crate::error::{Cannot, Result};
use crate::gate::{Gate, Granted};
use crate::host::users;
use crate::policy::borrow::Kind;
use crate::policy::decision::WhichGrants;
use crate::policy::lending::Extension;
use crate::report::borrowing::WaiterView;
use crate::report::outcome::{CleanupOutcome, GrantOutcome};
use crate::report::{GrantView, JobView};

pub struct GateInterface {
    pub gate: &'static Gate,
    pub authorizer: Arc<Authorizer>,
    pub denials: Arc<Log>,
    pub lender: Arc<Lender>,
    pub queue: Arc<Reviewer>,
    pub reports: Arc<Reports>,
}

impl GateInterface {
    /// Anyone may ask for a report.
    async fn report<T: Send + 'static>(
        &self,
        bus: &Connection,
        header: &Header<'_>,
        make: impl FnOnce(&Reports, Request) -> Result<T> + Send + 'static,
    ) -> Result<T, BusError> {
        let call = self.authorizer.anyone(bus, header).await?;
        Ok(self.reports.make(call.uid, make).await?)
    }

    /// Only an admin may ask for a change.
    async fn change<T: Send + 'static>(
        &self,
        bus: &Connection,
        header: &Header<'_>,
        change: impl FnOnce(Admin) -> Result<T> + Send + 'static,
    ) -> Result<T, BusError> {
        let call = self.authorizer.admin(bus, header).await?;
        let person = call.person();
        let gate = self.gate;
        let queue = self.queue.clone();
        let changed = unblock(move || {
            change(Admin {
                gate,
                queue: &queue,
                account: users::by_uid(person),
            })
        });
        Ok(changed.await?)
    }

    /// An admin may extend any grant, and anyone else what they have borrowed.
    async fn extend_for_caller(
        &self,
        id: u64,
        extension: Extension,
        bus: &Connection,
        header: &Header<'_>,
    ) -> Result<Granted> {
        let gate = self.gate;
        let refusal = match self.authorizer.admin(bus, header).await {
            Ok(call) => {
                let person = call.person();
                return unblock(move || gate.extend(id, extension, users::by_uid(person))).await;
            }
            Err(refusal) => refusal,
        };
        let (Extension::By(length) | Extension::To(length)) = extension;
        let details = [
            ("kind", "extend".to_owned()),
            ("seconds", length.as_secs().to_string()),
        ];
        let call = self.authorizer.borrower(bus, header, &details).await?;
        let uid = call.uid;
        unblock(move || {
            if gate.world()?.config.borrow.is_empty() {
                return Err(refusal);
            }
            gate.extend_own(id, extension, users::by_uid(uid))
        })
        .await
    }

    async fn request_gpus(
        &self,
        request: Result<borrowers::Request>,
        bus: &Connection,
        header: &Header<'_>,
    ) -> Result<String, BusError> {
        let request = request?;
        let call = self
            .authorizer
            .borrower(bus, header, &request.details())
            .await?;
        let borrower = self.borrower(&call);
        let bus = bus.clone();
        Ok(unblock(move || json(&borrower.ask(request, &bus)?)).await?)
    }

    fn borrower(&self, call: &Call) -> Borrower {
        Borrower {
            gate: self.gate,
            lender: self.lender.clone(),
            uid: call.uid,
            pid: call.pid,
        }
    }
}

fn json(value: &impl serde::Serialize) -> Result<String> {
    serde_json::to_string(value).cannot(|| "encode the answer")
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
        self.change(bus, &header, move |admin| {
            let options = Options::new(options, &GRANT_OPTIONS)?;
            Ok(admin.grant(&user, &gpus, seconds, &options)?.grant.id)
        })
        .await
    }

    async fn revoke(
        &self,
        id: u64,
        options: Dictionary,
        #[zbus(connection)] bus: &Connection,
        #[zbus(header)] header: Header<'_>,
    ) -> Result<(), BusError> {
        self.change(bus, &header, move |admin| {
            let options = Options::new(options, &["reason", "reclaim"])?;
            let report = admin.revoke(WhichGrants::Ids([id].into()), &options)?;
            match report.failure {
                Some(failure) => Err(failure),
                None => Ok(()),
            }
        })
        .await
    }

    async fn extend(
        &self,
        id: u64,
        seconds: u64,
        #[zbus(connection)] bus: &Connection,
        #[zbus(header)] header: Header<'_>,
    ) -> Result<(), BusError> {
        let extension = Extension::By(Duration::from_secs(seconds));
        self.extend_for_caller(id, extension, bus, &header).await?;
        Ok(())
    }

    #[zbus(out_args("signalled"))]
    async fn reclaim(
        &self,
        options: Dictionary,
        #[zbus(connection)] bus: &Connection,
        #[zbus(header)] header: Header<'_>,
    ) -> Result<u64, BusError> {
        self.change(bus, &header, move |admin| {
            Options::new(options, &[])?;
            let report = admin.gate.reclaim(admin.account)?;
            match report.failure {
                Some(failure) => Err(failure),
                None => Ok(report.signalled.len() as u64),
            }
        })
        .await
    }

    #[zbus(out_args("json"))]
    async fn grant_json(
        &self,
        user: String,
        gpus: Vec<String>,
        seconds: u64,
        options: Dictionary,
        #[zbus(connection)] bus: &Connection,
        #[zbus(header)] header: Header<'_>,
    ) -> Result<String, BusError> {
        self.change(bus, &header, move |admin| {
            let options = Options::new(options, &GRANT_OPTIONS)?;
            let granted = admin.grant(&user, &gpus, seconds, &options)?;
            json(&GrantOutcome::of_grant(&granted, admin.gate))
        })
        .await
    }

    #[zbus(out_args("json"))]
    async fn revoke_json(
        &self,
        options: Dictionary,
        #[zbus(connection)] bus: &Connection,
        #[zbus(header)] header: Header<'_>,
    ) -> Result<String, BusError> {
        self.change(bus, &header, move |admin| {
            let options = Options::new(options, &["id", "ids", "user", "reason", "reclaim"])?;
            json(&CleanupOutcome::of(
                &admin.revoke_as_told(&options)?,
                admin.gate,
            ))
        })
        .await
    }

    #[zbus(out_args("json"))]
    async fn extend_json(
        &self,
        id: u64,
        seconds: u64,
        options: Dictionary,
        #[zbus(connection)] bus: &Connection,
        #[zbus(header)] header: Header<'_>,
    ) -> Result<String, BusError> {
        let length = Duration::from_secs(seconds);
        let extension = if Options::new(options, &["from_now"])?.flag("from_now")? {
            Extension::To(length)
        } else {
            Extension::By(length)
        };
        let granted = self.extend_for_caller(id, extension, bus, &header).await?;
        Ok(json(&GrantOutcome::of_extension(&granted))?)
    }

    #[zbus(out_args("json"))]
    async fn reclaim_json(
        &self,
        options: Dictionary,
        #[zbus(connection)] bus: &Connection,
        #[zbus(header)] header: Header<'_>,
    ) -> Result<String, BusError> {
        self.change(bus, &header, move |admin| {
            Options::new(options, &[])?;
            json(&CleanupOutcome::of(
                &admin.gate.reclaim(admin.account)?,
                admin.gate,
            ))
        })
        .await
    }

    #[zbus(out_args("json"))]
    async fn borrow(
        &self,
        gpus: Vec<String>,
        seconds: u64,
        options: Dictionary,
        #[zbus(connection)] bus: &Connection,
        #[zbus(header)] header: Header<'_>,
    ) -> Result<String, BusError> {
        let request = borrowers::Request::new(Kind::Borrow, &gpus, seconds, options);
        self.request_gpus(request, bus, &header).await
    }

    #[zbus(out_args("json"))]
    async fn run(
        &self,
        gpus: Vec<String>,
        seconds: u64,
        options: Dictionary,
        #[zbus(connection)] bus: &Connection,
        #[zbus(header)] header: Header<'_>,
    ) -> Result<String, BusError> {
        let request = borrowers::Request::new(Kind::Run, &gpus, seconds, options);
        self.request_gpus(request, bus, &header).await
    }

    async fn withdraw(
        &self,
        ticket: u64,
        #[zbus(connection)] bus: &Connection,
        #[zbus(header)] header: Header<'_>,
    ) -> Result<(), BusError> {
        let call = self.authorizer.anyone(bus, &header).await?;
        let borrower = self.borrower(&call);
        let bus = bus.clone();
        Ok(unblock(move || borrower.withdraw(ticket, &bus)).await?)
    }

    #[zbus(out_args("json"))]
    async fn release(
        &self,
        ids: Vec<u64>,
        #[zbus(connection)] bus: &Connection,
        #[zbus(header)] header: Header<'_>,
    ) -> Result<String, BusError> {
        let call = self.authorizer.anyone(bus, &header).await?;
        let borrower = self.borrower(&call);
        let outcome = unblock(move || borrower.release(ids)).await?;
        if !outcome.notes.is_empty() {
            // A job may be left that could not be cancelled just now.
            self.queue.request();
        }
        Ok(json(&outcome)?)
    }

    #[zbus(out_args("waiters"))]
    async fn list_waiters(
        &self,
        #[zbus(connection)] bus: &Connection,
        #[zbus(header)] header: Header<'_>,
    ) -> Result<Vec<Dictionary>, BusError> {
        let gate = self.gate;
        self.report(bus, &header, |_, _| {
            dictionaries(&WaiterView::all(&gate.world()?))
        })
        .await
    }

    #[zbus(out_args("grants"))]
    async fn list_grants(
        &self,
        #[zbus(connection)] bus: &Connection,
        #[zbus(header)] header: Header<'_>,
    ) -> Result<Vec<Dictionary>, BusError> {
        let gate = self.gate;
        self.report(bus, &header, |_, _| {
            dictionaries(&GrantView::all(&gate.world()?))
        })
        .await
    }

    #[zbus(out_args("jobs"))]
    async fn list_jobs(
        &self,
        #[zbus(connection)] bus: &Connection,
        #[zbus(header)] header: Header<'_>,
    ) -> Result<Vec<Dictionary>, BusError> {
        self.report(bus, &header, |reports, request| {
            let (world, _) = reports.world_with_jobs(request)?;
            dictionaries(&JobView::all(&world))
        })
        .await
    }

    #[zbus(out_args("gpus"))]
    async fn list_gpus(
        &self,
        #[zbus(connection)] bus: &Connection,
        #[zbus(header)] header: Header<'_>,
    ) -> Result<Vec<Dictionary>, BusError> {
        self.report(bus, &header, |reports, request| {
            dictionaries(&reports.status(request)?.gpus)
        })
        .await
    }

    #[zbus(out_args("json"))]
    async fn status_json(
        &self,
        #[zbus(connection)] bus: &Connection,
        #[zbus(header)] header: Header<'_>,
    ) -> Result<String, BusError> {
        self.report(bus, &header, |reports, request| {
            json(&*reports.status(request)?)
        })
        .await
    }

    #[zbus(out_args("json"))]
    async fn denials_json(
        &self,
        seconds: u64,
        #[zbus(connection)] bus: &Connection,
        #[zbus(header)] header: Header<'_>,
    ) -> Result<String, BusError> {
        let gate = self.gate;
        let denials = self.denials.clone();
        self.report(bus, &header, move |_, _| {
            json(
                &denials
                    .current()
                    .summaries(Duration::from_secs(seconds), &gate.world()?),
            )
        })
        .await
    }

    #[zbus(out_args("json"))]
    async fn history_json(
        &self,
        options: Dictionary,
        #[zbus(connection)] bus: &Connection,
        #[zbus(header)] header: Header<'_>,
    ) -> Result<String, BusError> {
        let _call = self.authorizer.anyone(bus, &header).await?;
        let make = |gate: &Gate| json(&history::history(gate, options)?);
        Ok(self.reports.make_from_log(make).await?)
    }

    #[zbus(out_args("json"))]
    async fn usage_json(
        &self,
        options: Dictionary,
        #[zbus(connection)] bus: &Connection,
        #[zbus(header)] header: Header<'_>,
    ) -> Result<String, BusError> {
        let _call = self.authorizer.anyone(bus, &header).await?;
        let make = |gate: &Gate| json(&history::usage(gate, options)?);
        Ok(self.reports.make_from_log(make).await?)
    }

    #[zbus(out_args("json"))]
    async fn drain(
        &self,
        gpus: Vec<String>,
        options: Dictionary,
        #[zbus(connection)] bus: &Connection,
        #[zbus(header)] header: Header<'_>,
    ) -> Result<String, BusError> {
        self.change(bus, &header, move |admin| {
            json(&admin.drain(&gpus, &Options::new(options, &["reason"])?)?)
        })
        .await
    }

    #[zbus(out_args("json"))]
    async fn undrain(
        &self,
        gpus: Vec<String>,
        #[zbus(connection)] bus: &Connection,
        #[zbus(header)] header: Header<'_>,
    ) -> Result<String, BusError> {
        self.change(bus, &header, move |admin| json(&admin.undrain(&gpus)?))
            .await
    }

    #[zbus(signal)]
    pub async fn grants_changed(emitter: &SignalEmitter<'_>) -> zbus::Result<()>;

    #[zbus(signal)]
    pub async fn jobs_changed(emitter: &SignalEmitter<'_>) -> zbus::Result<()>;

    #[zbus(signal)]
    pub async fn waiters_changed(emitter: &SignalEmitter<'_>) -> zbus::Result<()>;
}
