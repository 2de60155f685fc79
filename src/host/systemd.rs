//! The service manager and its bus.

use std::time::Duration;

use zbus::{Connection, Variant};

use super::command::Program;
use super::process::Process;
use crate::error::{Cannot, Error, Result};
use crate::policy::cgroup::unit_of;

/// Fixed, because `DBUS_SYSTEM_BUS_ADDRESS` may come from a user.
const SYSTEM_BUS: &str = "unix:path=/run/dbus/system_bus_socket";

pub fn bus() -> zbus::connection::Builder<'static> {
    zbus::connection::Builder::address(SYSTEM_BUS)
}

pub fn systemctl(args: &[&str]) -> Result<String> {
    Program::new("systemctl").args(args).run()
}

pub fn is_active(unit: &str) -> bool {
    systemctl(&["is-active", "--quiet", unit]).is_ok()
}

/// Moves a process into a new scope, and returns once it is there.
pub async fn start_scope(bus: &Connection, scope: &str, slice: &str, description: &str, pid: u32) -> Result<()> {
    let properties = vec![
        ("Description", Variant::from(description)),
        ("Slice", Variant::from(slice)),
        ("PIDs", Variant::from(vec![pid])),
        ("CollectMode", Variant::from("inactive-or-failed")),
        ("TasksMax", Variant::from(u64::MAX)),
    ];
    let no_other_units: Vec<(&str, Vec<(&str, Variant)>)> = Vec::new();
    let body = (scope, "fail", properties, no_other_units);
    let (name, object, manager) =
        ("org.freedesktop.systemd1", "/org/freedesktop/systemd1", "org.freedesktop.systemd1.Manager");
    let started = bus.call_method(Some(name), object, Some(manager), "StartTransientUnit", &body).await;
    started.cannot(|| format!("start {scope}"))?;

    // The reply only says that the job is queued.
    let unit = scope.to_owned();
    let arrived = move || Process::read(pid).ok().is_none_or(|process| unit_of(&process.cgroup) == unit);
    if !zruntime::unblock(move || super::wait_until(Duration::from_secs(20), arrived)).await {
        return Err(Error::failed(format!("systemd did not move process {pid} into {scope}")));
    }
    Ok(())
}

/// Whether a service is set to start at boot.
pub fn is_enabled(unit: &str) -> bool {
    glob::glob(&format!("/etc/systemd/system/*.wants/{unit}")).is_ok_and(|mut links| links.next().is_some())
}
