//! Calling the daemon, from the command and the hooks.

use std::collections::HashMap;
use std::time::Duration;

use serde::Serialize;
use serde::de::DeserializeOwned;
use zbus::{DynamicType, Type, Variant, fdo};

use super::wire::{Dictionary, error_from_bus};
use super::{INTERNAL, NAME, OBJECT};
use crate::error::{Cannot, Error, Kind, Result};
use crate::host::systemd;
use crate::policy::borrow;
use crate::policy::lending::Extension;
use crate::policy::processes::not_set_up;
use crate::report::borrowing::Progress;
use crate::report::denials::Summary;
use crate::report::drains::DrainOutcome;
use crate::report::outcome::{CleanupOutcome, GrantOutcome};
use crate::report::status::Status;
use crate::store::Store;

pub type Options = HashMap<&'static str, Variant<'static>>;

const PING_TIMEOUT: Duration = Duration::from_secs(10);
/// Enough for a report with NVML hanging.
const REPORT_TIMEOUT: Duration = Duration::from_secs(15);
/// Enough for a slow controller or directory.
const CHANGE_TIMEOUT: Duration = Duration::from_secs(300);

fn call<R: DeserializeOwned + Type>(
    interface: &str,
    method: &str,
    body: &(impl Serialize + DynamicType),
    timeout: Duration,
) -> Result<R> {
    let reply = zbus::block_on(async {
        let call = async {
            let bus = systemd::bus().build().await?;
            bus.call_method(Some(NAME), OBJECT, Some(interface), method, body)
                .await
        };
        let runtime = zruntime::SharedRuntime::current().cannot(|| "start the runtime")?;
        match runtime.timeout(timeout, call).await {
            Ok(reply) => reply.map_err(explain),
            Err(_) => {
                let message = format!("the daemon did not answer in {} s", timeout.as_secs());
                Err(Error::failed(message).fix("see `systemctl status gpu-gate`"))
            }
        }
    })?;
    reply
        .body()
        .deserialize()
        .cannot(|| "read the daemon's answer")
}

fn call_for_json<T: DeserializeOwned>(
    method: &str,
    body: &(impl Serialize + DynamicType),
    timeout: Duration,
) -> Result<T> {
    let json: String = call(NAME, method, body, timeout)?;
    serde_json::from_str(&json).cannot(|| "read the daemon's answer")
}

fn explain(error: zbus::Error) -> Error {
    if let zbus::Error::MethodError(name, Some(text), _) = &error
        && let Some(ours) = error_from_bus(name, text)
    {
        return ours;
    }
    // zbus gives the bus's own errors a variant of their own.
    if let zbus::Error::FDO(standard) = &error {
        match **standard {
            fdo::Error::AccessDenied(_) => {
                return Error::new(Kind::NotAuthorized, "only root may do this")
                    .fix("run it again with sudo");
            }
            fdo::Error::ServiceUnknown(_) | fdo::Error::NameHasNoOwner(_) => {
                if Store::of_host().and_then(|store| store.is_set_up()) == Ok(false) {
                    return not_set_up();
                }
                return Error::failed("the daemon is not running")
                    .fix("start it with `sudo systemctl start gpu-gate`");
            }
            _ => {}
        }
    }
    Error::failed(format!("cannot reach the daemon: {error}"))
        .fix("see `systemctl status gpu-gate dbus`")
}

pub fn ping() -> Result<()> {
    call("org.freedesktop.DBus.Peer", "Ping", &(), PING_TIMEOUT)
}

pub fn grant(
    user: &str,
    gpus: &[String],
    length: Duration,
    options: &Options,
) -> Result<GrantOutcome> {
    call_for_json(
        "GrantJson",
        &(user, gpus, length.as_secs(), options),
        CHANGE_TIMEOUT,
    )
}

pub fn extend(id: u64, extension: Extension) -> Result<GrantOutcome> {
    let (length, from_now) = match extension {
        Extension::By(length) => (length, false),
        Extension::To(length) => (length, true),
    };
    let options = Options::from([("from_now", from_now.into())]);
    call_for_json(
        "ExtendJson",
        &(id, length.as_secs(), options),
        CHANGE_TIMEOUT,
    )
}

/// `grace` is how long the daemon may wait for processes to end.
pub fn revoke(options: &Options, grace: Duration) -> Result<CleanupOutcome> {
    call_for_json("RevokeJson", &(options,), CHANGE_TIMEOUT + grace)
}

pub fn reclaim(grace: Duration) -> Result<CleanupOutcome> {
    call_for_json("ReclaimJson", &(Options::new(),), CHANGE_TIMEOUT + grace)
}

pub fn drain(gpus: &str, reason: &str) -> Result<DrainOutcome> {
    let options = Options::from([("reason", reason.to_owned().into())]);
    call_for_json("Drain", &(vec![gpus], options), CHANGE_TIMEOUT)
}

pub fn undrain(gpus: &str) -> Result<DrainOutcome> {
    call_for_json("Undrain", &(vec![gpus],), CHANGE_TIMEOUT)
}

pub fn ask_for_gpus(
    kind: borrow::Kind,
    gpus: &[String],
    length: Option<Duration>,
    options: &Options,
) -> Result<Progress> {
    let method = match kind {
        borrow::Kind::Borrow => "Borrow",
        borrow::Kind::Run => "Run",
    };
    let seconds = length.map_or(0, |length| length.as_secs());
    call_for_json(method, &(gpus, seconds, options), CHANGE_TIMEOUT)
}

pub fn withdraw(ticket: u64) -> Result<()> {
    call(NAME, "Withdraw", &ticket, REPORT_TIMEOUT)
}

pub fn release(ids: &[u64], grace: Duration) -> Result<CleanupOutcome> {
    call_for_json("Release", &(ids,), CHANGE_TIMEOUT + grace)
}

pub fn status() -> Result<Status> {
    call_for_json("StatusJson", &(), REPORT_TIMEOUT)
}

/// Has the daemon record the jobs that no hook has reported, if it is there to ask.
pub fn update_jobs() {
    let _ = call::<Vec<Dictionary>>(NAME, "ListJobs", &(), REPORT_TIMEOUT);
}

pub fn denials(period: Duration) -> Result<Vec<Summary>> {
    call_for_json("DenialsJson", &period.as_secs(), REPORT_TIMEOUT)
}

pub fn reload() -> Result<Vec<String>> {
    call(INTERNAL, "Reload", &(), CHANGE_TIMEOUT)
}

pub enum Claim {
    /// The job has its rule, and this is its `CUDA_VISIBLE_DEVICES`.
    Granted(String),
    NotInASlot,
}

/// Gives the job that this process is in its rule.
pub fn claim() -> Result<Claim> {
    match call(INTERNAL, "Claim", &(), CHANGE_TIMEOUT) {
        Ok(visible) => Ok(Claim::Granted(visible)),
        Err(error) if error.kind == Kind::NotAuthorized => Ok(Claim::NotInASlot),
        Err(error) => Err(error),
    }
}
