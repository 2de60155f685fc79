//! From a process to its job's record, by way of nothing that the job's owner can write.

use std::os::unix::fs::MetadataExt;

use super::site::{self, Site, is_daemon};
use super::slots::{self, Slot};
use super::{NAME, TITLE};
use crate::error::{Error, Result};
use crate::host::process::{self, Process};
use crate::host::{self, cgroups, users};
use crate::policy::cgroup::Pattern;
use crate::policy::inventory::{GpuUnit, Inventory};
use crate::policy::records::{Job, JobKey, ProcessId};
use crate::policy::visible::{Naming, Numbering, is_uuid_list};
use crate::policy::world::World;
use crate::store::Store;
use crate::text::quoted;

/// Bounds the walk up from a caller, whose ancestors may come and go meanwhile.
const MAX_ANCESTORS: usize = 256;

/// A process that descends from the starter of a slot.
struct Member {
    starter: ProcessId,
    /// The account that the starter gave the job.
    uid: u32,
    /// The cgroups on its path whose names root chose, each with its id. The owner is given the
    /// slot's cgroup, and may make others with any name below it.
    cgroups: Vec<(String, u64)>,
}

fn parent_of(process: &Process) -> Option<Process> {
    Process::read(process.parent).ok()
}

/// The starter that a process descends from, and the uid of the topmost ancestor below it that is
/// not root's. That is the account which the starter gave the job.
fn find_starter(process: &Process) -> Option<(Process, u32)> {
    let mut uid = process.uid;
    let mut ancestor = parent_of(process)?;
    for _ in 0..MAX_ANCESTORS {
        if is_daemon(&ancestor, site::STARTER) {
            return Some((ancestor, uid));
        }
        if ancestor.uid != 0 {
            uid = ancestor.uid;
        }
        ancestor = parent_of(&ancestor)?;
    }
    None
}

impl Member {
    fn of(process: &Process) -> Option<Self> {
        let (starter, uid) = find_starter(process)?;
        // The schedd starts the starters of the local universe, which have no slot.
        if !is_daemon(&parent_of(&starter)?, site::STARTD) {
            return None;
        }

        let mut named_by_root = Vec::new();
        for (name, directory) in process
            .cgroup
            .split('/')
            .skip(1)
            .zip(cgroups::along(&process.cgroup))
        {
            named_by_root.push((name.to_owned(), directory.ino()));
            if directory.uid() != 0 {
                break;
            }
        }
        Some(Self {
            starter: starter.id,
            uid,
            cgroups: named_by_root,
        })
    }

    fn is_covered_by(&self, job: &Job) -> bool {
        job.ends_with == Some(self.starter)
            && self
                .cgroups
                .iter()
                .any(|(_, id)| job.cgroup_id == Some(*id))
    }

    /// Fails if the process is in a slot's cgroup, and the startd's answer lacks that slot. The
    /// wrapper then waits and asks again, so that the job does not start without its GPUs.
    ///
    /// Where HTCondor makes no cgroup for a slot, as on a hybrid host, there is nothing to wait
    /// for.
    fn check_slot_is_listed(&self, slots: &[Slot]) -> Result<()> {
        if self.find_slot(slots).is_some() || !process::is_running(self.starter) {
            return Ok(());
        }
        for (name, _) in &self.cgroups {
            if slots::is_slot_cgroup(name) {
                return Err(Error::failed(format!(
                    "the startd lists no slot for the cgroup {}",
                    quoted(name)
                ))
                .fix("see `condor_status -direct` and the StartLog on this host"));
            }
        }
        Ok(())
    }

    /// The slot that one of its cgroups is named after, and that cgroup's index in `self.cgroups`.
    fn find_slot<'a>(&self, slots: &'a [Slot]) -> Option<(usize, &'a Slot)> {
        for (depth, (name, _)) in self.cgroups.iter().enumerate() {
            let candidates = slots.iter().filter(|slot| slot.is_named_by(name));
            if let Some(slot) = candidates.max_by_key(|slot| slot.name().len()) {
                return Some((depth, slot));
            }
        }
        None
    }

    /// `numbering` says what the variables of a job in that slot, with those GPUs, count.
    fn job(
        &self,
        slots: &[Slot],
        inventory: &Inventory,
        numbering: impl Fn(&Slot, &[GpuUnit]) -> Option<Numbering>,
    ) -> Result<Option<Job>> {
        let Some((depth, slot)) = self.find_slot(slots) else {
            return Ok(None);
        };
        // With its starter gone, the slot may be another job's already.
        if !process::is_running(self.starter) {
            return Ok(None);
        }
        let (_, id) = self.cgroups[depth];
        let names: Vec<&str> = self.cgroups.iter().map(|(name, _)| name.as_str()).collect();
        let key = JobKey::new(
            NAME,
            &record_id(slot.job_id(), slot.name(), &names[depth..]),
        );
        let units = slot.units(inventory)?;
        Ok(Some(Job {
            cgroups: vec![Pattern::parse(&names[..=depth].join("/"))?],
            gpus: units.iter().map(|&unit| inventory.id(unit)).collect(),
            numbering: numbering(slot, &units),
            cgroup_id: Some(id),
            ends_with: Some(self.starter),
            ..Job::new(key, TITLE, users::by_uid(self.uid), host::since_boot())
        }))
    }
}

/// Job ids are unique only within one schedd, so the slot is part of ours. From 24.8 the sshd of
/// `condor_ssh_to_job` runs beside the job's `.slice`, and needs a record of its own.
fn record_id(job: Option<&str>, slot: &str, from_top: &[&str]) -> String {
    let is_beside = matches!(from_top, [top, "sshd.slice", ..] if !top.ends_with(".slice"));
    let slot = slot.split('@').next().unwrap_or(slot);
    format!(
        "{}@{slot}{}",
        job.unwrap_or_default(),
        if is_beside { "+ssh" } else { "" }
    )
}

/// For a job that keeps what HTCondor gave it. Only the slot's ad counts, since this may leave it
/// unconfined.
fn htcondors_numbering(slot: &Slot, units: &[GpuUnit]) -> Option<Numbering> {
    if units.is_empty() {
        return None;
    }
    Some(Numbering::of(&slot.numbers()?, true))
}

/// The job that a caller is part of, or `None` if it is in no slot.
pub fn of(caller: &Process, world: &World) -> Result<Option<Job>> {
    let Some(member) = Member::of(caller) else {
        return Ok(None);
    };
    // A job that repeats the call costs the startd nothing.
    if let Some(job) = Store::of_host()?
        .jobs()?
        .into_iter()
        .find(|job| member.is_covered_by(job))
    {
        return Ok(Some(job));
    }
    let slots = slots::ask(&Site::find()?)?;
    member.check_slot_is_listed(&slots)?;
    if world.is_open_to_all() {
        return member.job(&slots, &world.inventory, htcondors_numbering);
    }
    // The job is confined either way, so its environment may say how it names its GPUs.
    let has_uuids = caller
        .variable("CUDA_VISIBLE_DEVICES")
        .is_some_and(|value| is_uuid_list(&value));
    let naming = if has_uuids {
        Naming::Uuids
    } else {
        world.config.naming()
    };
    member.job(&slots, &world.inventory, |_, units| {
        Numbering::supplied(units, naming, false)
    })
}

pub fn running(inventory: &Inventory) -> Result<Vec<Job>> {
    let starters: Vec<u32> = site::daemons(site::STARTER)
        .map(|starter| starter.id.pid)
        .collect();
    let processes = process::pids()
        .into_iter()
        .filter_map(|pid| Process::read(pid).ok());
    let members: Vec<Member> = processes
        .filter(|process| starters.contains(&process.parent))
        .filter_map(|child| Member::of(&child))
        .collect();
    if members.is_empty() {
        return Ok(Vec::new());
    }
    let slots = slots::ask(&Site::find()?)?;
    let mut jobs = Vec::new();
    for member in members {
        if let Some(job) = member.job(&slots, inventory, htcondors_numbering)? {
            jobs.push(job);
        }
    }
    Ok(jobs)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_an_sshd_beside_the_job_has_a_record_of_its_own() {
        let id = |from_top: &[&str]| record_id(Some("7.0"), "slot1_2@gpu01", from_top);
        assert_eq!(id(&["condor_x_slot1_2@gpu01"]), "7.0@slot1_2");
        assert_eq!(id(&["_x_slot1_2@gpu01.slice", "sshd.slice"]), "7.0@slot1_2");
        assert_eq!(id(&["_x_slot1_2@gpu01", "sshd.slice"]), "7.0@slot1_2+ssh");
    }

    /// A process in `cgroup`, with this test for its starter.
    fn member_in(cgroup: &str) -> Member {
        Member {
            starter: Process::read(std::process::id()).unwrap().id,
            uid: 1000,
            cgroups: cgroup.split('/').map(|name| (name.to_owned(), 1)).collect(),
        }
    }

    fn slots_named(name: &str) -> Vec<Slot> {
        serde_json::from_value(serde_json::json!([{ "Name": name }])).unwrap()
    }

    #[test]
    fn a_job_whose_slot_the_startd_leaves_out_gets_an_error() {
        for cgroup in [
            "htcondor/condor_var_execute_slot1_2@gpu01",
            "system.slice/htcondor/_execute_slot1_2@gpu01.slice/job.scope",
        ] {
            let member = member_in(cgroup);
            let error = member
                .check_slot_is_listed(&slots_named("slot1_1@gpu01"))
                .unwrap_err();
            // The wrapper takes `NotAuthorized` for leave to start the job.
            assert_eq!(error.kind, crate::error::Kind::Failed);
            assert!(error.message.contains("slot1_2@gpu01"), "{error}");
            assert_eq!(
                member.check_slot_is_listed(&slots_named("slot1_2@gpu01")),
                Ok(())
            );
        }
    }

    #[test]
    fn a_job_with_no_cgroup_of_its_own_has_no_slot_to_wait_for() {
        for cgroup in [
            "",
            "system.slice/condor.service",
            "system.slice/system-condor.slice/condor_pool2@a.service",
            "user.slice/user-0.slice/user@0.service/app.slice",
        ] {
            let outcome = member_in(cgroup).check_slot_is_listed(&slots_named("slot1@gpu01"));
            assert_eq!(outcome, Ok(()), "{cgroup}");
        }
    }
}
