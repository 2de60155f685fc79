//! What `setup` will do on this host, and doing it.

use std::collections::BTreeSet;
use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use super::ledger::{self, Entry, Ledger};
use super::removal::switch_off;
use super::{FILES, UNITS, additions, assets, borrowing, docker, impact, pam, preflight, preview};
use crate::error::{Error, Result};
use crate::filter::Filter;
use crate::gate::config_file::ConfigFile;
use crate::gate::{self, Gate};
use crate::host::systemd::{self, systemctl};
use crate::host::users;
use crate::policy::config::Mode;
use crate::policy::decision::Command;
use crate::policy::processes::GpuProcess;
use crate::policy::world::Switch;
use crate::policy::world::World;
use crate::report::{advice, containers, coverage};
use crate::scheduler::{self, Scheduler};
use crate::store::CONFIG;
use crate::wiring::{Action, Block, Change, Text, Undo, take_apart};

/// The parts of the ledger for the config's audit block and additions, for Docker's proxy, and for
/// enabling our units.
const AUDIT: &str = "config";
const ADDITIONS: &str = "additions";
const DOCKER: &str = "docker";
const ENABLING: &str = "units";

/// The flags of `setup`.
#[derive(Clone, Copy)]
pub struct Options {
    pub audit: bool,
    pub borrow: bool,
    pub docker: bool,
}

/// The changes that one part of the setup wants, such as `pam` or a scheduler.
struct Part {
    name: &'static str,
    wanted: Vec<Change>,
}

/// A change that is not in place yet.
struct Pending {
    part: &'static str,
    change: Change,
    /// Its step in the preview.
    shown: String,
}

pub struct Plan<'a> {
    gate: &'a Gate,
    /// Those that have a GPU open, as the new config would judge them.
    processes: Vec<GpuProcess>,
    pending: Vec<Pending>,
    /// Earlier changes that are no longer wanted.
    obsolete: Vec<Entry>,
    ledger: Ledger,
    /// Whether the gate is already running, with the config that it should have.
    is_running: bool,
    adopts_containers: bool,
    world: World,
    schedulers: Vec<Box<dyn Scheduler>>,
    /// What the schedulers' adapters have to say.
    notes: Vec<String>,
}

/// The config as it will be. `--audit` overrides its mode with a block that a later setup removes.
fn config_change(gate: &Gate, audit: bool) -> Result<(ConfigFile, Option<Change>)> {
    let current = ConfigFile::of_host(&gate.store)?;
    let file = Text::read(Path::new(CONFIG))?;
    let (text, present) = take_apart(&file.map(|file| file.text).unwrap_or_default());
    if let Some(line) = present
        .lines
        .iter()
        .find(|line| !line.is_empty() && !sets_mode(line))
    {
        return Err(Error::failed(format!(
            "{CONFIG} has {line:?} inside setup's own block, where it would be lost"
        ))
        .fix("move your lines below `# END gpu-gate`"));
    }
    let own = ConfigFile::from_text(text.clone()).unwrap_or(current);
    if !audit || own.config.mode == Mode::Audit {
        return Ok((own, None));
    }

    let block = Block {
        lines: vec![
            "mode = \"audit\"  # `gpu-gate setup` without --audit starts enforcing".to_owned(),
        ],
        disabled: lines_that_set_mode(&text),
        at_top: true,
    };
    let audited = ConfigFile::from_text(block.put_into(&text))?;
    let path = CONFIG.into();
    Ok((audited, Some(Change::Edit { path, block })))
}

fn sets_mode(line: &str) -> bool {
    let key = line.split('=').next().unwrap_or_default();
    key.trim()
        .trim_matches(['"', '\''])
        .eq_ignore_ascii_case("mode")
}

/// The numbers of the lines, above the first table, that set `mode`.
fn lines_that_set_mode(text: &str) -> BTreeSet<usize> {
    let mut numbers = BTreeSet::new();
    for (number, line) in text.trim_start_matches('\u{feff}').lines().enumerate() {
        if line.trim_start().starts_with('[') {
            break;
        }
        if sets_mode(line) {
            numbers.insert(number);
        }
    }
    numbers
}

fn systemctl_on_units(verb: &str) -> Undo {
    let words = ["systemctl", verb, "--no-reload", UNITS[0], UNITS[1]];
    Undo::Run(words.map(str::to_owned).to_vec())
}

fn unit_change() -> Change {
    Change::Action(Action {
        shown: format!("run systemctl enable {}", UNITS.join(" ")),
        is_done: UNITS.into_iter().all(systemd::is_enabled),
        writes: vec![Path::new("/etc/systemd/system/multi-user.target.wants").join(UNITS[1])],
        run: Box::new(|| systemctl_on_units("enable").run()),
        undo: vec![systemctl_on_units("disable")],
    })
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

/// The earlier changes that no part wants any more.
fn obsolete_entries(ledger: &Ledger, parts: &[Part]) -> Result<Vec<Entry>> {
    let mut entries = ledger.entries.clone();
    // A config that was copied from another host can have the audit block, but no ledger entry.
    let audit_block = Entry {
        part: AUDIT.to_owned(),
        undo: vec![Undo::Unedit(CONFIG.into())],
    };
    if !entries.contains(&audit_block) && !audit_block.undo[0].shown()?.is_empty() {
        entries.push(audit_block);
    }
    entries.retain(|entry| {
        parts
            .iter()
            .any(|part| entry.is_obsolete(part.name, &part.wanted))
    });
    Ok(entries)
}

fn pending_changes(parts: Vec<Part>) -> Result<Vec<Pending>> {
    let mut pending = Vec::new();
    for Part { name: part, wanted } in parts {
        for change in wanted {
            if let Some(shown) = change.pending()? {
                pending.push(Pending {
                    part,
                    change,
                    shown,
                });
            }
        }
    }
    Ok(pending)
}

impl Part {
    fn new(name: &'static str, wanted: impl IntoIterator<Item = Change>) -> Self {
        let wanted = wanted.into_iter().collect();
        Self { name, wanted }
    }
}

impl<'a> Plan<'a> {
    /// Works out what setup would do, and fails if it could not. This changes nothing.
    pub fn make(gate: &'a Gate, options: Options) -> Result<Self> {
        preflight::check_host()?;
        let (mut config, config_change) = config_change(gate, options.audit)?;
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
        let addition = (!added.is_empty()).then(|| additions::change(added.join("\n")));
        let mut world = gate.preview(&config)?;
        let ledger = Ledger::load(&gate.store)?;

        let mut parts = vec![
            Part::new(FILES, file_changes(&ledger)?),
            Part::new(AUDIT, config_change),
            Part::new(ADDITIONS, addition.transpose()?),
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
            parts.push(Part::new("pam", pam::Stacks::of_host().changes()?));
        }
        let (proxy, warnings) = docker::changes(&world)?;
        parts.push(Part::new(DOCKER, proxy));
        notes.extend(warnings.iter().map(as_note));
        parts.push(Part::new(ENABLING, [unit_change()]));
        // So that the preview judges each process as the filter will.
        let adopts_containers = world.config.follow_caller && !world.containers.are_followed;
        if adopts_containers {
            world.containers.follow(gate::containers::existing()?);
        }

        let obsolete = obsolete_entries(&ledger, &parts)?;
        let pending = pending_changes(parts)?;
        let is_attached_or_paused =
            world.switch == Switch::Paused || Filter::of_host()?.is_attached();
        let is_running = world.switch != Switch::NotSetUp
            && is_attached_or_paused
            && config.is_in_force(&gate.readable_part_of_world()?)
            && systemd::is_active(UNITS[1]);
        let plan = Self {
            gate,
            processes: gate.preview_gpu_processes(&world)?,
            pending,
            obsolete,
            ledger,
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
        preflight::check_changes(self.pending.iter().map(|pending| &pending.change))?;
        for scheduler in self.to_reload() {
            scheduler.check_reload()?;
            scheduler.check_running_jobs(&self.world.inventory)?;
        }
        Ok(())
    }

    pub fn is_empty(&self) -> bool {
        self.pending.is_empty() && self.obsolete.is_empty() && self.is_running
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
            |scheduler: &&dyn Scheduler| !self.was_set_up() || self.changes(scheduler.name());
        self.schedulers
            .iter()
            .map(Box::as_ref)
            .filter(is_affected)
            .collect()
    }

    /// Whether a part has a change pending.
    fn changes(&self, name: &str) -> bool {
        self.pending.iter().any(|pending| pending.part == name)
    }

    pub fn shown(&self) -> Result<String> {
        let mut steps = Vec::new();
        for pending in &self.pending {
            steps.push(pending.shown.clone());
        }
        steps.extend(ledger::undo_shown(&self.obsolete, &self.world.config)?);
        for scheduler in self.to_reload() {
            let step = ledger::reload_shown(scheduler);
            if !steps.contains(&step) {
                steps.push(step);
            }
        }
        let how = match self.mode() {
            Mode::Audit => "in audit mode, refusing nothing",
            Mode::Enforce => "refusing GPUs to all but jobs and grants",
        };
        steps.push(format!("attach the filter, {how}, and start {}", UNITS[1]));
        Ok(preview::numbered("Setup will:", &steps))
    }

    /// Who would be refused, and the rule that would spare each.
    pub fn affected_processes(&self) -> Vec<String> {
        impact::describe(&self.world, &self.processes)
    }

    pub fn closing_words(&self) -> String {
        borrowing::closing_words(&self.world)
    }

    /// What the admin should know, though nothing stops the setup.
    pub fn notes(&self) -> Vec<String> {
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
        let was_enabled = self.was_set_up();
        let backups = self.backups();
        let mut ledger = self.ledger.clone();
        let Err(error) = self.make_changes(&mut ledger) else {
            tracing::info!(event = "setup", by = %users::operator(), "the gate is set up");
            return Ok(());
        };
        let hint = match self.roll_back(&ledger, &backups, was_enabled) {
            Ok(()) => "everything that setup had changed is as it was".to_owned(),
            Err(second) => format!(
                "rolling back failed too ({}); run `gpu-gate setup --undo`",
                second.message
            ),
        };
        Err(error.add_hint(hint))
    }

    /// The changes that would put each file that this plan touches back as it is now.
    fn backups(&self) -> Vec<Change> {
        let mut paths = Vec::new();
        for pending in &self.pending {
            paths.extend(pending.change.path());
        }
        for entry in &self.obsolete {
            paths.extend(entry.undo.iter().filter_map(Undo::path));
        }
        let mut backups: Vec<Change> = paths.into_iter().flat_map(backups_of).collect();
        if self.changes(ADDITIONS) {
            let config = Path::new(CONFIG);
            if config.exists() {
                backups.extend(backups_of(config));
            } else {
                // An empty config means what no config does.
                backups.push(Change::file(config, "", 0o644));
            }
        }
        backups
    }

    /// Undoes a setup that failed. `reached` is the ledger as that setup left it.
    fn roll_back(&self, reached: &Ledger, backups: &[Change], was_enabled: bool) -> Result<()> {
        if !was_enabled {
            switch_off(&self.gate.store)?;
        }
        for backup in backups {
            if backup.pending()?.is_some() {
                backup.make()?;
            }
        }

        let mut to_undo = reached.entries.clone();
        to_undo.retain(|entry| !self.ledger.entries.contains(entry));
        if was_enabled {
            // An entry with no steps has its scheduler reread the files that were put back.
            for pending in &self.pending {
                to_undo.push(Entry::without_steps(pending.part));
            }
            for entry in &self.obsolete {
                to_undo.push(Entry::without_steps(&entry.part));
            }
        }
        ledger::undo(&to_undo, &self.world.config)?;

        // With the gate off, entries can remain from an interrupted setup. Undo still needs those.
        if !was_enabled && self.ledger.entries.is_empty() {
            return self.gate.store.forget_setup();
        }
        self.ledger.save(&self.gate.store)?;
        if was_enabled {
            self.gate.reload().map(drop)
        } else {
            Ok(())
        }
    }

    /// Each change enters `ledger`, and is saved, before it is made.
    fn make_changes(&self, ledger: &mut Ledger) -> Result<()> {
        let schedulers = self.to_reload();
        let _setting_up = self.gate.store.begin_setup()?;
        for Pending { part, change, .. } in &self.pending {
            let entry = Entry {
                part: (*part).to_owned(),
                undo: change.undo(),
            };
            if *part != ADDITIONS && !ledger.entries.contains(&entry) {
                ledger.entries.push(entry);
                ledger.save(&self.gate.store)?;
            }
            change.make()?;
        }
        ledger::undo(&self.obsolete, &self.world.config)?;
        ledger
            .entries
            .retain(|entry| !self.obsolete.contains(entry));
        ledger.save(&self.gate.store)?;

        // From here every new job gets its record from a hook. The older ones get theirs now.
        for scheduler in schedulers {
            scheduler.reload()?;
            let running =
                scheduler.running_jobs(&self.world, &|describe| self.gate.choose_job(describe))?;
            self.gate.adopt_jobs(running)?;
            // Only now can it show that a scheduler does not read what was written.
            scheduler.wiring(&self.world.config, &self.world.inventory)?;
        }
        // The proxy records each new start by now, so no container falls between the two.
        if !self.world.config.follow_caller {
            self.gate.forget_containers()?;
        } else if self.adopts_containers {
            self.gate.adopt_containers()?;
        }
        self.gate.reload()?;
        self.gate.store.set_enabled(true)?;
        self.gate.transact(Command::Sync)?;
        // After an enable with no reload, systemctl would say of every unit that its file has
        // changed.
        if self.changes(FILES) || self.changes(ENABLING) {
            systemctl(&["daemon-reload"])?;
        }
        if self.changes(FILES) {
            systemctl(&["reload", "dbus.service"])?;
        }
        let _ = systemctl(&["reset-failed", UNITS[1]]);
        systemctl(&["restart", UNITS[1]])
            .map(drop)
            .map_err(|error| error.fix("see `journalctl -u gpu-gate`"))
    }
}

/// A warning of `check`'s, as a sentence or two. A rule to paste stays on lines of its own.
fn as_note(warning: &Error) -> String {
    match &warning.fix {
        Some(fix) => format!("{}; {fix}", warning.message),
        None => warning.message.clone(),
    }
}

/// The changes that make a path what it is now: a link, and the file that it leads to.
fn backups_of(path: &Path) -> Vec<Change> {
    let mut backups = Vec::new();
    if let Ok(target) = fs::read_link(path) {
        let path = path.to_owned();
        backups.push(Change::Link { path, target });
    }
    if let Ok(file) = fs::canonicalize(path)
        && let Ok(content) = fs::read(&file)
        && let Ok(metadata) = fs::metadata(&file)
    {
        backups.push(Change::file(file, content, metadata.permissions().mode()));
    }
    backups
}
