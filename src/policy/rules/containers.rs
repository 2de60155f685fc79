//! The rules for Docker's containers, on a host that follows who starts them.

use std::collections::BTreeSet;

use super::{CgroupRule, Effect, Rules, Source, rights};
use crate::policy::cgroup::Pattern;
use crate::policy::containers::{Binding, Container, DOCKERS_CGROUPS};
use crate::policy::inventory::GpuUnit;
use crate::policy::world::World;

impl Rules {
    /// Must come after the `[[access]]` rules, which it reads as ceilings.
    pub(super) fn add_containers(&mut self, world: &World) {
        let containers = world.containers.by_id.values();
        let rules: Vec<CgroupRule> = containers
            .map(|container| self.rule_of(container, world))
            .collect();
        if let Ok(all) = Pattern::parse(DOCKERS_CGROUPS) {
            let rule = CgroupRule::new(&all, Source::UnknownContainer);
            self.cgroups.insert(all.key(), rule);
        }
        self.cgroups
            .extend(rules.into_iter().map(|rule| (rule.pattern.key(), rule)));
    }

    fn rule_of(&self, container: &Container, world: &World) -> CgroupRule {
        let inventory = &world.inventory;
        let mut rule = CgroupRule::new(&container.cgroup, Source::Container(container.id.clone()));
        if let Some(access) = world.config.rules_naming(&container.name).last() {
            rule.source = Source::Access(access.line);
            rule.rights = rights(&units_by_name(&container.name, world), inventory);
            return rule;
        }

        let ceiling = self.cgroup_rule(container.cgroup.as_str());
        let below_ceiling = |units: Vec<GpuUnit>| match ceiling {
            None => rights(&units, inventory),
            Some(ceiling) => {
                let highest = ceiling.units(world);
                let parts = inventory.units().filter(|&part| {
                    let covers =
                        |unit: &GpuUnit| *unit == part || *unit == GpuUnit::whole(part.gpu);
                    units.iter().any(covers) && highest.iter().any(covers)
                });
                rights(&parts.collect::<Vec<_>>(), inventory)
            }
        };
        rule.rights = match &container.binding {
            Binding::User { user } => {
                rule.effect = Effect::AsOwner(user.uid);
                below_ceiling(inventory.whole_gpus().collect())
            }
            Binding::Job { .. } => {
                let job = container.job(world);
                below_ceiling(job.map(|job| job.units(inventory)).unwrap_or_default())
            }
            Binding::Service { cgroup } => {
                let own = self.cgroup_rule(cgroup);
                below_ceiling(own.map(|own| own.units(world)).unwrap_or_default())
            }
            Binding::Container { name } => rights(&units_by_name(name, world), inventory),
            Binding::Unchanged => {
                let Some(ceiling) = ceiling else {
                    rule.effect = Effect::OnlyExempts;
                    return rule;
                };
                rule.source = ceiling.source.clone();
                ceiling.rights.clone()
            }
            Binding::Nobody { .. } => BTreeSet::new(),
        };
        rule
    }
}

fn units_by_name(container: &str, world: &World) -> Vec<GpuUnit> {
    let rules = world.config.rules_naming(container);
    rules.flat_map(|rule| world.access_units(rule)).collect()
}

impl CgroupRule {
    /// The GPUs and slices that its rights name.
    fn units(&self, world: &World) -> Vec<GpuUnit> {
        let is_named = |&unit: &GpuUnit| rights(&[unit], &world.inventory).is_subset(&self.rights);
        world.inventory.units().filter(is_named).collect()
    }
}
