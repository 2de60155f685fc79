//! What one process may open, by which rule, and what its owner can do about it.

use std::collections::BTreeSet;

use serde::Serialize;

use super::GpuView;
use super::advice::{cgroup_rule, ways_to_a_gpu};
use super::status::State;
use super::term_of;
use crate::host::process::Process;
use crate::policy::cgroup::unit_of;
use crate::policy::containers::{Binding, Container, DOCKERS_CGROUPS};
use crate::policy::inventory::GpuUnit;
use crate::policy::occupancy::Occupancy;
use crate::policy::records::{Account, Job, JobKey};
use crate::policy::rules::{Rules, Source};
use crate::policy::services::Services;
use crate::policy::verdict::{Opener, Reason, Verdict};
use crate::policy::world::World;
use crate::store::CONFIG;
use crate::text::printable;

#[derive(Debug, Serialize)]
pub struct Why {
    pub pid: u32,
    pub program: String,
    /// The name of its Docker container. `user` is then that container's owner, if it has one.
    pub container: Option<String>,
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
    /// `job`, `scheduler_tree`, `left_to_scheduler`, `access`, `grant`, `shared_job`,
    /// `container_hook`, `container`, `system_user` or `default`.
    pub rule: &'static str,
    pub explanation: String,
}

impl Why {
    pub fn of(
        process: &Process,
        user: &Account,
        state: State,
        services: &Services,
        world: &World,
    ) -> Self {
        let container = world.container_around(&process.cgroup);
        let user = container.and_then(Container::owner).unwrap_or(user);
        let opener = Opener {
            uid: user.uid,
            ..process.opener()
        };
        let question = Question::new(opener, world);
        let gpus = question.answers(state);
        Self {
            pid: process.id.pid,
            program: process.name.clone(),
            container: container.map(|container| container.name.clone()),
            user: user.name.clone(),
            uid: user.uid,
            cgroup: process.cgroup.clone(),
            state,
            advice: question.advice(&gpus, user, services),
            gpus,
        }
    }
}

/// The process that is asked about, and what the answers are worked out from.
struct Question<'a> {
    opener: Opener,
    world: &'a World,
    rules: Rules,
    occupancy: Occupancy<'a>,
}

impl<'a> Question<'a> {
    fn new(opener: Opener, world: &'a World) -> Self {
        Self {
            opener,
            world,
            rules: Rules::of(world),
            occupancy: Occupancy::of(world),
        }
    }

    fn answers(&self, state: State) -> Vec<Answer> {
        let inventory = &self.world.inventory;
        let now = self.world.now.since_boot;
        let mut answers = Vec::new();
        for unit in inventory.units() {
            let verdict = self.rules.decide_unit(&self.opener, unit, inventory, now);
            answers.push(Answer {
                gpu: GpuView::of(unit, inventory),
                allowed: verdict.allowed,
                opens: verdict.allowed || state != State::Enforcing,
                rule: rule_name(&verdict.reason),
                explanation: self.explain(&verdict, unit),
            });
        }
        answers
    }

    fn explain(&self, verdict: &Verdict, unit: GpuUnit) -> String {
        match &verdict.reason {
            Reason::Rule(source) => explain_rule(source, verdict.allowed, self.world),
            Reason::SystemUser | Reason::NotGated => {
                "root and system accounts may open every GPU".to_owned()
            }
            Reason::NoRule => self.explain_no_rule(unit),
        }
    }

    fn explain_no_rule(&self, unit: GpuUnit) -> String {
        for grant in self.occupancy.grants_on(unit) {
            if grant.user.uid != self.opener.uid || self.world.is_orphaned(grant) {
                continue;
            }
            if let Some(job) = self.occupancy.suspended_by(grant, unit) {
                return format!("grant {} is suspended while {job} runs", grant.id);
            }
        }
        if self.world.borrow_rules_of(self.opener.uid).next().is_some() {
            "on this host, you must borrow a GPU or be granted one".to_owned()
        } else if self.world.resolved.trees.is_empty() {
            "on this host, a GPU needs a grant from an admin".to_owned()
        } else {
            "outside a job, a GPU needs a grant from an admin".to_owned()
        }
    }

    fn advice(&self, answers: &[Answer], user: &Account, services: &Services) -> Vec<String> {
        if answers.iter().all(|answer| answer.allowed) {
            return Vec::new();
        }
        let has_a_gpu = answers.iter().any(|answer| answer.allowed);
        let cgroup = &self.opener.cgroup;
        if let Some(rule) = self.rules.cgroup_rule(cgroup) {
            return self.advice_under_rule(&rule.source, has_a_gpu);
        }
        if unit_of(cgroup).starts_with("slurmd") {
            return vec![format!(
                "Slurm's Prolog or Epilog started this process, outside any job. With \
                 share_job_gpus = true under [logins] in {CONFIG}, it would have the GPUs of \
                 {user}'s jobs; ask an admin"
            )];
        }
        if let Some(service) = services.cgroup_for_rule(self.opener.uid, cgroup) {
            let rule = cgroup_rule(&service, &BTreeSet::new());
            return vec![format!("an admin can add this to {CONFIG}:\n{rule}")];
        }
        self.advice_for_login(has_a_gpu)
    }

    /// For a process whose cgroup has a rule, which then decides alone.
    fn advice_under_rule(&self, source: &Source, has_a_gpu: bool) -> Vec<String> {
        match source {
            Source::Job(_) | Source::LeftTo(_) => {
                let mut advice = vec![
                    "a job has exactly the GPUs that it asked for, whatever its owner was granted"
                        .to_owned(),
                ];
                if has_a_gpu {
                    advice.push("for more, start a job that asks for more".to_owned());
                } else if !self.world.resolved.trees.is_empty() {
                    advice.extend(ways_to_a_gpu(self.opener.uid, false, self.world));
                }
                advice
            }
            Source::Tree(_) => vec![
                "the scheduler's hook has not run for this job; ask an admin to run \
                 `gpu-gate check`"
                    .to_owned(),
            ],
            Source::Container(id) => match self.world.containers.by_id[id].binding {
                Binding::User { .. } => self.advice_for_login(has_a_gpu),
                _ => {
                    vec!["stop it, and start it from a job or a login that has the GPUs".to_owned()]
                }
            },
            Source::UnknownContainer => vec![
                "if it is a container, stop it and start it again through /run/docker.sock"
                    .to_owned(),
                format!("if it is a service, an admin can give it an [[access]] rule in {CONFIG}"),
            ],
            _ => vec![format!("an admin can change that rule in {CONFIG}")],
        }
    }

    fn advice_for_login(&self, has_a_gpu: bool) -> Vec<String> {
        let world = self.world;
        let mut advice = Vec::new();
        let own_job = world
            .jobs
            .iter()
            .find(|job| job.user.uid == self.opener.uid && !job.gpus.is_empty());
        if let Some(job) = own_job
            && !world.config.share_job_gpus
        {
            advice.push(format!(
                "{job} has GPUs, but this process is outside it; start your program from within \
                 the job"
            ));
            if self.opener.cgroup.contains("podman") || self.opener.cgroup.contains("libpod") {
                advice.push(
                    "podman leaves a job's cgroup unless it is run as \
                     `podman run --cgroups=disabled`"
                        .to_owned(),
                );
            }
        }
        advice.extend(ways_to_a_gpu(
            self.opener.uid,
            has_a_gpu || own_job.is_some(),
            world,
        ));
        if !world.resolved.trees.is_empty() {
            advice.push("or ask an admin for a grant".to_owned());
        }
        advice.extend(world.config.login_message.lines().map(printable));
        if self.rules.check_size().is_err() {
            advice.push(
                "the filter is full, so a rule for you may be left out; ask an admin to run \
                 `gpu-gate check`"
                    .to_owned(),
            );
        }
        advice
    }
}

/// The value of [`Answer::rule`].
fn rule_name(reason: &Reason) -> &'static str {
    match reason {
        Reason::Rule(Source::Job(_)) => "job",
        Reason::Rule(Source::Tree(_)) => "scheduler_tree",
        Reason::Rule(Source::LeftTo(_)) => "left_to_scheduler",
        Reason::Rule(Source::Access(_)) => "access",
        Reason::Rule(Source::Grant(_)) => "grant",
        Reason::Rule(Source::SharedJob(_)) => "shared_job",
        Reason::Rule(Source::ContainerHook) => "container_hook",
        Reason::Rule(Source::Container(_) | Source::UnknownContainer) => "container",
        Reason::SystemUser | Reason::NotGated => "system_user",
        Reason::NoRule => "default",
    }
}

fn explain_rule(source: &Source, allowed: bool, world: &World) -> String {
    let not = if allowed { "" } else { "not " };
    match source {
        Source::Job(key) if world.job(key).is_some_and(Job::is_unconfined) => format!(
            "{} began while the gate was not enforcing, and stays unconfined",
            job_name(key, world)
        ),
        Source::Job(key) => format!("{not}allocated to {}", job_name(key, world)),
        Source::Tree(name) => format!(
            "in {}'s cgroups, but in no job that was given GPUs",
            scheduler_title(name, world)
        ),
        Source::LeftTo(name) if allowed => {
            format!(
                "left to {}, whose own filter decides",
                scheduler_title(name, world)
            )
        }
        Source::LeftTo(name) => format!("not one that {} manages", scheduler_title(name, world)),
        Source::Access(line) => format!("{not}named by the rule at line {line} of the config"),
        Source::Grant(id) => match world.grants.iter().find(|grant| grant.id == *id) {
            Some(grant) => format!("grant {id}, {}", term_of(grant, world)),
            None => format!("grant {id}"),
        },
        Source::ContainerHook => "NVIDIA's container hook may open every GPU".to_owned(),
        Source::SharedJob(key) => format!("shared from {}", job_name(key, world)),
        Source::Container(id) => explain_container(&world.containers.by_id[id], world),
        Source::UnknownContainer => {
            format!("{DOCKERS_CGROUPS} is for containers, and gpu-gate's proxy did not start this")
        }
    }
}

fn explain_container(container: &Container, world: &World) -> String {
    let whose = match (&container.binding, container.job(world)) {
        (_, Some(job)) => format!("has the GPUs of {job}"),
        (Binding::User { user }, _) => format!("has the GPUs of {user}'s logins"),
        (Binding::Service { cgroup }, _) => {
            format!("has the GPUs of {}", printable(unit_of(cgroup)))
        }
        (Binding::Container { name }, _) => {
            format!("has the GPUs of container {}", printable(name))
        }
        (Binding::Job { .. } | Binding::Nobody { owner: Some(_) }, _) => {
            "was started by a job that is over, or by one that has no rule".to_owned()
        }
        _ => "was started from a place that has no GPU".to_owned(),
    };
    let mut text = format!("container {} {whose}", printable(&container.name));
    if let Some(rule) = container.ceiling(&world.config) {
        text += &format!(", within the rule at line {} of the config", rule.line);
    }
    text
}

fn job_name(key: &JobKey, world: &World) -> String {
    world.job(key).map(ToString::to_string).unwrap_or_default()
}

fn scheduler_title<'a>(name: &'a str, world: &'a World) -> &'a str {
    match world.resolved.trees.get(name) {
        Some(tree) => &tree.title,
        None => name,
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::policy::fixtures::*;

    const LOGIN: &str = "/user.slice/user-1000.slice/session-1.scope";

    /// All that alice is told in `cgroup`, on a host where she is the `User=` of ollama.service.
    fn told(cgroup: &str, world: &World) -> String {
        let opener = Opener {
            uid: ALICE,
            cgroup: cgroup.to_owned(),
            ..Opener::default()
        };
        let question = Question::new(opener, world);
        let answers = question.answers(State::Enforcing);
        let services = Services::one("ollama.service", ALICE);
        let mut lines = question.advice(&answers, &account(ALICE), &services);
        lines.extend(answers.into_iter().map(|answer| answer.explanation));
        lines.join("\n")
    }

    #[test]
    fn a_session_in_someone_elses_service_is_advised_like_a_login() {
        let world = world("");
        assert_eq!(
            told("/system.slice/dropbear.service", &world),
            told(LOGIN, &world)
        );
        let own = told("/system.slice/ollama.service", &world);
        assert!(own.contains("cgroups = [\"system.slice/ollama.service\"]"));
    }

    #[test]
    fn a_user_is_sent_to_an_admin_and_not_to_an_admins_command() {
        let told = told(LOGIN, &world(""));
        assert!(told.contains("ask Slurm for one") && told.contains("ask an admin for a grant"));
        assert!(!told.contains("gpu-gate grant") && !told.contains("loan"));
    }

    #[test]
    fn someone_who_has_a_gpu_is_not_told_to_ask_for_one() {
        let mut granted = world("");
        lend(&mut granted, ALICE, "0");
        assert!(!told(LOGIN, &granted).contains("for one"));

        let mut running = world("");
        let job = start(&mut running, "1", ALICE, "0");
        assert!(!told(&job, &running).contains("for one"));
        assert!(!told(LOGIN, &running).contains("for one"));
        assert!(told(LOGIN, &running).contains("this process is outside it"));
        running.config.share_job_gpus = true;
        assert!(!told(LOGIN, &running).contains("this process is outside it"));
    }

    #[test]
    fn a_host_with_no_scheduler_speaks_of_neither_jobs_nor_tables_of_the_config() {
        for config in ["", "[[access]]\nusers = 'alice'\ngpus = '0'"] {
            let mut world = world(config);
            world.resolved.trees.clear();
            let told = told(LOGIN, &world);
            assert!(told.contains("ask an admin to grant you"), "{told}");
            for jargon in ["job", "[[access]]", "gpu-gate grant"] {
                assert!(!told.contains(jargon), "{told}");
            }
        }
    }
}
