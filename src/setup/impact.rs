//! Who uses a GPU now and would be refused their next one, and the rule that would spare them.

use std::collections::BTreeMap;

use crate::gate::holders;
use crate::host::process::{self, Process};
use crate::host::users;
use crate::policy::cgroup::{is_service, unit_of, unit_path};
use crate::policy::inventory::MODESET;
use crate::policy::rules::Rules;
use crate::policy::world::World;
use crate::report::advice::access_rule;
use crate::text::{list, printable};

/// One paragraph for each service and each user.
pub fn describe(world: &World) -> Vec<String> {
    let mut groups: BTreeMap<(u32, String), Vec<holders::GpuProcess>> = BTreeMap::new();
    for holder in holders::reclaimable(world) {
        let process = &holder.process;
        let service = if is_service(&process.cgroup) {
            unit_path(&process.cgroup)
        } else {
            String::new()
        };
        groups
            .entry((process.uid, service))
            .or_default()
            .push(holder);
    }
    let mut paragraphs = Vec::new();
    for ((uid, service), holders) in &groups {
        let user = users::by_uid(*uid);
        let gpus: std::collections::BTreeSet<_> = holders
            .iter()
            .flat_map(|holder| &holder.refused)
            .map(|unit| unit.gpu.0)
            .collect();
        let programs = list(holders.iter().map(|holder| {
            format!(
                "{} (pid {})",
                printable(&holder.process.name),
                holder.process.id.pid
            )
        }));
        let place = if service.is_empty() {
            String::new()
        } else {
            format!(" in {}", printable(unit_of(service)))
        };
        paragraphs.push(format!(
            "{programs} of {user}{place}, on {}. To keep access:\n{}",
            crate::text::gpus(&gpus),
            access_rule(&user.name, service, &gpus)
        ));
    }
    let idle = idle_services(world)
        .into_iter()
        .filter(|service| !groups.keys().any(|(_, busy)| busy == service));
    let idle: Vec<String> = idle.map(|service| printable(&service)).collect();
    if !idle.is_empty() {
        let example = access_rule("", &idle[0], &Default::default());
        paragraphs.push(format!(
            "Services of regular or dynamic users, with no GPU open now: {}. If one needs any:\n{example}",
            list(&idle)
        ));
    }
    paragraphs
}

/// Many services open a GPU only when they have work, so these are named too.
fn idle_services(world: &World) -> std::collections::BTreeSet<String> {
    let rules = Rules::of(world);
    let processes = process::pids()
        .into_iter()
        .filter_map(|pid| Process::read(pid).ok())
        .filter(|process| is_service(&process.cgroup));
    let refused = processes.filter(|process| {
        rules.cgroup_rule(&process.cgroup).is_none()
            && !rules
                .decide(&process.opener(), MODESET, world.now.since_boot)
                .allowed
    });
    refused.map(|process| unit_path(&process.cgroup)).collect()
}
