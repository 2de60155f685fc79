//! The program that `config/pbs/gpu_gate.py` runs as root for each event of a job.

use std::ffi::OsString;

use clap::Parser;

use super::{empty_gpus_for, fail_only_if_gpus_are_lost};
use crate::error::{Error, Kind, Result};
use crate::gate::Gate;
use crate::host::{self, journal::OrWarn, output::print_line, process::Process, users};
use crate::policy::records::{Job, JobKey};
use crate::policy::rules::{Rules, Source};
use crate::scheduler::pbs::{NAME, jobs};

/// Tells the Python hook to leave the job, and its `CUDA_VISIBLE_DEVICES`, as they are.
const UNGATED: &str = "ungated";

/// Only gpu-gate's hook in OpenPBS runs this.
#[derive(Parser)]
#[command(name = "pbs-hook", no_binary_name = true)]
enum Event {
    Begin {
        #[arg(long)]
        id: String,
        #[arg(long)]
        user: String,
        #[arg(long)]
        count: usize,
    },
    /// The hook cannot count the job's GPUs, and asks whether that matters here.
    Uncounted {
        #[arg(long)]
        id: String,
    },
    Launch(Task),
    Attach(Task),
    End {
        #[arg(long)]
        id: String,
    },
}

#[derive(clap::Args)]
struct Task {
    #[arg(long)]
    id: String,
    #[arg(long)]
    pid: u32,
}

pub fn run(gate: &'static Gate, arguments: Vec<OsString>) -> Result<()> {
    let event = Event::parse_from(arguments);
    host::require_root()?;
    let is_gated = gate.store.hooks_are_active() != Ok(false);
    match event {
        Event::Begin { id, user, count } if is_gated => begin(gate, &id, &user, count)?,
        Event::Launch(task) if is_gated => print_line(launch(gate, &task)?),
        Event::Attach(task) if is_gated => attach(gate, &task)?,
        Event::Uncounted { .. } if is_gated && !gate.is_open_to_all() => {}
        Event::Begin { .. } | Event::Attach(_) => {}
        Event::Launch(_) | Event::Uncounted { .. } => print_line(UNGATED),
        Event::End { id } => {
            let key = JobKey::new(NAME, &id);
            gate.end_job(&key);
            gate.stop_containers_of(&key).or_warn();
        }
    }
    Ok(())
}

fn begin(gate: &'static Gate, id: &str, user: &str, count: usize) -> Result<()> {
    let started = users::require(user)
        .and_then(|user| gate.choose_job(&|world| jobs::allocate(id, user.clone(), count, world)));
    if started.is_err() {
        // An earlier run under this id may have left a rule.
        gate.end_job(&JobKey::new(NAME, id));
    }
    let started = started.map(|job| empty_gpus_for(gate, &job));
    fail_only_if_gpus_are_lost(gate, count > 0, started)
}

/// Returns the task's `CUDA_VISIBLE_DEVICES`.
fn launch(gate: &Gate, task: &Task) -> Result<String> {
    let Some(job) = gate.store.job(&JobKey::new(NAME, &task.id))? else {
        // A refusal would delete the job. It stays in MoM's unit, where `setup` can still adopt it.
        tracing::warn!(
            "PBS job {} began unseen, so it has no GPU; `gpu-gate check` says whether PBS is wired",
            task.id
        );
        return Ok(UNGATED.to_owned());
    };
    fail_only_if_gpus_are_lost(gate, !job.gpus.is_empty(), jobs::join(&job, task.pid))?;
    let world = gate.world_for_hooks()?;
    let is_open_to_all = world.is_open_to_all();
    // An empty list would hide the GPUs that a job can use without asking while nothing is refused.
    if is_open_to_all && job.gpus.is_empty() {
        return Ok(UNGATED.to_owned());
    }
    Ok(job.visible_devices(&world.inventory, is_open_to_all))
}

/// Whoever asks picks the pid, and MoM checks its owner only after this has run.
fn attach(gate: &Gate, task: &Task) -> Result<()> {
    let Some(job) = gate.store.job(&JobKey::new(NAME, &task.id))? else {
        return Ok(());
    };
    check_may_join(gate, &Process::read(task.pid)?, &job)?;
    fail_only_if_gpus_are_lost(gate, !job.gpus.is_empty(), jobs::join(&job, task.pid))
}

fn check_may_join(gate: &Gate, process: &Process, job: &Job) -> Result<()> {
    let refuse = |why: &str| {
        let message = format!("cannot attach process {} to {job}: {why}", process.id.pid);
        Err(Error::new(Kind::NotAuthorized, message)
            .fix("attach a process that the job's owner started from a login"))
    };
    if process.uid != job.user.uid {
        return refuse("it is someone else's");
    }
    // Moving it would take it from under that job's limits.
    match Rules::of(&gate.world()?)
        .cgroup_rule(&process.cgroup)
        .map(|rule| &rule.source)
    {
        Some(Source::Job(key)) if *key != job.key => refuse("it is part of another job"),
        Some(Source::Tree(name) | Source::LeftTo(name)) if name != NAME => {
            refuse("it is another scheduler's")
        }
        _ => Ok(()),
    }
}
