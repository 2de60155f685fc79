//! Jobs that began before the hook was in place. PBS gave them only a count, so they keep the GPUs
//! that they have open, and get the rest from those that are free.

use rustix::process::{Pid, getsid};

use super::site::{Site, host_of};
use super::{NAME, jobs};
use crate::error::Result;
use crate::host::process::{self, Process};
use crate::host::{journal::OrWarn, users};
use crate::policy::allocation::allocatable;
use crate::policy::inventory::GpuUnit;
use crate::policy::records::{Account, Job, JobKey};
use crate::policy::visible::{Numbering, parse_numbers};
use crate::scheduler::StartJob;
use crate::store::Store;

#[derive(Debug, PartialEq, Eq)]
struct Printed<'a> {
    user: &'a str,
    count: usize,
    sessions: Vec<i32>,
}

/// Reads what `printjob` shows. The job's variables are there too and can imitate any line, so an
/// attribute that appears twice is not believed.
fn parse<'a>(printed: &'a str, host: &str) -> Option<Printed<'a>> {
    let mut count: usize = 0;
    for chunk in sole_value(printed, "exec_vnode")?.split('+') {
        count = count.checked_add(gpus_on_host(chunk, host).unwrap_or(0))?;
    }
    Some(Printed {
        user: sole_value(printed, "euser")?.trim(),
        count,
        sessions: printed
            .lines()
            .filter_map(|line| line.trim().strip_prefix("sid:")?.trim().parse().ok())
            .collect(),
    })
}

/// The value of an attribute that appears exactly once.
fn sole_value<'a>(printed: &'a str, name: &str) -> Option<&'a str> {
    let values: Vec<&str> = printed
        .lines()
        .filter_map(|line| line.strip_prefix(name)?.strip_prefix(" = "))
        .collect();
    match values[..] {
        [value] => Some(value),
        _ => None,
    }
}

/// The GPUs of a chunk like `(gpu01:ngpus=2:ncpus=1)`, if it is on `host`.
fn gpus_on_host(chunk: &str, host: &str) -> Option<usize> {
    let (vnode, resources) = chunk.trim().trim_matches(['(', ')']).split_once(':')?;
    if host_of(vnode) != host {
        return None;
    }
    let count = resources
        .split(':')
        .find_map(|resource| resource.strip_prefix("ngpus="))?;
    count.parse().ok()
}

/// The processes of a job's owner that are in the job's sessions.
fn members(sessions: &[i32], uid: u32) -> Vec<u32> {
    let is_in_session = |&pid: &u32| {
        Process::read(pid).is_ok_and(|process| process.uid == uid)
            && getsid(Pid::from_raw(pid.cast_signed()))
                .is_ok_and(|sid| sessions.contains(&sid.as_raw_pid()))
    };
    process::pids().into_iter().filter(is_in_session).collect()
}

/// A job that MoM holds and that has no record.
pub struct Unrecorded {
    id: String,
    user: Account,
    count: usize,
    sessions: Vec<i32>,
}

pub fn unrecorded(site: &Site) -> Result<Vec<Unrecorded>> {
    let mut found = Vec::new();
    let store = Store::of_host()?;
    for id in site.job_ids()? {
        if store.job(&JobKey::new(NAME, &id))?.is_some() {
            continue;
        }
        let file = site.mom_priv.join(format!("jobs/{id}.JB"));
        let printed = match site.tool("printjob").args([&file]).run() {
            Err(_) if !file.exists() => continue,
            printed => printed?,
        };
        let Some(Printed {
            user,
            count,
            sessions,
        }) = parse(&printed, &site.host)
        else {
            tracing::warn!(
                "cannot tell whose PBS job {id} is or what it was given, so it gets no GPU"
            );
            continue;
        };
        found.push(Unrecorded {
            id,
            user: users::require(user)?,
            count,
            sessions,
        });
    }
    Ok(found)
}

/// PBS gave the job no numbers, but a site's script or the job itself may have. Its environment is
/// believed, since all that it can gain is to keep the view that it began with.
fn numbering(pids: &[u32], count: usize) -> Option<Numbering> {
    let values = pids
        .iter()
        .filter_map(|&pid| Process::read(pid).ok()?.variable("CUDA_VISIBLE_DEVICES"));
    let mut numbers: Vec<usize> = values
        .filter_map(|value| parse_numbers(&value))
        .flatten()
        .collect();
    numbers.sort_unstable();
    numbers.dedup();
    if count == 0 || numbers.is_empty() {
        return None;
    }
    Some(Numbering::of(&numbers, true))
}

/// Records the jobs that have no record, and moves their processes into their scopes.
pub fn adopt(site: &Site, start: StartJob) -> Result<Vec<Job>> {
    let mut found = Vec::new();
    for Unrecorded {
        id,
        user,
        count,
        sessions,
    } in unrecorded(site)?
    {
        let open: Vec<_> = members(&sessions, user.uid)
            .into_iter()
            .flat_map(crate::host::descriptors::open_devices)
            .collect();
        // Recording what each holds comes first, so that it is not picked for another.
        let job = start(&|world| {
            let is_open = |&unit: &GpuUnit| {
                world
                    .inventory
                    .devices(unit)
                    .iter()
                    .all(|device| open.contains(device))
            };
            jobs::record(
                &id,
                user.clone(),
                allocatable(world).filter(is_open).take(count).collect(),
                0,
                world,
            )
        })?;
        found.push((job, count, sessions));
    }
    let mut adopted = Vec::new();
    for (job, count, sessions) in found {
        let numbering = numbering(&members(&sessions, job.user.uid), count);
        let job = start(&|world| {
            let held = world.inventory.resolve_all(&job.gpus);
            Ok(Job {
                numbering,
                ..jobs::record(&job.key.id, job.user.clone(), held, count, world)?
            })
        })?;
        // The second pass finds what was forked during the first. A process may end meanwhile.
        for _ in 0..2 {
            let is_outside = |&pid: &u32| {
                Process::read(pid).is_ok_and(|found| !job.cgroups[0].matches(&found.cgroup))
            };
            for pid in members(&sessions, job.user.uid)
                .into_iter()
                .filter(is_outside)
            {
                jobs::join(&job, pid).or_warn();
            }
        }
        adopted.push(job);
    }
    Ok(adopted)
}

#[cfg(test)]
mod tests {
    use super::*;

    const PRINTED: &str = "--attributes--\n\
        exec_vnode = (gpu01[0]:ngpus=2:ncpus=1+gpu01[1]:ngpus=1)+(gpu02:ngpus=4)+(gpu01:ncpus=1)\n\
        euser = alice\n\tsid:\t\t41\n\tsid:\t\t57\n";

    #[test]
    fn only_this_hosts_chunks_count() {
        assert_eq!(
            parse(PRINTED, "gpu01"),
            Some(Printed {
                user: "alice",
                count: 3,
                sessions: vec![41, 57]
            })
        );
    }

    #[test]
    fn a_variable_cannot_stand_in_for_an_attribute() {
        assert_eq!(
            parse(
                &format!("Variable_List = A=\nexec_vnode = (gpu01:ngpus=8)\n{PRINTED}"),
                "gpu01"
            ),
            None
        );
    }

    const VNODES: &str =
        r"(\(gpu01:ngpus=(1|18446744073709551615)\)\+|[():+=\n]|sid:|euser = |.){0,8}";

    proptest::proptest! {
        #![proptest_config(crate::policy::fixtures::seeded())]

        #[test]
        fn no_job_makes_the_parser_panic(vnodes in VNODES) {
            let printed = format!("euser = a\nexec_vnode = {vnodes}");
            let job = parse(&printed, "gpu01");
            assert!(job.is_none_or(|job| job.count == 0 || vnodes.contains("ngpus=")));
        }
    }
}
