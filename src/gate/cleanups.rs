//! Carrying out cleanups: looking for processes, having `policy` decide, and sending the signals.

use std::collections::BTreeSet;
use std::time::Duration;

use super::Gate;
use crate::error::{Error, Result};
use crate::gpu::nvml::{self, Question};
use crate::host::descriptors::{Budget, Found};
use crate::policy::cleanup::{Cleanup, Observation, Owners, Step};
use crate::policy::decision::{Command, Decision};
use crate::policy::event::{Event, LoggedGrant, LoggedProcess, Signal, What};
use crate::policy::processes::{GpuProcess, Liveness, SeenProcess, Spared};
use crate::policy::records::ProcessId;
use crate::policy::world::World;

/// A process that is still there this long after SIGKILL is stuck in the kernel.
const KILL_TIMEOUT: Duration = Duration::from_secs(10);

/// What to do while NVML has yet to say which GPUs a process uses.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Doubts {
    WaitForNvml,
    /// Go on with the other cleanups, and come back to this one.
    PutOff,
}

/// What became of a revocation or a reclaim by the time that its caller is answered.
pub struct CleanupReport {
    pub revoked: Vec<LoggedGrant>,
    /// Those that were signalled. Each has ended, survived, or been saved during the grace
    /// period.
    pub signalled: Vec<LoggedProcess>,
    pub ended: Vec<LoggedProcess>,
    pub survivors: Vec<LoggedProcess>,
    /// Those that still have a GPU open, and were not to be signalled.
    pub left: Vec<LoggedProcess>,
    /// Why the cleanup could not be finished. It stays stored, and the daemon goes on with it.
    pub failure: Option<Error>,
    pub world: World,
}

impl Gate {
    /// Takes the steps that are due, and notices processes that have gone. Returns the world
    /// afterwards.
    pub fn advance_due_cleanups(&self, world: World) -> Result<World> {
        let mut due = world.cleanups.clone();
        due.retain(|cleanup| match cleanup.step {
            Step::Report | Step::Terminate => {
                cleanup.due.has_passed(&world.now) || !cleanup.due.is_from_this_boot(&world.now)
            }
            Step::Kill(_) | Step::Wait(_) | Step::Linger { .. } => true,
            Step::CancelPlaceholder => false,
        });
        if due.is_empty() {
            return Ok(world);
        }
        Ok(self.advance(due, &world, Doubts::PutOff)?.world)
    }

    /// One search of `/proc` and one transaction serve any number of cleanups.
    fn advance(
        &self,
        mut cleanups: Vec<Cleanup>,
        world: &World,
        doubts: Doubts,
    ) -> Result<Decision> {
        let mut seen = Observation {
            processes: self.observe(&mut cleanups, world, doubts)?,
            ..Observation::default()
        };
        for cleanup in &cleanups {
            for target in cleanup.targets() {
                // Whoever stored this step may have been killed before sending the signal.
                if matches!(cleanup.step, Step::Wait(_))
                    && cleanup.due.is_from_this_boot(&world.now)
                {
                    self.machine.signal(target.id, Signal::Kill);
                }
                seen.liveness
                    .insert(target.id, self.machine.liveness(target.id));
            }
        }
        seen.cleanups = cleanups;
        let decision = self.transact(Command::CleanUp(seen))?;
        self.send_signals(&decision);
        Ok(decision)
    }

    pub(super) fn send_signals(&self, decision: &Decision) {
        for event in &decision.events {
            if let What::Kill {
                process, signal, ..
            } = &event.what
            {
                self.machine.signal(process.id, *signal);
            }
        }
    }

    /// NVML may be slow, so it is asked only if a process's fate depends on its answer. The
    /// cleanups that are put off for it are taken out of `cleanups`.
    fn observe(
        &self,
        cleanups: &mut Vec<Cleanup>,
        world: &World,
        doubts: Doubts,
    ) -> Result<Vec<SeenProcess>> {
        let processes = self.search_for(cleanups, world)?.processes;
        let owners = Owners::of(cleanups, world);
        let mut judged = GpuProcess::all(&processes, world);
        judged.retain(|found| found.spared == Some(Spared::HoldsAnotherGpu));
        if judged.is_empty() {
            return Ok(processes);
        }
        let doubted: BTreeSet<u32> = judged
            .iter()
            .map(|found| owners.owner_of(found.process.user.uid))
            .collect();
        // For how long a step that depends on the answer has been due.
        let time_overdue = |cleanup: &Cleanup| {
            let is_doubted = cleanup
                .grant
                .as_ref()
                .is_none_or(|grant| doubted.contains(&grant.user.uid));
            let decides = matches!(cleanup.step, Step::Report | Step::Terminate | Step::Kill(_));
            if !is_doubted || !decides {
                return None;
            }
            world.now.since_boot.checked_sub(cleanup.due.since_boot)
        };
        let question = match (doubts, cleanups.iter().filter_map(time_overdue).min()) {
            (Doubts::WaitForNvml, _) => Question::THOROUGH,
            (Doubts::PutOff, Some(time)) => Question {
                max_age: time.min(nvml::child::LONGEST_LIFE),
                is_urgent: true,
                ..Question::FRESH
            },
            (Doubts::PutOff, None) => Question::FRESH,
        };
        let answer = self.ask_for_contexts(world, question);
        if doubts == Doubts::PutOff && answer.as_ref().is_err_and(nvml::is_late) {
            cleanups.retain(|cleanup| {
                time_overdue(cleanup).is_none_or(|time| time > nvml::child::LONGEST_LIFE)
            });
        }
        // A process may have closed its GPU during the wait.
        let mut processes = self.search_for(cleanups, world)?.processes;
        if let Ok(answer) = answer {
            answer.add_contexts(&mut processes, &world.inventory);
        }
        Ok(processes)
    }

    /// Examines only the processes of those whose grants have ended, so nobody else can slow it.
    fn search_for(&self, cleanups: &[Cleanup], world: &World) -> Result<Found> {
        let owners = Owners::of(cleanups, world);
        let mut is_for_everyone = false;
        let mut users = BTreeSet::new();
        for cleanup in cleanups {
            match (&cleanup.step, &cleanup.grant) {
                (Step::CancelPlaceholder, _) => {}
                (Step::Wait(_), _) if !cleanup.is_borrowed() => {}
                (_, Some(grant)) => _ = users.insert(grant.user.uid),
                (_, None) => is_for_everyone = true,
            }
        }
        if users.is_empty() && !is_for_everyone {
            return Ok(Found::default());
        }
        let is_wanted = |uid| is_for_everyone || users.contains(&owners.owner_of(uid));
        self.find_processes(world, Some(&is_wanted), Budget::UNLIMITED)
    }

    /// Follows the cleanups that a revocation or a reclaim has just added, until only the daemon
    /// can do more.
    pub(super) fn finish_cleanups(&self, decision: Decision) -> CleanupReport {
        // A revocation adds one for each grant, and a reclaim adds one.
        let events = decision.events.iter();
        let revoked = events
            .filter(|event| matches!(event.what, What::Revoke { .. }))
            .count();
        let last = decision.world.last_cleanup_id;
        let ids = last + 1 - revoked.max(1) as u64..=last;
        self.follow_cleanups(decision, |cleanup| ids.contains(&cleanup.id))
    }

    pub(super) fn follow_cleanups(
        &self,
        decision: Decision,
        is_wanted: impl Fn(&Cleanup) -> bool,
    ) -> CleanupReport {
        let mut report = CleanupReport {
            revoked: Vec::new(),
            signalled: Vec::new(),
            ended: Vec::new(),
            survivors: Vec::new(),
            left: Vec::new(),
            failure: None,
            world: decision.world,
        };
        report.note(decision.events);
        let is_ours = |cleanup: &&Cleanup| {
            is_wanted(cleanup)
                && !matches!(cleanup.step, Step::CancelPlaceholder | Step::Linger { .. })
        };

        let mut has_waited_after_kill = false;
        loop {
            let ours: Vec<Cleanup> = report
                .world
                .cleanups
                .iter()
                .filter(is_ours)
                .cloned()
                .collect();
            if ours
                .iter()
                .all(|cleanup| matches!(cleanup.step, Step::Wait(_)))
            {
                if ours.is_empty() || has_waited_after_kill {
                    report.survivors = distinct_targets(&ours);
                    break;
                }
                has_waited_after_kill = true;
            }
            self.wait_for_next_step(&ours, &report.world);
            match self.advance(ours, &report.world, Doubts::WaitForNvml) {
                Ok(decision) => {
                    report.world = decision.world;
                    report.note(decision.events);
                }
                Err(error) => {
                    report.failure = Some(error);
                    break;
                }
            }
        }
        report.ended = report.signalled.clone();
        report
            .ended
            .retain(|process| self.machine.liveness(process.id) == Liveness::Gone);
        report
    }

    fn wait_for_next_step(&self, cleanups: &[Cleanup], world: &World) {
        let waits = cleanups.iter().map(|cleanup| match cleanup.step {
            Step::Kill(_) => cleanup.due.left(&world.now),
            Step::Wait(_) => KILL_TIMEOUT,
            _ => Duration::ZERO,
        });
        let targets: Vec<ProcessId> = distinct_targets(cleanups)
            .iter()
            .map(|target| target.id)
            .collect();
        self.machine
            .wait_for_exits(&targets, waits.min().unwrap_or_default());
    }
}

fn distinct_targets(cleanups: &[Cleanup]) -> Vec<LoggedProcess> {
    let mut targets: Vec<LoggedProcess> = cleanups
        .iter()
        .flat_map(Cleanup::targets)
        .cloned()
        .collect();
    targets.sort_by_key(|target| target.id);
    targets.dedup_by_key(|target| target.id);
    targets
}

impl CleanupReport {
    fn note(&mut self, events: Vec<Event>) {
        for event in events {
            match event.what {
                What::Revoke { grant, .. } => self.revoked.push(grant),
                What::Left { processes, .. } => self.left.extend(processes),
                What::Kill { process, .. } => self.signalled.push(process),
                _ => {}
            }
        }
        for processes in [&mut self.left, &mut self.signalled] {
            processes.sort_by_key(|process| process.id);
            processes.dedup_by_key(|process| process.id);
        }
    }
}
