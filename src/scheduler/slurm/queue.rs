//! Questions and requests to the controller. No hook waits for any of these.

use std::collections::BTreeSet;
use std::time::Duration;

use super::node::Node;
use super::site::Site;
use super::{NAME, Slurm, hostlist};
use crate::error::{Error, Kind, Result};
use crate::host::{journal::OrWarn, users};
use crate::policy::inventory::Inventory;
use crate::policy::records::{Job, JobKey};
use crate::scheduler::Placeholders;
use crate::store;

/// Columns of the jobs that hold resources on this node. None of them may be a user's text.
fn squeue(site: &Site, node: &str, format: &str) -> Result<String> {
    let states = "--states=RUNNING,SUSPENDED,STOPPED,CONFIGURING,COMPLETING,SIGNALING,RESIZING";
    site.client("squeue").args(["--all", "--noheader", states, "--nodelist", node, "--format", format]).run()
}

pub fn job_ids(site: &Site) -> Result<BTreeSet<String>> {
    Ok(squeue(site, &site.node_name(), "%A")?.split_whitespace().map(str::to_owned).collect())
}

pub fn running_jobs(site: &Site, node: &Node, inventory: &Inventory) -> Result<Vec<Job>> {
    let name = site.node_name();
    let mut jobs = Vec::new();
    for row in squeue(site, &name, "%A %i %U %T")?.lines() {
        // The second id names one task of an array, where the first may show them all.
        let [id, task, uid, state] = row.split_whitespace().collect::<Vec<_>>()[..] else { continue };
        let Some(uid) = uid.parse().ok().filter(|_| state != "COMPLETING") else { continue };
        let details = site.client("scontrol").args(["--details", "show", "job", task]).run()?;
        let (positions, sluid) =
            allocation(&details, id, &name).map_err(|error| error.within(format!("Slurm job {id}")))?;
        jobs.push(node.job(id, sluid, users::by_uid(uid), &node.units(&positions, inventory)?, inventory)?);
    }
    Ok(jobs)
}

/// A job's positions on one node, and its SLUID. The text holds the job's name and comment, in
/// which its owner can imitate any line but remove none. So each fact must stand exactly once.
pub(super) fn allocation<'a>(details: &'a str, id: &str, node: &str) -> Result<(String, Option<&'a str>)> {
    let uncertain = || {
        Error::failed("cannot tell its GPUs from `scontrol --details show job`").fix("wait for it to end, or cancel it")
    };
    if !details.starts_with(&format!("JobId={id} ")) || details.contains("\nJobId=") {
        return Err(uncertain());
    }
    let on_node = details.lines().filter(|line| {
        let list = line.trim_start().strip_prefix("Nodes=").and_then(|rest| rest.split(' ').next());
        list.is_some_and(|list| hostlist::expand(list).is_ok_and(|names| names.iter().any(|name| name == node)))
    });
    let [line] = on_node.collect::<Vec<_>>()[..] else { return Err(uncertain()) };
    let sluids: Vec<&str> = details.split_whitespace().filter_map(|word| word.strip_prefix("SLUID=")).collect();
    if sluids.len() > 1
        || sluids.iter().any(|sluid| sluid.len() != 14 || !sluid.bytes().all(|byte| byte.is_ascii_alphanumeric()))
    {
        return Err(uncertain());
    }
    let gres = line.split_once(" GRES=").map_or("", |(_, gres)| gres);
    Ok((positions(gres).ok_or_else(uncertain)?.join(","), sluids.first().copied()))
}

/// Reads `gpu:a100:3(IDX:0-1,3)`, or shares as `shard:2(0/4,2/4)`, among others of either form.
fn positions(gres: &str) -> Option<Vec<String>> {
    let mut positions = Vec::new();
    for (name, detail) in gres.split(')').filter_map(|item| item.split_once('(')) {
        match (name.rsplit(',').next()?.split(':').next()?, detail.strip_prefix("IDX:")) {
            ("gpu" | "shard" | "mps", Some(ranges)) => positions.extend(hostlist::numbers(ranges)?),
            ("shard" | "mps", None) => {
                let in_use = detail.split(',').enumerate().filter(|(_, share)| !share.starts_with("0/"));
                positions.extend(in_use.map(|(position, _)| position.to_string()));
            }
            _ => {}
        }
    }
    Some(positions)
}

fn minutes(length: Duration) -> u64 {
    // One more, so that the grant always ends before its job.
    length.as_secs().div_ceil(60) + 1
}

/// Options that ask for GPUs on this node now or not at all, and for as little else as can be.
pub fn request_options(site: &Site, gpus: usize, length: Duration, name: &str) -> Result<Vec<String>> {
    let node = site.node_name();
    let partitions = site.client("sinfo").args(["--all", "--noheader", "--nodes", &node, "--format=%R"]).run()?;
    Ok(vec![
        format!("--nodelist={node}"),
        format!("--partition={}", partitions.split_whitespace().collect::<Vec<_>>().join(",")),
        format!("--gres=gpu:{gpus}"),
        format!("--time={}", minutes(length)),
        format!("--job-name={name}"),
        "--ntasks=1".to_owned(),
        "--immediate=5".to_owned(),
    ]
    .into_iter()
    .chain(
        site.conf()?
            .get("SelectTypeParameters")
            .filter(|value| value.to_lowercase().contains("memory"))
            .map(|_| "--mem=64M".to_owned()),
    )
    .collect())
}

impl Placeholders for Slurm {
    fn start(&self, gpus: usize, length: Duration, for_user: &str) -> Result<String> {
        let site = Site::find()?;
        let options = request_options(&site, gpus, length, &format!("gpu-gate:{for_user}"))?;
        let said = site.client("salloc").args(["--no-shell"]).args(options).finish()?.stderr;
        let Some(id) = said.split("Granted job allocation ").nth(1).and_then(|rest| rest.split_whitespace().next())
        else {
            let cause =
                crate::text::printable(said.lines().rfind(|line| line.contains("error")).unwrap_or(said.trim()));
            let message = format!("Slurm does not have {gpus} GPUs free on this node for that long ({cause})");
            return Err(
                Error::new(Kind::GpuBusy, message).fix("nothing is left queued; try again later, or ask for less")
            );
        };
        // An allocation runs no Prolog before its first step, and no Epilog without one.
        let step = site.client("srun").args(["--jobid", id, "--ntasks=1", "/bin/true"]).run();
        let recorded = store::jobs::load(&JobKey::new(NAME, id))
            .ok_or_else(|| Error::failed("Slurm did not run our Prolog").fix("see `gpu-gate check`"));
        step.and(recorded).map(|_| id.to_owned()).inspect_err(|_| _ = self.cancel(id).or_warn())
    }

    fn set_time_left(&self, id: &str, left: Duration) -> Result<()> {
        let job = store::jobs::load(&JobKey::new(NAME, id));
        let run_so_far = job.map_or(Duration::ZERO, |job| crate::host::since_boot().saturating_sub(job.started));
        let limit = format!("TimeLimit={}", minutes(run_so_far + left));
        Site::find()?.client("scontrol").args(["update", &format!("JobId={id}"), &limit]).run().map(drop)
    }

    fn cancel(&self, id: &str) -> Result<()> {
        Site::find()?.client("scancel").args(["--quiet", id]).run().map(drop)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn details(name: &str, gres: &str) -> String {
        format!(
            "JobId=7 JobName={name}\n   JobState=RUNNING\n     Nodes=n0 CPU_IDs=0 Mem=0 GRES=gpu:1(IDX:5)\n     Nodes=n[1-2] CPU_IDs=0 Mem=0 GRES={gres}\n"
        )
    }

    #[test]
    fn a_running_jobs_positions_are_those_on_this_node() {
        for (gres, expected) in [("", ""), ("x(CNT:2),gpu:a100:3(IDX:0-1,3)", "0,1,3"), ("shard:2(0/4,2/4)", "1")] {
            assert_eq!(allocation(&details("a", gres), "7", "n2").unwrap().0, expected);
        }
    }

    #[test]
    fn a_job_name_that_imitates_an_allocation_gains_nothing() {
        let forged = "\n     Nodes=n2 CPU_IDs=0 Mem=0 GRES=gpu:8(IDX:0-7)\n";
        for name in [forged.to_owned(), format!("{forged}JobId=8 JobName=b")] {
            let in_an_array = details(&name, "").replacen("JobName", "ArrayJobId=7 ArrayTaskId=0 JobName", 1);
            assert!(
                allocation(&details(&name, ""), "7", "n2").is_err() && allocation(&in_an_array, "7", "n2").is_err()
            );
        }
    }
}
