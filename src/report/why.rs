//! What one process may open, by which rule, and what its owner can do about it.

use serde::Serialize;

use super::GpuView;
use super::advice::{access_rule, ways_to_a_gpu};
use super::status::State;
use crate::gate::config_file::CONFIG;
use crate::gate::grants::term_of;
use crate::host::process::Process;
use crate::policy::cgroup::{is_service, unit_of, unit_path};
use crate::policy::inventory::GpuUnit;
use crate::policy::occupancy::Occupancy;
use crate::policy::records::{Account, Job, JobKey};
use crate::policy::rules::{Rules, Source};
use crate::policy::verdict::{Opener, Reason, Verdict};
use crate::policy::world::World;

#[derive(Debug, Serialize)]
pub struct Why {
    pub pid: u32,
    pub program: String,
    pub user: String,
    pub uid: u32,
    pub cgroup: String,
    pub state: State,
    pub gpus: Vec<Answer>,
    pub advice: Vec<String>,
}

#[derive(Debug, Serialize)]
pub struct Answer {
    #[serde(flatten)]
    pub gpu: GpuView,
    /// What the rules say.
    pub allowed: bool,
    /// What the filter does, which differs while it is not enforcing.
    pub opens: bool,
    /// `job`, `scheduler_tree`, `left_to_scheduler`, `access`, `grant`, `shared_job`, `system_user` or `default`.
    pub rule: &'static str,
    pub explanation: String,
}

impl Why {
    pub fn of(process: &Process, user: &Account, state: State, world: &World) -> Self {
        let (opener, rules) = (process.opener(), Rules::of(world));
        let answer = |unit| {
            let verdict = rules.decide_unit(&opener, unit, &world.inventory, world.now.since_boot);
            let (rule, explanation) = explain(&verdict, &opener, unit, world);
            let allowed = verdict.allowed;
            Answer {
                gpu: GpuView::of(unit, &world.inventory),
                allowed,
                opens: allowed || state != State::Enforcing,
                rule,
                explanation,
            }
        };
        let gpus: Vec<Answer> = world.inventory.units().map(answer).collect();
        Self {
            pid: process.id.pid,
            program: process.name.clone(),
            user: user.name.clone(),
            uid: user.uid,
            cgroup: process.cgroup.clone(),
            state,
            advice: if gpus.iter().all(|answer| answer.allowed) {
                Vec::new()
            } else {
                advise(&opener, user, &rules, world)
            },
            gpus,
        }
    }
}

fn explain(
    verdict: &Verdict,
    opener: &Opener,
    unit: GpuUnit,
    world: &World,
) -> (&'static str, String) {
    let job = |key: &JobKey| world.job(key).map(ToString::to_string).unwrap_or_default();
    let title = |name: &String| {
        world
            .resolved
            .trees
            .get(name)
            .map_or(name.clone(), |tree| tree.title.clone())
    };
    let not = if verdict.allowed { "" } else { "not " };
    match &verdict.reason {
        Reason::Rule(Source::Job(key)) if world.job(key).is_some_and(Job::is_unconfined) => (
            "job",
            format!(
                "{} began while the gate was not enforcing, and stays unconfined",
                job(key)
            ),
        ),
        Reason::Rule(Source::Job(key)) => ("job", format!("{not}allocated to {}", job(key))),
        Reason::Rule(Source::Tree(name)) => (
            "scheduler_tree",
            format!(
                "in {}'s cgroups, but in no job that was given GPUs",
                title(name)
            ),
        ),
        Reason::Rule(Source::LeftTo(name)) if verdict.allowed => (
            "left_to_scheduler",
            format!("left to {}, whose own filter decides", title(name)),
        ),
        Reason::Rule(Source::LeftTo(name)) => (
            "left_to_scheduler",
            format!("not one that {} manages", title(name)),
        ),
        Reason::Rule(Source::Access(line)) => (
            "access",
            format!("{not}named by the [[access]] rule at line {line} of the config"),
        ),
        Reason::Rule(Source::Grant(id)) => {
            let term = world
                .grants
                .iter()
                .find(|grant| grant.id == *id)
                .map(|grant| term_of(grant, world));
            ("grant", format!("grant {id}, {}", term.unwrap_or_default()))
        }
        Reason::Rule(Source::SharedJob(key)) => ("shared_job", format!("shared from {}", job(key))),
        Reason::SystemUser | Reason::NotGated => (
            "system_user",
            "root and system accounts may open every GPU".to_owned(),
        ),
        Reason::NoRule => {
            let occupancy = Occupancy::of(world);
            let mut own = occupancy
                .grants_on(unit)
                .filter(|grant| grant.user.uid == opener.uid && !world.is_orphaned(grant));
            let suspended = own.find_map(|grant| {
                Some(format!(
                    "grant {} is suspended while {} runs",
                    grant.id,
                    occupancy.suspended_by(grant, unit)?
                ))
            });
            (
                "default",
                suspended.unwrap_or_else(|| {
                    "outside a job, a GPU needs a grant or an [[access]] rule".to_owned()
                }),
            )
        }
    }
}

fn advise(opener: &Opener, user: &Account, rules: &Rules, world: &World) -> Vec<String> {
    match rules.cgroup_rule(&opener.cgroup).map(|rule| &rule.source) {
        Some(Source::Job(_) | Source::LeftTo(_)) => {
            let example = ways_to_a_gpu(world)
                .into_iter()
                .filter(|_| !world.resolved.trees.is_empty());
            [
                "a job has exactly the GPUs that it asked for, whatever its owner was granted"
                    .to_owned(),
            ]
            .into_iter()
            .chain(example)
            .collect()
        }
        Some(Source::Tree(_)) => {
            vec!["the scheduler's hook has not run for this job; ask an admin to run `gpu-gate check`".to_owned()]
        }
        Some(_) => vec![format!("an admin can change that rule in {CONFIG}")],
        None if unit_of(&opener.cgroup).starts_with("slurmd") => {
            vec![format!(
                "Slurm's Prolog or Epilog started this process, outside any job. With share_job_gpus = true under \
                 [logins] in {CONFIG}, it would have the GPUs of {user}'s jobs; ask an admin"
            )]
        }
        None if is_service(&opener.cgroup) => {
            vec![format!(
                "an admin can add this to {CONFIG}:\n{}",
                access_rule("", &unit_path(&opener.cgroup), &Default::default())
            )]
        }
        None => {
            let mut advice = ways_to_a_gpu(world);
            if rules.check_size().is_err() {
                advice.push(
                    "the filter is full, so a rule for you may be left out; ask an admin to run `gpu-gate check`"
                        .to_owned(),
                );
            }
            if !world.resolved.trees.is_empty() {
                advice.push(format!(
                    "or ask an admin for a loan: gpu-gate grant {user} --count 1 --for 2h"
                ));
            }
            if let Some(job) = world
                .jobs
                .iter()
                .find(|job| job.user.uid == opener.uid && !job.gpus.is_empty())
            {
                advice.push(format!(
                    "{job} has GPUs, but this process is outside it; start your program from within the job"
                ));
                if opener.cgroup.contains("podman") || opener.cgroup.contains("libpod") {
                    advice.push(
                        "podman leaves a job's cgroup unless it is run as `podman run --cgroups=disabled`".to_owned(),
                    );
                }
            }
            advice
        }
    }
}
