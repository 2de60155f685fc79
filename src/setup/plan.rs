//! What `setup` will do on this host, and doing it.

use std::path::Path;

use super::ledger::{self, Ledger};
use super::preview::{as_note, effect_of};
use super::removal::switch_off;
use super::steps::{Part, Steps, with_rollback};
use super::{ADDITIONS, AUDIT, DOCKER, ENABLING, FILES, PAM, Preview, UNITS};
use super::{additions, assets, audit, borrowing, docker, impact, pam, preflight, units};
use crate::error::Result;
use crate::filter::Filter;
use crate::gate::config_file::ConfigFile;
use crate::gate::{self, Gate};
use crate::host::systemd::{self, systemctl};
use crate::host::users;
use crate::policy::config::Mode;
use crate::policy::decision::Command;
use crate::policy::processes::GpuProcess;
use crate::policy::world::{Switch, World};
use crate::report::{advice, containers, coverage};
use crate::scheduler::{self, Scheduler};
use crate::wiring::Change;

/// The flags of `setup`.
#[derive(Clone, Copy)]
pub struct Options {
    pub audit: bool,
    pub borrow: bool,
    pub docker: bool,
}

pub struct Plan<'a> {
    gate: &'a Gate,
    /// Those that have a GPU open, as the new config would judge them.
    processes: Vec<GpuProcess>,
    steps: Steps,
    /// Whether the gate is already running, with the config that it should have.
    is_running: bool,
    adopts_containers: bool,
    world: World,
    schedulers: Vec<Box<dyn Scheduler>>,
    /// What the schedulers' adapters have to say.
    notes: Vec<String>,
}

/// The files that setup installs itself. Those that a package put there are left to the package.
fn file_changes(ledger: &Ledger) -> Result<Vec<Change>> {
    let mut changes = Vec::new();
    for change in assets::under(Path::new("/"))? {
        let undo = change.undo();
        let is_ours = ledger.entries.iter().any(|entry| entry.undo == undo);
        let is_missing = change
            .path()
            .is_some_and(|path| path.symlink_metadata().is_err());
        if is_ours || is_missing {
            changes.push(change);
        }
    }
    Ok(changes)
}

impl<'a> Plan<'a> {
    /// Works out what setup would do, and fails if it could not. This changes nothing.
    pub fn make(gate: &'a Gate, options: Options) -> Result<Self> {
        preflight::check_host()?;
        let (mut config, config_change) = audit::config_change(&gate.store, options.audit)?;
        let mut added = Vec::new();
        if options.borrow && config.config.borrow.is_empty() {
            let rule = borrowing::rule_for(gate.inventory(&config.config)?.gpus.len())?;
            config = ConfigFile::from_text(additions::appended(&config.text, &rule))?;
            added.push(rule);
        }
        if options.docker && !config.config.follow_caller {
            config = ConfigFile::from_text(additions::appended(&config.text, docker::SETTING))
                .map_err(|_| docker::has_own_table())?;
            added.push(docker::SETTING.to_owned());
        }
        let mut world = gate.preview(&config)?;
        let ledger = Ledger::load(&gate.store)?;

        let mut parts = vec![
            Part::new(FILES, file_changes(&ledger)?),
            Part::new(AUDIT, config_change),
            Part::new(ADDITIONS, additions::change(&added)?),
        ];
        let schedulers = scheduler::in_use(&world.config);
        let mut notes = Vec::new();
        for scheduler in &schedulers {
            let wiring = scheduler.wiring(&world.config, &world.inventory)?;
            parts.push(Part::new(scheduler.name(), wiring.changes));
            notes.extend(wiring.warnings.iter().map(as_note));
            notes.extend(wiring.advice);
        }
        if pam::module_is_installed() {
            parts.push(Part::new(PAM, pam::Stacks::of_host().changes()?));
        }
        let (proxy, warnings) = docker::changes(&world)?;
        parts.push(Part::new(DOCKER, proxy));
        notes.extend(warnings.iter().map(as_note));
        parts.push(Part::new(ENABLING, [units::enabling()]));
        // So that the preview judges each process as the filter will.
        let adopts_containers = world.config.follow_caller && !world.containers.are_followed;
        if adopts_containers {
            world.containers.follow(gate::containers::existing()?);
        }

        let steps = Steps::new(ledger, parts)?;
        let is_attached_or_paused =
            world.switch == Switch::Paused || Filter::of_host()?.is_attached();
        let is_running = world.switch != Switch::NotSetUp
            && is_attached_or_paused
            && config.is_in_force(&gate.readable_part_of_world()?)
            && systemd::is_active(UNITS[1]);
        let plan = Self {
            gate,
            processes: gate.preview_gpu_processes(&world)?,
            steps,
            is_running,
            adopts_containers,
            world,
            schedulers,
            notes,
        };
        if !plan.is_empty() {
            plan.check_feasible()?;
        }
        Ok(plan)
    }

    /// Finds what would make [`Plan::apply`] fail, before anything is changed.
    fn check_feasible(&self) -> Result<()> {
        preflight::check_store()?;
        preflight::check_changes(self.steps.pending())?;
        for scheduler in self.to_reload() {
            scheduler.check_reload()?;
            scheduler.check_running_jobs(&self.world.inventory)?;
        }
        Ok(())
    }

    fn is_empty(&self) -> bool {
        self.steps.is_empty() && self.is_running
    }

    fn was_set_up(&self) -> bool {
        self.world.switch != Switch::NotSetUp
    }

    pub fn mode(&self) -> Mode {
        self.world.config.mode
    }

    /// The schedulers that must reread their configuration. Before the first attach that is all of
    /// them, since lines that the admin added may not be in force yet.
    fn to_reload(&self) -> Vec<&dyn Scheduler> {
        let is_affected =
            |scheduler: &&dyn Scheduler| !self.was_set_up() || self.steps.changes(scheduler.name());
        self.schedulers
            .iter()
            .map(Box::as_ref)
            .filter(is_affected)
            .collect()
    }

    pub fn preview(&self) -> Result<Preview> {
        if self.is_empty() {
            return Ok(Preview::new(Vec::new(), self.notes()));
        }
        let mut steps = self.steps.shown(&self.schedulers)?;
        for scheduler in self.to_reload() {
            let step = ledger::reload_shown(scheduler);
            if !steps.contains(&step) {
                steps.push(step);
            }
        }
        let how = effect_of(self.mode());
        steps.push(format!("attach the filter, {how}, and start {}", UNITS[1]));
        Ok(Preview {
            affected: impact::describe(&self.world, &self.processes),
            ..Preview::new(steps, self.notes())
        })
    }

    pub fn closing_words(&self) -> String {
        borrowing::closing_words(&self.world)
    }

    fn notes(&self) -> Vec<String> {
        let mut notes: Vec<String> = self
            .gate
            .unknown_names(&self.world)
            .iter()
            .map(as_note)
            .collect();
        notes.extend_from_slice(&self.notes);
        notes.extend(
            coverage::gaps(&self.world, &self.schedulers, &self.processes)
                .iter()
                .map(|(_, gap)| as_note(gap)),
        );
        let starts_audit = self.mode() == Mode::Audit && !self.gate.is_open_to_all();
        if starts_audit {
            notes.extend(advice::disturbed_jobs(&self.world));
        }
        if !self.world.config.follow_caller {
            notes.extend(containers::widened(&self.world));
            notes.extend(containers::using_the_proxy(&self.world));
        } else if starts_audit {
            notes.extend(containers::widened(&self.world));
        }
        if !pam::module_is_installed() {
            notes.push(format!(
                "{} is not installed. GPUs are gated all the same, but logins get no notice, and \
                 [[access]] rules miss group members that the group does not list. The package \
                 and `make install` include it.",
                pam::MODULE
            ));
        }
        if self.world.inventory.gpus.is_empty() {
            notes.push(
                "No GPU was found. NVIDIA's are gated from the moment that their driver loads."
                    .to_owned(),
            );
        }
        if self.schedulers.is_empty() && self.world.config.borrow.is_empty() {
            notes.push(
                "No scheduler was found, so GPUs come only by grant, [[access]] rule or \
                 `gpu-gate job start`. If yours is stopped, start it and run setup again."
                    .to_owned(),
            );
        }
        if self.world.switch == Switch::Paused {
            notes.push("The gate is paused, and stays so until `gpu-gate resume`.".to_owned());
        }
        notes
    }

    /// Makes every change, or if one fails, leaves the host as it was.
    pub fn apply(&self) -> Result<()> {
        let backups = self.steps.backups();
        let mut ledger = self.steps.ledger.clone();
        if let Err(error) = self.make_changes(&mut ledger) {
            return Err(with_rollback(error, self.roll_back(&ledger, &backups)));
        }
        tracing::info!(event = "setup", by = %users::operator(), "the gate is set up");
        Ok(())
    }

    /// Undoes a setup that failed. `reached` is the ledger as that setup left it.
    fn roll_back(&self, reached: &Ledger, backups: &[Change]) -> Result<()> {
        let was_enabled = self.was_set_up();
        if !was_enabled {
            switch_off(&self.gate.store)?;
        }
        let mut to_undo = self.steps.restore(backups, reached)?;
        if was_enabled {
            to_undo.extend(self.steps.touched_parts());
        }
        ledger::undo(&to_undo, &self.schedulers)?;

        // With the gate off, entries can remain from an interrupted setup. Undo still needs those.
        if !was_enabled && self.steps.ledger.entries.is_empty() {
            return self.gate.store.forget_setup();
        }
        self.steps.ledger.save(&self.gate.store)?;
        if was_enabled {
            self.gate.reload()?;
        }
        Ok(())
    }

    fn make_changes(&self, ledger: &mut Ledger) -> Result<()> {
        let schedulers = self.to_reload();
        let _setting_up = self.gate.store.begin_setup()?;
        self.steps
            .make(ledger, &self.gate.store, &self.schedulers)?;

        // From here every new job gets its record from a hook. The older ones get theirs now.
        for scheduler in schedulers {
            scheduler.reload()?;
            let running =
                scheduler.running_jobs(&self.world, &|describe| self.gate.choose_job(describe))?;
            self.gate.adopt_jobs(running)?;
            // This fails if the scheduler has not taken up what was written.
            scheduler.wiring(&self.world.config, &self.world.inventory)?;
        }
        // The proxy records each new start by now, so no container falls between the two.
        if !self.world.config.follow_caller {
            self.gate.forget_containers()?;
        } else if self.adopts_containers {
            self.gate.adopt_containers()?;
        }
        self.gate.reload()?;
        self.gate.store.enable()?;
        self.gate.transact(Command::Sync)?;
        // After an enable with no reload, systemctl would say of every unit that its file has
        // changed.
        if self.steps.changes(FILES) || self.steps.changes(ENABLING) {
            systemctl(&["daemon-reload"])?;
        }
        if self.steps.changes(FILES) {
            systemctl(&["reload", "dbus.service"])?;
        }
        let _ = systemctl(&["reset-failed", UNITS[1]]);
        systemctl(&["restart", UNITS[1]])
            .map(drop)
            .map_err(|error| error.fix("see `journalctl -u gpu-gate`"))
    }
}
