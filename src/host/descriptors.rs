//! Finding the processes that have certain devices open, under whatever names.
//!
//! Any user can make this slow by opening many files, so what must answer quickly sets a budget.

use std::collections::{BTreeMap, BTreeSet};
use std::os::unix::fs::MetadataExt;
use std::{fs, io};

use rustix::fs::{AtFlags, FileType, StatxFlags, statx};

use super::process::{self, Process, is_gone};
use super::{cgroups, users};
use crate::error::{Cannot, Result};
use crate::policy::containers::Containers;
use crate::policy::inventory::Device;
use crate::policy::processes::SeenProcess;

/// How many descriptors to examine. Each process counts as a few more, for the work of finding it.
#[derive(Clone, Copy, Debug)]
pub struct Budget {
    pub per_process: usize,
    pub per_user: usize,
    pub in_all: usize,
}

const COST_OF_A_PROCESS: usize = 4;

impl Budget {
    /// Far above what real work has open, and low enough that nobody can make a search take long.
    pub const FOR_REPORTS: Self = Self {
        per_process: 2048,
        per_user: 16_384,
        in_all: 131_072,
    };

    pub const UNLIMITED: Self = Self {
        per_process: usize::MAX,
        per_user: usize::MAX,
        in_all: usize::MAX,
    };
}

pub struct Search<'a> {
    pub devices: BTreeSet<Device>,
    /// If given, only the processes whose real uid passes are examined.
    pub is_wanted_user: Option<&'a dyn Fn(u32) -> bool>,
    pub budget: Budget,
    /// A process in one of these counts as the container's owner's.
    pub containers: &'a Containers,
}

#[derive(Clone, Debug, Default)]
pub struct Found {
    /// By pid.
    pub processes: Vec<SeenProcess>,
    /// The budget ran out before everything of these uids had been examined.
    pub skipped_users: BTreeSet<u32>,
}

/// Other users' processes are seen only by root.
pub fn search(search: &Search) -> Result<Found> {
    let mut found = Found::default();
    let mut spent: BTreeMap<u32, usize> = BTreeMap::new();
    let mut left = search.budget.in_all;
    let mut accounts = BTreeMap::new();
    for pid in numbered("/proc", usize::MAX).cannot(|| "list the processes")? {
        let describe = || format!("list the open files of process {pid}");
        let Some(owner) = owner_if_wanted(pid, search).cannot(describe)? else {
            continue;
        };
        let spent = spent.entry(owner).or_default();
        // root has a budget of its own, so that the system's daemons and the users leave each other
        // theirs.
        let allowance = match owner {
            0 => search.budget.in_all.saturating_sub(*spent),
            _ => search.budget.per_user.saturating_sub(*spent).min(left),
        };
        let limit = allowance.min(search.budget.per_process);
        if limit == 0 {
            found.skipped_users.insert(owner);
            continue;
        }
        let (mut devices, examined) = devices_among_first(limit, pid).cannot(describe)?;
        if examined == limit {
            found.skipped_users.insert(owner);
        }
        if owner == 0 {
            // The kernel's own threads have no descriptors, and a large host has thousands of them.
            *spent += examined;
        } else {
            *spent += examined + COST_OF_A_PROCESS;
            left = left.saturating_sub(examined + COST_OF_A_PROCESS);
        }
        devices.retain(|device| search.devices.contains(device));
        if !devices.is_empty()
            && let Some(process) = Process::find(pid)?
        {
            let container = search.containers.around(&process.cgroup);
            let user = match container.and_then(|container| container.owner()) {
                Some(owner) => owner,
                None => accounts
                    .entry(process.uid)
                    .or_insert_with(|| users::by_uid(process.uid)),
            };
            found.processes.push(SeenProcess {
                id: process.id,
                user: user.clone(),
                container: container.map(|container| container.name.clone()),
                name: process.name,
                cgroup_ids: cgroups::ids(&process.cgroup),
                cgroup: process.cgroup,
                devices,
                contexts: BTreeMap::new(),
            });
        }
    }
    Ok(found)
}

/// The character devices that one process has open.
pub fn open_devices(pid: u32) -> BTreeSet<Device> {
    devices_among_first(usize::MAX, pid)
        .map(|(devices, _)| devices)
        .unwrap_or_default()
}

fn owner_if_wanted(pid: u32, search: &Search) -> io::Result<Option<u32>> {
    if let Some(is_wanted) = search.is_wanted_user
        && !search.containers.by_id.is_empty()
        && let Some(cgroup) = process::cgroup_of(pid)
        && let Some(owner) = search.containers.around(&cgroup).and_then(|it| it.owner())
    {
        return Ok(is_wanted(owner.uid).then_some(owner.uid));
    }
    let owner = match search.is_wanted_user {
        Some(is_wanted) => process::real_uid(pid).map(|uid| uid.filter(|&uid| is_wanted(uid))),
        // This is the effective uid, which costs far less to read and will do for the budget.
        None => fs::metadata(format!("/proc/{pid}")).map(|directory| Some(directory.uid())),
    };
    match owner {
        Err(error) if is_gone(&error) => Ok(None),
        other => other,
    }
}

/// The first `limit` numbers in a directory of `/proc`. It is empty if its process has gone.
fn numbered(directory: &str, limit: usize) -> io::Result<Vec<u32>> {
    let mut numbers = Vec::new();
    let listed = fs::read_dir(directory).and_then(|entries| {
        for entry in entries.take(limit) {
            numbers.extend(entry?.file_name().to_string_lossy().parse::<u32>());
        }
        Ok(())
    });
    match listed {
        Err(error) if !is_gone(&error) => Err(error),
        _ => Ok(numbers),
    }
}

/// Returns the devices, and how many descriptors were examined.
fn devices_among_first(limit: usize, pid: u32) -> io::Result<(BTreeSet<Device>, usize)> {
    let mut directory = format!("/proc/{pid}/fd");
    let mut descriptors = numbered(&directory, limit)?;
    if descriptors.is_empty() {
        // Its first thread may have exited while others go on.
        let threads = numbered(&format!("/proc/{pid}/task"), 2)?;
        if let Some(thread) = threads.into_iter().find(|&thread| thread != pid) {
            directory = format!("/proc/{pid}/task/{thread}/fd");
            descriptors = numbered(&directory, limit)?;
        }
    }
    Ok((devices_of(&descriptors, &directory)?, descriptors.len()))
}

fn devices_of(descriptors: &[u32], directory: &str) -> io::Result<BTreeSet<Device>> {
    let mut devices = BTreeSet::new();
    if descriptors.is_empty() {
        return Ok(devices);
    }
    let directory = match fs::File::open(directory) {
        Err(error) if is_gone(&error) => return Ok(devices),
        opened => opened?,
    };
    for descriptor in descriptors {
        // Without DONT_SYNC, a file on a dead network mount would hang this.
        let name = descriptor.to_string();
        if let Ok(file) = statx(&directory, name, AtFlags::STATX_DONT_SYNC, StatxFlags::TYPE)
            && FileType::from_raw_mode(file.stx_mode.into()) == FileType::CharacterDevice
        {
            devices.insert(Device {
                major: file.stx_rdev_major,
                minor: file.stx_rdev_minor,
            });
        }
    }
    Ok(devices)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_open_device_is_found_by_its_number_unless_the_budget_runs_out_and_says_so() {
        let own = Process::read(std::process::id()).unwrap();
        let search_with = |budget| {
            let devices = [Device { major: 1, minor: 7 }].into();
            let found = search(&Search {
                containers: &Containers::default(),
                devices,
                is_wanted_user: Some(&|uid| uid == own.uid),
                budget,
            })
            .unwrap();
            let is_found = found.processes.iter().any(|process| process.id == own.id);
            (is_found, found.skipped_users.contains(&own.uid))
        };
        assert_eq!(search_with(Budget::UNLIMITED), (false, false));
        let _open = fs::File::open("/dev/full").unwrap();
        assert_eq!(search_with(Budget::UNLIMITED), (true, false));
        assert_eq!(
            search_with(Budget {
                per_process: 3,
                ..Budget::UNLIMITED
            }),
            (false, true)
        );
        assert_eq!(
            search_with(Budget {
                per_user: 3,
                in_all: 3,
                ..Budget::UNLIMITED
            }),
            (false, true)
        );
    }
}
