//! The programs that schedulers run when a job starts and ends.

#![forbid(unsafe_code)]

pub mod generic;
mod htcondor;
mod pbs;
mod slurm;
mod slurm_task;

use std::ffi::OsString;
use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use crate::error::{Error, Result};
use crate::gate::Gate;
use crate::host::journal::OrWarn;
use crate::policy::config::{Config, OnConflict};
use crate::policy::records::Job;
use crate::scheduler::slurm::hooks::{EPILOG, PROLOG, TASK_PROLOG};
use crate::scheduler::{self, Hook};

const CUDA: &str = "CUDA_VISIBLE_DEVICES";
/// Slurm gives a batch job 10 s to start, and PBS leaves as long after our wait for the lock.
const EMPTYING_TIMEOUT: Duration = Duration::from_secs(9);

pub fn run(gate: &'static Gate, hook: &Hook, arguments: Vec<OsString>) -> Result<()> {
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

/// With `on_conflict = "terminate"`, ends the processes that are in a new job's way. The job starts
/// whatever comes of that, and the daemon finishes what there was no time for.
pub fn empty_gpus_for(gate: &'static Gate, job: &Job) {
    let is_wanted = |config: Config| config.on_conflict == OnConflict::Terminate;
    if job.gpus.is_empty() || !gate.settings().is_ok_and(is_wanted) {
        return;
    }
    let (sender, outcome) = mpsc::channel();
    let own = job.clone();
    thread::spawn(move || sender.send(gate.empty_gpus_for(own)));
    match outcome.recv_timeout(EMPTYING_TIMEOUT) {
        Ok(outcome) => _ = outcome.or_warn(),
        Err(_) => tracing::warn!("{job} starts before its GPUs are known to be empty"),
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

/// `0,1,2` for three GPUs, as a job that can open only those counts them.
fn numbers_from_zero(count: usize) -> String {
    let numbers: Vec<String> = (0..count).map(|number| number.to_string()).collect();
    numbers.join(",")
}
