//! What the running slurmd believes about this node. It is asked once in each slurmd's life,
//! because that is how long slurmd itself keeps the answer.

use std::fs;
use std::time::SystemTime;

use serde::{Deserialize, Serialize};

use super::gres::{self, Position};
use super::site::Site;
use super::{NAME, TITLE};
use crate::error::{Error, Result};
use crate::host::{self, cgroups, journal::OrWarn, process};
use crate::policy::cgroup::Pattern;
use crate::policy::inventory::{Inventory, Unit};
use crate::policy::records::{Account, Job, JobKey, ProcessId};
use crate::store::{self, Stored};

const CACHE: Stored<Cache> = Stored::at("/run/gpu-gate/slurm.json");

#[derive(Default, Serialize, Deserialize)]
struct Cache {
    node: Option<Node>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Node {
    pub slurmd: ProcessId,
    pub positions: Vec<Position>,
    pub constrains_devices: bool,
    /// The parent of the jobs' cgroups. A hybrid host has none.
    pub scope: Option<Pattern>,
}

impl Node {
    /// The last answer, even if its slurmd has gone: steps start through slurmstepd.
    pub fn last_known() -> Option<Self> {
        CACHE.load().ok()?.node
    }

    pub fn cached() -> Option<Self> {
        Self::last_known()
            .filter(|node| process::is_running(node.slurmd) && (node.scope.is_some() || cgroups::is_hybrid()))
    }

    pub fn current() -> Result<Self> {
        if let Some(node) = Self::cached() {
            return Ok(node);
        }
        let site = Site::find()?;
        let slurmd = site.slurmd.as_ref().ok_or_else(|| Error::failed("slurmd is not running"))?;
        let edited = fs::metadata(site.conf_path.with_file_name("gres.conf")).and_then(|file| file.modified());
        let age = edited.ok().and_then(|time| SystemTime::now().duration_since(time).ok());
        if !site.is_configless()
            && age.is_some_and(|age| age + slurmd.started_since_boot() + SLACK < host::since_boot())
        {
            return Err(Error::failed("gres.conf has changed since slurmd read it, so its GPU numbers are uncertain")
                .fix("restart slurmd"));
        }
        let node = Self {
            slurmd: slurmd.id,
            positions: gres::ask(&site)?,
            constrains_devices: site.constrains_devices()?,
            scope: scope(&site)?,
        };
        if host::is_root() && store::keeps_jobs() {
            CACHE.save(&Cache { node: Some(node.clone()) }).or_warn();
        }
        Ok(node)
    }

    /// The units at the positions in a list like `0,2`.
    pub fn units(&self, positions: &str, inventory: &Inventory) -> Result<Vec<Unit>> {
        let mut units = Vec::new();
        for number in positions.split(',').filter(|number| !number.is_empty()) {
            let position = number.parse().ok().and_then(|number: usize| self.positions.get(number));
            let unknown =
                || Error::failed(format!("`slurmd -G` lists no GPU at position {number}")).fix("restart slurmd");
            units.extend(position.ok_or_else(unknown)?.units(inventory)?);
        }
        Ok(units)
    }

    /// Nothing tells which of its two names a job's cgroup will get, so the record has both.
    pub fn job(
        &self,
        id: &str,
        sluid: Option<&str>,
        user: Account,
        units: &[Unit],
        inventory: &Inventory,
    ) -> Result<Job> {
        if self.scope.is_none() && !cgroups::is_hybrid() {
            return Err(Error::failed("cannot find Slurm's slurmstepd.scope")
                .fix("set ProctrackType=proctrack/cgroup, and restart slurmd"));
        }
        let names = [Some(format!("job_{id}")), sluid.map(str::to_owned)];
        let paths = self
            .scope
            .iter()
            .flat_map(|scope| names.iter().flatten().map(move |name| Pattern::parse(&format!("{scope}/{name}"))));
        Ok(Job {
            cgroups: paths.collect::<Result<_>>()?,
            gpus: units.iter().map(|&unit| inventory.id(unit)).collect(),
            ..Job::new(JobKey::new(NAME, id), TITLE, user, host::since_boot())
        })
    }
}

/// A process's start is known only to the clock tick.
const SLACK: std::time::Duration = std::time::Duration::from_millis(100);

/// No variable gives the slice, or says whether this build puts the node's name in front.
fn scope(site: &Site) -> Result<Option<Pattern>> {
    if cgroups::is_hybrid() {
        return Ok(None);
    }
    let pattern = cgroups::directory("*.slice/*slurmstepd.scope");
    let mut found = super::conf::matching(&pattern);
    if found.len() > 1 {
        let own = format!("{}_slurmstepd.scope", site.node_name());
        found.retain(|path| path.ends_with(&own));
    }
    found.first().map(|path| Pattern::parse(&path.to_string_lossy())).transpose()
}
