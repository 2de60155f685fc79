//! Job records: one file each, so that a hook can write its own without the lock.

use std::fs;
use std::path::{Path, PathBuf};

use super::file;
use crate::error::Result;
use crate::host::journal::OrWarn;
use crate::policy::records::{Job, JobKey};

pub const DIRECTORY: &str = "/run/gpu-gate/jobs";

fn path(key: &JobKey) -> PathBuf {
    let escape = |text: &str| text.replace('%', "%25").replace('/', "%2f");
    Path::new(DIRECTORY).join(format!("{}.{}.json", escape(&key.scheduler), escape(&key.id)))
}

pub fn load(key: &JobKey) -> Option<Job> {
    file::load(&path(key)).or_warn()?
}

/// Oldest first. A record that cannot be read gives its job no GPU.
pub fn load_all() -> Vec<Job> {
    let paths = fs::read_dir(DIRECTORY).into_iter().flatten().flatten().map(|entry| entry.path());
    let records = paths.filter(|path| path.extension().is_some_and(|extension| extension == "json"));
    let mut jobs: Vec<Job> = records.filter_map(|path| file::load(&path).or_warn()?).collect();
    jobs.sort_by(|a, b| (a.started, &a.key).cmp(&(b.started, &b.key)));
    jobs
}

pub fn save(job: &Job) -> Result<()> {
    file::write(&path(&job.key), job)
}

pub fn remove(key: &JobKey) -> Result<()> {
    file::remove(&path(key))
}

pub fn count() -> usize {
    fs::read_dir(DIRECTORY).map_or(0, Iterator::count)
}
