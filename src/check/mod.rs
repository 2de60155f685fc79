//! `gpu-gate check`: everything that can be wrong with an installation, each with its fix.

pub mod probe;

use std::path::Path;

use serde::Serialize;

use self::probe::Probe;
use crate::error::{Cannot, Error, Result};
use crate::filter::support;
use crate::gate::config_file::{self, CONFIG, Loaded};
use crate::host::users::NOBODY;
use crate::host::{command::Program, systemd};
use crate::policy::world::World;
use crate::report::{coverage, status::State};
use crate::scheduler::{self, Scheduler};
use crate::setup::{UNITS, assets::BINARY, ledger::Ledger, pam};
use crate::text::list;
use crate::wiring::{Change, Undo};
use crate::{bus, gate, store};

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
        Self {
            check: check.to_owned(),
            outcome,
            message,
            fix,
        }
    }

    fn warning(check: &str, error: Error) -> Self {
        Self {
            outcome: Outcome::Warning,
            ..Self::of(check, Err(error))
        }
    }
}

/// A file alone, which needs no rights and says nothing about this host.
pub fn config_file(path: &Path) -> Vec<Finding> {
    let valid = Loaded::from_file(path).map(|loaded| {
        format!(
            "{} is valid, with {} [[access]] rules",
            path.display(),
            loaded.config.access.len()
        )
    });
    vec![Finding::of("config", valid)]
}

pub fn host(with_job: bool) -> Vec<Finding> {
    let world = gate::look();
    let state = State::of(&world);
    let mut findings = vec![
        Finding::of(
            "kernel",
            support::check().map(|()| "has cgroup v2, BTF and the BPF file system".to_owned()),
        ),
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
    let schedulers = scheduler::in_use(&world.config);
    for scheduler in &schedulers {
        let name = scheduler.name();
        match wiring(scheduler.as_ref(), &world) {
            Ok(warnings) => {
                findings.push(Finding::of(name, Ok("runs our hooks".to_owned())));
                findings.extend(
                    warnings
                        .into_iter()
                        .map(|warning| Finding::warning(name, warning)),
                );
            }
            Err(fault) => findings.push(Finding::of(name, Err(fault))),
        }
        if with_job {
            findings.push(Finding::of(
                &format!("{name} job"),
                test_job(scheduler.as_ref(), state),
            ));
        }
    }
    if with_job && schedulers.is_empty() {
        findings.push(Finding::of(
            "job",
            Err(Error::failed("no scheduler runs here").fix("start it, or leave out --job")),
        ));
    }
    let gaps = coverage::gaps(&world, &schedulers)
        .into_iter()
        .chain(coverage::refused_services(&world));
    findings.extend(gaps.map(|(check, warning)| Finding::warning(check, warning)));
    findings
}

fn config(world: &World) -> Result<String> {
    let loaded = Loaded::from_host()
        .map_err(|error| error.add_hint("then run `systemctl reload gpu-gate`"))?;
    if let Some(unknown) = config_file::unknown_names(&loaded.preview()?)
        .into_iter()
        .next()
    {
        return Err(unknown);
    }
    if store::ENABLED.is_set() && !loaded.is_in_force(world) {
        return Err(
            Error::failed(format!("{CONFIG} has changes that are not in force"))
                .fix("run `systemctl reload gpu-gate`"),
        );
    }
    Ok(if Path::new(CONFIG).exists() {
        format!("{CONFIG} is valid")
    } else {
        "the defaults apply".to_owned()
    })
}

fn filter(state: State) -> Finding {
    let fault = |message: &str, fix| Finding::of("filter", Err(Error::failed(message).fix(fix)));
    match state {
        State::Enforcing => Finding::of(
            "filter",
            Ok("its link is attached to the cgroup root".to_owned()),
        ),
        State::Audit => Finding::warning(
            "filter",
            Error::failed("in audit mode, so nothing is refused")
                .fix("see `gpu-gate denials`, then run `gpu-gate setup` without --audit"),
        ),
        State::Paused => fault(
            "the gate is paused, so every GPU is open to everyone",
            "run `gpu-gate resume`",
        ),
        State::Detached => fault(
            "its link is not attached, so every GPU is open to everyone",
            "run `systemctl restart gpu-gate`",
        ),
        State::NotSetUp => fault("the gate is not set up", SET_UP_AGAIN),
    }
}

fn parse_probe(printed: &str) -> Result<Probe> {
    // A site's own hooks may print too.
    serde_json::from_str(
        printed
            .lines()
            .rfind(|line| line.starts_with('{'))
            .unwrap_or_default(),
    )
    .cannot(|| "read the probe's answer")
}

fn refusal(state: State) -> Finding {
    let probe = Program::new(BINARY)
        .args(["probe"])
        .user(NOBODY, NOBODY)
        .run()
        .and_then(|printed| parse_probe(&printed));
    let probe = match probe {
        Ok(probe) => probe,
        Err(error) => return Finding::of("open", Err(error.fix("install gpu-gate again"))),
    };
    let wrongly: Vec<&String> = probe
        .opened
        .iter()
        .filter(|gpu| !probe.allowed.contains(gpu))
        .collect();
    if !wrongly.is_empty() {
        let fault = Error::failed(format!(
            "an unprivileged user opened {} GPUs",
            wrongly.len()
        ))
        .fix("see the filter's line above");
        return if state == State::Audit {
            Finding::warning("open", fault)
        } else {
            Finding::of("open", Err(fault))
        };
    }
    if probe.refused.is_empty() {
        let unproven = Error::failed("no GPU could be tried")
            .fix("load the driver, and run `nvidia-smi` once so that its nodes exist");
        return Finding::warning("open", unproven);
    }
    Finding::of(
        "open",
        Ok(format!(
            "an unprivileged user was refused {} GPUs",
            probe.refused.len()
        )),
    )
}

fn daemon_and_units() -> Result<String> {
    if let Some(unit) = UNITS.into_iter().find(|unit| !systemd::is_enabled(unit)) {
        return Err(Error::failed(format!("{unit} will not start at boot"))
            .fix(format!("run `systemctl enable {unit}`")));
    }
    bus::client::ping().map(|()| "answers, and starts at boot".to_owned())
}

fn records() -> Result<String> {
    store::GRANTS.load()?;
    store::STANDING.load()?;
    match store::damaged_files().first() {
        Some(path) => Err(
            Error::failed(format!("a damaged file was set aside as {path}"))
                .fix("make its grants again, and delete it"),
        ),
        None => Ok(format!("{} is readable", store::STATE)),
    }
}

fn pam_line() -> Finding {
    let stacks = pam::Stacks::of_host();
    let unwired = stacks.unwired_services();
    if pam::module_is_installed() && stacks.services().is_empty() {
        let unknown =
            Error::failed("neither sshd nor login has a PAM stack here, so logins get no notice")
                .fix(format!(
                    "add `session optional {}` to the stack that people log in through",
                    pam::MODULE
                ));
        return Finding::warning("pam", unknown);
    }
    match (pam::module_is_installed(), unwired.is_empty()) {
        (true, true) => Finding::of("pam", Ok(format!("logins run {}", pam::MODULE))),
        (true, false) => Finding::of(
            "pam",
            Err(Error::failed(format!(
                "{} is not in the stack of {}",
                pam::MODULE,
                list(unwired)
            ))
            .fix(SET_UP_AGAIN)),
        ),
        (false, wired) => {
            let missing = Error::failed(format!(
                "{} is not installed, so logins get no notice",
                pam::MODULE
            ))
            .fix("install the package, and run `gpu-gate setup`");
            if wired {
                Finding::of("pam", Err(missing))
            } else {
                Finding::warning("pam", missing)
            }
        }
    }
}

/// Returns the warnings about a scheduler whose jobs get their GPUs.
fn wiring(scheduler: &dyn Scheduler, world: &World) -> Result<Vec<Error>> {
    if let Some(hook) = scheduler
        .hooks()
        .iter()
        .find(|hook| !Path::new(&hook.path()).exists())
    {
        return Err(Error::failed(format!("{} is missing", hook.path())).fix(SET_UP_AGAIN));
    }
    let mut wiring = scheduler.wiring(&world.config, &world.inventory)?;
    if let Some(fault) = wiring.fault {
        return Err(fault);
    }
    match wiring.spare {
        Some(spare) => wiring.warnings.push(spare),
        None => check_made(scheduler, &wiring.changes)?,
    }
    if scheduler.tree()?.cgroup.is_none() {
        return Err(Error::failed(format!(
            "{} is wired, but is not running",
            scheduler.title()
        ))
        .fix("start it"));
    }
    Ok(wiring.warnings)
}

fn check_made(scheduler: &dyn Scheduler, wanted: &[Change]) -> Result<()> {
    for change in wanted {
        if let Some(shown) = change.pending()? {
            let why = || format!(": {}", shown.lines().next().unwrap_or_default());
            let place = change
                .path()
                .map_or_else(why, |path| format!(" in {}", path.display()));
            return Err(Error::failed(format!(
                "{} is not wired to the gate{place}",
                scheduler.title()
            ))
            .fix(SET_UP_AGAIN));
        }
    }
    for entry in Ledger::load()?
        .entries
        .iter()
        .filter(|entry| entry.is_obsolete(scheduler.name(), wanted))
    {
        if let Some(path) = entry.undo.iter().find_map(Undo::path) {
            let stale = format!(
                "{} is left from an earlier configuration of {}",
                path.display(),
                scheduler.title()
            );
            return Err(Error::failed(stale).fix(SET_UP_AGAIN));
        }
    }
    Ok(())
}

fn test_job(scheduler: &dyn Scheduler, state: State) -> Result<String> {
    let printed = scheduler
        .run_test_job(&[BINARY, "probe"])
        .map_err(|error| {
            if error.fix.is_some() {
                error
            } else {
                error.fix("try again when a GPU is free")
            }
        })?;
    let Probe {
        opened,
        allocated,
        visible,
        ..
    } = parse_probe(&printed)?;
    let allocated = allocated.ok_or_else(|| {
        let fix = format!(
            "{SET_UP_AGAIN}; if a script of yours is meant to call the hook, see why it does not"
        );
        Error::failed("the job had no record, so our hook did not run").fix(fix)
    })?;
    let is_enforcing = state == State::Enforcing;
    let is_right = match is_enforcing {
        true => {
            opened == allocated
                && visible
                    .as_deref()
                    .is_none_or(|visible| names_only(visible, &allocated))
        }
        false => allocated.iter().all(|gpu| opened.contains(gpu)),
    };
    // An exclusive partition gives a job more than the one GPU that it asked for.
    if allocated.is_empty() || !is_right {
        let visible = visible.unwrap_or_default();
        let found = format!(
            "a job was allocated {}, opened {}, and had CUDA_VISIBLE_DEVICES={visible}",
            list(allocated),
            list(opened)
        );
        return Err(Error::failed(found).fix(format!(
            "restart {}, and see the other lines here",
            scheduler.title()
        )));
    }
    let what = if is_enforcing {
        "was allocated, opened and saw only"
    } else {
        "was allocated, and opened,"
    };
    Ok(format!("{what} {}", list(allocated)))
}

/// Whether a confined job's `CUDA_VISIBLE_DEVICES` names some of its GPUs, and no others.
fn names_only(visible: &str, allocated: &[String]) -> bool {
    visible.split(',').all(|name| match name.parse::<usize>() {
        Ok(number) => number < allocated.len(),
        Err(_) => name.len() > 4 && allocated.iter().any(|uuid| uuid.starts_with(name)),
    })
}
