//! OpenPBS. It hands out only a count and makes no cgroup in the v2 tree, so our root hook picks
//! each job's GPUs and moves its processes into a scope of its own.

pub mod jobs;
mod running;
mod site;
mod wiring;

use std::time::Duration;

use self::site::Site;
use super::test_job::TestJob;
use super::{Hook, OwnFilter, Scheduler, StartJob, Wiring};
use crate::error::{Error, Result};
use crate::host::{self, systemd};
use crate::policy::config::Config;
use crate::policy::inventory::Inventory;
use crate::policy::records::{Job, Tree};
use crate::policy::world::World;

pub const NAME: &str = "pbs";
pub static HOOK: Hook = Hook { name: "pbs-hook" };
const TITLE: &str = "PBS";
const UNIT: &str = "pbs.service";
/// MoM runs the begin hook before it saves the job's file.
const JOB_FILE_DELAY: Duration = Duration::from_secs(60);

pub struct Pbs;

impl Scheduler for Pbs {
    fn name(&self) -> &'static str {
        NAME
    }

    fn drain_advice(&self) -> &'static str {
        "lower the node's resources_available.ngpus with qmgr; jobs get a drained GPU only when no other is free"
    }

    fn title(&self) -> &'static str {
        TITLE
    }

    fn hooks(&self) -> &'static [Hook] {
        std::slice::from_ref(&HOOK)
    }

    fn is_in_use(&self) -> bool {
        Site::find().is_ok_and(|site| {
            site.mom().is_some() || (site.starts_mom && systemd::is_enabled(UNIT))
        })
    }

    /// MoM's own unit, where a job stays if the hook never sees it.
    fn tree(&self) -> Result<Tree> {
        Ok(Tree {
            title: TITLE.to_owned(),
            queue_command: "qsub -I -l select=1:ngpus=1".to_owned(),
            cgroup: super::unit_tree(Site::find()?.mom(), NAME)?,
            exempt_uid: 0,
            enforced_by_scheduler: None,
            gpus: None,
        })
    }

    fn own_filter(&self, _inventory: &Inventory) -> Result<OwnFilter> {
        let why = Error::invalid("OpenPBS has no device filter for cgroup v2");
        Ok(OwnFilter::Off(why.fix("remove the line")))
    }

    fn wiring(&self, _config: &Config, _inventory: &Inventory) -> Result<Wiring> {
        Ok(Wiring {
            changes: vec![wiring::change(Site::find()?)?],
            ..Wiring::default()
        })
    }

    /// The hook is kept in the server, so an image needs no change.
    fn image_wiring(&self, _config: &Config) -> Result<Option<Wiring>> {
        if !Site::find().is_ok_and(|site| site.starts_mom) {
            return Ok(None);
        }
        let note = format!(
            "PBS jobs get no GPU unless the server has our hook. To add it, run there:\n{}",
            wiring::as_steps(&wiring::qmgr_commands(false))
        );
        Ok(Some(Wiring {
            advice: vec![note],
            ..Wiring::default()
        }))
    }

    fn reload(&self) -> Result<()> {
        wiring::wait_for_mom(&Site::find()?)
    }

    fn check_running_jobs(&self, _inventory: &Inventory) -> Result<()> {
        running::unrecorded(&Site::find()?).map(drop)
    }

    fn running_jobs(&self, _world: &World, start: StartJob) -> Result<Vec<Job>> {
        running::adopt(&Site::find()?, start)
    }

    fn finished(&self, mut jobs: Vec<Job>) -> Result<Vec<Job>> {
        let held = Site::find()?.job_ids()?;
        jobs.retain(|job| {
            !held.contains(&job.key.id)
                && !super::has_cgroup(job)
                && host::since_boot() > job.started + JOB_FILE_DELAY
        });
        Ok(jobs)
    }

    fn run_test_job(&self, program: &[&str]) -> Result<String> {
        // PBS starts no job of root's, nor of an account with no home.
        if host::users::operator().uid == 0 {
            return Err(
                Error::failed("PBS needs an ordinary account to submit the job")
                    .fix("log in as one, and run this with sudo"),
            );
        }
        let site = Site::find()?;
        let test_job = TestJob::with_file("job", |directory| {
            format!("{} >{directory}/out\n", program.join(" "))
        })?;
        let select = format!("select=1:ngpus=1:host={}", site.host);
        let options = [
            "-l",
            &select,
            "-S",
            "/bin/sh",
            "-m",
            "n",
            "-o",
            "/dev/null",
            "-j",
            "oe",
            &test_job.path("job"),
        ];
        let id = test_job.run(site.tool("qsub"), &options)?;
        let has_answered =
            || std::fs::symlink_metadata(test_job.path("out")).is_ok_and(|file| file.len() > 0);
        if !host::wait_until(Duration::from_secs(120), has_answered) {
            test_job.run(site.tool("qdel"), &[id.trim()])?;
            return Err(Error::failed(format!(
                "job {} did not run in 120 s",
                id.trim()
            )));
        }
        test_job.read("out")
    }

    fn leftovers(&self) -> Option<Error> {
        wiring::leftovers(&Site::find().ok()?)
    }
}
