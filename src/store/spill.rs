//! A second place for the records in `/run`, which any user can fill through `/run/lock`.
//!
//! A record that does not fit there goes to the state directory, under a name that holds this boot's
//! id, so that it means nothing after a reboot. While such a file exists, it is the one that counts.

use std::fs;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use super::{RUNTIME, STATE};
use crate::error::{Cannot, Result};
use crate::host::{self, disk};

const PREFIX: &str = "spill.";
const MODE: u32 = 0o644;

fn this_boots_prefix() -> String {
    format!("{PREFIX}{}.", host::boot_id())
}

/// `None` for a path outside `/run/gpu-gate`.
fn spill_path(path: &Path) -> Option<PathBuf> {
    let name = path.strip_prefix(RUNTIME).ok()?.to_str()?.replace('/', "+");
    Some(Path::new(STATE).join(this_boots_prefix() + &name))
}

pub fn read(path: &Path) -> io::Result<Vec<u8>> {
    match spill_path(path).map(fs::read) {
        Some(Err(error)) if error.kind() == ErrorKind::NotFound => fs::read(path),
        Some(spilled) => spilled,
        None => fs::read(path),
    }
}

pub fn replace(path: &Path, bytes: &[u8]) -> Result<()> {
    let written = disk::replace_own(path, bytes, MODE);
    match (written, spill_path(path)) {
        (written, None) => written,
        (Ok(()), Some(spill)) => disk::remove(&spill),
        (Err(error), Some(spill)) => disk::replace_own(&spill, bytes, MODE).map_err(|_| error),
    }
}

/// Leaves a record that is there.
pub fn create(path: &Path, bytes: &[u8]) -> Result<()> {
    match (disk::create(path, bytes, MODE), spill_path(path)) {
        (Err(error), Some(spill)) if !path.exists() => {
            disk::create(&spill, bytes, MODE).map_err(|_| error)
        }
        (created, _) => created,
    }
}

pub fn remove(path: &Path) -> Result<()> {
    disk::remove(path)?;
    spill_path(path).map_or(Ok(()), |spill| disk::remove(&spill))
}

fn names() -> Result<Vec<String>> {
    let list = || {
        fs::read_dir(STATE)?
            .map(|entry| Ok(entry?.file_name().to_string_lossy().into_owned()))
            .collect()
    };
    match list() {
        Err::<_, io::Error>(error) if error.kind() == ErrorKind::NotFound => Ok(Vec::new()),
        names => names.cannot(|| format!("list {STATE}")),
    }
}

/// The paths in one directory of `/run/gpu-gate` whose records have spilled.
pub fn list(directory: &Path) -> Result<Vec<PathBuf>> {
    let start = format!(
        "{}{}+",
        this_boots_prefix(),
        directory.file_name().unwrap_or_default().display()
    );
    Ok(names()?
        .iter()
        .filter_map(|name| name.strip_prefix(&start))
        .map(|name| directory.join(name))
        .collect())
}

pub fn remove_those_of_earlier_boots() -> Result<()> {
    remove_where(|name| !name.starts_with(&this_boots_prefix()))
}

pub fn remove_all() -> Result<()> {
    remove_where(|_| true)
}

fn remove_where(is_unwanted: impl Fn(&str) -> bool) -> Result<()> {
    for name in names()?
        .iter()
        .filter(|name| name.starts_with(PREFIX) && is_unwanted(name))
    {
        disk::remove(&Path::new(STATE).join(name))?;
    }
    Ok(())
}
