//! The command line: parsing it, running what it asks for, and printing the result.

#![forbid(unsafe_code)]

mod admin;
mod args;
mod lending;
mod listings;
mod packaging;
mod status;
mod table;

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::process::ExitCode;

use clap::Parser;

use self::args::{Cli, Command, JobCommand};
use crate::check::probe::Probe;
use crate::error::{Cannot, Error, Result};
use crate::hooks::{self, generic};
use crate::host::output::{print_error, print_line, try_print_line};
use crate::host::{self, command::Program, journal};
use crate::policy::rules::Rules;
use crate::setup::{assets::BINARY, placeholders};
use crate::{bus, daemon, gate, gpu, scheduler, setup, store};

/// Runs the `gpu-gate` command, or the scheduler hook whose name the binary was started under.
pub fn main() -> ExitCode {
    let mut arguments: Vec<OsString> = std::env::args_os().collect();
    // Not the first argument: HTCondor gives a wrapper its job's name there.
    let executed = OsStr::from_bytes(rustix::param::linux_execfn().to_bytes());
    let hook = scheduler::hook_at(Path::new(executed));
    if host::is_root() {
        journal::start_logging();
    }
    let outcome = match hook {
        // Schedulers drop a hook's output, so the journal is where its admin will look.
        Some(hook) => hooks::run(hook, arguments.split_off(1))
            .inspect_err(|error| tracing::error!("{}: {error}", hook.name)),
        None => run(Cli::parse_from(arguments).command),
    };
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            print_error(error);
            ExitCode::FAILURE
        }
    }
}

fn run(command: Command) -> Result<()> {
    match command {
        Command::Setup(args) => admin::setup(&args),
        Command::Pause { reason } => admin::pause(&reason),
        Command::Resume => admin::resume(),
        Command::Check {
            config,
            job,
            format,
        } => admin::check(config.as_deref(), job, format),
        Command::Status(args) => status::status(&args),
        Command::Why { pid, format } => status::why(pid, format),
        Command::Grant(args) => lending::grant(&args),
        Command::Extend(args) => lending::extend(&args),
        Command::Revoke(args) => lending::revoke(&args),
        Command::Reclaim { yes, format } => lending::reclaim(yes, format),
        Command::Grants(format) => listings::grants(format),
        Command::Jobs(format) => listings::jobs(format),
        Command::Denials { since, format } => listings::denials(&since, format),
        Command::Metrics { output, format } => listings::metrics(output.as_deref(), format),
        Command::Job(command) => job(command),
        Command::Daemon => daemon::run(),
        Command::Start => start(),
        Command::Sync { here } => sync(here),
        Command::Reload => {
            bus::client::reload().map(|warnings| warnings.iter().for_each(print_error))
        }
        Command::Nvml => gpu::nvml::answer().map(print_line),
        Command::Probe => crate::text::json(&Probe::run()?)
            .cannot(|| "print the probe's answer")
            .map(print_line),
        Command::InstallFiles { root } => packaging::install_files(&root),
        Command::CheckUnwired => setup::check_unwired(&gate::config_file::best_known()),
        Command::CancelPlaceholders => {
            host::require_root().map(|()| placeholders::cancel_once_possible())
        }
    }
}

fn start() -> Result<()> {
    host::require_root()?;
    gate::require_enabled()?;
    crate::filter::support::check()?;
    if let Some(warning) = gate::standing::start()? {
        print_error(warning);
    }
    Ok(())
}

fn sync(here: bool) -> Result<()> {
    if !store::ENABLED.is_set() {
        return Ok(());
    }
    if !here && crate::filter::support::is_forbidden_by_seccomp() {
        return Program::new(BINARY)
            .args(["sync", "--here"])
            .through_systemd()
            .run()
            .map(drop);
    }
    gate::reconcile().map(|world| Rules::of(&world).check_size().unwrap_or_else(print_error))
}

fn job(command: JobCommand) -> Result<()> {
    host::require_root()?;
    match command {
        JobCommand::Start {
            scheduler,
            id,
            user,
            cgroup,
            gpus,
        } => {
            gate::require_enabled()?;
            let job = generic::start(generic::key(&scheduler, &id)?, &user, &cgroup, &gpus)?;
            let world = gate::surroundings();
            print_line(format!(
                "CUDA_VISIBLE_DEVICES={}",
                job.visible_devices(&world.inventory, gate::is_open_to_all(&world.config))
            ));
        }
        JobCommand::End { scheduler, id } => {
            if !gate::jobs::end(&generic::key(&scheduler, &id)?) {
                print_error(format!(
                    "{scheduler} job {id} has no rule, so there is nothing to end"
                ));
            }
        }
    }
    Ok(())
}

fn print_json(value: &impl serde::Serialize) -> Result<()> {
    crate::text::json_pretty(value)
        .map(print_line)
        .map_err(|error| Error::failed(format!("cannot print JSON: {error}")))
}
