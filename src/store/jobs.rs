//! Job records: one file each, so that a hook can write its own without the lock.

use std::fs;
use std::path::{Path, PathBuf};

use super::{file, spill};
use crate::error::{Cannot, Result};
use crate::host::journal::OrWarn;
use crate::policy::records::{Job, JobKey};

pub const DIRECTORY: &str = "/run/gpu-gate/jobs";

fn path(key: &JobKey) -> PathBuf {
    let escape = |text: &str| text.replace('%', "%25").replace('/', "%2f");
    Path::new(DIRECTORY).join(format!(
        "{}.{}.json",
        escape(&key.scheduler),
        escape(&key.id)
    ))
}

pub fn load(key: &JobKey) -> Option<Job> {
    file::load(&path(key)).or_warn()?
}

/// Oldest first. A damaged record gives its job no GPU.
pub fn read_all() -> Result<Vec<Job>> {
    let list = || {
        fs::read_dir(DIRECTORY)?
            .map(|entry| Ok(entry?.path()))
            .collect::<std::io::Result<Vec<_>>>()
    };
    let mut paths = match list() {
        Err(error) if error.kind() == std::io::ErrorKind::NotFound => Vec::new(),
        other => other.cannot(|| format!("list {DIRECTORY}"))?,
    };
    paths.extend(spill::list(Path::new(DIRECTORY))?);
    paths.sort();
    paths.dedup();
    let records = paths.iter().filter(|path| {
        path.extension()
            .is_some_and(|extension| extension == "json")
    });
    let mut jobs: Vec<Job> = records
        .filter_map(|path| file::load_if_sound(path).transpose())
        .collect::<Result<_>>()?;
    jobs.sort_by(|a, b| (a.started, &a.key).cmp(&(b.started, &b.key)));
    Ok(jobs)
}

/// As [`read_all`], for those to whom a failed read may look like no jobs.
pub fn load_all() -> Vec<Job> {
    read_all().or_warn().unwrap_or_default()
}

pub fn save(job: &Job) -> Result<()> {
    file::write(&path(&job.key), job)
}

/// Leaves a record that a hook has written, or writes meanwhile.
pub fn save_if_absent(job: &Job) -> Result<()> {
    let path = path(&job.key);
    spill::create(&path, &file::encode(&path, job)?)
}

pub fn remove(key: &JobKey) -> Result<()> {
    spill::remove(&path(key))
}

pub fn count() -> usize {
    fs::read_dir(DIRECTORY).map_or(0, Iterator::count)
}
