//! `reclaim`: listing the processes that hold a GPU with no right to it, and ending them.

use std::collections::BTreeMap;

use super::args::Format;
use super::table::{Table, width, wrap};
use super::{print_json, print_line};
use crate::bus::client;
use crate::error::{Error, Result};
use crate::gate::Gate;
use crate::gpu::nvml::Question;
use crate::host::{self, users};
use crate::policy::processes::{Spared, check_enforcing};
use crate::report::GpuView;
use crate::report::outcome::CleanupOutcome;
use crate::report::status::{Gathering, ProcessView, Status};
use crate::text::{self, list, printable};

#[derive(serde::Serialize)]
struct Listed<'a> {
    #[serde(flatten)]
    process: ProcessView,
    gpus: Vec<&'a GpuView>,
    /// Those of `gpus` that it does not use.
    open_only_gpus: Vec<&'a GpuView>,
}

/// Each process that `is_wanted` on some GPU, with those GPUs.
fn processes(status: &Status, is_wanted: impl Fn(&ProcessView) -> bool) -> Vec<Listed<'_>> {
    let mut found = BTreeMap::new();
    for gpu in &status.gpus {
        for process in gpu
            .processes
            .iter()
            .flatten()
            .filter(|process| is_wanted(process))
        {
            let listed = found
                .entry((process.pid, process.has_right))
                .or_insert_with(|| Listed {
                    process: process.clone(),
                    gpus: Vec::new(),
                    open_only_gpus: Vec::new(),
                });
            listed.gpus.push(&gpu.gpu);
            if process.open_only {
                listed.open_only_gpus.push(&gpu.gpu);
            } else {
                listed.process.open_only = false;
            }
        }
    }
    found.into_values().collect()
}

pub fn process_table(status: &Status, is_wanted: impl Fn(&ProcessView) -> bool) -> Table<5> {
    let mut table = Table::new(["PID", "USER", "PROGRAM", "USES", "ONLY OPEN"]);
    for Listed {
        process,
        gpus,
        open_only_gpus,
    } in processes(status, is_wanted)
    {
        let used = gpus.iter().filter(|gpu| !open_only_gpus.contains(gpu));
        table.row([
            process.pid.to_string(),
            process.user.clone(),
            process.name(),
            labels(used),
            labels(open_only_gpus.iter()),
        ]);
    }
    table
}

fn labels<'a>(gpus: impl Iterator<Item = &'a &'a GpuView>) -> String {
    let labels: Vec<String> = gpus.map(|gpu| gpu.label()).collect();
    if labels.is_empty() {
        return "-".to_owned();
    }
    text::gpu_list(labels)
}

/// Fails rather than return a status that does not show the processes.
fn status_with_processes(gate: &Gate) -> Result<Status> {
    let status = if host::is_root() {
        let how = Gathering {
            daemon_running: true,
            nvml: Question::THOROUGH,
            is_thorough: true,
        };
        Status::gather(gate, &mut gate.world()?, &how)
    } else {
        client::status()?
    };
    if status.gpus.iter().any(|gpu| gpu.processes.is_none()) {
        return Err(
            Error::failed("cannot list the processes that hold a GPU").fix(status.notes.join("\n"))
        );
    }
    Ok(status)
}

pub fn reclaim(gate: &Gate, yes: bool, format: Format) -> Result<()> {
    let status = status_with_processes(gate)?;
    let reclaimable = processes(&status, |process| process.reclaimable);
    if format.json {
        print_json(&reclaimable)?;
    } else {
        print_line(describe(&status));
    }
    if reclaimable.is_empty() && status.partly_examined_users.is_empty() {
        let stuck = processes(&status, |process| process.stuck);
        if yes && !stuck.is_empty() {
            return Err(still_there(stuck.iter().map(name_of)));
        }
        return Ok(());
    }
    if !yes {
        if !format.json && !reclaimable.is_empty() {
            let next = match check_enforcing(&gate.world()?) {
                Ok(()) => "`gpu-gate reclaim --yes` ends them.".to_owned(),
                Err(error) => format!("For now, {}.", error.message),
            };
            print_line(wrap(
                &format!("Those in the table hold a GPU with no right to it. {next}"),
                0,
            ));
        }
        return Ok(());
    }
    let outcome = if host::is_root() {
        CleanupOutcome::of(&gate.reclaim(users::operator())?, gate)
    } else {
        client::reclaim(gate.settings()?.grace)?
    };
    if !format.json {
        print_line(format!(
            "Ended {} of {}.",
            outcome.ended.len(),
            outcome.signalled.max(reclaimable.len())
        ));
    }
    check_finished(&outcome)
}

fn name_of(listed: &Listed) -> String {
    let ProcessView { pid, user, .. } = &listed.process;
    let program = listed.process.name();
    let gpus = text::gpus(listed.gpus.iter().map(|gpu| gpu.label()));
    printable(&format!("{program} (pid {pid}) of {user} on {gpus}"))
}

fn describe(status: &Status) -> String {
    let mut lines = Vec::new();
    if !processes(status, |process| process.reclaimable).is_empty() {
        lines.push(process_table(status, |process| process.reclaimable).render(width()));
    }
    for listed in processes(status, |process| !process.has_right && !process.reclaimable) {
        let why = match listed.process.spared {
            Some(Spared::RunsAsRoot) => {
                "is spared, since it runs as root. Stop its service or container"
            }
            Some(Spared::RunByScheduler) => "is spared, since a scheduler runs it. Cancel its job",
            Some(Spared::HoldsAnotherGpu) if listed.process.open_only => {
                "is spared, since it does no work there and has a right to another GPU"
            }
            Some(Spared::HoldsAnotherGpu) => {
                "is spared, since it has a right to another GPU and NVML does not say which it uses"
            }
            None => "has been signalled already, and is stuck in the kernel",
        };
        lines.push(wrap(
            &format!("{} has no right, but {why}.", name_of(&listed)),
            2,
        ));
    }
    if !status.partly_examined_users.is_empty() {
        let users = printable(&list(&status.partly_examined_users));
        let note = format!(
            "Not all the open files of {users} were examined, so there may be more. \
             With sudo, all are."
        );
        lines.push(wrap(&note, 0));
    }
    if lines.is_empty() {
        return "No process holds a GPU without a right.".to_owned();
    }
    lines.join("\n")
}

fn still_there(processes: impl Iterator<Item = String>) -> Error {
    Error::failed(format!("not even SIGKILL has ended {}", list(processes))).fix(
        "it is stuck in the kernel, as on a hung mount or driver, and keeps its GPU until that is \
         corrected",
    )
}

/// Fails unless every process that was to be ended has gone or has been saved.
pub fn check_finished(outcome: &CleanupOutcome) -> Result<()> {
    if let Some(failure) = &outcome.failure {
        return Err(Error::failed(failure).add_hint("the daemon goes on trying"));
    }
    if !outcome.survivors.is_empty() {
        return Err(still_there(
            outcome.survivors.iter().map(ToString::to_string),
        ));
    }
    Ok(())
}
