//! Calling the daemon, from the command and the hooks.

use std::collections::HashMap;
use std::time::Duration;

use serde::Serialize;
use serde::de::DeserializeOwned;
use zbus::{DynamicType, Type, Variant, fdo};

use super::wire::kind_named;
use super::{INTERNAL, NAME, OBJECT};
use crate::error::{Cannot, Error, Result};
use crate::host::systemd;
use crate::report::denials::{STORED, Summary};
use crate::report::status::Status;

pub type Options = HashMap<&'static str, Variant<'static>>;

/// Enough for a report with NVML hanging.
const QUICK: Duration = Duration::from_secs(15);
/// Enough for a slow controller or directory.
const SLOW: Duration = Duration::from_secs(300);

fn call<R: DeserializeOwned + Type>(
    interface: &str,
    method: &str,
    body: &(impl Serialize + DynamicType),
    limit: Duration,
) -> Result<R> {
    let reply = zbus::block_on(async {
        let call = async {
            systemd::bus()
                .build()
                .await?
                .call_method(Some(NAME), OBJECT, Some(interface), method, body)
                .await
        };
        let runtime = zruntime::SharedRuntime::current().cannot(|| "start the runtime")?;
        let late = || {
            Error::failed(format!(
                "the daemon did not answer in {} s",
                limit.as_secs()
            ))
            .fix("see `systemctl status gpu-gate`")
        };
        runtime
            .timeout(limit, call)
            .await
            .map_err(|_| late())?
            .map_err(explain)
    })?;
    reply
        .body()
        .deserialize()
        .cannot(|| "read the daemon's answer")
}

fn explain(error: zbus::Error) -> Error {
    if let zbus::Error::MethodError(name, Some(text), _) = &error
        && let Some(kind) = kind_named(name)
    {
        let (message, fix) = text
            .split_once("\n  ")
            .map_or((text.as_str(), None), |(message, fix)| (message, Some(fix)));
        return Error {
            kind,
            message: message.to_owned(),
            fix: fix.map(|fix| fix.replace("\n  ", "\n")),
        };
    }
    // zbus gives the bus's own errors a variant of their own.
    if let zbus::Error::FDO(standard) = &error {
        match **standard {
            fdo::Error::AccessDenied(_) => {
                return Error::new(crate::error::Kind::NotAuthorized, "only root may do this")
                    .fix("run it again with sudo");
            }
            fdo::Error::ServiceUnknown(_) | fdo::Error::NameHasNoOwner(_) => {
                let stopped = Error::failed("the daemon is not running")
                    .fix("start it with `sudo systemctl start gpu-gate`");
                return crate::gate::require_enabled().err().unwrap_or(stopped);
            }
            _ => {}
        }
    }
    Error::failed(format!("cannot reach the daemon: {error}"))
        .fix("see `systemctl status gpu-gate dbus`")
}

pub fn ping() -> Result<()> {
    call("org.freedesktop.DBus.Peer", "Ping", &(), QUICK)
}

pub fn grant(user: &str, gpus: &[String], length: Duration, options: &Options) -> Result<u64> {
    call(
        NAME,
        "Grant",
        &(user, gpus, length.as_secs(), options),
        SLOW,
    )
}

pub fn extend(id: u64, by: Duration) -> Result<()> {
    call(NAME, "Extend", &(id, by.as_secs()), SLOW)
}

/// `grace` is how long the daemon may wait for processes to end.
pub fn revoke(id: u64, options: &Options, grace: Duration) -> Result<()> {
    call(NAME, "Revoke", &(id, options), SLOW + grace)
}

pub fn reclaim(grace: Duration) -> Result<u64> {
    call(NAME, "Reclaim", &(Options::new(),), SLOW + grace)
}

fn report<T: DeserializeOwned>(method: &str, body: &(impl Serialize + DynamicType)) -> Result<T> {
    serde_json::from_str(&call::<String>(NAME, method, body, QUICK)?)
        .cannot(|| "read the daemon's answer")
}

/// From the daemon, which may open every GPU and see every process; or else as much as we can see.
pub fn status() -> Status {
    report("StatusJson", &()).unwrap_or_else(|_| Status::gather(&crate::gate::look(), false))
}

/// Has the daemon record the jobs that no hook has reported, if it is there to ask.
pub fn update_jobs() {
    let _ = call::<Vec<super::wire::Dictionary>>(NAME, "ListJobs", &(), QUICK);
}

/// From the daemon, or else as it last stored them.
pub fn denials(period: Duration) -> Result<Vec<Summary>> {
    report("DenialsJson", &period.as_secs())
        .or_else(|_| Ok(STORED.load()?.summaries(period, &crate::gate::look())))
}

pub fn reload() -> Result<Vec<String>> {
    call(INTERNAL, "Reload", &(), SLOW)
}

/// Gives the job that this process is in its rule, and returns its `CUDA_VISIBLE_DEVICES`.
pub fn claim() -> Result<String> {
    call(INTERNAL, "Claim", &(), SLOW)
}
