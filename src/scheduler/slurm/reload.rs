//! Having slurmd reread its configuration, however it was started. Running jobs go on.

use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::Duration;

use rustix::process::Signal;

use super::site::Site;
use super::slurmd::Slurmd;
use crate::error::{Cannot, Error, Result};
use crate::host::{self, process, process::Handle, systemd};

const RECONFIGURE_TIMEOUT: Duration = Duration::from_secs(30);
const SLURMD_RESTART_TIMEOUT: Duration = Duration::from_secs(90);
/// It can stall twice in one reconfiguration, and by default scontrol gives up after 10 seconds.
const WAKE_CONTROLLER_EVERY: Duration = Duration::from_secs(2);

/// While a future node is claimed, a new slurmd reports no GPUs before it has learnt its name. The
/// controller then rejects the node and ends its jobs.
const FUTURE_NODE_STEPS: &str = "drain every node whose slurmd has -F, and once their jobs have \
     ended, stop those slurmds, run `scontrol update NodeName=NAME State=FUTURE` for each, run \
     `scontrol reconfigure`, and start them";

/// How the admin has the cluster reread its files.
pub fn by_hand(site: &Site) -> &'static str {
    if site.is_future_node() {
        FUTURE_NODE_STEPS
    } else {
        "run `scontrol reconfigure`"
    }
}

/// Fails if this is a future node whose files have changed since slurmd read them. Such a node
/// cannot be made to reread them.
pub fn check(site: &Site) -> Result<()> {
    if !site.is_future_node() || site.is_configless() {
        return Ok(());
    }
    let booted = site.status()?.booted;
    let conf = site.conf()?;
    // A copy may keep the time of its content, but not that of its inode.
    let is_unread = |file: &&Path| file.metadata().is_ok_and(|file| file.ctime() > booted);
    let Some(file) = conf
        .files()
        .into_iter()
        .chain([&*site.conf_path])
        .find(is_unread)
    else {
        return Ok(());
    };
    Err(Error::failed(format!(
        "{} has changed since slurmd read it, and a future node (slurmd -F) loses its jobs if it \
         rereads its files",
        file.display()
    ))
    .fix(format!("{FUTURE_NODE_STEPS};\nthen run this command again")))
}

/// Makes slurmd reread its files, and returns once no job can start under the old ones.
pub fn reload(site: &Site) -> Result<()> {
    let Some(slurmd) = &site.slurmd else {
        return Ok(());
    };
    if site.is_future_node() {
        return check(site);
    }
    let before = site.status()?;
    let is_single_host = site.is_single_host(&site.conf()?);
    // The boot time is in whole seconds, so a new one shows only in a later second.
    host::wait_until(Duration::from_secs(2), || {
        jiff::Timestamp::now().as_second() > before.booted
    });
    let has_reread = || {
        site.status()
            .is_ok_and(|status| status.booted != before.booted)
    };

    if before.version.restarts_itself() {
        // The controller passes this on to slurmd. If it is down, it reads the file when it starts.
        if is_single_host && reconfigure(site) && host::wait_until(RECONFIGURE_TIMEOUT, has_reread)
        {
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
        host::wait_until(SLURMD_RESTART_TIMEOUT, has_reread)
    } else {
        host::wait_until(SLURMD_RESTART_TIMEOUT, || site.status().is_ok())
    };
    if !is_back {
        return Err(
            Error::failed("slurmd did not take up its new configuration").fix("see slurmd's log"),
        );
    }
    if is_single_host && !before.version.restarts_itself() {
        reconfigure(site);
    }
    Ok(())
}

/// Slurm 24.11's controller can miss its own wake-up while it reconfigures, and then answers nobody
/// until it gets a signal. So a slow one is sent SIGCHLD, which it otherwise ignores.
fn reconfigure(site: &Site) -> bool {
    if !site.controller_answers() {
        return false;
    }
    let controllers: Vec<Handle> = process::named(&["slurmctld", "slurmctld-wlm"])
        .into_iter()
        .filter_map(|controller| Handle::of(controller.id))
        .collect();
    let scontrol = site.client("scontrol").args(["reconfigure"]);
    let (sender, answer) = mpsc::channel();
    thread::spawn(move || sender.send(scontrol.run()));
    loop {
        match answer.recv_timeout(WAKE_CONTROLLER_EVERY) {
            Ok(result) => return result.is_ok(),
            Err(RecvTimeoutError::Disconnected) => return false,
            Err(RecvTimeoutError::Timeout) => {
                for controller in &controllers {
                    let _ = controller.signal(Signal::CHILD);
                }
            }
        }
    }
}

fn hang_up(slurmd: &Slurmd) -> Result<()> {
    // If it has gone, another has taken its place and read the files.
    match Handle::of(slurmd.process.id) {
        Some(handle) => handle.signal(Signal::HUP).cannot(|| "signal slurmd"),
        None => Ok(()),
    }
}
