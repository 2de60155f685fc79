//! Who holds each GPU, and who is using it.

mod notes;
mod rows;

use std::collections::BTreeSet;
use std::time::Duration;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use self::rows::Sources;
use super::borrowing::WaiterView;
use super::drains::DrainView;
use super::{GpuView, GrantView, JobView, whole_seconds};
use crate::filter::Filter;
use crate::gate::Gate;
use crate::gpu::nvml::{Answer, Question};
use crate::host::descriptors::Budget;
use crate::host::{self, process, users};
use crate::policy::cleanup::Step;
use crate::policy::config::{Access, Mode};
use crate::policy::event::LoggedProcess;
use crate::policy::processes::{GpuProcess, Liveness, Spared};
use crate::policy::time::show_duration;
use crate::policy::world::{Switch, World};

const OLD_FIGURES: Duration = Duration::from_secs(15);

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
    /// When a pause ends by itself.
    #[serde(default)]
    pub paused_until: Option<Timestamp>,
    pub daemon_running: bool,
    /// Each GPU, followed by its slices.
    pub gpus: Vec<GpuStatus>,
    pub grants: Vec<GrantView>,
    pub jobs: Vec<JobView>,
    #[serde(default)]
    pub waiters: Vec<WaiterView>,
    /// The config's `[[access]]` rules.
    #[serde(default)]
    pub rules: Vec<RuleView>,
    /// Users with so much open that not all of it was examined. They may have more on a GPU than is
    /// listed.
    #[serde(default)]
    pub partly_examined_users: Vec<String>,
    /// Refused opens since the filter was loaded, by callers who had no GPU.
    pub denials_total: Option<u64>,
    /// The same, by callers who had a right to another GPU.
    #[serde(default)]
    pub holder_denials_total: Option<u64>,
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
    /// For how long a borrowed GPU has been seen to have no load.
    #[serde(default)]
    pub idle_seconds: Option<u64>,
    /// It has load, or a process uses it.
    #[serde(default)]
    pub in_use: bool,
    /// A process with no right to it uses it, or may be using it.
    pub used_without_right: bool,
    /// A process with no right to it has it open, whether or not it uses it.
    #[serde(default)]
    pub open_without_right: bool,
    /// The driver lists it, but NVML cannot reach it.
    #[serde(default)]
    pub unreachable: bool,
    #[serde(default)]
    pub drained: Option<DrainView>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct RuleView {
    /// Where it starts in the config file.
    pub line: usize,
    pub users: Vec<String>,
    pub groups: Vec<String>,
    pub cgroups: Vec<String>,
    #[serde(default)]
    pub containers: Vec<String>,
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
    /// The group that a grant was made to.
    #[serde(default)]
    pub group: Option<String>,
    #[serde(default)]
    pub group_grant: Option<u64>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ProcessView {
    pub pid: u32,
    pub uid: u32,
    pub user: String,
    pub program: String,
    /// The name of its Docker container. `user` is then that container's owner, if it has one.
    #[serde(default)]
    pub container: Option<String>,
    pub has_right: bool,
    /// It has the GPU open, and does not use it.
    #[serde(default)]
    pub open_only: bool,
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
    pub nvml: Question,
    /// Whether to examine every descriptor, however many there are.
    pub is_thorough: bool,
}

/// What only root can find out.
#[derive(Default)]
struct Usage {
    nvml: Option<Answer>,
    processes: Option<Vec<GpuProcess>>,
    partly_examined: BTreeSet<u32>,
    notes: Vec<String>,
}

impl Usage {
    /// Also completes the UUIDs in `world`.
    fn gather(gate: &Gate, world: &mut World, how: &Gathering) -> Self {
        let mut usage = Self::default();
        if world.inventory.has_nvidia_driver() {
            match gate.ask_nvml(&mut world.inventory, &world.config, how.nvml) {
                Ok(answer) => {
                    usage.notes.extend(note_on_age(&answer));
                    usage.nvml = Some(answer);
                }
                Err(error) => usage
                    .notes
                    .push(format!("no load or memory: {}", error.message)),
            }
        }
        let budget = if how.is_thorough {
            Budget::UNLIMITED
        } else {
            Budget::FOR_REPORTS
        };
        match gate.gpu_processes(world, budget, usage.nvml.as_ref()) {
            Ok((processes, skipped)) => {
                usage.processes = Some(processes);
                usage.partly_examined = skipped;
            }
            Err(error) => usage.notes.push(error.message),
        }
        usage
    }
}

fn note_on_age(answer: &Answer) -> Option<String> {
    let age = host::since_boot().saturating_sub(answer.asked_at);
    (age > OLD_FIGURES).then(|| {
        format!(
            "NVML is slow, so load, memory and use are up to {} old; see `gpu-gate check`",
            show_duration(age)
        )
    })
}

impl Status {
    /// Asks NVML and walks `/proc`, so it is not quick. It changes no record.
    pub fn gather(gate: &Gate, world: &mut World, how: &Gathering) -> Self {
        let usage = if host::is_root() {
            Usage::gather(gate, world, how)
        } else {
            Usage::default()
        };
        let world = &*world;
        let activity = gate
            .store
            .activity()
            .load_if_valid()
            .ok()
            .flatten()
            .unwrap_or_default();
        let sources = Sources::of(world, &usage, activity.idle_times(world));
        let denied = Filter::of_host()
            .ok()
            .and_then(|filter| filter.denied_counts());
        let pause_end = gate.pause_end().ok().flatten();
        let mut status = Self {
            host: host::name(),
            state: State::of(world),
            paused_until: pause_end.map(|end| whole_seconds(end.wall_clock_end(&world.now))),
            daemon_running: how.daemon_running,
            gpus: world
                .inventory
                .units()
                .map(|unit| sources.gpu(unit))
                .collect(),
            grants: GrantView::all(world),
            jobs: JobView::all(world),
            waiters: WaiterView::all(world),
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
            denials_total: denied.map(|counts| counts.with_no_gpu),
            holder_denials_total: denied.map(|counts| counts.of_holders),
            notes: usage.notes.clone(),
        };
        status.notes.extend(status.notes_on(world, gate));
        status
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
            Some(ids) => GpuView::of_ids(ids, inventory),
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
            containers: rule.containers.clone(),
            cgroups: rule.cgroups.iter().map(ToString::to_string).collect(),
            gpus,
        }
    }
}
