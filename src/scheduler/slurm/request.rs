//! Asking Slurm for GPUs on this node: now or not at all, with as little else as can be, and
//! without preempting anyone. `grant --reserve` and `check --job` both do.

use std::cmp::Reverse;
use std::time::Duration;

use super::conf::{self, Conf};
use super::queue::Queue;
use crate::error::{Error, Kind, Result};
use crate::text::{printable, shorten};

/// Enough for `check --job`'s probe. With no figure, a job may be given all of the node's memory.
const MEGABYTES: u64 = 64;
const WAIT_SECONDS: u32 = 5;
/// Under `SchedulerParameters=defer`, no job starts before the scheduler's next round.
const DEFERRED_WAIT_SECONDS: u32 = 70;

pub struct Request<'a> {
    pub gpus: usize,
    pub length: Duration,
    pub name: &'a str,
    /// The config's `reserve_options`.
    pub site_options: &'a [String],
    pub may_take_whole_node: bool,
}

/// Why one partition did not start the job.
pub struct Refusal {
    reason: String,
    cause: Cause,
}

/// Of several partitions' causes, the first in this order decides what the admin is told to do.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Cause {
    /// Others hold what was asked for, and nothing is wrong with the request.
    Busy,
    NodeIsOut,
    Other,
    /// The job would take more than was asked for.
    WholeNode,
}

impl Refusal {
    fn because(reason: impl Into<String>) -> Self {
        Self {
            reason: reason.into(),
            cause: Cause::Other,
        }
    }

    /// From what salloc or srun printed when it gave up.
    pub fn of(queue: &Queue, said: &str) -> Self {
        // A job that waited in vain is told only that the connection timed out. Its record says
        // more.
        let waited =
            word_after(said, "Pending job allocation ").or_else(|| word_after(said, "srun: job "));
        match waited.and_then(|id| pending_reason(queue, id)).as_deref() {
            None => Self::because(errors_in(said)),
            Some("" | "None") => {
                Self::because("the job did not start in time, and Slurm gives no reason")
            }
            Some(reason) => Self {
                reason: format!("the job would wait, for the reason {reason}"),
                cause: match reason {
                    "Resources" | "Priority" => Cause::Busy,
                    _ => Cause::Other,
                },
            },
        }
    }
}

/// The reason that squeue gives for a job's wait.
fn pending_reason(queue: &Queue, id: &str) -> Option<String> {
    let squeue = queue.site.client("squeue");
    let options = ["--noheader", "--states=all", "--format=%r", "--jobs", id];
    let printed = squeue.args(options).run().ok()?;
    Some(printed.trim().to_owned())
}

pub fn word_after<'a>(text: &'a str, before: &str) -> Option<&'a str> {
    text.split_once(before)?.1.split_whitespace().next()
}

/// Slurm's complaints, with those of a site's job_submit plugin.
fn errors_in(said: &str) -> String {
    let mut reasons: Vec<&str> = said
        .lines()
        .filter_map(|line| line.split_once("error: "))
        .map(|(_, error)| error)
        .collect();
    reasons.extend(
        said.lines()
            .filter_map(|line| line.strip_prefix("allocation failure: ")),
    );
    if reasons.is_empty() {
        said.trim().to_owned()
    } else {
        reasons.join("; ")
    }
}

pub fn minutes(length: Duration) -> u64 {
    // One more, so that the grant always ends before its job.
    length.as_secs().div_ceil(60) + 1
}

#[derive(Debug)]
struct Partition {
    name: String,
    tier: u32,
    is_default: bool,
    /// Jobs in it may lose their GPUs to others.
    is_preemptible: bool,
    /// The setting under which a job of root's would keep others off the whole node.
    exclusive_by: Option<&'static str>,
}

impl Partition {
    fn parse(line: &str) -> Option<Self> {
        let fields = conf::pairs(line);
        let field = |key: &str| {
            fields
                .iter()
                .find(|(name, _)| name == key)
                .map(|(_, value)| value.as_str())
        };
        let exclusive = [
            ("oversubscribe", "EXCLUSIVE", "OverSubscribe=EXCLUSIVE"),
            ("exclusive", "NODE", "Exclusive=NODE"),
            ("exclusive", "USER", "Exclusive=USER"),
            ("exclusive", "TOPO", "Exclusive=TOPO"),
            ("exclusiveuser", "YES", "ExclusiveUser=YES"),
            ("exclusivetopo", "YES", "ExclusiveTopo=YES"),
        ];
        Some(Self {
            name: field("partitionname")?.to_owned(),
            tier: field("prioritytier")
                .and_then(|tier| tier.parse().ok())
                .unwrap_or(0),
            is_default: field("default") == Some("YES"),
            is_preemptible: field("preemptmode").is_some_and(|mode| mode != "OFF"),
            exclusive_by: exclusive
                .iter()
                .find(|(key, value, _)| field(key) == Some(value))
                .map(|(.., shown)| *shown),
        })
    }
}

/// Partitions whose jobs cannot be preempted come first, and among them the lowest tier, which can
/// preempt least.
fn sort_by_preference(mut partitions: Vec<Partition>) -> Vec<Partition> {
    let top = partitions
        .iter()
        .map(|partition| partition.tier)
        .max()
        .unwrap_or(0);
    partitions.sort_by_key(|partition| {
        let can_lose_its_gpus = partition.is_preemptible && partition.tier < top;
        (
            can_lose_its_gpus,
            partition.tier,
            Reverse(partition.is_default),
        )
    });
    partitions
}

impl Request<'_> {
    /// Tries the node's partitions one at a time, since one that is closed would refuse a whole
    /// list. `launch` gets the options for salloc or srun.
    pub fn submit<T>(
        &self,
        queue: &Queue,
        gpus_on_node: usize,
        launch: impl Fn(&[String]) -> Result<Result<T, Refusal>>,
    ) -> Result<T> {
        let site = queue.site;
        if !site.controller_answers() {
            return Err(
                Error::failed("Slurm's controller does not answer").fix("see `scontrol ping`")
            );
        }
        let conf = site.conf()?;
        let node = site
            .client("scontrol")
            .args(["--all", "--oneliner", "show", "node", queue.node_name])
            .run()?;
        let mut refusals = Vec::new();
        for partition in
            self.partitions(queue, word_after(&node, " Partitions=").unwrap_or_default())?
        {
            let options = self.options(queue.node_name, &partition.name, &node, &conf);
            let whole_node = match conf.get("SelectType") {
                Some(plugin) if plugin.ends_with("linear") => Some("SelectType=select/linear"),
                _ => partition.exclusive_by,
            };
            let refusal = if let Some(setting) = whole_node
                && !self.may_take_whole_node
                && self.gpus < gpus_on_node
            {
                Refusal {
                    reason: format!(
                        "{setting} would keep other users off all {gpus_on_node} GPUs of the node"
                    ),
                    cause: Cause::WholeNode,
                }
            } else if let Some(refusal) = check_preemption(queue, &options)? {
                refusal
            } else {
                match launch(&options)? {
                    Ok(launched) => return Ok(launched),
                    Err(refusal) => refusal,
                }
            };
            refusals.push((partition.name, refusal));
        }
        let state = word_after(&node, " State=").unwrap_or_default();
        if state
            .split('+')
            .any(|word| ["DRAIN", "DOWN", "FAIL"].contains(&word.trim_end_matches('*')))
        {
            for (_, refusal) in &mut refusals {
                refusal.cause = Cause::NodeIsOut;
            }
        }
        Err(self.refused(&refusals))
    }

    fn partitions(&self, queue: &Queue, of_node: &str) -> Result<Vec<Partition>> {
        let chosen = self
            .site_options
            .iter()
            .rev()
            .find_map(|option| option.strip_prefix("--partition="));
        let names: Vec<&str> = chosen.unwrap_or(of_node).split(',').collect();
        let printed = queue
            .site
            .client("scontrol")
            .args(["--all", "--oneliner", "show", "partition"])
            .run()?;
        let mut partitions: Vec<Partition> = printed.lines().filter_map(Partition::parse).collect();
        partitions.retain(|partition| names.contains(&partition.name.as_str()));
        if partitions.is_empty() {
            return Err(match chosen {
                Some(name) => Error::failed(format!("Slurm has no partition {}", printable(name)))
                    .fix("correct reserve_options under [slurm] in the config"),
                None => Error::failed(format!("the node {} is in no partition", queue.node_name))
                    .fix("add it to one"),
            });
        }
        Ok(sort_by_preference(partitions))
    }

    /// Slurm takes the last of two equal options. So `site_options` can override the priority, the
    /// memory and the CPUs, but nothing that comes after them.
    fn options(&self, node_name: &str, partition: &str, node: &str, conf: &Conf) -> Vec<String> {
        let memory = word_after(node, " RealMemory=")
            .and_then(|megabytes| megabytes.parse().ok())
            .unwrap_or(MEGABYTES);
        let wait = if conf.lists("SchedulerParameters", &["defer"]) {
            DEFERRED_WAIT_SECONDS
        } else {
            WAIT_SECONDS
        };
        // Slurm refuses a job that says in two ways how much memory or how many CPUs it wants.
        let site_gives = |start: &str| {
            self.site_options
                .iter()
                .any(|option| option.starts_with(start))
        };
        let mut options = vec!["--priority=TOP".to_owned()];
        if !site_gives("--mem-per-") {
            options.push(format!("--mem={}M", MEGABYTES.min(memory)));
        }
        if !site_gives("--cpus-per-gpu") {
            options.push("--cpus-per-task=1".to_owned());
        }
        options.extend_from_slice(self.site_options);
        options.extend([
            format!("--nodelist={node_name}"),
            format!("--partition={partition}"),
            format!("--gres=gpu:{}", self.gpus),
            format!("--time={}", minutes(self.length)),
            format!("--job-name={}", self.name),
            "--ntasks=1".to_owned(),
            format!("--immediate={wait}"),
        ]);
        options
    }

    fn refused(&self, refusals: &[(String, Refusal)]) -> Error {
        let reasons = refusals.iter().map(|(partition, refusal)| {
            printable(&format!(
                "in the partition {partition}, {}",
                shorten(&refusal.reason, 300)
            ))
        });
        let reasons = reasons.collect::<Vec<_>>().join("; ");
        let gpus = crate::text::count(self.gpus, "GPU");
        let cause = refusals
            .iter()
            .map(|(_, refusal)| refusal.cause)
            .min()
            .unwrap_or(Cause::Other);
        let message = match cause {
            Cause::Busy => format!("Slurm does not have {gpus} free on this node"),
            Cause::WholeNode => format!("a placeholder job cannot hold just {gpus} on this node"),
            Cause::NodeIsOut | Cause::Other => {
                format!(
                    "Slurm will not start a job of root's with {gpus} for {} minutes",
                    minutes(self.length)
                )
            }
        };
        let fix = match cause {
            Cause::Busy => "try again later, or ask for less",
            Cause::NodeIsOut => "the node is drained or down, and `sinfo -R` says why",
            Cause::WholeNode => {
                "reserve all of its GPUs, add it to a partition that shares nodes, or leave out \
                 --reserve"
            }
            Cause::Other => {
                "ask for less, or if Slurm wants an account, a QOS or a partition,\n\
                 give it in reserve_options under [slurm] in /etc/gpu-gate/config.toml"
            }
        };
        // Clients rely on the kind being `GpuBusy`, whatever Slurm's reason was.
        Error::new(Kind::GpuBusy, format!("{message}: {reasons}"))
            .fix(format!("nothing is left queued; {fix}"))
    }
}

/// Slurm preempts as soon as a job is submitted, even for one that then gives up. So it is asked
/// first.
fn check_preemption(queue: &Queue, options: &[String]) -> Result<Option<Refusal>> {
    let said = queue
        .site
        .client("srun")
        .args(["--test-only"])
        .args(options)
        .args(["/bin/true"])
        .finish()?
        .stderr;
    let victims = word_after(&said, "Preempts: ");
    Ok(victims.map(|jobs| Refusal {
        reason: format!("the job would preempt job {jobs}"),
        cause: Cause::Busy,
    }))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_partition_whose_jobs_can_be_preempted_is_tried_last() {
        let listing = "PartitionName=spare Default=YES PriorityTier=1 PreemptMode=CANCEL\n\
                       PartitionName=urgent Default=NO PriorityTier=9 PreemptMode=CANCEL\n\
                       PartitionName=debug Default=NO PriorityTier=5 PreemptMode=OFF \
                       OverSubscribe=EXCLUSIVE\n";
        let tried = sort_by_preference(listing.lines().filter_map(Partition::parse).collect());
        assert_eq!(
            tried
                .iter()
                .map(|partition| &*partition.name)
                .collect::<Vec<_>>(),
            ["debug", "urgent", "spare"]
        );
        assert_eq!(
            (tried[0].exclusive_by, tried[1].exclusive_by),
            (Some("OverSubscribe=EXCLUSIVE"), None)
        );
    }

    #[test]
    fn every_complaint_of_slurms_is_passed_on() {
        let said = "salloc: error: use --comment\n\
                    salloc: error: Job submit/allocate failed: Access/permission denied\n";
        assert_eq!(
            errors_in(said),
            "use --comment; Job submit/allocate failed: Access/permission denied"
        );
    }
}
