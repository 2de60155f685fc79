//! Whether the filter refuses, grants and expires a GPU, as each tool sees it.

use std::time::Duration;

use super::report::{Outcome, Steps};
use super::scratch::Scratch;
use super::tools::{Listing, Look, Tool, UID};
use crate::error::{Kind, Result};
use crate::filter::{Trial, support};
use crate::host;
use crate::policy::config::Config;
use crate::policy::inventory::{GpuUnit, Inventory};
use crate::policy::lending::{self, Request, Wanted};
use crate::policy::records::{Account, ResolvedConfig};
use crate::policy::rules::Rules;
use crate::policy::select::GpuList;
use crate::policy::visible;
use crate::policy::world::{Switch, World};
use crate::text::{self, list};

const LONG_GRANT: Duration = Duration::from_secs(3600);
const SHORT_GRANT: Duration = Duration::from_secs(1);

struct Test<'a> {
    inventory: &'a Inventory,
    scratch: &'a Scratch,
    /// The GPUs that the unprivileged process opens with no filter.
    usable: Vec<GpuUnit>,
    lent: Vec<GpuUnit>,
    /// For each tool that would prove nothing here, the reason.
    unfit: Vec<(Tool, String)>,
}

pub fn run(inventory: &Inventory, steps: &mut Steps) {
    if let Err(error) = support::check_kernel() {
        return steps.fail("filter", error);
    }
    // In a container, root may lack the right to create maps or a cgroup.
    let mut filter = match Trial::create_maps() {
        Ok(filter) => filter,
        Err(error) if error.kind == Kind::NotAuthorized => return steps.skip("filter", error),
        Err(error) => return steps.fail("filter", error),
    };
    let scratch = match Scratch::make() {
        Ok(scratch) => scratch,
        Err(error) => return steps.skip("filter", error),
    };
    let mut test = Test {
        inventory,
        scratch: &scratch,
        usable: Vec::new(),
        lent: Vec::new(),
        unfit: Vec::new(),
    };
    if let Err(error) = test.run(&mut filter, steps) {
        steps.fail("filter", error);
    }
}

/// With several GPUs some are left out, and the first is among those, so that no mistake in the
/// numbering can pass by chance.
fn choose(usable: &[GpuUnit], inventory: &Inventory) -> Vec<GpuUnit> {
    let mut whole = usable.to_vec();
    whole.retain(|&unit| inventory.gpu(unit).slices.is_empty());
    let candidates = if whole.is_empty() { usable } else { &whole };
    match *candidates {
        [_, second, .., last] => vec![second, last],
        [.., last] => vec![last],
        [] => Vec::new(),
    }
}

impl Test<'_> {
    fn run(&mut self, filter: &mut Trial, steps: &mut Steps) -> Result<()> {
        self.usable = self.look(Tool::Open, &[])?.unwrap_or_default();
        self.lent = choose(&self.usable, self.inventory);
        if self.lent.is_empty() {
            steps.skip(
                "filter",
                format!("even with no filter of ours, uid {UID} can open no GPU here"),
            );
            return Ok(());
        }
        self.find_unfit_tools();

        filter.write(&self.rules(None)?)?;
        filter.attach(&self.scratch.directory)?;
        steps.add(
            "filter",
            Outcome::Passed,
            "the kernel loaded it, for a scratch cgroup".to_owned(),
            None,
        );
        self.expect("refused", &[], steps);

        filter.write(&self.rules(Some(LONG_GRANT))?)?;
        self.expect("granted", &self.lent, steps);
        self.check_numbering(steps);

        filter.write(&self.rules(Some(SHORT_GRANT))?)?;
        // The maps are left alone from here on, so it is the kernel that ends the grant.
        std::thread::sleep(SHORT_GRANT);
        self.expect("expired", &[], steps);
        Ok(())
    }

    /// The GPUs that the unprivileged process finds, in the tool's order.
    fn look(&self, tool: Tool, variables: &[(&str, &str)]) -> Result<Result<Vec<GpuUnit>, String>> {
        let look = Look::new(tool, self.inventory, Some(&self.scratch.directory));
        Ok(self.units_in(look.in_child(variables)?))
    }

    fn units_in(&self, listing: Listing) -> Result<Vec<GpuUnit>, String> {
        let indexes = listing?
            .into_iter()
            .filter_map(|seen| self.inventory.index_of(&seen.name));
        Ok(indexes.map(GpuUnit::whole).collect())
    }

    fn find_unfit_tools(&mut self) {
        for tool in [Tool::Nvml, Tool::NvidiaSmi, Tool::Cuda] {
            let reason = match self.look(tool, &[]) {
                Ok(Ok(found)) if self.lent.iter().all(|unit| found.contains(unit)) => continue,
                Ok(Ok(_)) => format!(
                    "it does not find {} even with no filter",
                    text::gpus(&self.lent)
                ),
                Ok(Err(reason)) => reason,
                Err(error) => format!("even with no filter, {error}"),
            };
            self.unfit.push((tool, reason));
        }
    }

    fn why_unfit(&self, tool: Tool) -> Option<&String> {
        self.unfit
            .iter()
            .find(|(unfit, _)| *unfit == tool)
            .map(|(_, reason)| reason)
    }

    /// The rules of a host with no exemption but root's, and perhaps one grant.
    fn rules(&self, grant_for: Option<Duration>) -> Result<Rules> {
        let config = Config {
            allow_system_users: false,
            ..Config::default()
        };
        let mut world = World::new(host::now()?, Switch::On, config, ResolvedConfig::default());
        world.inventory = self.inventory.clone();
        if let Some(length) = grant_for {
            let user = Account {
                uid: UID,
                name: "selftest".to_owned(),
            };
            let request = Request {
                by: user.clone(),
                group: None,
                user,
                wanted: Wanted::These(GpuList::parse(&list(&self.lent))?),
                length,
                reason: String::new(),
                force: false,
                conditions: Vec::new(),
            };
            world.grants = vec![lending::grant(&request, 1, &world)?];
        }
        Ok(Rules::of(&world))
    }

    fn expect(&self, state: &str, wanted: &[GpuUnit], steps: &mut Steps) {
        for tool in Tool::ALL {
            let step = format!("{state}/{tool}");
            if let Some(reason) = self.why_unfit(tool) {
                steps.skip(&step, reason);
                continue;
            }
            let result = match self.look(tool, &[]) {
                Ok(found) => compare(found, wanted),
                Err(error) => Err(error.to_string()),
            };
            steps.judge(&step, result, None);
        }
    }

    fn check_numbering(&self, steps: &mut Steps) {
        const STEP: &str = "numbering";
        if self.usable.len() < 2 {
            return steps.skip(STEP, "it takes two GPUs");
        }
        if let Some(reason) = self.why_unfit(Tool::Cuda) {
            return steps.skip(STEP, format!("it takes CUDA: {reason}"));
        }
        steps.judge(STEP, self.try_each_number(), None);
    }

    /// Sets the variables as a job's hook does for a task that has one of the job's GPUs.
    fn try_each_number(&self) -> Result<String, String> {
        let mut meanings = Vec::new();
        for &unit in &self.lent {
            let number = visible::numbers(&[unit], &self.lent, self.inventory);
            let variables = [
                ("CUDA_VISIBLE_DEVICES", number.as_str()),
                ("CUDA_DEVICE_ORDER", "PCI_BUS_ID"),
            ];
            let found = self
                .look(Tool::Cuda, &variables)
                .map_err(|error| error.to_string())??;
            if found != [unit] {
                return Err(format!(
                    "CUDA_VISIBLE_DEVICES={number} should be GPU {unit}, but is {}",
                    text::gpus(found)
                ));
            }
            meanings.push(format!("{number} is GPU {unit}"));
        }
        Ok(format!(
            "in CUDA_VISIBLE_DEVICES, {}",
            meanings.join(" and ")
        ))
    }
}

fn compare(found: Result<Vec<GpuUnit>, String>, wanted: &[GpuUnit]) -> Result<String, String> {
    match found {
        Ok(mut found) => {
            found.sort();
            if found == wanted {
                Ok(format!("finds {}", text::gpus(found)))
            } else {
                Err(format!(
                    "finds {}, and should find {}",
                    text::gpus(found),
                    text::gpus(wanted)
                ))
            }
        }
        // It started with no filter, so this is how it takes being refused.
        Err(reason) if wanted.is_empty() => Ok(format!("finds no GPU: {reason}")),
        Err(reason) => Err(format!("should find {}, but: {reason}", text::gpus(wanted))),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::policy::fixtures::inventory;

    #[test]
    fn of_several_gpus_the_first_is_never_lent_and_sliced_ones_are_the_last_resort() {
        let all: Vec<GpuUnit> = inventory().whole_gpus().collect();
        let chosen = |usable: &[GpuUnit]| list(choose(usable, &inventory()));
        assert_eq!(
            [&all, &all[..2], &all[..1], &all[3..]].map(chosen),
            ["1, 2", "1", "0", "3"]
        );
    }

    #[test]
    fn a_tool_must_find_just_the_lent_gpus_and_may_fail_to_start_only_when_there_are_none() {
        let all: Vec<GpuUnit> = inventory().whole_gpus().collect();
        assert!(compare(Ok(vec![all[2], all[1]]), &all[1..3]).is_ok());
        assert!(compare(Ok(all.clone()), &all[1..3]).is_err());
        assert!(compare(Ok(all.clone()), &[]).is_err());
        assert!(compare(Err("error 100".into()), &[]).is_ok());
        assert!(compare(Err("error 100".into()), &all[1..3]).is_err());
    }
}
