//! The programs that schedulers run when a job starts and ends.

#![forbid(unsafe_code)]

pub mod generic;
mod htcondor;
mod pbs;
mod slurm;
mod slurm_task;

use std::ffi::OsString;

use crate::error::{Error, Result};
use crate::gate::Gate;
use crate::host::journal::OrWarn;
use crate::scheduler::slurm::hooks::{EPILOG, PROLOG, TASK_PROLOG};
use crate::scheduler::{self, Hook};

pub fn run(gate: &Gate, hook: &Hook, arguments: Vec<OsString>) -> Result<()> {
    match *hook {
        PROLOG => slurm::prolog(gate),
        EPILOG => slurm::epilog(gate),
        TASK_PROLOG => slurm_task::run(gate),
        _ if *hook == scheduler::htcondor::HOOK => htcondor::run(gate, arguments),
        _ if *hook == scheduler::pbs::HOOK => pbs::run(gate, arguments),
        _ => Err(Error::failed(format!(
            "the hook {} has no program",
            hook.name
        ))),
    }
}

/// A hook that fails costs its job, and may drain the node. So it fails only if the job would
/// otherwise run without its GPUs, and any other fault is only logged.
fn fail_only_if_gpus_are_lost(gate: &Gate, has_gpus: bool, outcome: Result<()>) -> Result<()> {
    if outcome.is_err() && has_gpus && !gate.is_open_to_all() {
        return outcome;
    }
    outcome.or_warn();
    Ok(())
}
