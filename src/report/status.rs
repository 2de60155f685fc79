//! Who holds each GPU, and who is using it.

use std::collections::BTreeSet;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{GpuView, GrantView, JobView, advice};
use crate::filter::Filter;
use crate::gate::Gate;
use crate::gpu::nvml::{self, Reading};
use crate::host::descriptors::Budget;
use crate::host::{self, process, users};
use crate::policy::cleanup::Step;
use crate::policy::config::{Access, Mode};
use crate::policy::event::LoggedProcess;
use crate::policy::inventory::{GpuUnit, NVIDIA_MAJOR};
use crate::policy::occupancy::Occupancy;
use crate::policy::processes::{GpuProcess, Liveness, Spared};
use crate::policy::records::{Job, JobKey};
use crate::policy::world::{Switch, World};
use crate::text::{self, list};

/// Far above what real work has open, and low enough that nobody can make a report take long.
const BUDGET: Budget = Budget {
    per_process: 2048,
    per_user: 16_384,
    in_all: 131_072,
};
/// Slurm writes "no limit" as a year.
const LONGEST_TIME_LIMIT: u64 = 300 * 86_400;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum State {
    Enforcing,
    Audit,
    Paused,
    /// Set up and not paused, yet the filter is not attached.
    Detached,
    NotSetUp,
}

impl State {
    /// Only root can ask the kernel. Others take the records' word.
    pub fn of(world: &World) -> Self {
        if world.switch == Switch::NotSetUp {
            Self::NotSetUp
        } else if world.switch == Switch::Paused {
            Self::Paused
        } else if host::is_root() && !Filter::of_host().is_ok_and(|filter| filter.is_attached()) {
            Self::Detached
        } else if world.config.mode == Mode::Audit {
            Self::Audit
        } else {
            Self::Enforcing
        }
    }

    pub fn describe(self) -> &'static str {
        match self {
            Self::Enforcing => "enforcing",
            Self::Audit => "in audit mode: nothing is refused",
            Self::Paused => "PAUSED: every GPU is open to everyone until `gpu-gate resume`",
            Self::Detached => "DETACHED: every GPU is open to everyone; see `gpu-gate check`",
            Self::NotSetUp => "not set up: every GPU is open to everyone",
        }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Status {
    pub host: String,
    pub state: State,
    pub daemon_running: bool,
    /// Each GPU, followed by its slices.
    pub gpus: Vec<GpuStatus>,
    pub grants: Vec<GrantView>,
    pub jobs: Vec<JobView>,
    /// The config's `[[access]]` rules.
    #[serde(default)]
    pub rules: Vec<RuleView>,
    /// Users with so much open that not all of it was examined. They may have more on a GPU than is
    /// listed.
    #[serde(default)]
    pub partly_examined_users: Vec<String>,
    /// Refused opens since the filter was loaded.
    pub denials_total: Option<u64>,
    /// What is missing, in words.
    pub notes: Vec<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct GpuStatus {
    #[serde(flatten)]
    pub gpu: GpuView,
    pub model: String,
    pub holders: Vec<HolderView>,
    pub load_percent: Option<u32>,
    pub memory_used_bytes: Option<u64>,
    pub memory_total_bytes: Option<u64>,
    /// Absent if only the daemon could have told, and it is not running.
    pub processes: Option<Vec<ProcessView>>,
    /// Held, with no load or no process.
    pub idle: bool,
    pub used_without_right: bool,
    /// The driver lists it, but NVML cannot reach it.
    #[serde(default)]
    pub unreachable: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct RuleView {
    /// Where it starts in the config file.
    pub line: usize,
    pub users: Vec<String>,
    pub groups: Vec<String>,
    pub cgroups: Vec<String>,
    pub gpus: Vec<GpuView>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct HolderView {
    /// `job` or `grant`.
    pub kind: String,
    pub scheduler: Option<String>,
    pub id: String,
    pub user: String,
    pub seconds_left: Option<u64>,
    pub suspended: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ProcessView {
    pub pid: u32,
    pub uid: u32,
    pub user: String,
    pub program: String,
    pub has_right: bool,
    /// Whether `reclaim` would end it.
    pub reclaimable: bool,
    /// Why `reclaim` would not, though it has no right.
    #[serde(default)]
    pub spared: Option<Spared>,
    /// It has been signalled, and cannot finish exiting.
    #[serde(default)]
    pub stuck: bool,
}

/// How a status is gathered.
pub struct Gathering {
    pub daemon_running: bool,
    /// NVML's figures may be this old.
    pub max_age: Duration,
    /// Whether to examine every descriptor, however many there are.
    pub is_thorough: bool,
}

/// What only root can find out.
#[derive(Default)]
struct Usage {
    readings: Option<Vec<Reading>>,
    processes: Option<Vec<GpuProcess>>,
    partly_examined: BTreeSet<u32>,
    notes: Vec<String>,
}

impl Usage {
    /// Also completes the UUIDs in `world`.
    fn gather(gate: &Gate, world: &mut World, how: &Gathering) -> Self {
        let mut usage = Self::default();
        let inventory = &mut world.inventory;
        if inventory.caps_major.is_some()
            || inventory
                .gpus
                .iter()
                .any(|gpu| gpu.device.major == NVIDIA_MAJOR)
        {
            match gate.ask_nvml(inventory, &world.config, how.max_age) {
                Ok(readings) => usage.readings = Some(readings),
                Err(error) => usage
                    .notes
                    .push(format!("no load or memory: {}", error.message)),
            }
        }
        let budget = if how.is_thorough {
            Budget::UNLIMITED
        } else {
            BUDGET
        };
        match gate.gpu_processes(world, budget) {
            Ok((processes, skipped)) => {
                usage.processes = Some(processes);
                usage.partly_examined = skipped;
            }
            Err(error) => usage.notes.push(error.message),
        }
        usage
    }
}

impl Status {
    /// Asks NVML and walks `/proc`, so it is not quick. It writes nothing.
    pub fn gather(gate: &Gate, world: &mut World, how: &Gathering) -> Self {
        let usage = if host::is_root() {
            Usage::gather(gate, world, how)
        } else {
            Usage::default()
        };
        let world = &*world;
        let sources = Sources::of(world, &usage);
        let mut status = Self {
            host: host::name(),
            state: State::of(world),
            daemon_running: how.daemon_running,
            gpus: world
                .inventory
                .units()
                .map(|unit| sources.gpu(unit))
                .collect(),
            grants: GrantView::all(world),
            jobs: JobView::all(world),
            rules: world
                .config
                .access
                .iter()
                .map(|rule| RuleView::of(rule, world))
                .collect(),
            partly_examined_users: usage
                .partly_examined
                .iter()
                .map(|&uid| users::by_uid(uid).name)
                .collect(),
            denials_total: Filter::of_host()
                .ok()
                .and_then(|filter| filter.denied_count()),
            notes: usage.notes.clone(),
        };
        let notes = [
            status.notes_on_gpus(world),
            status.notes_on_holders(world),
            status.notes_on_gate(gate),
        ];
        status.notes.extend(notes.concat());
        status
    }

    fn notes_on_gpus(&self, world: &World) -> Vec<String> {
        let inventory = &world.inventory;
        let mut notes = Vec::new();
        if inventory.gpus.is_empty() {
            notes.push("no GPU was found; is the driver loaded?".to_owned());
        }
        for (pci, _) in &inventory.unidentified {
            notes.push(format!(
                "the driver does not say what the GPU at {pci} is, so nobody can have it"
            ));
        }
        let whole = || self.gpus.iter().filter(|gpu| gpu.gpu.slice.is_none());
        let lost: Vec<String> = whole()
            .filter(|gpu| gpu.unreachable)
            .map(|gpu| gpu.gpu.label())
            .collect();
        if !lost.is_empty() {
            notes.push(format!(
                "NVML cannot reach {}; see `nvidia-smi` and the kernel's log",
                text::gpus(lost)
            ));
        }
        let nameless: Vec<String> = whole()
            .filter(|gpu| gpu.gpu.uuid.is_none())
            .map(|gpu| gpu.gpu.label())
            .collect();
        if !nameless.is_empty() {
            notes.push(format!(
                "the driver shows no UUID yet for {}",
                text::gpus(nameless)
            ));
        }
        notes
    }

    fn notes_on_holders(&self, world: &World) -> Vec<String> {
        let grants = self
            .grants
            .iter()
            .map(|grant| (format!("grant {}", grant.id), &grant.gpus));
        let jobs = self
            .jobs
            .iter()
            .map(|job| (format!("job {}", job.id), &job.gpus));
        let rules = self.rules.iter().map(|rule| {
            (
                format!("the [[access]] rule at line {}", rule.line),
                &rule.gpus,
            )
        });
        let mut notes = Vec::new();
        for (holder, gpus) in grants.chain(jobs).chain(rules) {
            for missing in gpus.iter().filter(|gpu| gpu.index.is_none()) {
                notes.push(format!("{holder} is for {}", missing.label()));
            }
        }
        notes.extend(advice::unconfined_jobs(world));
        for grant in world.live_grants().filter(|grant| world.is_orphaned(grant)) {
            notes.push(format!(
                "{grant} is orphaned: that account is gone or renamed; end it with \
                 `gpu-gate revoke {}`",
                grant.id
            ));
        }
        for process in stuck_processes(world) {
            notes.push(format!(
                "{process} has been signalled, but is stuck in the kernel and still holds its GPU"
            ));
        }
        if !self.partly_examined_users.is_empty() {
            notes.push(format!(
                "not all the open files of {} were examined, since there are so many; \
                 `sudo gpu-gate reclaim` examines all",
                list(&self.partly_examined_users)
            ));
        }
        notes
    }

    fn notes_on_gate(&self, gate: &Gate) -> Vec<String> {
        let mut notes = Vec::new();
        if !self.daemon_running && self.state != State::NotSetUp {
            notes.push(
                "the daemon is not answering; the kernel still applies every rule".to_owned(),
            );
        }
        let faults = [
            gate.store.grants().load().err(),
            gate.store.resolved_config().load().err(),
        ];
        notes.extend(faults.into_iter().flatten().map(|fault| fault.message));
        notes
    }
}

/// Processes that have been told to go and cannot. `/proc` may no longer show their open files.
fn stuck_processes(world: &World) -> Vec<&LoggedProcess> {
    let mut stuck = Vec::new();
    for cleanup in world
        .cleanups
        .iter()
        .filter(|cleanup| cleanup.due.is_from_this_boot(&world.now))
    {
        for target in cleanup.targets() {
            match (process::liveness(target.id), &cleanup.step) {
                (Liveness::Exiting, _) | (Liveness::Running, Step::Wait(_)) => stuck.push(target),
                _ => {}
            }
        }
    }
    stuck.sort_by_key(|process| process.id);
    stuck.dedup_by_key(|process| process.id);
    stuck
}

impl RuleView {
    fn of(rule: &Access, world: &World) -> Self {
        let inventory = &world.inventory;
        let gpus = match world.resolved.gpu_lists.get(&rule.gpus.text) {
            Some(ids) => ids.iter().map(|id| GpuView::of_id(id, inventory)).collect(),
            None => world
                .access_units(rule)
                .into_iter()
                .map(|unit| GpuView::of(unit, inventory))
                .collect(),
        };
        Self {
            line: rule.line,
            users: rule.users.clone(),
            groups: rule.groups.clone(),
            cgroups: rule.cgroups.iter().map(ToString::to_string).collect(),
            gpus,
        }
    }
}

/// What the rows of all the GPUs are made from.
struct Sources<'a> {
    world: &'a World,
    usage: &'a Usage,
    occupancy: Occupancy<'a>,
    /// Each is shown as its grant.
    placeholders: BTreeSet<&'a JobKey>,
    stuck: Vec<&'a LoggedProcess>,
}

impl<'a> Sources<'a> {
    fn of(world: &'a World, usage: &'a Usage) -> Self {
        Self {
            world,
            usage,
            occupancy: Occupancy::of(world),
            placeholders: world
                .live_grants()
                .filter_map(|grant| grant.placeholder.as_ref())
                .collect(),
            stuck: stuck_processes(world),
        }
    }

    fn gpu(&self, unit: GpuUnit) -> GpuStatus {
        let inventory = &self.world.inventory;
        let readings = self.usage.readings.as_deref();
        let reading = readings.and_then(|readings| nvml::reading_of(readings, unit, inventory));
        let load_percent = reading.and_then(|reading| reading.load_percent);
        let holders = self.holders(unit);
        let processes = self.processes(unit);
        let has_no_work = match load_percent {
            Some(load) => load == 0,
            None => processes.as_ref().is_some_and(Vec::is_empty),
        };
        GpuStatus {
            gpu: GpuView::of(unit, inventory),
            model: inventory.gpu(unit).model.clone(),
            idle: !holders.is_empty() && has_no_work,
            used_without_right: processes.iter().flatten().any(|process| !process.has_right),
            unreachable: readings
                .is_some_and(|readings| nvml::is_unreachable(readings, unit, inventory)),
            holders,
            load_percent,
            memory_used_bytes: reading.and_then(|reading| reading.memory_used),
            memory_total_bytes: reading.and_then(|reading| reading.memory_total),
            processes,
        }
    }

    /// Those of exactly this GPU or slice.
    fn holders(&self, unit: GpuUnit) -> Vec<HolderView> {
        let world = self.world;
        let mut holders = Vec::new();
        for job in self.occupancy.jobs_on(unit) {
            if world.inventory.resolve_all(&job.gpus).contains(&unit)
                && !self.placeholders.contains(&job.key)
            {
                holders.push(HolderView {
                    kind: "job".to_owned(),
                    scheduler: Some(job.key.scheduler.clone()),
                    id: job.key.id.clone(),
                    user: job.user.name.clone(),
                    seconds_left: seconds_left(job, world),
                    suspended: false,
                });
            }
        }
        for grant in self.occupancy.grants_on(unit) {
            if world.inventory.resolve_all(&grant.gpus).contains(&unit) {
                holders.push(HolderView {
                    kind: "grant".to_owned(),
                    scheduler: None,
                    id: grant.id.to_string(),
                    user: grant.user.name.clone(),
                    seconds_left: Some(grant.end.seconds_left(&world.now)),
                    suspended: self.occupancy.suspended_by(grant, unit).is_some(),
                });
            }
        }
        holders
    }

    fn processes(&self, unit: GpuUnit) -> Option<Vec<ProcessView>> {
        let mut views = Vec::new();
        for found in self.usage.processes.as_ref()? {
            let is_stuck = self.stuck.iter().any(|stuck| stuck.id == found.process.id);
            if found.units.contains(&unit) && !is_stuck {
                views.push(ProcessView::of(found, unit));
            }
        }
        for stuck in &self.stuck {
            if stuck
                .gpus
                .iter()
                .any(|gpu| self.world.inventory.resolve(&gpu.id) == Some(unit))
            {
                views.push(ProcessView::of_stuck(stuck));
            }
        }
        Some(views)
    }
}

fn seconds_left(job: &Job, world: &World) -> Option<u64> {
    let left = job.until?.duration_since(world.now.utc).as_secs();
    u64::try_from(left)
        .ok()
        .filter(|&left| left < LONGEST_TIME_LIMIT)
}

impl ProcessView {
    fn of(found: &GpuProcess, unit: GpuUnit) -> Self {
        let has_right = !found.refused.contains(&unit);
        Self {
            pid: found.process.id.pid,
            uid: found.process.user.uid,
            user: found.process.user.name.clone(),
            program: found.process.name.clone(),
            has_right,
            reclaimable: !has_right && found.is_reclaimable(),
            spared: if has_right { None } else { found.spared },
            stuck: false,
        }
    }

    fn of_stuck(process: &LoggedProcess) -> Self {
        Self {
            pid: process.id.pid,
            uid: process.user.uid,
            user: process.user.name.clone(),
            program: process.program.clone(),
            has_right: false,
            reclaimable: false,
            spared: None,
            stuck: true,
        }
    }
}
