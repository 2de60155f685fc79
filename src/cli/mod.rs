//! The command line: parsing it, running what it asks for, and printing the result.

#![forbid(unsafe_code)]

mod admin;
mod args;
mod borrowing;
mod failure;
mod history;
mod lending;
mod listings;
mod packaging;
mod reclaim;
mod selftest;
mod setup;
mod status;
mod table;
mod waiting;
mod why;

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::process::ExitCode;

use self::args::{Command, DockerCommand, JobCommand};
use crate::check::probe::Probe;
use crate::error::{Cannot, Error, Result};
use crate::gate::Gate;
use crate::gpu::nvml;
use crate::hooks::{self, generic};
use crate::host::output::{print_error, print_line, try_print_line};
use crate::host::{self, command::Program, journal};
use crate::policy::decision::Command as Change;
use crate::report::status::{Gathering, Status};
use crate::setup::{assets::BINARY, check_unwired, placeholders};
use crate::{bus, container, daemon, filter, proxy, report, scheduler};

/// Runs the `gpu-gate` command, or the scheduler hook whose name the binary was started under.
pub fn main() -> ExitCode {
    if host::is_root() {
        journal::start_logging();
    }
    let arguments: Vec<OsString> = std::env::args_os().collect();
    // Not the first argument: HTCondor gives a wrapper its job's name there.
    let executed = OsStr::from_bytes(rustix::param::linux_execfn().to_bytes());
    if let Some(hook) = scheduler::hook_at(Path::new(executed)) {
        return failure::exit_code(run_hook(hook, arguments), false);
    }
    match failure::parse(&arguments) {
        Ok((command, wants_json)) => failure::exit_code(run(command), wants_json),
        Err(wrong_usage) => wrong_usage,
    }
}

/// The daemon's threads share the gate for as long as the process lives.
fn open_gate() -> Result<&'static Gate> {
    let gate = Gate::of_host(Box::new(report::announce))?;
    Ok(Box::leak(Box::new(gate)))
}

fn run_hook(hook: &scheduler::Hook, mut arguments: Vec<OsString>) -> Result<()> {
    // Schedulers drop a hook's output, so the journal is where its admin will look.
    hooks::run(open_gate()?, hook, arguments.split_off(1))
        .inspect_err(|error| tracing::error!("{}: {error}", hook.name))
}

fn run(command: Command) -> Result<()> {
    // An image's chroot may have no /proc, which the gate needs.
    if let Command::Setup(args) = &command
        && let Some(root) = &args.root
    {
        return setup::image(root, args);
    }
    let gate = open_gate()?;
    match command {
        Command::Setup(args) => setup::host(gate, &args),
        Command::Pause(args) => admin::pause(gate, args),
        Command::Resume => admin::resume(gate),
        Command::ResumeIfDue => admin::resume_if_due(gate),
        Command::Reload(format) => admin::reload(format),
        Command::Check(args) => admin::check(gate, &args),
        Command::Selftest(format) => selftest::run(format),
        Command::SelftestLook { question } => selftest::look(&question),
        Command::SelftestKeeper { cgroup } => crate::selftest::scratch::keep(&cgroup),
        Command::Status(args) => status::status(gate, &args),
        Command::Why { pid, format } => why::why(gate, pid, format),
        Command::Run(args) => borrowing::run(gate, &args),
        Command::Borrow(args) => borrowing::borrow(gate, &args),
        Command::Release { ids } => borrowing::release(gate, &ids),
        Command::Queue(format) => listings::queue(gate, format),
        Command::Grant(args) => lending::grant(&args),
        Command::Extend(args) => lending::extend(&args),
        Command::Revoke(args) => lending::revoke(gate, &args),
        Command::Drain { gpus, reason } => lending::drain(&gpus, &reason),
        Command::Undrain { gpus } => lending::undrain(&gpus),
        Command::History(args) => history::history(gate, &args),
        Command::Usage(args) => history::usage(gate, &args),
        Command::Reclaim { yes, format } => reclaim::reclaim(gate, yes, format),
        Command::Grants(format) => listings::grants(gate, format),
        Command::Jobs(format) => listings::jobs(gate, format),
        Command::Denials { since, format } => listings::denials(gate, &since, format),
        Command::Metrics { output, format } => listings::metrics(gate, output.as_deref(), format),
        Command::Job(command) => job(gate, command),
        Command::Docker(command) => docker(gate, command),
        Command::Daemon => daemon::run(gate),
        Command::Start => start(gate),
        Command::Sync { here } => sync(gate, here),
        Command::Nvml { store: true } => nvml::child::read_and_store(&gate.store),
        Command::Nvml { store: false } => {
            host::process::end_with_parent()?;
            print_json(&nvml::child::read())
        }
        Command::Probe => {
            let answer = crate::text::json(&Probe::run(gate)?);
            print_line(answer.cannot(|| "print the probe's answer")?);
            Ok(())
        }
        Command::InstallFiles { root } => packaging::install_files(&root),
        Command::CheckUnwired => check_unwired(gate, &gate.config_for_undo()),
        Command::CancelPlaceholders => {
            host::require_root()?;
            placeholders::cancel_once_possible(gate)
        }
    }
}

fn start(gate: &Gate) -> Result<()> {
    host::require_root()?;
    filter::support::check()?;
    if let Some(warning) = gate.start()? {
        print_error(warning);
    }
    Ok(())
}

fn sync(gate: &Gate, here: bool) -> Result<()> {
    if !gate.store.is_set_up()? {
        return Ok(());
    }
    if !here && filter::support::is_forbidden_by_seccomp() {
        return Program::new(BINARY)
            .args(["sync", "--here"])
            .through_systemd()
            .run()
            .map(drop);
    }
    if let Err(warning) = gate.transact(Change::Sync)?.rules.check_size() {
        print_error(warning);
    }
    Ok(())
}

fn docker(gate: &Gate, command: DockerCommand) -> Result<()> {
    host::require_root()?;
    match command {
        DockerCommand::Listen { spare } => proxy::listen(spare),
        DockerCommand::Connection => proxy::serve(gate),
        DockerCommand::TakeSocket => container::socket::take(),
        DockerCommand::GiveSocketBack => container::socket::give_back(),
    }
}

fn job(gate: &'static Gate, command: JobCommand) -> Result<()> {
    host::require_root()?;
    match command {
        JobCommand::Start {
            scheduler,
            id,
            user,
            cgroup,
            gpus,
        } => {
            gate.require_set_up()?;
            let visible =
                generic::start(gate, &generic::key(&scheduler, &id)?, &user, &cgroup, &gpus)?;
            print_line(format!("CUDA_VISIBLE_DEVICES={visible}"));
        }
        JobCommand::End { scheduler, id } => {
            let key = generic::key(&scheduler, &id)?;
            if !gate.end_job(&key) {
                print_error(format!(
                    "{scheduler} job {id} has no rule, so there is nothing to end"
                ));
            }
            if let Err(warning) = gate.stop_containers_of(&key) {
                print_error(warning);
            }
        }
    }
    Ok(())
}

/// From the daemon, which may open every GPU and see every process; or else as much as we can see.
fn current_status(gate: &Gate) -> Result<Status> {
    if let Ok(status) = bus::client::status() {
        return Ok(status);
    }
    // A daemon that is too busy for a report is not down.
    let how = Gathering {
        daemon_running: bus::client::ping().is_ok(),
        nvml: nvml::Question::FRESH,
        is_thorough: false,
    };
    Ok(Status::gather(gate, &mut gate.world()?, &how))
}

fn print_json(value: &impl serde::Serialize) -> Result<()> {
    crate::text::json_pretty(value)
        .map(print_line)
        .map_err(|error| Error::failed(format!("cannot print JSON: {error}")))
}
