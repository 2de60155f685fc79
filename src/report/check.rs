//! `gpu-gate check`: everything that can be wrong with an installation, each with its fix.

use std::path::Path;

use serde::Serialize;

use super::probe::Probe;
use super::status::State;
use crate::error::{Cannot, Error, Result};
use crate::filter::support;
use crate::gate::config_file::{self, CONFIG, Loaded};
use crate::host::{command::Program, systemd, users};
use crate::policy::world::World;
use crate::scheduler::{self, Scheduler};
use crate::setup::{UNITS, Undo, assets::BINARY, ledger::Ledger, pam};
use crate::text::list;
use crate::{daemon, gate, store};

/// The unprivileged uid that tries to open a GPU.
pub const NOBODY: u32 = 65_534;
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
        let (outcome, message, fix) = match found {
            Ok(message) => (Outcome::Ok, message, None),
            Err(error) => (Outcome::Failed, error.message, error.fix),
        };
        Self { check: check.to_owned(), outcome, message, fix }
    }

    fn warning(check: &str, error: Error) -> Self {
        Self { outcome: Outcome::Warning, ..Self::of(check, Err(error)) }
    }
}

/// A file alone, which needs no rights and says nothing about this host.
pub fn config_file(path: &Path) -> Vec<Finding> {
    let valid = Loaded::from_file(path)
        .map(|loaded| format!("{} is valid, with {} [[access]] rules", path.display(), loaded.config.access.len()));
    vec![Finding::of("config", valid)]
}

pub fn host(with_job: bool) -> Vec<Finding> {
    let world = gate::look();
    let state = State::of(&world);
    let mut findings = vec![
        Finding::of("kernel", support::check().map(|()| "has cgroup v2, BTF and the BPF file system".to_owned())),
        Finding::of("config", config(&world)),
        filter(state),
    ];
    if state == State::NotSetUp {
        return findings;
    }
    findings.extend([
        refusal(state),
        Finding::of("daemon", daemon_and_units()),
        Finding::of("state", records()),
        pam_line(),
    ]);
    for scheduler in scheduler::in_use() {
        findings.push(Finding::of(scheduler.name(), wiring(scheduler, &world)));
        findings.extend(with_job.then(|| Finding::of(&format!("{} job", scheduler.name()), trial(scheduler))));
    }
    if with_job && scheduler::in_use().next().is_none() {
        findings
            .push(Finding::of("job", Err(Error::failed("no scheduler runs here").fix("start it, or leave out --job"))));
    }
    findings.extend(docker().map(|warning| Finding::warning("docker", warning)));
    findings
}

fn config(world: &World) -> Result<String> {
    let loaded = Loaded::from_host().map_err(|error| error.also("then run `systemctl reload gpu-gate`"))?;
    if let Some(unknown) = config_file::unknown_names(&loaded.preview()?).into_iter().next() {
        return Err(unknown);
    }
    if store::ENABLED.is_set() && !loaded.is_in_force(world) {
        return Err(
            Error::failed(format!("{CONFIG} has changes that are not in force")).fix("run `systemctl reload gpu-gate`")
        );
    }
    Ok(if Path::new(CONFIG).exists() { format!("{CONFIG} is valid") } else { "the defaults apply".to_owned() })
}

fn filter(state: State) -> Finding {
    let fault = |message: &str, fix| Finding::of("filter", Err(Error::failed(message).fix(fix)));
    match state {
        State::Enforcing => Finding::of("filter", Ok("its link is attached to the cgroup root".to_owned())),
        State::Audit => Finding::warning(
            "filter",
            Error::failed("in audit mode, so nothing is refused")
                .fix("see `gpu-gate denials`, then run `gpu-gate setup` without --audit"),
        ),
        State::Paused => fault("the gate is paused, so every GPU is open to everyone", "run `gpu-gate resume`"),
        State::Detached => {
            fault("its link is not attached, so every GPU is open to everyone", "run `systemctl restart gpu-gate`")
        }
        State::NotSetUp => fault("the gate is not set up", SET_UP_AGAIN),
    }
}

fn parse_probe(printed: &str) -> Result<Probe> {
    // A site's own hooks may print too.
    serde_json::from_str(printed.lines().rfind(|line| line.starts_with('{')).unwrap_or_default())
        .cannot(|| "read the probe's answer")
}

fn refusal(state: State) -> Finding {
    let probe =
        Program::new(BINARY).args(["probe"]).user(NOBODY, NOBODY).run().and_then(|printed| parse_probe(&printed));
    let probe = match probe {
        Ok(probe) => probe,
        Err(error) => return Finding::of("open", Err(error.fix("install gpu-gate again"))),
    };
    let wrongly: Vec<&String> = probe.opened.iter().filter(|gpu| !probe.allowed.contains(gpu)).collect();
    if !wrongly.is_empty() {
        let fault = Error::failed(format!("an unprivileged user opened {} GPUs", wrongly.len()))
            .fix("see the filter's line above");
        return if state == State::Audit { Finding::warning("open", fault) } else { Finding::of("open", Err(fault)) };
    }
    if probe.refused.is_empty() {
        let unproven = Error::failed("no GPU could be tried")
            .fix("load the driver, and run `nvidia-smi` once so that its nodes exist");
        return Finding::warning("open", unproven);
    }
    Finding::of("open", Ok(format!("an unprivileged user was refused {} GPUs", probe.refused.len())))
}

fn daemon_and_units() -> Result<String> {
    if let Some(unit) = UNITS.into_iter().find(|unit| !systemd::is_enabled(unit)) {
        return Err(
            Error::failed(format!("{unit} will not start at boot")).fix(format!("run `systemctl enable {unit}`"))
        );
    }
    daemon::client::ping().map(|()| "answers, and starts at boot".to_owned())
}

fn records() -> Result<String> {
    store::GRANTS.load()?;
    store::STANDING.load()?;
    match store::damaged_files().first() {
        Some(path) => Err(Error::failed(format!("a damaged file was set aside as {path}"))
            .fix("make its grants again, and delete it")),
        None => Ok(format!("{} is readable", store::STATE)),
    }
}

fn pam_line() -> Finding {
    let unwired = pam::unwired_services(Path::new(pam::DIRECTORY));
    match (pam::module_is_installed(), unwired.is_empty()) {
        (true, true) => Finding::of("pam", Ok(format!("logins run {}", pam::MODULE))),
        (true, false) => Finding::of(
            "pam",
            Err(Error::failed(format!("{} is not in the stack of {}", pam::MODULE, list(unwired))).fix(SET_UP_AGAIN)),
        ),
        (false, wired) => {
            let missing = Error::failed(format!("{} is not installed, so logins get no notice", pam::MODULE))
                .fix("install the package, and run `gpu-gate setup`");
            if wired { Finding::of("pam", Err(missing)) } else { Finding::warning("pam", missing) }
        }
    }
}

fn wiring(scheduler: &dyn Scheduler, world: &World) -> Result<String> {
    if let Some(hook) = scheduler.hooks().iter().find(|hook| !Path::new(&hook.path()).exists()) {
        return Err(Error::failed(format!("{} is missing", hook.path())).fix(SET_UP_AGAIN));
    }
    let wanted = scheduler.wiring(&world.config, &world.inventory)?;
    for change in &wanted {
        if let Some(shown) = change.pending()? {
            let why = || format!(": {}", shown.lines().next().unwrap_or_default());
            let place = change.path().map_or_else(why, |path| format!(" in {}", path.display()));
            return Err(
                Error::failed(format!("{} is not wired to the gate{place}", scheduler.title())).fix(SET_UP_AGAIN)
            );
        }
    }
    for entry in Ledger::load()?.entries.iter().filter(|entry| entry.is_obsolete(scheduler.name(), &wanted)) {
        if let Some(path) = entry.undo.iter().find_map(Undo::path) {
            let stale = format!("{} is left from an earlier configuration of {}", path.display(), scheduler.title());
            return Err(Error::failed(stale).fix(SET_UP_AGAIN));
        }
    }
    let stopped = || Error::failed(format!("{} is wired, but is not running", scheduler.title())).fix("start it");
    scheduler.tree()?.cgroup.map(|_| "runs our hooks".to_owned()).ok_or_else(stopped)
}

fn trial(scheduler: &dyn Scheduler) -> Result<String> {
    let printed = scheduler
        .run_trial(&[BINARY, "probe"])
        .map_err(|error| if error.fix.is_some() { error } else { error.fix("try again when a GPU is free") })?;
    let Probe { opened, allocated, visible, .. } = parse_probe(&printed)?;
    let allocated =
        allocated.ok_or_else(|| Error::failed("the job had no record, so our hook did not run").fix(SET_UP_AGAIN))?;
    let visible = visible.unwrap_or_default();
    let is_named = |gpu: &String| visible == "0" || (visible.len() > 4 && gpu.starts_with(&visible));
    if allocated.len() != 1 || opened != allocated || !allocated.iter().all(is_named) {
        let found = format!(
            "a one-GPU job was allocated {}, opened {}, and had CUDA_VISIBLE_DEVICES={visible}",
            list(allocated),
            list(opened)
        );
        return Err(Error::failed(found).fix(format!("restart {}, and see the other lines here", scheduler.title())));
    }
    Ok(format!("was allocated, opened and saw only {}", allocated[0]))
}

fn docker() -> Option<Error> {
    let (_, members) = users::group("docker").ok()??;
    (!members.is_empty()).then(|| {
        Error::failed(format!("members of the docker group can get round the gate: {}", list(members)))
            .fix("give them rootless podman instead; an [[access]] rule for system.slice/docker-* stops only accidents")
    })
}
