//! What is owed after a grant ends or an admin reclaims GPUs. Each step is stored, and is tried
//! again until it is seen to be done, so a restart of the daemon loses none.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::RangeInclusive;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::deadline::Deadline;
use super::event::{LoggedGpu, LoggedGrant, LoggedProcess, Signal, What};
use super::inventory::GpuUnit;
use super::processes::{GpuProcess, Liveness, SeenProcess, Spared, check_enforcing};
use super::records::{Grant, JobKey, ProcessId};
use super::world::World;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Cleanup {
    pub id: u64,
    /// The grant that has ended. Without one, it covers every process that has no right to its GPU.
    pub grant: Option<Grant>,
    /// Who asked for it, for the journal.
    pub by: String,
    pub step: Step,
    /// The daemon leaves the step alone until then.
    pub due: Deadline,
    /// It ends only the processes that its step names, and no heir of theirs.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_only_for_targets: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Step {
    /// Tell the holder and the journal of the processes that are left.
    Report,
    /// Send those processes SIGTERM.
    Terminate,
    /// These have had SIGTERM, or have got the GPU from one that has. They get SIGKILL when the
    /// step is due.
    Kill(Vec<LoggedProcess>),
    /// These have had SIGKILL, and have not gone yet.
    Wait(Vec<LoggedProcess>),
    /// These still have a borrowed GPU open, and count against their owner's limits.
    Linger {
        processes: Vec<LoggedProcess>,
        /// Whether any of them would be ended if someone needed the GPU.
        may_end: bool,
    },
    /// The processes are dealt with, so the scheduler may have the GPUs back.
    CancelPlaceholder,
}

impl Cleanup {
    /// The processes that have been signalled and may still be there.
    pub fn targets(&self) -> &[LoggedProcess] {
        match &self.step {
            Step::Kill(targets) | Step::Wait(targets) => targets,
            _ => &[],
        }
    }

    /// The processes to watch: when one of them ends, the clean-up may be able to go on.
    pub fn awaited(&self) -> &[LoggedProcess] {
        match &self.step {
            Step::Linger { processes, .. } => processes,
            _ => self.targets(),
        }
    }

    /// Whether its step follows from a search for processes.
    pub fn has_looked(&self) -> bool {
        !matches!(self.step, Step::Report | Step::Terminate)
    }

    pub fn is_borrowed(&self) -> bool {
        self.grant
            .as_ref()
            .is_some_and(|grant| grant.borrowed.is_some())
    }

    pub fn placeholder(&self) -> Option<&JobKey> {
        self.grant.as_ref()?.placeholder.as_ref()
    }

    fn reason(&self) -> String {
        match &self.grant {
            Some(grant) if grant.borrowed.is_some() => {
                "its time on the borrowed GPU is over".to_owned()
            }
            Some(grant) => format!("{grant} has ended"),
            None => "it has no right to the GPU".to_owned(),
        }
    }
}

/// Slurm gives a borrowed GPU to its next job at once, so the processes on one are always ended.
pub fn first_step(grant: &Grant, is_to_be_reclaimed: bool) -> Step {
    if is_to_be_reclaimed || (grant.borrowed.is_some() && grant.placeholder.is_some()) {
        Step::Terminate
    } else {
        Step::Report
    }
}

/// The step for a borrowed grant that has ended, if its holder still has one of its GPUs open.
pub fn linger(grant: &Grant, seen: &[SeenProcess], world: &World) -> Option<Step> {
    if grant.borrowed.is_none() || grant.placeholder.is_some() || world.is_orphaned(grant) {
        return None;
    }
    let owners = Owners(world.subuids_of([&grant.user]));
    let mut own = seen.to_vec();
    own.retain(|process| owners.owner_of(process.user.uid) == grant.user.uid);
    let lent = world.inventory.resolve_all(&grant.gpus);
    let is_lent = |unit: &GpuUnit| lent.iter().any(|other| other.overlaps(*unit));
    let mut processes = Vec::new();
    let mut may_end = false;
    for found in GpuProcess::all(&own, world) {
        let kept = found.refused.iter().filter(|unit| is_lent(unit));
        let gpus: Vec<LoggedGpu> = kept
            .map(|&unit| LoggedGpu::of(unit, &world.inventory))
            .collect();
        if !gpus.is_empty() {
            may_end |= found.is_reclaimable() && found.offences().iter().any(is_lent);
            processes.push(LoggedProcess {
                gpus,
                ..LoggedProcess::of(&found, &world.inventory)
            });
        }
    }
    (!processes.is_empty()).then_some(Step::Linger { processes, may_end })
}

pub fn add(world: &mut World, grant: Option<Grant>, by: &str, step: Step, delay: Duration) {
    world.last_cleanup_id += 1;
    world.cleanups.push(Cleanup {
        id: world.last_cleanup_id,
        grant,
        by: by.to_owned(),
        step,
        due: Deadline::after(delay, &world.now),
        is_only_for_targets: false,
    });
}

/// Says whose a process is. One that runs under a subordinate uid is the range's owner's.
pub struct Owners(Vec<(RangeInclusive<u32>, u32)>);

impl Owners {
    pub fn of(cleanups: &[Cleanup], world: &World) -> Self {
        let grants = cleanups.iter().filter_map(|cleanup| cleanup.grant.as_ref());
        Self(world.subuids_of(grants.map(|grant| &grant.user)))
    }

    pub fn owner_of(&self, uid: u32) -> u32 {
        let at = self.0.partition_point(|(range, _)| *range.end() < uid);
        match self.0.get(at) {
            Some((range, owner)) if range.contains(&uid) => *owner,
            _ => uid,
        }
    }
}

/// What was seen of the processes that some clean-ups concern.
#[derive(Clone, Debug, Default)]
pub struct Observation {
    /// The clean-ups as they were then. One that has moved on since is left alone.
    pub cleanups: Vec<Cleanup>,
    pub processes: Vec<SeenProcess>,
    /// For each of the clean-ups' targets.
    pub liveness: BTreeMap<ProcessId, Liveness>,
}

/// Takes each observed clean-up one step further. The caller sends the signals that the events
/// name.
pub fn advance(world: &mut World, seen: &Observation) -> Vec<What> {
    let observed: BTreeMap<u64, &Cleanup> = seen
        .cleanups
        .iter()
        .map(|cleanup| (cleanup.id, cleanup))
        .collect();
    let mut pass = Pass::new(world, seen);
    let mut remaining = Vec::new();
    for cleanup in &world.cleanups {
        if observed.get(&cleanup.id) != Some(&cleanup) {
            remaining.push(cleanup.clone());
        } else if let Some(next) = pass.next(cleanup) {
            remaining.push(next);
        } else if let Some(grant) = &cleanup.grant
            && cleanup.due.is_from_this_boot(&world.now)
            && let Some(step) = linger(grant, &seen.processes, world)
        {
            remaining.push(Cleanup {
                step,
                ..cleanup.clone()
            });
        } else if cleanup.placeholder().is_some() {
            remaining.push(Cleanup {
                step: Step::CancelPlaceholder,
                ..cleanup.clone()
            });
        }
    }
    let events = pass.events;
    world.cleanups = remaining;
    events
}

struct Pass<'a> {
    world: &'a World,
    seen: &'a Observation,
    /// The processes that may be ended now, by their owner's uid.
    reclaimable: BTreeMap<u32, Vec<GpuProcess>>,
    /// Likewise, those that are spared though they may be using a GPU with no right.
    in_doubt: BTreeMap<u32, Vec<GpuProcess>>,
    may_signal: bool,
    signalled: BTreeSet<(ProcessId, Signal)>,
    events: Vec<What>,
}

impl<'a> Pass<'a> {
    fn new(world: &'a World, seen: &'a Observation) -> Self {
        let owners = Owners::of(&seen.cleanups, world);
        let mut reclaimable: BTreeMap<u32, Vec<GpuProcess>> = BTreeMap::new();
        let mut in_doubt: BTreeMap<u32, Vec<GpuProcess>> = BTreeMap::new();
        for found in GpuProcess::all(&seen.processes, world) {
            let owner = owners.owner_of(found.process.user.uid);
            if found.is_reclaimable() {
                reclaimable.entry(owner).or_default().push(found);
            } else if found.spared == Some(Spared::HoldsAnotherGpu) {
                in_doubt.entry(owner).or_default().push(found);
            }
        }
        let may_signal = !reclaimable.is_empty() && check_enforcing(world).is_ok();
        Self {
            world,
            seen,
            reclaimable,
            in_doubt,
            may_signal,
            signalled: BTreeSet::new(),
            events: Vec::new(),
        }
    }

    /// `None` once no process is left to deal with.
    fn next(&mut self, cleanup: &Cleanup) -> Option<Cleanup> {
        // No process outlives a reboot.
        if !cleanup.due.is_from_this_boot(&self.world.now) {
            return None;
        }
        match &cleanup.step {
            Step::Terminate if self.may_signal => {
                self.report(cleanup, Vec::new());
                self.terminate(cleanup)
            }
            Step::Report | Step::Terminate => {
                self.report(cleanup, self.processes_remaining(cleanup));
                None
            }
            Step::Kill(_) if cleanup.due.has_passed(&self.world.now) => self.kill(cleanup),
            Step::Kill(_) => self.await_exits(cleanup, self.targets_and_heirs(cleanup), Step::Kill),
            Step::Wait(targets) => self.await_exits(cleanup, targets.clone(), Step::Wait),
            Step::Linger { .. } | Step::CancelPlaceholder => None,
        }
    }

    /// The processes that this clean-up covers and that have no right to their GPU.
    fn processes_remaining(&self, cleanup: &Cleanup) -> Vec<LoggedProcess> {
        let inventory = &self.world.inventory;
        let Some(grant) = &cleanup.grant else {
            let all = self.reclaimable.values().flatten();
            return all
                .map(|found| LoggedProcess::of(found, inventory))
                .collect();
        };
        self.left_by(grant, &self.reclaimable)
    }

    fn left_by(&self, grant: &Grant, among: &BTreeMap<u32, Vec<GpuProcess>>) -> Vec<LoggedProcess> {
        if self.world.is_orphaned(grant) {
            // What runs under that uid now is someone else's.
            return Vec::new();
        }
        let inventory = &self.world.inventory;
        let lent = inventory.resolve_all(&grant.gpus);
        let mut remaining = Vec::new();
        for found in among.get(&grant.user.uid).into_iter().flatten() {
            if found
                .offences()
                .iter()
                .any(|held| lent.iter().any(|unit| unit.overlaps(*held)))
            {
                remaining.push(LoggedProcess::of(found, inventory));
            }
        }
        remaining
    }

    /// Reports `processes`, and those in doubt.
    fn report(&mut self, cleanup: &Cleanup, mut processes: Vec<LoggedProcess>) {
        if let Some(grant) = &cleanup.grant {
            processes.extend(self.left_by(grant, &self.in_doubt));
        }
        // One that stands for a run has no id to report under.
        if let Some(grant) = &cleanup.grant
            && grant.id != 0
            && !processes.is_empty()
        {
            self.events.push(What::Left {
                grant: LoggedGrant::of(grant, self.world),
                processes,
            });
        }
    }

    fn terminate(&mut self, cleanup: &Cleanup) -> Option<Cleanup> {
        let targets = self.processes_remaining(cleanup);
        if targets.is_empty() {
            return None;
        }
        for target in &targets {
            self.signal(target, Signal::Term, cleanup);
        }
        Some(Cleanup {
            step: Step::Kill(targets),
            due: Deadline::after(self.world.config.grace, &self.world.now),
            ..cleanup.clone()
        })
    }

    /// A child that a target starts during the grace period inherits its GPU. The parent may be
    /// gone by now, so an heir is known by having the same user and GPU.
    fn targets_and_heirs(&self, cleanup: &Cleanup) -> Vec<LoggedProcess> {
        let mut all = cleanup.targets().to_vec();
        if cleanup.is_only_for_targets {
            return all;
        }
        let known: BTreeSet<ProcessId> = all.iter().map(|target| target.id).collect();
        let mut held = BTreeSet::new();
        for target in cleanup.targets() {
            held.extend(target.gpus.iter().map(|gpu| (target.user.uid, &gpu.label)));
        }
        for process in self.processes_remaining(cleanup) {
            let mut gpus = process.gpus.iter();
            let is_heir = gpus.any(|gpu| held.contains(&(process.user.uid, &gpu.label)));
            if is_heir && !known.contains(&process.id) {
                all.push(process);
            }
        }
        all
    }

    /// A new grant, a pause, or closing the GPU during the grace period saves a process.
    fn kill(&mut self, cleanup: &Cleanup) -> Option<Cleanup> {
        let remaining = self.processes_remaining(cleanup);
        let remaining: BTreeSet<ProcessId> = remaining.iter().map(|process| process.id).collect();
        let mut dying = Vec::new();
        for target in &self.targets_and_heirs(cleanup) {
            if remaining.contains(&target.id) && self.may_signal {
                self.signal(target, Signal::Kill, cleanup);
                dying.push(target.clone());
            } else if self.liveness(target) == Liveness::Exiting {
                dying.push(target.clone());
            }
        }
        if dying.is_empty() {
            return None;
        }
        Some(Cleanup {
            step: Step::Wait(dying),
            ..cleanup.clone()
        })
    }

    fn await_exits(
        &self,
        cleanup: &Cleanup,
        mut targets: Vec<LoggedProcess>,
        step: fn(Vec<LoggedProcess>) -> Step,
    ) -> Option<Cleanup> {
        targets.retain(|target| self.liveness(target) != Liveness::Gone);
        if targets.is_empty() {
            return None;
        }
        Some(Cleanup {
            step: step(targets),
            ..cleanup.clone()
        })
    }

    fn liveness(&self, target: &LoggedProcess) -> Liveness {
        let seen = self.seen.liveness.get(&target.id);
        seen.copied().unwrap_or(Liveness::Running)
    }

    /// A process that two ended grants cover gets each signal once, since a second SIGTERM makes
    /// many programs give up saving their work.
    fn signal(&mut self, target: &LoggedProcess, signal: Signal, cleanup: &Cleanup) {
        if !self.signalled.insert((target.id, signal)) {
            return;
        }
        self.events.push(What::Kill {
            process: target.clone(),
            signal,
            by: cleanup.by.clone(),
            reason: cleanup.reason(),
        });
    }
}
