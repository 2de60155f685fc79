//! Having slurmd reread its configuration, however it was started. Running jobs go on.

use std::time::Duration;

use rustix::process::Signal;

use super::hooks::{ALL, key_of};
use super::site::Site;
use super::slurmd::Slurmd;
use crate::error::{Cannot, Error, Result};
use crate::host::{self, process::Handle, systemd};

const FOR_THE_CONTROLLER: Duration = Duration::from_secs(30);
const FOR_SLURMD: Duration = Duration::from_secs(90);

/// How the admin has a future node's slurmd read its files. While the node is claimed, a new slurmd
/// reports no GPUs before it has learnt its name, so the controller rejects it and ends its jobs.
pub fn steps_for_a_future_node(node_name: &str) -> String {
    format!(
        "when no job runs here, stop slurmd, run `scontrol update NodeName={node_name} State=FUTURE` and \
         `scontrol reconfigure`, start slurmd"
    )
}

/// Looks only. [`reload`] leaves a future node alone, so it must have read our hooks already.
pub fn check(site: &Site) -> Result<()> {
    if !site.is_future_node() {
        return Ok(());
    }
    let (status, conf) = (site.status()?, site.conf()?);
    let mut hook_lines = ALL.iter().flat_map(|hook| conf.lines_with(key_of(hook)));
    let Some(line) = hook_lines.find(|line| site.is_newer_than_slurmd(&line.file, &status)) else { return Ok(()) };
    Err(Error::failed(format!(
        "{} has changed since slurmd read it, and a future node (slurmd -F) loses its jobs if it rereads its files",
        line.file.display()
    ))
    .fix(format!("{}, and run `gpu-gate setup` again", steps_for_a_future_node(&status.node_name))))
}

/// Returns once no job can start under the configuration from before.
pub fn reload(site: &Site) -> Result<()> {
    let Some(slurmd) = site.slurmd.as_ref().filter(|_| !site.is_future_node()) else { return Ok(()) };
    let before = site.status()?;
    let is_alone = site.is_alone(&site.conf()?);
    // The boot time is in whole seconds, so a new one shows only in a later second.
    host::wait_until(Duration::from_secs(2), || jiff::Timestamp::now().as_second() > before.booted);
    let has_reread = || site.status().is_ok_and(|status| status.booted != before.booted);

    if before.version.restarts_itself() {
        // The controller passes this on to slurmd. If it is down, it reads the file when it starts.
        if is_alone && reconfigure(site) && host::wait_until(FOR_THE_CONTROLLER, has_reread) {
            return Ok(());
        }
        hang_up(slurmd)?;
    } else if let Some(service) = slurmd.own_service() {
        // An older slurmd shows no sign of having reread its files, and a restart does.
        systemd::systemctl(&["reset-failed", service])?;
        systemd::systemctl(&["restart", service])?;
    } else {
        hang_up(slurmd)?;
    }
    let is_back = if before.version.restarts_itself() {
        host::wait_until(FOR_SLURMD, has_reread)
    } else {
        host::wait_until(FOR_SLURMD, || site.status().is_ok())
    };
    if !is_back {
        return Err(Error::failed("slurmd did not take up its new configuration").fix("see slurmd's log"));
    }
    if is_alone && !before.version.restarts_itself() {
        reconfigure(site);
    }
    Ok(())
}

fn reconfigure(site: &Site) -> bool {
    site.controller_answers() && site.client("scontrol").args(["reconfigure"]).run().is_ok()
}

fn hang_up(slurmd: &Slurmd) -> Result<()> {
    // If it has gone, another has taken its place and read the files.
    match Handle::of(slurmd.process.id) {
        Some(handle) => handle.signal(Signal::HUP).cannot(|| "signal slurmd"),
        None => Ok(()),
    }
}
