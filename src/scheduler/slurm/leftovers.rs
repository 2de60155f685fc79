//! What would still run our hooks, and so drain the node if they were deleted.

use super::conf::{Conf, Line};
use super::hooks::{ALL, key_of};
use super::reload;
use super::scripts::Scripts;
use super::site::Site;
use crate::error::Error;
use crate::host::{self, process};

pub fn find(site: &Site) -> Option<Error> {
    let conf = site.conf().ok()?;
    line_with_a_hook(site, &conf).or_else(|| job_with_the_old_epilog(&conf))
}

fn line_with_a_hook(site: &Site, conf: &Conf) -> Option<Error> {
    let node_name = site
        .name_and_version()
        .map(|(name, _)| name)
        .unwrap_or_default();
    let scripts = Scripts {
        conf_directory: site.conf_path.parent()?,
        node_name: &node_name,
    };
    let line = ALL.iter().find_map(|hook| {
        let key = key_of(hook);
        conf.lines_with(key)
            .find(|line| line.get(key).is_some_and(|value| scripts.runs(value, hook)))
    })?;
    let message = format!(
        "{} still runs a gpu-gate hook, and Slurm drains a node whose hook is missing",
        line.place()
    );
    let fix = format!(
        "take our hooks out of slurm.conf on every host, and {}",
        reload::by_hand(site)
    );
    Some(Error::failed(message).fix(fix))
}

/// With `RunInJob`, a job's slurmstepd runs the Epilog that slurm.conf named when the job began.
fn job_with_the_old_epilog(conf: &Conf) -> Option<Error> {
    if !conf.lists("PrologFlags", &["RunInJob"]) {
        return None;
    }
    let mut ages = Vec::new();
    for file in conf.files() {
        if let Ok(edited) = file.metadata().and_then(|file| file.modified()) {
            ages.push(edited.elapsed().unwrap_or_default());
        }
    }
    let last_edit = host::since_boot().saturating_sub(ages.into_iter().min()?);
    let stepd = process::named(&["slurmstepd"]).into_iter().find(|stepd| {
        stepd.uid == 0
            && stepd.cgroup.contains("/step_extern")
            && process::start_of(stepd.id) <= last_edit
    })?;
    let place = conf.lines_with("PrologFlags").last().map(Line::place)?;
    let message = format!(
        "{place} has RunInJob, so a job from before slurm.conf last changed may still run our \
         Epilog (its slurmstepd is pid {}), and Slurm drains a node whose hook is missing",
        stepd.id.pid
    );
    Some(Error::failed(message).fix("try again once this node's running jobs have ended"))
}
