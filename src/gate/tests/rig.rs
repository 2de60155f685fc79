//! A gate that has been set up on the made-up machine, and short ways to use it.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use super::machine::{Fake, Fault, Temper};
use crate::error::Result;
use crate::filter::Attached;
use crate::gate::{CleanupReport, Gate};
use crate::policy::decision::{Command, WhichGrants};
use crate::policy::event::Event;
pub use crate::policy::fixtures::job_cgroup;
use crate::policy::fixtures::{self, account, request};
use crate::policy::lending::Request;
use crate::policy::processes::Liveness;
use crate::policy::records::{Job, JobKey};
use crate::policy::replay::Holders;
use crate::policy::rules::Rules;
use crate::policy::verdict::Opener;
use crate::store::{CONFIG, Store, events::Cursor};

pub const LOGIN: &str = "/user.slice/session-1.scope";
pub const NONE: [usize; 0] = [];
pub const ALL: [usize; 4] = [0, 1, 2, 3];

pub struct Rig {
    pub gate: Gate,
    pub fake: Fake,
    root: tempfile::TempDir,
}

fn gate_on(fake: &Fake, root: &Path) -> Gate {
    let mut store = Store::new(root, &fake.state().now.boot_id);
    let for_store = fake.clone();
    store.before_access = Box::new(move |access, path| for_store.before_access(access, path));
    let for_listener = fake.clone();
    let listener =
        Box::new(move |events: &[Event]| for_listener.state().heard.extend_from_slice(events));
    Gate::new(
        store,
        Box::new(fake.clone()),
        Box::new(fake.clone()),
        listener,
    )
}

impl Rig {
    pub fn new(config: &str) -> Self {
        // In memory, since every record is synced.
        let root = tempfile::tempdir_in("/dev/shm").unwrap();
        let fake = Fake::new();
        let rig = Self {
            gate: gate_on(&fake, root.path()),
            fake,
            root,
        };
        rig.put(CONFIG, config);
        rig.gate.reload().unwrap();
        rig.gate.store.enable().unwrap();
        rig.gate.transact(Command::Sync).unwrap();
        rig
    }

    pub fn path(&self, absolute: &str) -> PathBuf {
        self.gate.store.path(absolute)
    }

    pub fn put(&self, absolute: &str, text: &str) {
        crate::host::disk::replace(&self.path(absolute), text.as_bytes(), 0o644).unwrap();
    }

    pub fn set_fault(&self, fault: Fault) {
        let mut state = self.fake.state();
        state.fault = fault;
        state.accesses.clear();
    }

    /// How often something whose name ends like this was read or written since the last fault was
    /// set.
    pub fn accesses_to(&self, end: &str) -> usize {
        let accesses = &self.fake.state().accesses;
        accesses
            .iter()
            .filter(|(_, name)| name.ends_with(end))
            .count()
    }

    /// A new process, with nothing of the old one's memory.
    pub fn restart(&mut self) {
        self.set_fault(Fault::None);
        self.gate = gate_on(&self.fake, self.root.path());
    }

    /// Up to the moment at which the early unit would run.
    pub fn reboot(&mut self) {
        fs::remove_dir_all(self.path("/run")).unwrap();
        let mut state = self.fake.state();
        state.now.boot_id += "+";
        state.now.since_boot = Duration::from_secs(5);
        state.maps = Rules::default();
        state.attached = Attached::Nothing;
        state.processes.clear();
        drop(state);
        self.restart();
    }

    pub fn wait(&self, time: Duration) {
        let mut state = self.fake.state();
        state.now.since_boot += time;
        state.now.utc += time;
    }

    /// All that the daemon does on its timers.
    pub fn upkeep(&self) {
        self.gate
            .advance_due_cleanups(self.gate.upkeep().unwrap())
            .unwrap();
        let _ = self.gate.review_queue();
    }

    /// Grants `gpus` for an hour, and returns the grant's id.
    pub fn grant(&self, uid: u32, gpus: &str) -> Result<u64> {
        Ok(self
            .gate
            .grant(Request {
                force: true,
                ..request(uid, gpus)
            })?
            .grant
            .id)
    }

    pub fn revoke(&self, id: u64, reclaim: bool) -> Result<CleanupReport> {
        self.gate.revoke(
            WhichGrants::Ids([id].into()),
            account(0),
            String::new(),
            reclaim,
        )
    }

    /// As Slurm's Prolog does.
    pub fn start_job(&self, id: &str, uid: u32, gpus: &str) -> Result<Job> {
        self.fake.state().queue.jobs.insert(id.to_owned());
        self.gate
            .start_job(&|world| fixtures::slurm_job(world, id, uid, gpus))
    }

    pub fn end_job(&self, id: &str) -> bool {
        self.gate.end_job(&JobKey::new("slurm", id))
    }

    /// Starts a process in a login that has one GPU open, and returns its pid.
    pub fn hold(&self, uid: u32, gpu: usize, temper: Temper) -> u32 {
        self.hold_all(uid, &[gpu], temper)
    }

    pub fn hold_all(&self, uid: u32, gpus: &[usize], temper: Temper) -> u32 {
        let mut state = self.fake.state();
        let pid = 100 + state.processes.len() as u32;
        let mut process = fixtures::process(uid, gpus);
        process.id.pid = pid;
        state.processes.push((process, temper, Liveness::Running));
        pid
    }

    /// The indexes of the GPUs that the kernel would let this uid open in this cgroup.
    pub fn opens_in(&self, uid: u32, cgroup: &str) -> Vec<usize> {
        let state = self.fake.state();
        let opener = Opener {
            uid,
            cgroup: cgroup.to_owned(),
            cgroup_ids: Vec::new(),
        };
        let mut open = Vec::new();
        for (index, gpu) in state.inventory.gpus.iter().enumerate() {
            let verdict = state.maps.decide(&opener, gpu.device, state.now.since_boot);
            if verdict.allowed || state.maps.audit || state.attached == Attached::Nothing {
                open.push(index);
            }
        }
        open
    }

    pub fn opens(&self, uid: u32) -> Vec<usize> {
        self.opens_in(uid, LOGIN)
    }

    pub fn logged(&self) -> Vec<Event> {
        let mut events = Vec::new();
        self.gate
            .store
            .read_events(&Cursor::default(), |event| events.push(event))
            .unwrap();
        events
    }

    /// The names of the events that the listener has been given since this was last called.
    pub fn heard(&self) -> Vec<String> {
        let events = std::mem::take(&mut self.fake.state().heard);
        let as_json = events
            .iter()
            .map(|event| serde_json::to_value(event).unwrap());
        as_json
            .map(|event| event["event"].as_str().unwrap().to_owned())
            .collect()
    }

    #[track_caller]
    pub fn assert_kernel_agrees(&self) {
        let wanted = Rules::of(&self.gate.world().unwrap());
        assert_eq!(self.fake.state().maps, wanted);
    }

    #[track_caller]
    pub fn assert_log_agrees(&self) {
        let mut holders = Holders::default();
        self.logged().iter().for_each(|event| holders.apply(event));
        assert_eq!(holders.missing_events(&self.gate.world().unwrap()), []);
    }
}
