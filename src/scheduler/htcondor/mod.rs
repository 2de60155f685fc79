//! HTCondor. No hook of a job runs as root, so the job's wrapper only asks, and the daemon finds
//! out for itself which slot the caller is in and what the startd gave that slot.

mod jobs;
mod site;
mod slots;
mod wiring;

use std::time::Duration;

use self::site::Site;
use super::test_job::TestJob;
use super::{Hook, OwnFilter, Scheduler, StartJob, Wiring};
use crate::error::{Error, Result};
use crate::host::process::Process;
use crate::host::{cgroups, systemd, users};
use crate::policy::config::Config;
use crate::policy::inventory::{GpuUnit, Inventory};
use crate::policy::records::{Job, Tree};
use crate::policy::world::World;

pub const NAME: &str = "htcondor";
pub static HOOK: Hook = Hook {
    name: "condor-wrapper",
};
/// A link to the wrapper that the site had, if it had one.
pub const SITE_WRAPPER: &str = "/etc/gpu-gate/htcondor/site-wrapper";
const TITLE: &str = "HTCondor";
const UNIT: &str = "condor.service";

pub struct HtCondor;

impl Scheduler for HtCondor {
    fn name(&self) -> &'static str {
        NAME
    }

    fn drain_advice(&self) -> &'static str {
        "name the GPU in OFFLINE_MACHINE_RESOURCE_GPUs, and run `condor_reconfig`"
    }

    fn title(&self) -> &'static str {
        TITLE
    }

    fn hooks(&self) -> &'static [Hook] {
        std::slice::from_ref(&HOOK)
    }

    fn is_in_use(&self) -> bool {
        if !systemd::is_enabled(UNIT) && site::daemons(site::MASTER).next().is_none() {
            return false;
        }
        site::daemons(site::STARTD).next().is_some()
            || Site::find().and_then(|site| site.starts_startd()) == Ok(true)
    }

    /// The whole unit, since transfer plugins and other code of a job's run outside its slot.
    fn tree(&self) -> Result<Tree> {
        Ok(Tree {
            title: TITLE.to_owned(),
            queue_command: "condor_submit -interactive request_gpus=1".to_owned(),
            cgroup: super::unit_tree(site::daemons(site::MASTER).next(), "condor")?,
            exempt_uid: users::find("condor")?.map_or(0, |account| account.uid),
            enforced_by_scheduler: None,
            gpus: None,
        })
    }

    fn own_filter(&self, inventory: &Inventory) -> Result<OwnFilter> {
        let site = Site::find()?;
        if !site.hides_gpus()? {
            let why = Error::invalid("HTCondor's own device filter is off")
                .fix("set STARTER_HIDE_GPU_DEVICES = true, which takes HTCondor 23.9 or later");
            return Ok(OwnFilter::Off(why));
        }
        self.gpus(inventory).map(OwnFilter::On)
    }

    fn gpus(&self, inventory: &Inventory) -> Result<Vec<GpuUnit>> {
        let mut units = Vec::new();
        for slot in slots::ask(&Site::find()?)? {
            units.extend(slot.units(inventory)?);
        }
        Ok(units)
    }

    fn wiring(&self, config: &Config, _inventory: &Inventory) -> Result<Wiring> {
        Ok(Wiring {
            changes: wiring::changes(&Site::find()?, config, cgroups::is_hybrid())?,
            ..Wiring::default()
        })
    }

    fn image_wiring(&self, config: &Config) -> Result<Option<Wiring>> {
        if !systemd::is_enabled(UNIT) {
            return Ok(None);
        }
        let site = Site::of(None)?;
        if !site.starts_startd()? {
            return Ok(None);
        }
        // The cgroup layout comes with the boot, and `check` judges it there.
        Ok(Some(Wiring {
            changes: wiring::changes(&site, config, false)?,
            ..Wiring::default()
        }))
    }

    fn runs_docker_jobs(&self) -> bool {
        let slots = Site::find().and_then(|site| slots::ask(&site));
        slots.is_ok_and(|slots| slots.iter().any(slots::Slot::has_docker))
    }

    /// A new starter reads the files for itself. One that is still fetching its job's input would
    /// start that job without the wrapper.
    fn reload(&self) -> Result<()> {
        site::daemons(site::STARTER).for_each(|starter| site::reconfigure(&starter));
        Ok(())
    }

    fn check_running_jobs(&self, inventory: &Inventory) -> Result<()> {
        jobs::running(inventory).map(drop)
    }

    fn running_jobs(&self, world: &World, _start: StartJob) -> Result<Vec<Job>> {
        jobs::running(&world.inventory)
    }

    fn run_test_job(&self, program: &[&str]) -> Result<String> {
        let site = Site::find()?;
        let machine = site.required("FULL_HOSTNAME")?;
        let test_job = TestJob::with_file("job", |directory| {
            format!(
                "executable = {}\narguments = {}\n\
                 transfer_executable = false\n\
                 should_transfer_files = yes\n\
                 initialdir = {directory}\n\
                 output = out\nlog = log\nrequest_gpus = 1\n\
                 requirements = Machine == \"{machine}\"\n\
                 queue\n",
                program[0],
                program[1..].join(" ")
            )
        })?;
        let submitted = test_job.run(
            site.tool("condor_submit"),
            &["-terse", &test_job.path("job")],
        )?;
        let wait = site.tool("condor_wait").timeout(Duration::from_secs(150));
        if let Err(error) = test_job.run(wait, &["-wait", "120", &test_job.path("log")]) {
            test_job.run(
                site.tool("condor_rm"),
                &[submitted.split_whitespace().next().unwrap_or_default()],
            )?;
            return Err(error);
        }
        test_job.read("out")
    }

    fn leftovers(&self) -> Option<Error> {
        wiring::leftovers(&Site::find().ok()?)
    }

    fn job_of(&self, caller: &Process, world: &World) -> Result<Option<Job>> {
        jobs::of(caller, world)
    }
}
