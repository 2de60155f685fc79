//! The programs that schedulers run when a job starts and ends.

#![forbid(unsafe_code)]

pub mod generic;
mod htcondor;
mod pbs;
mod slurm;
mod slurm_task;

use std::ffi::OsString;

use crate::error::{Error, Result};
use crate::scheduler::slurm::hooks::{EPILOG, PROLOG, TASK_PROLOG};
use crate::scheduler::{self, Hook};

pub fn run(hook: &Hook, arguments: Vec<OsString>) -> Result<()> {
    match *hook {
        PROLOG => slurm::prolog(),
        EPILOG => slurm::epilog(),
        TASK_PROLOG => slurm_task::run(),
        _ if *hook == scheduler::htcondor::HOOK => htcondor::run(arguments),
        _ if *hook == scheduler::pbs::HOOK => pbs::run(arguments),
        _ => Err(Error::failed(format!(
            "the hook {} has no program",
            hook.name
        ))),
    }
}
