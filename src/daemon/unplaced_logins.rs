//! Moving logins that pam_systemd did not place out of sshd's or a getty's own unit.
//!
//! Their GPUs do not depend on it, but limits and accounting by user slice do.

use std::collections::BTreeMap;
use std::sync::mpsc::{SyncSender, sync_channel};
use std::time::Duration;

use zbus::Connection;

use crate::error::Result;
use crate::host::process::{self, Process};
use crate::host::{journal::OrWarn, systemd, users};
use crate::policy::cgroup::{is_login_unit, is_slurm_v1_job, unit_of};
use crate::policy::records::Account;

/// Long enough for a login whose module has given up to start its user's program.
const SWEEP_AFTER: Duration = Duration::from_secs(3);
const SWEEPS: usize = 5;

/// Going by the unit spares a hub that opens sessions for many users from one process.
pub fn is_unplaced(process: &Process) -> bool {
    // On a hybrid host pam_slurm_adopt moves a login only in the v1 trees, and a scope would undo
    // that.
    is_login_unit(unit_of(&process.cgroup))
        && !process
            .v1_cgroups()
            .iter()
            .any(|path| is_slurm_v1_job(path))
}

pub async fn place(bus: &Connection, user: &Account, login: &[Process]) -> Result<()> {
    let scope = format!(
        "gpu-gate-login-{}-{}.scope",
        login[0].id.pid, login[0].id.started
    );
    let pids: Vec<u32> = login.iter().map(|process| process.id.pid).collect();
    systemd::start_scope(
        bus,
        &scope,
        &format!("user-{}.slice", user.uid),
        &format!("Login of {user}"),
        &pids,
    )
    .await
}

/// On a busy host a login may go on before its call is answered. This catches up with those.
pub struct Sweeper(SyncSender<Connection>);

impl Sweeper {
    pub fn start() -> Self {
        let (requests, requested) = sync_channel::<Connection>(1);
        super::spawn("sweeper", move || {
            for bus in requested {
                for _ in 0..SWEEPS {
                    std::thread::sleep(SWEEP_AFTER);
                    sweep(&bus);
                }
            }
        });
        Self(requests)
    }

    /// Any number of requests in a row count as one.
    pub fn request(&self, bus: &Connection) {
        let _ = self.0.try_send(bus.clone());
    }
}

fn sweep(bus: &Connection) {
    let mut sessions: BTreeMap<(u32, u32), Vec<Process>> = BTreeMap::new();
    for process in process::pids()
        .into_iter()
        .filter_map(|pid| Process::read(pid).ok())
        .filter(is_unplaced)
    {
        if let Some(key) = users::login_uid(process.id.pid).zip(process.session()) {
            sessions.entry(key).or_default().push(process);
        }
    }
    for ((uid, _), login) in sessions {
        // Until something runs as the user, PAM may not be done, and pam_systemd may yet place it.
        if uid != 0 && login.iter().any(|process| process.uid == uid) {
            zbus::block_on(place(bus, &users::by_uid(uid), &login)).or_warn();
        }
    }
}
