//! What the running slurmd believes about this node. It is asked once each time that slurmd reads
//! its configuration, because that is how long slurmd itself keeps the answer.

use std::path::Path;

use serde::{Deserialize, Serialize};

use super::gres::{self, Listing, Position};
use super::site::{self, Site, Status};
use super::{NAME, TITLE};
use crate::error::{Error, Result};
use crate::host::{self, cgroups, journal::OrWarn, process};
use crate::policy::cgroup::Pattern;
use crate::policy::inventory::{GpuUnit, Inventory};
use crate::policy::records::{Account, Job, JobKey, ProcessId};
use crate::policy::visible::{Naming, Numbering, needs_uuids};
use crate::policy::world::World;
use crate::store::Store;

#[derive(Default, Serialize, Deserialize)]
struct Cache {
    node: Option<Node>,
}

/// The last list that slurmd is known to have read. It tells a touched gres.conf from a changed
/// one.
#[derive(Default, PartialEq, Serialize, Deserialize)]
struct KnownFiles {
    files: Vec<Vec<String>>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Node {
    pub slurmd: ProcessId,
    pub positions: Vec<Position>,
    pub constrains_devices: bool,
    /// The parent of the jobs' cgroups. A hybrid host has none.
    pub scope: Option<Pattern>,
    #[serde(default)]
    pub facts: Facts,
}

/// More of slurmd's settings. The cache of an earlier release may lack any of them.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Facts {
    pub name: String,
    booted: Option<i64>,
    /// slurmd may start afresh under the same pid, and that ends its threads. So while this one
    /// lives, there is no need to ask for the boot time. For an older slurmd it is the process.
    lasting_thread: Option<ProcessId>,
    /// Whether the node has several types of GPU, or shares. The Prolog is then told of only one of
    /// a job's kinds.
    pub has_several_kinds: bool,
    pub sets_numbers: bool,
    pub is_autodetected: bool,
    /// Whether the Prolog runs when a job is allocated, and not at its first step.
    pub prolog_runs_at_allocation: bool,
    pub prolog_runs_in_job: bool,
    pub cluster_size: usize,
    /// The major of the MIG capability nodes in `positions`. A driver reload can change it.
    caps_major: Option<u32>,
}

/// What Slurm gave a job on this node.
pub struct Allocation {
    pub id: String,
    pub sluid: Option<String>,
    pub user: Account,
    pub positions: Vec<usize>,
}

impl Node {
    /// The last answer, even if its slurmd has gone: steps start through slurmstepd.
    pub fn last_known() -> Option<Self> {
        let cache: Cache = Store::of_host().ok()?.slurm_node().load().ok()?;
        cache.node
    }

    /// The last answer, if it can be seen to hold without running any program.
    pub fn cached() -> Option<Self> {
        Self::last_known().filter(|node| {
            node.has_its_cgroups() && node.facts.lasting_thread.is_some_and(process::is_running)
        })
    }

    fn has_its_cgroups(&self) -> bool {
        self.scope.is_some() || cgroups::is_hybrid()
    }

    pub fn current(conf_path: Option<&Path>) -> Result<Self> {
        if let Some(node) = Self::cached() {
            return Ok(node);
        }
        let site = Site::find(conf_path)?;
        let slurmd = site
            .slurmd
            .as_ref()
            .ok_or_else(|| Error::failed("slurmd is not running"))?
            .process
            .id;
        // The thread is found before slurmd is asked, so that any later restart voids the cache.
        let thread = process::oldest_other_thread(slurmd.pid);
        let status = site.status()?;
        let known =
            Self::last_known().filter(|node| node.slurmd == slurmd && node.has_its_cgroups());
        let mut node = match known {
            Some(node) if node.facts.booted == Some(status.booted) => node,
            _ => Self::ask(
                &site,
                slurmd,
                &status,
                known.filter(|node| node.facts.booted.is_none()),
            )?,
        };
        node.facts.lasting_thread = if status.version.restarts_itself() {
            thread
        } else {
            Some(slurmd)
        };
        if may_store() {
            Store::of_host()?
                .slurm_node()
                .overwrite(&Cache {
                    node: Some(node.clone()),
                })
                .or_warn();
        }
        Ok(node)
    }

    /// `from_earlier_release` is what the same slurmd told the gpu-gate that has been upgraded.
    fn ask(
        site: &Site,
        slurmd: ProcessId,
        status: &Status,
        from_earlier_release: Option<Self>,
    ) -> Result<Self> {
        let listing = Listing::ask(site, &status.node_name)?;
        let mut positions = listing.positions()?;
        let mut caps_major = listing.caps_major();
        let listed = KnownFiles {
            files: listing.files,
        };
        let store = Store::of_host()?;
        let is_known = store
            .slurm_gres::<KnownFiles>()
            .load()
            .is_ok_and(|known| known == listed);
        if !is_known && site.is_newer_than_slurmd("gres.conf", status) {
            let Some(earlier) = from_earlier_release else {
                return Err(Error::failed(
                    "gres.conf has changed since slurmd read it, so its GPU numbers are uncertain",
                )
                .fix("restart slurmd"));
            };
            positions = earlier.positions;
            caps_major = earlier.facts.caps_major;
        } else if !is_known && may_store() {
            store.slurm_gres().save(&listed).or_warn();
        }
        let conf = site.conf()?;
        Ok(Self {
            slurmd,
            positions,
            constrains_devices: site.constrains_devices(&conf)?,
            scope: scope(&status.node_name)?,
            facts: Facts {
                name: status.node_name.clone(),
                booted: Some(status.booted),
                lasting_thread: None,
                has_several_kinds: listing.has_several_kinds,
                sets_numbers: listing.sets_numbers,
                is_autodetected: gres::is_autodetected(site, &status.node_name)?,
                prolog_runs_at_allocation: conf.lists("PrologFlags", &super::PROLOG_AT_ALLOCATION),
                prolog_runs_in_job: conf.lists("PrologFlags", &["RunInJob"]),
                cluster_size: site::cluster_size(&conf),
                caps_major,
            },
        })
    }

    /// Whether Slurm's files now give another list of GPUs than slurmd has read.
    pub fn differs_from(&self, listing: &Listing, positions: &[Position]) -> bool {
        self.positions != positions
            || self.facts.has_several_kinds != listing.has_several_kinds
            || self.facts.sets_numbers != listing.sets_numbers
    }

    /// The GPUs and slices at Slurm's GPU numbers.
    pub fn units(&self, positions: &[usize], inventory: &Inventory) -> Result<Vec<GpuUnit>> {
        let mut units = Vec::new();
        for &number in positions {
            let Some(position) = self.positions.get(number) else {
                return Err(Error::failed(format!(
                    "`slurmd -G` lists no GPU at position {number}"
                ))
                .fix("restart slurmd"));
            };
            units.extend(self.units_at(position, inventory)?);
        }
        Ok(units)
    }

    /// The GPUs and slices at one of `self.positions`, also after a driver reload.
    pub fn units_at(&self, position: &Position, inventory: &Inventory) -> Result<Vec<GpuUnit>> {
        position.units_as_of(self.facts.caps_major, inventory)
    }

    /// Nothing tells which of its two names a job's cgroup will get, so the record has both.
    pub fn cgroups_of(&self, allocation: &Allocation) -> Result<Vec<Pattern>> {
        let Some(scope) = &self.scope else {
            return if cgroups::is_hybrid() {
                Ok(Vec::new())
            } else {
                Err(no_scope())
            };
        };
        let names = [format!("job_{}", allocation.id)]
            .into_iter()
            .chain(allocation.sluid.clone());
        names
            .map(|name| Pattern::parse(&format!("{scope}/{name}")))
            .collect()
    }

    /// The record of a job that starts now, with the GPUs `units`.
    pub fn job(
        &self,
        allocation: &Allocation,
        units: &[GpuUnit],
        world: &World,
        is_open_to_all: bool,
    ) -> Result<Job> {
        let numbering = if self.constrains_devices {
            None
        } else {
            self.numbering(allocation, units, world.config.naming(), is_open_to_all)
        };
        Ok(Job {
            cgroups: self.cgroups_of(allocation)?,
            gpus: units.iter().map(|&unit| world.inventory.id(unit)).collect(),
            numbering,
            // Without its own filter, slurmstepd gives the vendor's library host-wide numbers, as
            // for --gpu-freq.
            exempts_root: self.facts.is_autodetected
                && !self.constrains_devices
                && allocation.user.uid != 0,
            ..Job::new(
                JobKey::new(NAME, &allocation.id),
                TITLE,
                allocation.user.clone(),
                host::since_boot(),
            )
        })
    }

    /// What the variables count in a job that Slurm's own filter does not confine.
    pub fn numbering(
        &self,
        allocation: &Allocation,
        units: &[GpuUnit],
        naming: Naming,
        is_open_to_all: bool,
    ) -> Option<Numbering> {
        let has_detected_slices =
            self.facts.is_autodetected && units.iter().all(|unit| unit.slice.is_some());
        let slurm_gives_numbers = self.facts.sets_numbers && !has_detected_slices;
        let task_prolog_gives_uuids = !is_open_to_all && needs_uuids(units, naming);
        if units.is_empty() || !slurm_gives_numbers || task_prolog_gives_uuids {
            return None;
        }
        Some(Numbering::of(&allocation.positions, is_open_to_all))
    }
}

fn may_store() -> bool {
    host::is_root() && Store::of_host().and_then(|store| store.hooks_are_active()) == Ok(true)
}

pub fn no_scope() -> Error {
    Error::failed("slurmd has made no slurmstepd.scope, so its jobs have no cgroup to match").fix(
        "set ProctrackType=proctrack/cgroup and no CgroupPlugin but cgroup/v2, and restart slurmd",
    )
}

/// Searches for slurmstepd's scope. No variable gives its slice, or says whether this build puts
/// the node's name in front.
pub fn scope(node_name: &str) -> Result<Option<Pattern>> {
    if cgroups::is_hybrid() {
        return Ok(None);
    }
    for name in [
        format!("{}_slurmstepd.scope", glob::Pattern::escape(node_name)),
        "slurmstepd.scope".to_owned(),
    ] {
        if let Some(path) =
            super::conf::matching(&cgroups::directory(&format!("*.slice/{name}"))).first()
        {
            return Pattern::parse(&path.to_string_lossy()).map(Some);
        }
    }
    Ok(None)
}
