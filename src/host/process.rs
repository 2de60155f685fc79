//! Processes, through `/proc` and pidfds.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::PathBuf;
use std::time::Duration;
use std::{fs, io};

use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::Errno;
use rustix::process::{Pid, PidfdFlags, Signal, pidfd_open, pidfd_send_signal};

use super::read_lossy;
use crate::error::{Cannot, Error, Result};
use crate::policy::processes::Liveness;
use crate::policy::records::ProcessId;
use crate::policy::verdict::Opener;

/// The kernel's `PF_EXITING`.
const EXITING: u64 = 4;

#[derive(Clone, Debug)]
pub struct Process {
    pub id: ProcessId,
    pub parent: u32,
    /// The real uid.
    pub uid: u32,
    /// The process name. The owner controls it, so escape it before printing.
    pub name: String,
    /// In the v2 tree, with a leading slash.
    pub cgroup: String,
}

fn read(pid: u32, file: &str) -> Option<String> {
    read_lossy(format!("/proc/{pid}/{file}")).ok()
}

fn numbered(directory: &str) -> Vec<u32> {
    let entries = fs::read_dir(directory).into_iter().flatten().flatten();
    entries
        .filter_map(|entry| entry.file_name().to_str()?.parse().ok())
        .collect()
}

pub fn pids() -> Vec<u32> {
    numbered("/proc")
}

/// Whether an error means that the process has gone or is hidden from us. Any other error, as for
/// want of memory or descriptors, says nothing about the process.
pub(super) fn is_gone(error: &io::Error) -> bool {
    matches!(
        Errno::from_io_error(error),
        Some(Errno::NOENT | Errno::SRCH | Errno::ACCESS | Errno::PERM)
    )
}

#[derive(Debug, PartialEq, Eq)]
struct Stat<'a> {
    name: &'a str,
    parent: u32,
    started: u64,
    liveness: Liveness,
}

impl<'a> Stat<'a> {
    fn parse(stat: &'a str) -> Option<Self> {
        // The name may hold anything, parentheses too, but the fields after it cannot.
        let (name, fields) = stat.split_once('(')?.1.rsplit_once(')')?;
        let fields: Vec<&str> = fields.split_whitespace().take(20).collect();
        let [state, parent, _, _, _, _, flags, .., threads, _, started] = fields[..] else {
            return None;
        };
        let liveness = if state == "Z" && threads == "1" {
            Liveness::Gone
        } else if flags.parse::<u64>().ok()? & EXITING != 0 {
            Liveness::Exiting
        } else {
            Liveness::Running
        };
        Some(Self {
            name,
            parent: parent.parse().ok()?,
            started: started.parse().ok()?,
            liveness,
        })
    }
}

/// A process about which the kernel would not answer counts as running.
fn liveness_from(id: ProcessId, stat: io::Result<String>) -> Liveness {
    match stat {
        Ok(stat) => match Stat::parse(&stat) {
            Some(stat) if stat.started == id.started => stat.liveness,
            _ => Liveness::Gone,
        },
        Err(error) if is_gone(&error) => Liveness::Gone,
        Err(_) => Liveness::Running,
    }
}

pub fn liveness(id: ProcessId) -> Liveness {
    liveness_from(id, read_lossy(format!("/proc/{}/stat", id.pid)))
}

/// Since boot, and rounded down to a tick of the clock.
pub fn start_of(id: ProcessId) -> Duration {
    Duration::from_millis(id.started * 1000 / rustix::param::clock_ticks_per_second())
}

/// For a child whose answer is of use only to the process that waits for it.
pub fn end_with_parent() -> Result<()> {
    rustix::process::set_parent_process_death_signal(Some(Signal::KILL))
        .cannot(|| "tie this process to its parent")
}

/// True only if the kernel confirms it.
pub fn is_running(id: ProcessId) -> bool {
    let stat = read(id.pid, "stat").unwrap_or_default();
    Stat::parse(&stat).is_some_and(|stat| stat.started == id.started)
}

fn real_uid_in(status: &str) -> Option<u32> {
    let uids = status.lines().find_map(|line| line.strip_prefix("Uid:"))?;
    uids.split_whitespace().next()?.parse().ok()
}

pub(super) fn real_uid(pid: u32) -> io::Result<Option<u32>> {
    Ok(real_uid_in(&read_lossy(format!("/proc/{pid}/status"))?))
}

/// It is empty on a host with only v1 trees.
fn v2_path_in(cgroups: &str) -> &str {
    let mut lines = cgroups.lines();
    lines
        .find_map(|line| line.strip_prefix("0::"))
        .unwrap_or_default()
}

pub(super) fn cgroup_of(pid: u32) -> Option<String> {
    Some(v2_path_in(&read(pid, "cgroup")?).to_owned())
}

/// The processes with one of these names. A name proves nothing: check the uid and the executable.
pub fn named(names: &[&str]) -> Vec<Process> {
    let has_name =
        |&pid: &u32| read(pid, "comm").is_some_and(|comm| names.contains(&comm.trim_end()));
    pids()
        .into_iter()
        .filter(has_name)
        .filter_map(|pid| Process::read(pid).ok())
        .collect()
}

/// Of the threads that a process has started. [`is_running`] takes it like a process.
pub fn oldest_other_thread(pid: u32) -> Option<ProcessId> {
    let others = numbered(&format!("/proc/{pid}/task"))
        .into_iter()
        .filter(|&thread| thread != pid);
    others
        .filter_map(|thread| Process::read(thread).ok())
        .map(|thread| thread.id)
        .min_by_key(|id| (id.started, id.pid))
}

impl Process {
    pub fn read(pid: u32) -> Result<Self> {
        Self::find(pid)?.ok_or_else(|| Error::invalid(format!("there is no process {pid}")))
    }

    /// `None` if it has gone or is hidden from us.
    pub fn find(pid: u32) -> Result<Option<Self>> {
        match Self::from_files(pid, |file| read_lossy(format!("/proc/{pid}/{file}"))) {
            Err(error) if is_gone(&error) => Ok(None),
            read => read.map(Some).cannot(|| format!("read /proc/{pid}")),
        }
    }

    fn from_files(pid: u32, read: impl Fn(&str) -> io::Result<String>) -> io::Result<Self> {
        let stat = read("stat")?;
        let stat = Stat::parse(&stat).ok_or(Errno::SRCH)?;
        let uid = real_uid_in(&read("status")?).ok_or(Errno::SRCH)?;
        let cgroups = read("cgroup")?;
        Ok(Self {
            id: ProcessId {
                pid,
                started: stat.started,
            },
            parent: stat.parent,
            uid,
            name: stat.name.to_owned(),
            cgroup: v2_path_in(&cgroups).to_owned(),
        })
    }

    pub fn opener(&self) -> Opener {
        Opener {
            uid: self.uid,
            cgroup: self.cgroup.clone(),
            cgroup_ids: super::cgroups::ids(&self.cgroup),
        }
    }

    pub fn executable(&self) -> Option<PathBuf> {
        let path = fs::read_link(format!("/proc/{}/exe", self.id.pid)).ok()?;
        // After an upgrade the file of that name is the new one.
        Some(path.to_str()?.trim_end_matches(" (deleted)").into())
    }

    pub fn arguments(&self) -> Vec<String> {
        read(self.id.pid, "cmdline")
            .unwrap_or_default()
            .split_terminator('\0')
            .map(str::to_owned)
            .collect()
    }

    pub fn variable(&self, name: &str) -> Option<String> {
        let environment = read(self.id.pid, "environ")?;
        environment
            .split('\0')
            .find_map(|entry| Some(entry.strip_prefix(name)?.strip_prefix('=')?.to_owned()))
    }

    /// The login that it descends from, as pam_loginuid numbers them.
    pub fn session(&self) -> Option<u32> {
        read(self.id.pid, "sessionid")?.trim().parse().ok()
    }

    /// Its paths in the v1 trees of a hybrid host.
    pub fn v1_cgroups(&self) -> Vec<String> {
        let lines = read(self.id.pid, "cgroup").unwrap_or_default();
        let v1 = lines.lines().filter(|line| !line.starts_with("0::"));
        v1.filter_map(|line| Some(line.splitn(3, ':').nth(2)?.to_owned()))
            .collect()
    }
}

/// A reference to one process that cannot come to mean another.
pub struct Handle(OwnedFd);

impl Handle {
    pub fn open(pid: u32) -> io::Result<Self> {
        let pid = i32::try_from(pid)
            .ok()
            .and_then(Pid::from_raw)
            .ok_or(io::ErrorKind::InvalidInput)?;
        Ok(Self(pidfd_open(pid, PidfdFlags::empty())?))
    }

    pub fn of(id: ProcessId) -> Option<Self> {
        let handle = Self::open(id.pid).ok()?;
        // Asked afterwards, this shows that the handle is for that process and no later one.
        is_running(id).then_some(handle)
    }

    pub fn signal(&self, signal: Signal) -> io::Result<()> {
        Ok(pidfd_send_signal(&self.0, signal)?)
    }

    pub fn ends_within(&self, limit: Duration) -> bool {
        let deadline = super::since_boot().saturating_add(limit);
        loop {
            let left = deadline.saturating_sub(super::since_boot()).try_into().ok();
            match poll(&mut [PollFd::new(&self.0, PollFlags::IN)], left.as_ref()) {
                Err(Errno::INTR) => {}
                ready => return ready == Ok(1),
            }
        }
    }
}

/// Readable once the process has ended.
impl AsFd for Handle {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn stat_line(name: &str, state: &str, flags: u32, threads: u32) -> String {
        format!("7 ({name}) {state} 42 7 7 0 -1 {flags} 0 0 0 0 0 0 0 0 20 0 {threads} 0 555 0")
    }

    #[test]
    fn a_name_cannot_forge_the_fields_after_it() {
        let line = stat_line("a) S 1 (\n", "S", 0, 1);
        let stat = Stat::parse(&line).unwrap();
        assert_eq!(
            (stat.name, stat.parent, stat.started),
            ("a) S 1 (\n", 42, 555)
        );
    }

    #[test]
    fn a_process_that_is_stuck_in_its_exit_has_not_gone() {
        let id = ProcessId {
            pid: 7,
            started: 555,
        };
        let of =
            |state, flags, threads| liveness_from(id, Ok(stat_line("a", state, flags, threads)));
        assert_eq!(of("D", 0, 1), Liveness::Running);
        assert_eq!([of("D", 4, 1), of("Z", 4, 2)], [Liveness::Exiting; 2]);
        assert_eq!(of("Z", 4, 1), Liveness::Gone);
    }

    #[test]
    fn a_read_that_fails_for_want_of_descriptors_does_not_show_that_a_process_ended() {
        let id = Process::read(std::process::id()).unwrap().id;
        assert!(is_running(id));
        assert_eq!(
            liveness(ProcessId {
                started: id.started + 1,
                ..id
            }),
            Liveness::Gone
        );
        assert_eq!(
            liveness(ProcessId {
                pid: u32::MAX,
                ..id
            }),
            Liveness::Gone
        );
        assert_eq!(
            liveness_from(id, Err(Errno::MFILE.into())),
            Liveness::Running
        );
    }

    #[test]
    fn a_process_whose_cgroup_cannot_be_read_is_not_taken_for_a_login() {
        let read = |file: &str| match file {
            "cgroup" => Err(Errno::NOMEM.into()),
            _ => read_lossy(format!("/proc/self/{file}")),
        };
        assert!(!is_gone(&Process::from_files(1, read).unwrap_err()));
    }

    proptest::proptest! {
        #![proptest_config(crate::policy::fixtures::seeded())]

        #[test]
        fn no_name_makes_the_parser_panic(name in r"[()S0-9 \n]{0,15}|.{0,15}", cut in 0..80usize) {
            let line = stat_line(&name, "S", 0, 1);
            let stat = Stat::parse(&line).unwrap();
            assert_eq!((stat.name, stat.parent, stat.started), (name.as_str(), 42, 555));
            assert!(cut > 20 || Stat::parse(&crate::text::shorten(&line, cut)).is_none());
        }
    }
}
