//! Processes, through `/proc` and pidfds.

use std::collections::BTreeSet;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::PathBuf;
use std::time::Duration;
use std::{fs, io};

use rustix::event::{PollFd, PollFlags, poll};
use rustix::fs::{AtFlags, CWD, FileType, StatxFlags, statx};
use rustix::io::Errno;
use rustix::process::{Pid, PidfdFlags, Signal, pidfd_open, pidfd_send_signal};

use super::read_lossy;
use crate::error::{Error, Result};
use crate::policy::inventory::Device;
use crate::policy::records::ProcessId;
use crate::policy::verdict::Opener;

#[derive(Clone, Debug)]
pub struct Process {
    pub id: ProcessId,
    pub parent: u32,
    /// The real uid.
    pub uid: u32,
    /// Its owner's choice.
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

/// The name, the parent and the start time.
fn parse_stat(stat: &str) -> Option<(&str, u32, u64)> {
    // The name may hold anything, parentheses too, but the fields after it cannot.
    let (name, fields) = stat.split_once('(')?.1.rsplit_once(')')?;
    let mut fields = fields.split_whitespace();
    Some((
        name,
        fields.nth(1)?.parse().ok()?,
        fields.nth(17)?.parse().ok()?,
    ))
}

/// `None` where the kernel would not say, as for want of memory or descriptors.
fn runs(id: ProcessId, stat: io::Result<String>) -> Option<bool> {
    match stat {
        Ok(stat) => Some(parse_stat(&stat).is_some_and(|(_, _, started)| started == id.started)),
        Err(error) => matches!(
            Errno::from_io_error(&error),
            Some(Errno::NOENT | Errno::SRCH | Errno::ACCESS | Errno::PERM)
        )
        .then_some(false),
    }
}

pub fn is_running(id: ProcessId) -> bool {
    runs(id, read_lossy(format!("/proc/{}/stat", id.pid))) == Some(true)
}

pub fn has_ended(id: ProcessId) -> bool {
    runs(id, read_lossy(format!("/proc/{}/stat", id.pid))) == Some(false)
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
        let read_all = || {
            let stat = read(pid, "stat")?;
            let (name, parent, started) = parse_stat(&stat)?;
            let line = |file, start| {
                Some(
                    read(pid, file)?
                        .lines()
                        .find_map(|line| line.strip_prefix(start))?
                        .to_owned(),
                )
            };
            Some(Self {
                id: ProcessId { pid, started },
                parent,
                uid: line("status", "Uid:")?
                    .split_whitespace()
                    .next()?
                    .parse()
                    .ok()?,
                name: name.to_owned(),
                cgroup: line("cgroup", "0::").unwrap_or_default(),
            })
        };
        read_all().ok_or_else(|| Error::invalid(format!("there is no process {pid}")))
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

/// The character devices that a process has open, under whatever names.
pub fn open_devices(pid: u32) -> BTreeSet<Device> {
    let mut directory = format!("/proc/{pid}/fd");
    let mut descriptors = numbered(&directory);
    if descriptors.is_empty() {
        // Its first thread may have exited while others go on.
        if let Some(thread) = numbered(&format!("/proc/{pid}/task"))
            .into_iter()
            .find(|&thread| thread != pid)
        {
            directory = format!("/proc/{pid}/task/{thread}/fd");
            descriptors = numbered(&directory);
        }
    }
    let device = |descriptor| {
        // Without DONT_SYNC, a file on a dead network mount would hang this.
        let file = statx(
            CWD,
            format!("{directory}/{descriptor}"),
            AtFlags::STATX_DONT_SYNC,
            StatxFlags::TYPE,
        )
        .ok()?;
        let is_device = FileType::from_raw_mode(file.stx_mode.into()) == FileType::CharacterDevice;
        is_device.then_some(Device {
            major: file.stx_rdev_major,
            minor: file.stx_rdev_minor,
        })
    };
    descriptors.into_iter().filter_map(device).collect()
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
        Self::open(id.pid).ok().filter(|_| is_running(id))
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

    #[test]
    fn a_name_cannot_forge_the_fields_after_it() {
        let stat = "7 (a) S 1 (\n) S 42 7 7 0 -1 0 0 0 0 0 0 0 0 0 20 0 1 0 555 0";
        assert_eq!(parse_stat(stat), Some(("a) S 1 (\n", 42, 555)));
    }

    #[test]
    fn a_read_that_fails_for_want_of_descriptors_does_not_show_that_a_process_ended() {
        let id = Process::read(std::process::id()).unwrap().id;
        assert!(
            is_running(id)
                && has_ended(ProcessId {
                    started: id.started + 1,
                    ..id
                })
        );
        assert!(has_ended(ProcessId {
            pid: u32::MAX,
            ..id
        }));
        assert_eq!(runs(id, Err(Errno::MFILE.into())), None);
    }

    #[test]
    fn an_open_device_is_found_by_its_number() {
        let full = Device { major: 1, minor: 7 };
        assert!(!open_devices(std::process::id()).contains(&full));
        let _open = fs::File::open("/dev/full").unwrap();
        assert!(open_devices(std::process::id()).contains(&full));
    }

    proptest::proptest! {
        #![proptest_config(crate::policy::fixtures::seeded())]

        #[test]
        fn no_name_makes_the_parser_panic(name in r"[()S0-9 \n]{0,15}|.{0,15}", cut in 0..80usize) {
            let stat = format!("7 ({name}) S 42 7 7 0 -1 0 0 0 0 0 0 0 0 0 20 0 1 0 555 0");
            assert_eq!(parse_stat(&stat), Some((name.as_str(), 42, 555)));
            assert!(cut > 20 || parse_stat(&crate::text::shorten(&stat, cut)).is_none());
        }
    }
}
