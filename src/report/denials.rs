//! The tally of refused opens as `denials` shows it, with the rule that would let a service in.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::advice::cgroup_rule;
use super::services;
use crate::host::users;
use crate::policy::cgroup::unit_of;
pub use crate::policy::denials::Tally;
use crate::policy::denials::{Total, container_engine};
use crate::policy::inventory::{GpuUnit, Index};
use crate::policy::rules::{Rules, Source};
use crate::policy::services::Services;
use crate::policy::verdict::{Opener, Reason};
use crate::policy::world::World;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Summary {
    pub user: String,
    pub uid: u32,
    /// A systemd unit, a pattern like `docker-*` for the containers of one engine, or `login`.
    pub unit: String,
    /// The same in words: `Slurm job`, `Docker container`, `login`, or else the unit.
    #[serde(default)]
    pub place: String,
    pub program: String,
    /// The name of the Docker container. `user` is then its owner, if it has one.
    #[serde(default)]
    pub container: Option<String>,
    pub refused: u64,
    /// Opens that went through in audit mode.
    pub audited: u64,
    /// The indexes that the GPUs have now.
    pub gpus: BTreeSet<usize>,
    /// The UUIDs or PCI addresses of the GPUs that the driver no longer shows.
    #[serde(default)]
    pub missing_gpus: BTreeSet<String>,
    pub last: Timestamp,
    /// For a service that runs under its own account, the `[[access]]` rule that would let it in.
    pub rule: Option<String>,
}

impl Tally {
    /// Sums up the last `period`, the most frequent first. This asks NSS and systemd.
    pub fn summaries(&self, period: Duration, world: &World) -> Vec<Summary> {
        let since = world.now.utc.checked_sub(period).unwrap_or(Timestamp::MIN);
        let totals = self.totals(since, &world.inventory);
        let services = services::ask(totals.iter().map(|total| total.place.as_str()));
        summarize(totals, &services, world, |uid| users::by_uid(uid).name)
    }
}

fn summarize(
    totals: Vec<Total>,
    services: &Services,
    world: &World,
    name_of: impl Fn(u32) -> String,
) -> Vec<Summary> {
    let rules = Rules::of(world);
    let mut names = BTreeMap::new();
    let mut summaries = Vec::new();
    for total in totals {
        let user = names.entry(total.uid).or_insert_with(|| name_of(total.uid));
        summaries.push(Summary {
            user: user.clone(),
            uid: total.uid,
            unit: unit_name(&total.place).to_owned(),
            place: describe_place(&total.place, world),
            rule: suggested_rule(&total, services, &rules, world),
            program: total.program,
            container: total.container,
            refused: total.refused,
            audited: total.audited,
            gpus: total.gpus,
            missing_gpus: total.missing_gpus,
            last: super::whole_seconds(total.last),
        });
    }
    summaries
}

fn unit_name(place: &str) -> &str {
    if place.is_empty() {
        "login"
    } else {
        unit_of(place)
    }
}

fn describe_place(place: &str, world: &World) -> String {
    if let Some(engine) = container_engine(place) {
        return format!("{engine} container");
    }
    // Known by its name, so that this holds while slurmd is stopped too.
    if unit_of(place).ends_with("slurmstepd.scope") {
        return "Slurm job".to_owned();
    }
    for tree in world.resolved.trees.values() {
        if tree.cgroup.as_ref().is_some_and(|top| top.matches(place)) {
            return format!("{} job", tree.title);
        }
    }
    unit_name(place).to_owned()
}

fn suggested_rule(
    total: &Total,
    services: &Services,
    rules: &Rules,
    world: &World,
) -> Option<String> {
    let cgroup = services.cgroup_for_rule(total.uid, &total.place)?;
    if total.gpus.is_empty() && !total.missing_gpus.is_empty() {
        // It tried only GPUs that are gone, and a rule with an empty list would say "all".
        return None;
    }
    if has_its_rule(total, rules, world) {
        return None;
    }
    Some(cgroup_rule(&cgroup, &total.gpus))
}

/// Whether `[[access]]` rules give it every GPU that it tried, by now.
fn has_its_rule(total: &Total, rules: &Rules, world: &World) -> bool {
    let opener = Opener {
        uid: total.uid,
        cgroup: total.place.clone(),
        ..Opener::default()
    };
    for &index in &total.gpus {
        if index >= world.inventory.gpus.len() {
            return false;
        }
        let unit = GpuUnit::whole(Index(index));
        let verdict = rules.decide_unit(&opener, unit, &world.inventory, world.now.since_boot);
        if !verdict.allowed || !matches!(verdict.reason, Reason::Rule(Source::Access(_))) {
            return false;
        }
    }
    !total.gpus.is_empty()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::policy::denials::tests::{add, at};
    use crate::policy::fixtures::{ALICE, world};

    const OLLAMA: &str = "/system.slice/ollama.service/sub";

    fn since(second: i64, tally: &Tally, world: &World) -> Vec<Summary> {
        let totals = tally.totals(at(second), &world.inventory);
        let services = Services::one("ollama.service", ALICE);
        summarize(totals, &services, world, |uid| uid.to_string())
    }

    #[test]
    fn denials_add_up_and_only_a_service_gets_a_rule() {
        let mut tally = Tally::default();
        for (second, gpu) in [(0, 0), (1, 2), (7200, 2)] {
            add(&mut tally, OLLAMA, "ollama", Some(gpu), second);
        }
        let login = "/user.slice/user-1000.slice/session-4.scope";
        add(&mut tally, login, "python", None, 7201);
        let all = since(0, &tally, &world(""));
        assert_eq!((&*all[0].unit, all[0].refused), ("ollama.service", 3));
        assert_eq!((&*all[1].unit, &all[1].rule), ("login", &None));
        let rule = all[0].rule.as_ref().unwrap();
        assert!(rule.contains("[\"system.slice/ollama.service\"]\n    gpus = \"0,2\""));
        assert_eq!(since(3600, &tally, &world(""))[0].refused, 1);
        assert_eq!(since(0, &tally, &world(rule))[0].rule, None);
    }

    #[test]
    fn jobs_and_containers_show_as_such_and_a_shared_service_gets_no_rule() {
        for (cgroup, place) in [
            ("/system.slice/gpu01_slurmstepd.scope/job_1", "Slurm job"),
            ("/system.slice/docker-1f.scope", "Docker container"),
            ("/system.slice/dropbear.service", "dropbear.service"),
        ] {
            let mut tally = Tally::default();
            add(&mut tally, cgroup, "python", Some(0), 0);
            let summary = since(0, &tally, &world("")).remove(0);
            assert_eq!((&*summary.place, summary.rule), (place, None));
        }
    }

    #[test]
    fn a_rule_names_the_gpu_that_was_tried_and_nothing_once_that_is_lost() {
        let mut tally = Tally::default();
        add(&mut tally, OLLAMA, "ollama", Some(1), 0);
        let mut world = world("");
        world.inventory.gpus.remove(0);
        let rule = since(0, &tally, &world).remove(0).rule.unwrap();
        assert!(rule.ends_with("gpus = \"0\""), "{rule}");
        world.inventory.gpus.remove(0);
        assert_eq!(since(0, &tally, &world)[0].rule, None);
    }
}
