//! Job records: one file each, so that a hook can write its own without the lock.

use std::collections::BTreeSet;

use super::io::MODE;
use super::{STATE, Store, Stored};
use crate::error::Result;
use crate::host::disk;
use crate::policy::records::{Job, JobKey};

const DIRECTORY: &str = "jobs";

impl Store {
    fn job_file(&self, name: &str) -> Stored<'_, Job> {
        self.runtime_file(&format!("{DIRECTORY}/{name}"))
    }

    fn file_of(&self, key: &JobKey) -> Stored<'_, Job> {
        self.job_file(&format!(
            "{}.{}.json",
            escape(&key.scheduler),
            escape(&key.id)
        ))
    }

    /// `None` also for a damaged record, which gives its job no GPU.
    pub fn job(&self, key: &JobKey) -> Result<Option<Job>> {
        self.file_of(key).load_if_valid()
    }

    /// Oldest first.
    pub fn jobs(&self) -> Result<Vec<Job>> {
        let mut names = BTreeSet::from_iter(self.list(&self.runtime(DIRECTORY))?);
        let spilled = format!("{}{DIRECTORY}+", self.spill_prefix());
        for name in self.list(&self.path(STATE))? {
            if let Some(name) = name.strip_prefix(&spilled) {
                names.insert(name.to_owned());
            }
        }
        let mut jobs = Vec::new();
        for name in names.iter().filter(|name| name.ends_with(".json")) {
            jobs.extend(self.job_file(name).load_if_valid()?);
        }
        jobs.sort_by(|a, b| (a.started, &a.key).cmp(&(b.started, &b.key)));
        Ok(jobs)
    }

    pub fn count_jobs(&self) -> Result<usize> {
        Ok(self.list(&self.runtime(DIRECTORY))?.len())
    }

    pub fn save_job(&self, job: &Job) -> Result<()> {
        self.file_of(&job.key).overwrite(job)
    }

    /// Leaves a record that a hook without the lock writes meanwhile.
    pub fn save_job_if_absent(&self, job: &Job) -> Result<()> {
        let file = self.file_of(&job.key);
        let bytes = file.encode(job)?;
        match self.writing(file.path(), || disk::create(file.path(), &bytes, MODE)) {
            Err(_) if file.stamp()?.is_none() => file.overwrite(job),
            created => created,
        }
    }

    pub fn remove_job(&self, key: &JobKey) -> Result<()> {
        self.file_of(key).remove()
    }
}

fn escape(text: &str) -> String {
    text.replace('%', "%25").replace('/', "%2f")
}
