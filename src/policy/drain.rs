//! GPUs that an admin has taken out of service. Whoever holds one keeps it, and nobody is lent it.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::event::{LoggedGpu, What};
use super::inventory::{GpuId, GpuUnit};
use super::lending::check_reason;
use super::records::Account;
use super::select::GpuList;
use super::world::World;
use crate::error::{Error, Kind, Result};
use crate::text::{self, printable};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Drain {
    pub gpu: GpuId,
    pub by: Account,
    pub at: Timestamp,
    pub reason: String,
}

impl Drain {
    /// `root has drained GPU 3: ECC`
    pub fn describe(&self, world: &World) -> String {
        let gpus = LoggedGpu::of_ids(std::slice::from_ref(&self.gpu), &world.inventory);
        let mut text = format!("{} has drained {}", self.by, text::gpus(gpus));
        if !self.reason.is_empty() {
            text += &format!(": {}", printable(&self.reason));
        }
        text
    }
}

/// A slice is drained with its GPU.
pub fn of(unit: GpuUnit, world: &World) -> Option<&Drain> {
    let mut drains = world.drains.iter();
    drains.find(|drain| world.inventory.index_of(&drain.gpu.gpu) == Some(unit.gpu))
}

pub fn check_none(units: &[GpuUnit], world: &World) -> Result<()> {
    match units.iter().find_map(|&unit| of(unit, world)) {
        Some(drain) => Err(Error::new(Kind::GpuBusy, drain.describe(world))
            .fix("take another GPU; an admin's `gpu-gate undrain` ends this")),
        None => Ok(()),
    }
}

/// As [`check_none`], for GPUs that Slurm has chosen.
pub fn check_picked(units: &[GpuUnit], world: &World) -> Result<()> {
    check_none(units, world).map_err(|error| {
        error
            .context("Slurm has picked a drained GPU")
            .fix("it will do so until an admin takes that GPU out of Slurm's gres.conf")
    })
}

fn whole_gpus(gpus: &GpuList, world: &World) -> Result<Vec<GpuUnit>> {
    let units = gpus.resolve(&world.inventory)?;
    if units.is_empty() || units.iter().any(|unit| unit.slice.is_some()) {
        return Err(Error::invalid("only whole GPUs are drained").fix("name at least one"));
    }
    Ok(units)
}

/// Draining a GPU again replaces the reason.
pub fn drain(world: &mut World, gpus: &GpuList, by: Account, reason: String) -> Result<What> {
    check_reason(&reason)?;
    let units = whole_gpus(gpus, world)?;
    let inventory = &world.inventory;
    let mut logged = Vec::new();
    for unit in units {
        world
            .drains
            .retain(|drain| inventory.resolve(&drain.gpu) != Some(unit));
        world.drains.push(Drain {
            gpu: inventory.id(unit),
            by: by.clone(),
            at: world.now.utc,
            reason: reason.clone(),
        });
        logged.push(LoggedGpu::of(unit, inventory));
    }
    Ok(What::Drain {
        gpus: logged,
        by,
        reason,
    })
}

/// A GPU that has been taken out of the host goes by its stored name, and is among `all`.
pub fn undrain(world: &mut World, gpus: &GpuList, by: Account) -> Result<What> {
    let is_named = |drain: &Drain| {
        gpus.text.eq_ignore_ascii_case("all") || gpus.text.eq_ignore_ascii_case(&drain.gpu.gpu)
    };
    let units = if world.drains.iter().any(is_named) {
        Vec::new()
    } else {
        whole_gpus(gpus, world)?
    };
    let inventory = &world.inventory;
    let ended = world.drains.extract_if(.., |drain| {
        let unit = inventory.resolve(&drain.gpu);
        is_named(drain) || unit.is_some_and(|unit| units.contains(&unit))
    });
    let ids: Vec<GpuId> = ended.map(|drain| drain.gpu).collect();
    if ids.is_empty() {
        return Err(
            Error::invalid(format!("there is no drain of {}", text::gpus(units)))
                .fix("`gpu-gate status` shows which GPUs are drained"),
        );
    }
    Ok(What::Undrain {
        gpus: LoggedGpu::of_ids(&ids, inventory),
        by,
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::policy::fixtures::{ALICE, BOB, HOUR, account, lend, request, world};
    use crate::policy::lending::{self, Request, Wanted};

    fn gpus(list: &str) -> GpuList {
        GpuList::parse(list).unwrap()
    }

    fn drained(list: &str) -> World {
        let mut world = world("");
        lend(&mut world, ALICE, "2");
        drain(&mut world, &gpus(list), account(0), "ECC".to_owned()).unwrap();
        world
    }

    #[test]
    fn a_drained_gpu_stays_with_its_holder_and_goes_to_nobody_new_even_by_force() {
        let mut world = drained("1-3");
        assert_eq!(world.grants[0].end.left(&world.now), HOUR);
        for list in ["1", "2", "MIG-aaaa"] {
            let forced = Request {
                force: true,
                ..request(BOB, list)
            };
            let said = lending::grant(&forced, 2, &world).unwrap_err().to_string();
            assert!(said.contains("root has drained GPU") && said.contains("ECC"));
        }
        let any = |count| Request {
            wanted: Wanted::AnyFree(count),
            ..request(BOB, "0")
        };
        let picked = lending::grant(&any(1), 2, &world).unwrap().gpus;
        assert_eq!(world.inventory.resolve_all(&picked)[0].gpu.0, 0);
        assert!(lending::grant(&any(2), 2, &world).is_err());
        undrain(&mut world, &gpus("1"), account(0)).unwrap();
        assert!(lending::grant(&any(2), 2, &world).is_ok());
    }

    #[test]
    fn a_drain_follows_its_gpu_and_can_be_ended_when_that_is_gone() {
        let mut world = drained("0");
        world.inventory.gpus.swap(0, 1);
        assert_eq!(
            world.drains[0].describe(&world),
            "root has drained GPU 1: ECC"
        );
        assert!(undrain(&mut world, &gpus("0"), account(0)).is_err());
        let uuid = world.inventory.gpus.remove(1).uuid.unwrap();
        undrain(&mut world, &gpus(&uuid), account(0)).unwrap();
        assert_eq!(world.drains, []);
    }
}
