//! `setup --root`: preparing an image that nodes boot from.
//!
//! It changes only files. The kernel, the GPUs and the running programs here are those of the
//! machine that builds the image, so they are neither asked nor touched.

use std::fs;
use std::path::Path;

use rustix::fs::{CWD, FileType, makedev, mknodat};

use super::ledger::{self, Ledger};
use super::preview::{as_note, effect_of};
use super::steps::{Part, Steps, with_rollback};
use super::{AUDIT, ENABLING, PAM, Preview, UNITS, audit, pam, preflight, units};
use crate::error::{Cannot, Error, Result};
use crate::host::{self, systemd};
use crate::policy::config::Mode;
use crate::scheduler;
use crate::store::{CONFIG, IMAGE_FLAG, STATE, Store};
use crate::wiring::Change;

const NULL: &str = "/dev/null";

/// The image that this process has made its root directory. Every path is then the image's, also
/// behind a link, and so is every program that is run.
pub struct Image {
    store: Store,
    has_made_null: bool,
}

impl Drop for Image {
    fn drop(&mut self) {
        if self.has_made_null {
            let _ = fs::remove_file(NULL);
        }
    }
}

impl Image {
    pub fn enter(root: &Path) -> Result<Self> {
        let name = root.display();
        if !root.join("etc").is_dir() {
            return Err(Error::invalid(format!("{name} is no image: it has no etc"))
                .fix("name the directory that holds the image's files"));
        }
        if root != Path::new("/") {
            std::os::unix::fs::chroot(root).cannot(|| format!("enter {name}"))?;
        }
        std::env::set_current_dir("/").cannot(|| format!("enter {name}"))?;
        // The image's programs need it, and one that comes from a container has nothing in /dev.
        let has_made_null = !Path::new(NULL).exists();
        if has_made_null {
            let everyone = rustix::fs::Mode::from(0o666);
            mknodat(
                CWD,
                NULL,
                FileType::CharacterDevice,
                everyone,
                makedev(1, 3),
            )
            .cannot(|| format!("make {NULL} in {name}"))?;
        }
        Ok(Self {
            has_made_null,
            store: Store::new(Path::new("/"), "image"),
        })
    }

    pub fn undo_preview(&self) -> Result<Preview> {
        let is_set_up = self.store.is_set_up()?;
        if is_set_up && systemd::has_booted_this_root() {
            return Err(Error::failed("the gate is running on this host")
                .fix("run `gpu-gate setup --undo` without --root"));
        }
        let ledger = Ledger::load(&self.store)?;
        if ledger.entries.is_empty() && !is_set_up && !self.store.is_enabled_in_image()? {
            return Ok(Preview::default());
        }
        let mut steps = vec!["leave the gate open at boot".to_owned()];
        steps.extend(ledger::undo_shown(&ledger.entries, &[])?);
        Ok(Preview::new(steps, Vec::new()))
    }

    /// Returns the failures that did not stop it.
    pub fn undo(&self) -> Result<Vec<Error>> {
        let ledger = Ledger::load(&self.store)?;
        self.store.disable_in_image()?;
        self.store.disable_on_disk()?;
        let warnings = ledger::undo(&ledger.entries, &[])?;
        self.store.forget_stored_setup()?;
        Ok(warnings)
    }
}

pub struct ImagePlan<'a> {
    store: &'a Store,
    steps: Steps,
    is_enabled: bool,
    mode: Mode,
    notes: Vec<String>,
}

impl<'a> ImagePlan<'a> {
    /// Works out what setup would do, and fails if it could not. This changes nothing.
    pub fn make(image: &'a Image, audit: bool) -> Result<Self> {
        let store = &image.store;
        check_installed()?;
        let (file, config_change) = audit::config_change(store, audit)?;
        if file.config.follow_caller {
            return Err(Error::failed(format!(
                "{CONFIG} sets follow_caller, but Docker's proxy cannot be set up in an image"
            ))
            .fix(
                "take it out, and run `gpu-gate setup --docker --yes` on each node as it boots, \
                 with --audit if the image has that",
            ));
        }

        let mut parts = vec![Part::new(AUDIT, config_change)];
        let mut notes = Vec::new();
        for scheduler in scheduler::all(&file.config) {
            let Some(wiring) = scheduler.image_wiring(&file.config)? else {
                continue;
            };
            parts.push(Part::new(scheduler.name(), wiring.changes));
            notes.extend(wiring.warnings.iter().map(as_note));
            notes.extend(wiring.advice);
        }
        parts.push(Part::new(PAM, pam::Stacks::of_host().changes()?));
        parts.push(Part::new(ENABLING, [units::enabling()]));
        if store.resolved_config().stamp()?.is_some() {
            notes.push(format!(
                "{STATE} holds the grants and the history of one host. Leave it out of the image."
            ));
        }

        let steps = Steps::new(Ledger::load(store)?, parts)?;
        preflight::check_changes(steps.pending())?;
        Ok(Self {
            store,
            steps,
            is_enabled: store.is_enabled_in_image()?,
            mode: file.config.mode,
            notes,
        })
    }

    pub fn preview(&self) -> Result<Preview> {
        let mut steps = self.steps.shown(&[])?;
        if !self.is_enabled {
            let how = effect_of(self.mode);
            steps.push(format!(
                "create {IMAGE_FLAG}, so that each boot attaches the filter, {how}"
            ));
        }
        Ok(Preview::new(steps, self.notes.clone()))
    }

    /// Makes every change, or if one fails, leaves the image as it was.
    pub fn apply(&self) -> Result<()> {
        let backups = self.steps.backups();
        let mut ledger = self.steps.ledger.clone();
        self.store.image_ledger().save(&ledger)?;
        let made = self.steps.make(&mut ledger, self.store, &[]);
        if let Err(error) = made.and_then(|()| self.store.enable_in_image()) {
            return Err(with_rollback(error, self.roll_back(&ledger, &backups)));
        }
        Ok(())
    }

    fn roll_back(&self, reached: &Ledger, backups: &[Change]) -> Result<()> {
        ledger::undo(&self.steps.restore(backups, reached)?, &[])?;
        if self.steps.ledger.entries.is_empty() {
            return self.store.image_ledger::<()>().remove();
        }
        self.steps.ledger.save(self.store)
    }
}

/// An older version's units would ignore the image's flag, and leave the gate open.
fn check_installed() -> Result<()> {
    let unit = host::read_lossy(Path::new("/usr/lib/systemd/system").join(UNITS[0]));
    if unit.is_ok_and(|unit| unit.contains(IMAGE_FLAG)) && pam::module_is_installed() {
        return Ok(());
    }
    Err(
        Error::failed("this version of gpu-gate is not installed in the image").fix(
            "install its package there first, or run `make install` with the image as DESTDIR",
        ),
    )
}
