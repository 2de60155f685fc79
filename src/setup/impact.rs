//! Who uses a GPU now and would be refused their next one, and the rule that would spare them.

use std::collections::{BTreeMap, BTreeSet};

use crate::host::process::{self, Process};
use crate::host::users;
use crate::policy::cgroup::{is_service, unit_of, unit_path};
use crate::policy::inventory::MODESET;
use crate::policy::processes::{GpuProcess, Spared};
use crate::policy::rules::{Rules, Source};
use crate::policy::services::Services;
use crate::policy::world::World;
use crate::report::advice::{cgroup_rule, user_rule};
use crate::report::services;
use crate::text::{self, list, printable};

/// The processes that one rule would spare: those of a service, or of a user's logins.
#[derive(Default)]
struct Group {
    programs: Vec<String>,
    gpus: BTreeSet<usize>,
}

/// One paragraph for each service and each user.
pub fn describe(world: &World, processes: &[GpuProcess]) -> Vec<String> {
    let mut busy = Vec::new();
    for holder in processes {
        let is_affected = match holder.spared {
            None | Some(Spared::HoldsAnotherGpu) => !holder.offences().is_empty(),
            Some(Spared::RunsAsRoot | Spared::RunByScheduler) => false,
        };
        if !is_affected {
            continue;
        }
        let gpus = holder.misused().map(|unit| unit.gpu.0).collect();
        if let Ok(process) = Process::read(holder.process.id.pid) {
            busy.push((process, gpus));
        }
    }
    let in_services = refused_in_services(world);
    let all = busy.iter().map(|(process, _)| process).chain(&in_services);
    let services = services::ask(all.map(|process| process.cgroup.as_str()));
    let mut paragraphs = paragraphs(&busy, &in_services, &services);
    paragraphs.extend(taken_for_containers(world));
    paragraphs
}

/// `busy` has each process with the GPUs that it uses and would be refused.
fn paragraphs(
    busy: &[(Process, BTreeSet<usize>)],
    in_services: &[Process],
    services: &Services,
) -> Vec<String> {
    let mut groups: BTreeMap<(u32, Option<String>), Group> = BTreeMap::new();
    for (process, gpus) in busy {
        let service = services.cgroup_for_rule(process.uid, &process.cgroup);
        let group = groups.entry((process.uid, service)).or_default();
        let program = printable(&process.name);
        group
            .programs
            .push(format!("{program} (pid {})", process.id.pid));
        group.gpus.extend(gpus);
    }
    // Many services open a GPU only when they have work, so those with none open are named too.
    let mut idle: BTreeSet<String> = in_services
        .iter()
        .filter_map(|process| services.cgroup_for_rule(process.uid, &process.cgroup))
        .collect();
    let mut paragraphs = Vec::new();
    for ((uid, service), group) in &groups {
        paragraphs.push(describe_group(*uid, service.as_deref(), group));
        if let Some(service) = service {
            idle.remove(service);
        }
    }
    if let Some(first) = idle.first() {
        paragraphs.push(format!(
            "Services of regular or dynamic users, with no GPU open now: {}. If one needs any:\n{}",
            printable(&list(&idle)),
            cgroup_rule(first, &BTreeSet::new())
        ));
    }
    paragraphs
}

fn describe_group(uid: u32, service: Option<&str>, group: &Group) -> String {
    let user = users::by_uid(uid);
    let mut who = format!("{} of {user}", list(&group.programs));
    let rule = match service {
        Some(cgroup) => {
            who += &format!(" in {}", printable(unit_of(cgroup)));
            cgroup_rule(cgroup, &group.gpus)
        }
        None => user_rule(&user.name, &group.gpus),
    };
    if group.gpus.is_empty() {
        return format!("{who}, with GPUs open but none in use. If it needs any:\n{rule}");
    }
    format!(
        "{who}, on {}. To keep access:\n{rule}",
        text::gpus(&group.gpus)
    )
}

/// A note on services like `docker-exporter`, which fall under the rule for unknown containers.
fn taken_for_containers(world: &World) -> Option<String> {
    let rules = Rules::of(world);
    let mut cgroups = BTreeSet::new();
    for pid in process::pids() {
        if let Ok(process) = Process::read(pid)
            && is_service(&process.cgroup)
            && let Some(rule) = rules.cgroup_rule(&process.cgroup)
            && rule.source == Source::UnknownContainer
        {
            cgroups.insert(unit_path(&process.cgroup));
        }
    }
    let rule = cgroup_rule(cgroups.first()?, &BTreeSet::new());
    Some(format!(
        "Services that are named like Docker's containers, and so get no GPU: {}. If one needs \
         any:\n{rule}",
        printable(&list(&cgroups))
    ))
}

/// The processes in system services that could open no GPU, whether or not they have one open.
fn refused_in_services(world: &World) -> Vec<Process> {
    let rules = Rules::of(world);
    let mut refused = Vec::new();
    for pid in process::pids() {
        let Ok(process) = Process::read(pid) else {
            continue;
        };
        if !is_service(&process.cgroup) || rules.cgroup_rule(&process.cgroup).is_some() {
            continue;
        }
        let verdict = rules.decide(&process.opener(), MODESET, world.now.since_boot);
        if !verdict.allowed {
            refused.push(process);
        }
    }
    refused
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::policy::fixtures::ALICE;

    fn process_in(unit: &str) -> Process {
        Process {
            uid: ALICE,
            cgroup: format!("/system.slice/{unit}"),
            ..Process::read(std::process::id()).unwrap()
        }
    }

    #[test]
    fn a_session_in_a_shared_service_is_offered_a_rule_for_its_user_alone() {
        let busy = [(process_in("dropbear.service"), [1].into())];
        let all = [
            "dropbear.service",
            "rstudio-server.service",
            "ollama.service",
        ]
        .map(process_in);
        let shown = paragraphs(&busy, &all, &Services::one("ollama.service", ALICE));
        assert_eq!(shown.len(), 2);
        assert!(shown[0].contains("users = [") && !shown[0].contains("cgroups"));
        assert!(shown[1].contains("open now: system.slice/ollama.service. If"));
    }
}
