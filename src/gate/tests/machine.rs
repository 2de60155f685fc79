//! A machine and a kernel whose every answer a test can set or spoil.

use std::collections::BTreeMap;
use std::io;
use std::path::Path;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use super::queue::{FakeQueue, QueueState};
use crate::error::{Cannot, Error, Result};
use crate::filter::{Attached, Contents};
use crate::gate::{Kernel, Machine};
use crate::gpu::nvml::{Answer, Question, Reading};
use crate::host::descriptors::{Found, Search};
use crate::host::directory::{Directory, Group, User};
use crate::policy::cgroup::Pattern;
use crate::policy::config::Config;
use crate::policy::event::{Event, Signal};
use crate::policy::fixtures::{self, ALICE, BOB, account};
use crate::policy::inventory::Inventory;
use crate::policy::processes::{Liveness, SeenProcess};
use crate::policy::records::ProcessId;
use crate::policy::rules::{CgroupRule, Rules};
use crate::policy::time::Now;
use crate::scheduler::Scheduler;
use crate::store::{Access, Store};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Fault {
    #[default]
    None,
    /// Only the access with this number fails, counting from 0.
    Fail(Access, usize),
    /// Nothing has any effect from the write with this number on.
    CrashAtWrite(usize),
    /// No file below `/var` can be written.
    DiskFull,
    KernelRefusesWrites,
}

/// What a process does when it is signalled.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Temper {
    Obliging,
    IgnoresTerm,
    StuckInExit,
}

pub struct State {
    pub now: Now,
    pub inventory: Inventory,
    /// `None` while NVML fails.
    pub readings: Option<Vec<Reading>>,
    pub is_nvml_late: bool,
    pub nvml_questions: usize,
    pub users: Vec<User>,
    pub groups: BTreeMap<String, Group>,
    pub processes: Vec<(SeenProcess, Temper, Liveness)>,
    pub signals: Vec<(u32, Signal)>,
    pub queue: QueueState,
    pub maps: Rules,
    pub attached: Attached,
    /// What the gate's listener was given.
    pub heard: Vec<Event>,
    pub fault: Fault,
    /// Each file, map or question that has been read or written since the fault was set.
    pub accesses: Vec<(Access, String)>,
}

#[derive(Clone)]
pub struct Fake(Arc<Mutex<State>>);

impl Fake {
    pub fn new() -> Self {
        let users = [0, ALICE, BOB].map(|uid| User {
            account: account(uid),
            primary_gid: 100,
        });
        Self(Arc::new(Mutex::new(State {
            now: fixtures::world("").now,
            inventory: fixtures::inventory(),
            readings: None,
            is_nvml_late: false,
            nvml_questions: 0,
            users: users.to_vec(),
            groups: BTreeMap::new(),
            processes: Vec::new(),
            signals: Vec::new(),
            queue: QueueState::default(),
            maps: Rules::default(),
            attached: Attached::Nothing,
            heard: Vec::new(),
            fault: Fault::None,
            accesses: Vec::new(),
        })))
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        crate::host::lock(&self.0)
    }

    pub fn before_access(&self, access: Access, path: &Path) -> io::Result<()> {
        let mut state = self.state();
        let name = path.display().to_string();
        let number = state
            .accesses
            .iter()
            .filter(|(kind, _)| *kind == access)
            .count();
        let is_write = access == Access::Write;
        let fails = match state.fault {
            Fault::None => false,
            Fault::Fail(kind, failing) => kind == access && number == failing,
            Fault::CrashAtWrite(first) => is_write && number >= first,
            Fault::DiskFull => is_write && name.contains("/var/"),
            Fault::KernelRefusesWrites => is_write && name == "maps",
        };
        state.accesses.push((access, name));
        if fails {
            Err(io::Error::other("a made-up fault"))
        } else {
            Ok(())
        }
    }

    fn read(&self, what: &str) -> Result<MutexGuard<'_, State>> {
        self.before_access(Access::Read, Path::new(what))
            .cannot(|| format!("read {what}"))?;
        Ok(self.state())
    }

    pub fn write(&self, what: &str) -> Result<MutexGuard<'_, State>> {
        self.before_access(Access::Write, Path::new(what))
            .cannot(|| format!("write {what}"))?;
        Ok(self.state())
    }
}

impl Machine for Fake {
    fn now(&self) -> Result<Now> {
        let mut state = self.state();
        // No two readings of a real clock are the same.
        state.now.since_boot += Duration::from_micros(1);
        state.now.utc += Duration::from_micros(1);
        Ok(state.now.clone())
    }

    fn discover(&self, _: &Store, _: bool, _: Inventory) -> Result<Inventory> {
        Ok(self.read("the driver")?.inventory.clone())
    }

    fn ask_nvml(&self, _: &Store, _: &Inventory, _: Question) -> Result<Answer> {
        let mut state = self.state();
        state.nvml_questions += 1;
        if state.is_nvml_late {
            return Err(Error::new(
                crate::error::Kind::LimitExceeded,
                "no answer yet",
            ));
        }
        let readings = state.readings.clone();
        Ok(Answer {
            asked_at: state.now.since_boot,
            readings: readings.ok_or_else(|| Error::failed("NVML is not available"))?,
        })
    }

    fn directory(&self) -> &dyn Directory {
        self
    }

    fn schedulers(&self, _: &Config) -> Vec<Box<dyn Scheduler>> {
        vec![Box::new(FakeQueue(self.clone()))]
    }

    fn find_processes(&self, search: &Search) -> Result<Found> {
        let mut found = Found::default();
        for (process, _, liveness) in &self.read("the processes")?.processes {
            let is_wanted = search
                .is_wanted_user
                .is_none_or(|is_wanted| is_wanted(process.user.uid));
            if is_wanted && *liveness == Liveness::Running {
                found.processes.push(process.clone());
            }
        }
        Ok(found)
    }

    fn stop_container(&self, id: &str, _: Duration) -> Result<()> {
        let processes = &mut self.write("Docker")?.processes;
        processes.retain(|(process, ..)| !process.cgroup.contains(id));
        Ok(())
    }

    fn liveness(&self, id: ProcessId) -> Liveness {
        let state = self.state();
        let found = state
            .processes
            .iter()
            .find(|(process, ..)| process.id == id);
        found.map_or(Liveness::Gone, |(.., liveness)| *liveness)
    }

    fn signal(&self, id: ProcessId, signal: Signal) {
        let Ok(mut state) = self.write("a signal") else {
            return;
        };
        state.signals.push((id.pid, signal));
        for (process, temper, liveness) in &mut state.processes {
            if process.id == id && *liveness == Liveness::Running {
                *liveness = match (*temper, signal) {
                    (Temper::StuckInExit, _) => Liveness::Exiting,
                    (Temper::IgnoresTerm, Signal::Term) => Liveness::Running,
                    _ => Liveness::Gone,
                };
            }
        }
    }

    fn wait_for_exits(&self, processes: &[ProcessId], timeout: Duration) {
        if processes
            .iter()
            .any(|&id| self.liveness(id) != Liveness::Gone)
        {
            let mut state = self.state();
            state.now.since_boot += timeout;
            state.now.utc += timeout;
        }
    }
}

impl Directory for Fake {
    fn user(&self, name: &str) -> Result<Option<User>> {
        Ok(self
            .read("NSS")?
            .users
            .iter()
            .find(|user| user.account.name == name)
            .cloned())
    }

    fn user_with_uid(&self, uid: u32) -> Result<Option<User>> {
        Ok(self
            .read("NSS")?
            .users
            .iter()
            .find(|user| user.account.uid == uid)
            .cloned())
    }

    /// Like many directories, it lists no members.
    fn group(&self, name: &str) -> Result<Option<Group>> {
        let state = self.read("NSS")?;
        Ok(state.groups.get(name).map(|group| Group {
            gid: group.gid,
            members: Vec::new(),
        }))
    }

    fn gids_of(&self, user: &User) -> Result<Vec<u32>> {
        let state = self.read("NSS")?;
        let groups = state
            .groups
            .values()
            .filter(|group| group.members.contains(&user.account.name));
        Ok(groups.map(|group| group.gid).collect())
    }
}

impl Kernel for Fake {
    fn load(&self) -> Result<()> {
        Ok(())
    }

    fn read(&self) -> Result<Contents> {
        Ok(Contents::from(&Fake::read(self, "maps")?.maps))
    }

    fn write(&self, _: &Contents, rules: &Rules) -> Result<()> {
        Fake::write(self, "maps")?.maps = rules.clone();
        Ok(())
    }

    fn write_defaults(&self, _: &Contents, rules: &Rules) -> Result<()> {
        Fake::write(self, "settings")?.maps.system_users = rules.system_users;
        Ok(())
    }

    fn insert_job_rules(&self, rules: &[CgroupRule]) -> Result<()> {
        let keyed = rules.iter().map(|rule| (rule.pattern.key(), rule.clone()));
        Fake::write(self, "maps")?.maps.cgroups.extend(keyed);
        Ok(())
    }

    fn remove_job_rules(&self, patterns: &[Pattern]) -> Result<()> {
        Fake::write(self, "maps")?
            .maps
            .cgroups
            .retain(|_, rule| !patterns.contains(&rule.pattern));
        Ok(())
    }

    fn attached(&self) -> Attached {
        self.state().attached
    }

    fn attach(&self) -> Result<()> {
        if self.attached() != Attached::ThisVersion {
            Fake::write(self, "link")?.attached = Attached::ThisVersion;
        }
        Ok(())
    }

    fn detach(&self) -> Result<()> {
        Fake::write(self, "link")?.attached = Attached::Nothing;
        Ok(())
    }
}
