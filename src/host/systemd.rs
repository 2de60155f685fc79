//! The service manager and its bus.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::Duration;

use rustix::time::{ClockId, clock_gettime};
use zbus::{Connection, Variant};

use super::command::Program;
use super::process::Process;
use crate::error::{Cannot, Error, Result};
use crate::policy::cgroup::unit_of;

/// The address is fixed, because `DBUS_SYSTEM_BUS_ADDRESS` may come from a user.
const SYSTEM_BUS: &str = "unix:path=/run/dbus/system_bus_socket";
const NAME: &str = "org.freedesktop.systemd1";
const OBJECT: &str = "/org/freedesktop/systemd1";
const MANAGER: &str = "org.freedesktop.systemd1.Manager";
const JOIN_TIMEOUT: Duration = Duration::from_secs(10);
const MOVE_TIMEOUT: Duration = Duration::from_secs(20);

pub fn bus() -> zbus::connection::Builder<'static> {
    zbus::connection::Builder::address(SYSTEM_BUS)
}

pub fn systemctl(args: &[&str]) -> Result<String> {
    Program::new("systemctl").args(args).run()
}

/// A property of a unit, or with no unit, of systemd itself.
pub fn property(name: &str, unit: Option<&str>) -> Result<String> {
    let mut arguments = vec!["show", "--value", "--property", name];
    arguments.extend(unit);
    systemctl(&arguments).map(|value| value.trim().to_owned())
}

pub fn is_active(unit: &str) -> bool {
    systemctl(&["is-active", "--quiet", unit]).is_ok()
}

/// Has systemd run a command after `delay`, and again until it succeeds.
pub fn run_later(delay: Duration, description: &str, command: &[&str]) -> Result<()> {
    // A time that is counted from the timer's start would begin again when systemd is reloaded.
    let now: Duration = clock_gettime(ClockId::Monotonic)
        .try_into()
        .unwrap_or_default();
    let seconds = now.saturating_add(delay).as_secs() + 1;
    Program::new("systemd-run")
        .args([
            "--quiet",
            "--collect",
            &format!("--description={description}"),
            &format!("--on-boot={seconds}s"),
            "--timer-property=AccuracySec=1s",
            "--timer-property=RemainAfterElapse=no",
            "--property=Restart=on-failure",
            "--property=RestartSec=10s",
            // The program has been removed, or replaced by one without this command.
            "--property=RestartPreventExitStatus=2 203",
            "--",
        ])
        .args(command)
        .run()
        .map(drop)
}

/// Whether this process's root directory is that of a running systemd, and not an image.
pub fn has_booted_this_root() -> bool {
    let identity = |path| fs::metadata(path).ok().map(|file| (file.dev(), file.ino()));
    Path::new("/run/systemd/system").is_dir() && identity("/proc/1/root") == identity("/")
}

/// Moves processes into a new scope, and returns once the first is there.
pub async fn start_scope(
    bus: &Connection,
    scope: &str,
    slice: &str,
    description: &str,
    pids: &[u32],
) -> Result<()> {
    start(bus, scope, scope_properties(slice, description, pids))
        .await
        .cannot(|| format!("start {scope}"))?;
    wait_for_move(scope, pids[0]).await
}

/// As [`start_scope`], for one process. After `time`, systemd sends everything in the scope SIGTERM,
/// and after `grace` more, SIGKILL.
pub async fn start_timed_scope(
    bus: &Connection,
    scope: &str,
    slice: &str,
    pid: u32,
    [time, grace]: [Duration; 2],
) -> Result<()> {
    // To systemd, 0 means no limit.
    let microseconds = |time: Duration| u64::try_from(time.as_micros().max(1)).unwrap_or(u64::MAX);
    let properties = || {
        let mut properties = scope_properties(slice, "gpu-gate run", &[pid]);
        properties.push(("RuntimeMaxUSec", microseconds(time).into()));
        properties.push(("TimeoutStopUSec", microseconds(grace).into()));
        properties
    };
    // As in a login, one process that runs out of memory must not end the others. Scopes have had
    // this setting, and the need for it, since systemd 253.
    let mut with_policy = properties();
    with_policy.push(("OOMPolicy", "continue".into()));
    if start(bus, scope, with_policy).await.is_err() {
        start(bus, scope, properties())
            .await
            .cannot(|| format!("start {scope}"))?;
    }
    wait_for_move(scope, pid).await
}

/// Does not wait for the unit to stop.
pub async fn stop(bus: &Connection, unit: &str) -> Result<()> {
    let stopped = bus
        .call_method(
            Some(NAME),
            OBJECT,
            Some(MANAGER),
            "StopUnit",
            &(unit, "replace"),
        )
        .await;
    stopped.map(drop).cannot(|| format!("stop {unit}"))
}

/// Moves a process into a scope that others may have started, and returns once it is there.
pub fn join_scope(scope: &str, slice: &str, description: &str, pid: u32) -> Result<()> {
    // The bus may be restarting, or the scope's last process may end between the two calls.
    let mut joined = Ok(());
    super::wait_until(JOIN_TIMEOUT, || {
        joined = zbus::block_on(start_or_attach(scope, slice, description, pid));
        joined.is_ok() || Process::read(pid).is_err()
    });
    joined.cannot(|| format!("move process {pid} into {scope}"))?;
    zbus::block_on(wait_for_move(scope, pid))
}

async fn start_or_attach(
    scope: &str,
    slice: &str,
    description: &str,
    pid: u32,
) -> zbus::Result<()> {
    let bus = bus().build().await?;
    let mut properties = scope_properties(slice, description, &[pid]);
    // systemd adds processes only to a delegated unit.
    properties.push(("Delegate", Variant::from(true)));
    match start(&bus, scope, properties).await {
        Err(zbus::Error::MethodError(name, ..)) if name.ends_with(".UnitExists") => {
            let body = (scope, "", vec![pid]);
            let method = "AttachProcessesToUnit";
            bus.call_method(Some(NAME), OBJECT, Some(MANAGER), method, &body)
                .await?;
            Ok(())
        }
        started => started,
    }
}

type Properties<'a> = Vec<(&'static str, Variant<'a>)>;

fn scope_properties<'a>(slice: &'a str, description: &'a str, pids: &[u32]) -> Properties<'a> {
    vec![
        ("Description", Variant::from(description)),
        ("Slice", Variant::from(slice)),
        ("PIDs", Variant::from(pids.to_vec())),
        ("CollectMode", Variant::from("inactive-or-failed")),
        ("TasksMax", Variant::from(u64::MAX)),
    ]
}

async fn start(bus: &Connection, scope: &str, properties: Properties<'_>) -> zbus::Result<()> {
    let no_other_units: Vec<(&str, Properties)> = Vec::new();
    let body = (scope, "fail", properties, no_other_units);
    bus.call_method(
        Some(NAME),
        OBJECT,
        Some(MANAGER),
        "StartTransientUnit",
        &body,
    )
    .await
    .map(drop)
}

/// Waits until a process is in the scope or has ended. systemd replies before it moves anything.
async fn wait_for_move(scope: &str, pid: u32) -> Result<()> {
    let unit = scope.to_owned();
    let arrived = move || {
        Process::read(pid)
            .ok()
            .is_none_or(|process| unit_of(&process.cgroup) == unit)
    };
    if !zruntime::unblock(move || super::wait_closely_until(MOVE_TIMEOUT, arrived)).await {
        return Err(Error::failed(format!(
            "systemd did not move process {pid} into {scope}"
        )));
    }
    Ok(())
}

/// Whether a service is set to start at boot.
pub fn is_enabled(unit: &str) -> bool {
    glob::glob(&format!("/etc/systemd/system/*.wants/{unit}"))
        .is_ok_and(|mut links| links.next().is_some())
}
