//! Cancelling placeholder jobs when setup is undone, also if the scheduler is down at that moment.

use std::thread;
use std::time::Duration;

use super::assets::BINARY;
use crate::error::Result;
use crate::gate::Gate;
use crate::host::command::Program;
use crate::host::systemd;
use crate::policy::world::World;

const UNIT: &str = "gpu-gate-placeholders.service";
const RETRY_INTERVAL: Duration = Duration::from_secs(10);

/// Cancels the placeholder jobs. If that fails, it starts a service to keep trying, since the
/// daemon has been stopped. The error says so.
pub(super) fn cancel(gate: &Gate, world: &World) -> Result<()> {
    let Err(error) = gate.cancel_all_placeholders(world) else {
        return Ok(());
    };
    let error = error.context("cannot cancel placeholder jobs");
    // With `exec`, it has started before a removal of the package deletes the binary.
    let options = [
        "--quiet",
        "--collect",
        "--service-type=exec",
        "--property=RuntimeMaxSec=7d",
        "--unit",
        UNIT,
    ];
    let service = Program::new("systemd-run")
        .args(options)
        .args([BINARY, "cancel-placeholders"]);
    if systemd::is_active(UNIT) || service.run().is_ok() {
        return Err(error.fix(format!(
            "{UNIT} will cancel any once Slurm answers, unless this host reboots first"
        )));
    }
    Err(error.fix("once Slurm answers, cancel those in `squeue -u root` named gpu-gate:USER"))
}

/// The body of `gpu-gate-placeholders.service`. It ends once the jobs are cancelled, or once the
/// gate is set up again and the daemon takes over.
pub fn cancel_once_possible(gate: &Gate) -> Result<()> {
    let world = gate.world_for_undo()?;
    while !gate.store.is_set_up()? && gate.cancel_all_placeholders(&world).is_err() {
        thread::sleep(RETRY_INTERVAL);
    }
    Ok(())
}
