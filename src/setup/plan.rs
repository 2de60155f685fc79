//! What `setup` will do on this host, and doing it.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use super::ledger::{self, Entry, LEDGER, Ledger};
use super::removal::{forget, switch_off};
use super::{FILES, UNITS, assets, impact, pam, preflight, preview};
use crate::error::{Error, Result};
use crate::filter::Filter;
use crate::gate::config_file::{self, CONFIG, Loaded};
use crate::host::systemd::{self, systemctl};
use crate::policy::config::Mode;
use crate::policy::world::World;
use crate::report::{advice, coverage};
use crate::scheduler::{self, Scheduler};
use crate::wiring::{Action, Block, Change, Text, Undo, take_apart};
use crate::{gate, store};

const AUDIT: &str = "config";
const ENABLING: &str = "units";

pub struct Plan {
    /// The changes that are not in place, each with its part and how it is shown.
    pending: Vec<(&'static str, Change, String)>,
    /// Earlier changes that are no longer wanted.
    obsolete: Vec<Entry>,
    ledger: Ledger,
    is_running: bool,
    world: World,
    schedulers: Vec<Box<dyn Scheduler>>,
    /// What the schedulers' adapters have to say.
    notes: Vec<String>,
}

/// The config as it will be. `--audit` overrides its mode with a block that a later setup removes.
fn config_change(audit: bool) -> Result<(Loaded, Option<Change>)> {
    let current = Loaded::from_host()?;
    let sets_mode = |line: &str| {
        line.split('=').next().is_some_and(|key| {
            key.trim()
                .trim_matches(['"', '\''])
                .eq_ignore_ascii_case("mode")
        })
    };
    let (text, present) = take_apart(
        &Text::read(Path::new(CONFIG))?
            .map(|file| file.text)
            .unwrap_or_default(),
    );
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
    let own = Loaded::from_text(text.clone()).unwrap_or(current);
    if !audit || own.config.mode == Mode::Audit {
        return Ok((own, None));
    }
    let before_tables = text
        .trim_start_matches('\u{feff}')
        .lines()
        .take_while(|line| !line.trim_start().starts_with('['));
    let block = Block {
        lines: vec![
            "mode = \"audit\"  # `gpu-gate setup` without --audit starts enforcing".to_owned(),
        ],
        disabled: before_tables
            .enumerate()
            .filter(|(_, line)| sets_mode(line))
            .map(|(number, _)| number)
            .collect(),
        at_top: true,
    };
    Ok((
        Loaded::from_text(block.put_into(&text))?,
        Some(Change::Edit {
            path: CONFIG.into(),
            block,
        }),
    ))
}

fn unit_change() -> Change {
    let command = |verb: &str| {
        ["systemctl", verb, "--no-reload"]
            .into_iter()
            .chain(UNITS)
            .map(str::to_owned)
            .collect()
    };
    Change::Action(Action {
        shown: format!("run systemctl enable {}", UNITS.join(" ")),
        is_done: UNITS.into_iter().all(systemd::is_enabled),
        writes: vec![Path::new("/etc/systemd/system/multi-user.target.wants").join(UNITS[1])],
        run: Box::new(move || Undo::Run(command("enable")).run()),
        undo: vec![Undo::Run(command("disable"))],
    })
}

impl Plan {
    /// Looks, and changes nothing.
    pub fn make(audit: bool) -> Result<Self> {
        preflight::check_host()?;
        let (config, config_change) = config_change(audit)?;
        let world = config.preview()?;
        let ledger = Ledger::load()?;
        let is_ours = |change: &Change| {
            ledger
                .entries
                .iter()
                .any(|entry| entry.undo == change.undo())
        };

        // Files that a package put there are the package's to change and to remove.
        let mut files = assets::under(Path::new("/"))?;
        files.retain(|change| {
            is_ours(change)
                || change
                    .path()
                    .is_some_and(|path| path.symlink_metadata().is_err())
        });
        let mut parts = vec![(FILES, files), (AUDIT, config_change.into_iter().collect())];
        let schedulers = scheduler::in_use(&world.config);
        let mut notes = Vec::new();
        for scheduler in &schedulers {
            let wiring = scheduler.wiring(&world.config, &world.inventory)?;
            parts.push((scheduler.name(), wiring.changes));
            notes.extend(wiring.warnings.iter().map(as_note).chain(wiring.advice));
        }
        if pam::module_is_installed() {
            parts.push(("pam", pam::Stacks::of_host().changes()?));
        }
        parts.push((ENABLING, vec![unit_change()]));

        // A config that was copied from another host can have the audit block, with no entry for it here.
        let audit_block = Entry {
            part: AUDIT.to_owned(),
            undo: vec![Undo::Unedit(CONFIG.into())],
        };
        let is_copied =
            !ledger.entries.contains(&audit_block) && !audit_block.undo[0].shown()?.is_empty();
        let made = ledger
            .entries
            .iter()
            .cloned()
            .chain(is_copied.then_some(audit_block));
        let obsolete = made
            .filter(|entry| {
                parts
                    .iter()
                    .any(|(part, wanted)| entry.is_obsolete(part, wanted))
            })
            .collect();
        let mut pending = Vec::new();
        for (part, change) in parts
            .into_iter()
            .flat_map(|(part, wanted)| wanted.into_iter().map(move |change| (part, change)))
        {
            pending.extend(change.pending()?.map(|shown| (part, change, shown)));
        }
        let is_attached_or_paused = store::PAUSED.is_set() || Filter::of_host()?.is_attached();
        let is_running = store::ENABLED.is_set()
            && is_attached_or_paused
            && config.is_in_force(&gate::surroundings())
            && systemd::is_active(UNITS[1]);
        let plan = Self {
            pending,
            obsolete,
            ledger,
            is_running,
            world,
            schedulers,
            notes,
        };
        if !plan.is_empty() {
            preflight::check_changes(plan.pending.iter().map(|(_, change, _)| change))?;
            for scheduler in plan.to_reload() {
                scheduler.check_reload()?;
                scheduler.check_running_jobs(&plan.world.inventory)?;
            }
        }
        Ok(plan)
    }

    pub fn is_empty(&self) -> bool {
        self.pending.is_empty() && self.obsolete.is_empty() && self.is_running
    }

    pub fn mode(&self) -> Mode {
        self.world.config.mode
    }

    /// The schedulers that must reread their configuration. Before the first attach that is all of
    /// them, since lines that the admin added may not be in force yet.
    fn to_reload(&self) -> Vec<&dyn Scheduler> {
        let is_affected =
            |scheduler: &&dyn Scheduler| !store::ENABLED.is_set() || self.changes(scheduler.name());
        self.schedulers
            .iter()
            .map(Box::as_ref)
            .filter(is_affected)
            .collect()
    }

    fn changes(&self, name: &str) -> bool {
        self.pending.iter().any(|(part, ..)| *part == name)
    }

    pub fn shown(&self) -> Result<String> {
        let mut steps = Vec::new();
        for (_, _, shown) in &self.pending {
            steps.push(shown.clone());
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
        impact::describe(&self.world)
    }

    /// What the admin should know, though nothing stops the setup.
    pub fn notes(&self) -> Vec<String> {
        let mut notes: Vec<String> = config_file::unknown_names(&self.world)
            .iter()
            .map(as_note)
            .collect();
        notes.extend_from_slice(&self.notes);
        notes.extend(
            coverage::gaps(&self.world, &self.schedulers)
                .iter()
                .map(|(_, gap)| as_note(gap)),
        );
        if self.mode() == Mode::Audit && !gate::is_open_to_all(&gate::config_in_force()) {
            notes.extend(advice::disturbed_jobs(&self.world));
        }
        if !pam::module_is_installed() {
            notes.push(format!(
                "{} is not installed. GPUs are gated all the same, but logins get no notice, and \
                 [[access]] rules miss group members that the group does not list. The package and `make install` include it.",
                pam::MODULE
            ));
        }
        if self.world.inventory.gpus.is_empty() {
            notes.push(
                "No GPU was found. NVIDIA's are gated from the moment that their driver loads."
                    .to_owned(),
            );
        }
        if self.schedulers.is_empty() {
            notes.push(
                "No scheduler was found, so GPUs come only by grant, [[access]] rule or `gpu-gate job start`. \
                 If yours is stopped, start it and run setup again."
                    .to_owned(),
            );
        }
        if store::PAUSED.is_set() {
            notes.push("The gate is paused, and stays so until `gpu-gate resume`.".to_owned());
        }
        notes
    }

    /// Makes every change, or if one fails, leaves the host as it was.
    pub fn apply(&self) -> Result<()> {
        let was_enabled = store::ENABLED.is_set();
        let touched = self
            .pending
            .iter()
            .filter_map(|(_, change, _)| change.path());
        let touched = touched.chain(
            self.obsolete
                .iter()
                .flat_map(|entry| &entry.undo)
                .filter_map(Undo::path),
        );
        let backups: Vec<_> = touched.flat_map(backups_of).collect();
        let mut ledger = self.ledger.clone();
        let outcome = self.make_changes(&mut ledger);
        let Err(error) = outcome else {
            tracing::info!(event = "setup", by = %crate::host::users::operator(), "the gate is set up");
            return Ok(());
        };
        let mut roll_back = || {
            if !was_enabled {
                switch_off()?;
            }
            for backup in &backups {
                backup.pending()?.map_or(Ok(()), |_| backup.make())?;
            }
            ledger
                .entries
                .retain(|entry| !self.ledger.entries.contains(entry));
            // An entry with no steps has its scheduler reread the files that were put back.
            let parts = self
                .pending
                .iter()
                .map(|(part, ..)| *part)
                .chain(self.obsolete.iter().map(|old| &*old.part));
            let changed = parts.filter(|_| was_enabled).map(|part| Entry {
                part: part.to_owned(),
                undo: Vec::new(),
            });
            ledger.entries.extend(changed);
            ledger::undo(&ledger.entries, &self.world.config)?;
            // An interrupted setup leaves entries, and no gate.
            if !was_enabled && self.ledger.entries.is_empty() {
                return forget();
            }
            LEDGER.save(&self.ledger)?;
            if was_enabled {
                gate::standing::reload().map(drop)
            } else {
                Ok(())
            }
        };
        let state = match roll_back() {
            Ok(()) => "everything that setup had changed is as it was".to_owned(),
            Err(second) => format!(
                "rolling back failed too ({}); run `gpu-gate setup --undo`",
                second.message
            ),
        };
        Err(error.add_hint(state))
    }

    fn make_changes(&self, ledger: &mut Ledger) -> Result<()> {
        let schedulers = self.to_reload();
        let _setting_up = store::SettingUp::begin()?;
        for (part, change, _) in &self.pending {
            let entry = Entry {
                part: (*part).to_owned(),
                undo: change.undo(),
            };
            if !ledger.entries.contains(&entry) {
                ledger.entries.push(entry);
                LEDGER.save(ledger)?;
            }
            change.make()?;
        }
        ledger::undo(&self.obsolete, &self.world.config)?;
        ledger
            .entries
            .retain(|entry| !self.obsolete.contains(entry));
        LEDGER.save(ledger)?;

        // From here every new job gets its record from a hook. The older ones get theirs now.
        for scheduler in schedulers {
            scheduler.reload()?;
            scheduler
                .running_jobs(&self.world, &|describe| gate::jobs::start_with(describe))?
                .iter()
                .try_for_each(store::jobs::save_if_absent)?;
            // Only now can it show that a scheduler does not read what was written.
            scheduler.wiring(&self.world.config, &self.world.inventory)?;
        }
        gate::standing::reload()?;
        store::ENABLED.set(true)?;
        gate::reconcile()?;
        // After an enable with no reload, systemctl would say of every unit that its file has changed.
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
fn backups_of(path: &Path) -> impl Iterator<Item = Change> {
    let file = || {
        let path = fs::canonicalize(path).ok()?;
        let (content, mode) = (
            fs::read(&path).ok()?,
            fs::metadata(&path).ok()?.permissions().mode(),
        );
        Some(Change::File {
            path,
            content,
            mode,
        })
    };
    let link = fs::read_link(path).ok().map(|target| Change::Link {
        path: path.to_owned(),
        target,
    });
    link.into_iter().chain(file())
}
