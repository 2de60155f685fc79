//! `gpu-gate check`: everything that can be wrong with an installation, each with its fix.

mod docker;
mod gpus;
mod opens;
pub mod probe;
mod schedulers;

use std::path::Path;

use serde::Serialize;

use crate::bus;
use crate::error::{Error, Result};
use crate::filter::{Filter, support};
use crate::gate::Gate;
use crate::gate::config_file::ConfigFile;
use crate::gpu::nvml::Question;
use crate::host::{disk, systemd};
use crate::policy::world::{Switch, World};
use crate::report::{coverage, status::State};
use crate::scheduler;
use crate::setup::{UNITS, pam};
use crate::store::{CONFIG, STATE};
use crate::text::{count, list};

const SET_UP_AGAIN: &str = "run `gpu-gate setup`";

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Outcome {
    Ok,
    Warning,
    Failed,
}

#[derive(Debug, Serialize)]
pub struct Finding {
    pub check: String,
    pub outcome: Outcome,
    pub message: String,
    pub fix: Option<String>,
}

impl Finding {
    fn of(check: &str, found: Result<String>) -> Self {
        match found {
            Ok(message) => Self::ok(check, message),
            Err(error) => Self::failed(check, error),
        }
    }

    fn ok(check: &str, message: impl Into<String>) -> Self {
        Self {
            check: check.to_owned(),
            outcome: Outcome::Ok,
            message: message.into(),
            fix: None,
        }
    }

    fn failed(check: &str, error: Error) -> Self {
        Self {
            check: check.to_owned(),
            outcome: Outcome::Failed,
            message: error.message,
            fix: error.fix,
        }
    }

    fn warning(check: &str, error: Error) -> Self {
        Self {
            outcome: Outcome::Warning,
            ..Self::failed(check, error)
        }
    }
}

/// A file alone, which needs no rights and says nothing about this host.
pub fn config_file(gate: &Gate, path: &Path) -> Vec<Finding> {
    let valid = ConfigFile::read(path, &gate.store).map(|file| {
        format!(
            "{} is valid, with {}",
            path.display(),
            count(file.config.access.len(), "[[access]] rule")
        )
    });
    vec![Finding::of("config", valid)]
}

/// A file as this host would take it. It fails where a reload would, and on an unknown name.
pub fn config_file_on_host(gate: &Gate, path: &Path) -> Vec<Finding> {
    let file = match ConfigFile::read(path, &gate.store) {
        Ok(file) => file,
        Err(error) => return vec![Finding::failed("config", error)],
    };
    let faults = match gate.preview(&file) {
        Ok(world) => gate.unknown_names(&world),
        Err(error) => vec![error],
    };
    let name = path.display().to_string();
    if faults.is_empty() {
        let message = format!("{name} is valid, and fits this host");
        return vec![Finding::ok("config", message)];
    }
    let mut findings = Vec::new();
    for mut fault in faults {
        // The gate's messages name the host's config, whichever file it was given.
        fault.message = fault.message.replacen(CONFIG, &name, 1);
        findings.push(Finding::failed("config", fault));
    }
    findings
}

pub fn host(gate: &Gate, with_job: bool) -> Result<Vec<Finding>> {
    let kernel = support::check().map(|()| "has cgroup v2, BTF and the BPF file system".to_owned());
    let mut findings = vec![Finding::of("kernel", kernel)];
    let read = gate.world();
    let is_readable = read.is_ok();
    let world = match read {
        Ok(world) => world,
        Err(error) => {
            findings.push(Finding::failed("state", error));
            gate.readable_part_of_world()?
        }
    };
    let state = State::of(&world);
    findings.push(Finding::of("config", config(gate, &world)));
    findings.push(filter(state));
    if state == State::NotSetUp {
        return Ok(findings);
    }
    findings.extend(opens::check(gate, &world, state));
    findings.push(Finding::of("daemon", daemon_and_units()));
    if is_readable {
        findings.push(Finding::of("state", records(gate)));
    }
    findings.extend(disk_room(gate).map(|warning| Finding::warning("disk", warning)));
    let mut inventory = world.inventory.clone();
    let question = Question {
        is_urgent: true,
        ..Question::FRESH
    };
    let nvml = inventory
        .has_nvidia_driver()
        .then(|| gate.ask_nvml(&mut inventory, &world.config, question));
    findings.extend(gpus::check(&inventory, nvml.as_ref()));
    findings.extend(gpus::drained(&world));
    findings.push(pam_line());
    findings.extend(docker::check(&world));

    let schedulers = scheduler::in_use(&world.config);
    for scheduler in &schedulers {
        findings.extend(schedulers::check_wiring(scheduler.as_ref(), gate, &world));
        if with_job {
            let name = format!("{} job", scheduler.name());
            findings.push(Finding::of(
                &name,
                schedulers::run_test_job(scheduler.as_ref(), state),
            ));
        }
    }
    if with_job && schedulers.is_empty() {
        let none = Error::failed("no scheduler runs here").fix("start it, or leave out --job");
        findings.push(Finding::failed("job", none));
    }
    let processes = gate.all_gpu_processes(&world, nvml.and_then(Result::ok).as_ref())?;
    let gaps = coverage::gaps(&world, &schedulers, &processes);
    for (check, warning) in gaps
        .into_iter()
        .chain(coverage::refused_services(&processes))
    {
        findings.push(Finding::warning(check, warning));
    }
    Ok(findings)
}

fn config(gate: &Gate, world: &World) -> Result<String> {
    let file = ConfigFile::of_host(&gate.store)
        .map_err(|error| error.add_hint("then run `gpu-gate reload`"))?;
    if let Some(unknown) = gate.unknown_names(&gate.preview(&file)?).into_iter().next() {
        return Err(unknown);
    }
    if world.switch != Switch::NotSetUp && !file.is_in_force(world) {
        let message = format!("{CONFIG} has changes that are not in force");
        return Err(Error::failed(message).fix("run `gpu-gate reload`"));
    }
    if Path::new(CONFIG).exists() {
        Ok(format!("{CONFIG} is valid"))
    } else {
        Ok("the defaults apply".to_owned())
    }
}

fn filter(state: State) -> Finding {
    const RESTART: &str = "run `systemctl restart gpu-gate`";
    let has_second_filter = Filter::of_host()
        .and_then(|filter| filter.unpinned_links())
        .is_ok_and(|links| !links.is_empty());
    let (message, fix) = match state {
        _ if has_second_filter => (
            "an earlier filter of ours is still attached, and refuses newer jobs and grants",
            RESTART,
        ),
        State::Enforcing => {
            return Finding::ok("filter", "its link is attached to the cgroup root");
        }
        State::Audit => {
            let fix = "see `gpu-gate denials`, then run `gpu-gate setup` without --audit";
            return Finding::warning(
                "filter",
                Error::failed("in audit mode, so nothing is refused").fix(fix),
            );
        }
        State::Paused => (
            "the gate is paused, so every GPU is open to everyone",
            "run `gpu-gate resume`",
        ),
        State::Detached => (
            "its link is not attached, so every GPU is open to everyone",
            RESTART,
        ),
        State::NotSetUp if systemd::is_enabled(UNITS[0]) => (
            "the gate is not set up, though its units are enabled",
            "run `gpu-gate setup`; if this node boots from an image, run `gpu-gate setup --root DIR` \
             on that image",
        ),
        State::NotSetUp => ("the gate is not set up", SET_UP_AGAIN),
    };
    Finding::failed("filter", Error::failed(message).fix(fix))
}

fn daemon_and_units() -> Result<String> {
    if let Some(unit) = UNITS.into_iter().find(|unit| !systemd::is_enabled(unit)) {
        return Err(Error::failed(format!("{unit} will not start at boot"))
            .fix(format!("run `systemctl enable {unit}`")));
    }
    bus::client::ping()?;
    Ok("answers, and starts at boot".to_owned())
}

fn records(gate: &Gate) -> Result<String> {
    gate.store.grants().load()?;
    gate.store.resolved_config().load()?;
    match gate.store.damaged_files()?.first() {
        Some(path) => {
            let message = format!("a damaged file was set aside as {}", path.display());
            Err(Error::failed(message).fix("make its grants again, and delete it"))
        }
        None => Ok(format!("{STATE} is readable")),
    }
}

fn disk_room(gate: &Gate) -> Option<Error> {
    let mut fault = disk::check_replaceable(&Path::new(STATE).join("*")).err()?;
    fault.message += ", so no grant can be made and no event logged";
    if gate.has_unsaved_records() == Ok(true) {
        fault =
            fault.add_hint("until then, a reboot would bring back grants that have been revoked");
    }
    Some(fault)
}

fn pam_line() -> Finding {
    let module = pam::MODULE;
    let stacks = pam::Stacks::of_host();
    let unwired = stacks.unwired_services();
    if !pam::module_is_installed() {
        let missing = Error::failed(format!(
            "{module} is not installed, so logins get no notice"
        ))
        .fix("install the package, and run `gpu-gate setup`");
        return if unwired.is_empty() {
            Finding::failed("pam", missing)
        } else {
            Finding::warning("pam", missing)
        };
    }
    if stacks.services().is_empty() {
        let message = "neither sshd nor login has a PAM stack here, so logins get no notice";
        let fix =
            format!("add `session optional {module}` to the stack that people log in through");
        return Finding::warning("pam", Error::failed(message).fix(fix));
    }
    if !unwired.is_empty() {
        let message = format!("{module} is not in the stack of {}", list(unwired));
        return Finding::failed("pam", Error::failed(message).fix(SET_UP_AGAIN));
    }
    Finding::ok("pam", format!("logins run {module}"))
}
