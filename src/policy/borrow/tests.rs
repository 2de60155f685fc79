//! The made-up host that the tests of borrowing share.

mod choice;
mod hours;
mod idleness;
mod properties;
mod waiting;
mod within_limits;

use std::collections::BTreeMap;

use super::round::{Newcomer, Round};
use super::*;
use crate::error::Result;
use crate::policy::cleanup::Observation;
use crate::policy::decision::{Command, WhichGrants, decide};
use crate::policy::event::{Signal, What};
use crate::policy::fixtures::{self, ALICE, BOB, HOUR, account};
use crate::policy::inventory::Index;
use crate::policy::lending::Extension;
use crate::policy::processes::SeenProcess;

const CAROL: u32 = 1002;
const MINUTE: Duration = Duration::from_secs(60);

/// A host with four GPUs and no scheduler.
struct Lab {
    world: World,
    processes: Vec<SeenProcess>,
    events: Vec<What>,
}

fn wish(uid: u32, kind: Kind, count: usize, length: Option<Duration>) -> Waiter {
    Waiter {
        ticket: 0,
        kind,
        user: account(uid),
        requester: Requester {
            process: ProcessId {
                pid: uid,
                started: 1,
            },
            wants_signal: false,
        },
        count,
        gpus: Vec::new(),
        length,
        reason: String::new(),
        asked_at: Duration::ZERO,
    }
}

impl Lab {
    fn new(rule: &str) -> Self {
        let mut world = fixtures::world(&format!("[[borrow]]\n{rule}"));
        world.resolved.trees.clear();
        Self {
            world,
            processes: Vec::new(),
            events: Vec::new(),
        }
    }

    fn run(&mut self, command: Command) -> Result<()> {
        let decision = decide(&self.world, command)?;
        self.world = decision.world;
        self.events
            .extend(decision.events.into_iter().map(|event| event.what));
        Ok(())
    }

    fn play(&mut self, round: Round) -> Result<()> {
        let survey = Survey {
            processes: self.processes.clone(),
            ..round.survey.clone().unwrap_or_default()
        };
        self.run(Command::Lend(Round {
            survey: Some(survey),
            ..round
        }))
    }

    /// Returns the ticket.
    fn ask(&mut self, waiter: Waiter, may_wait: bool) -> Result<u64> {
        let newcomer = Some(Newcomer {
            waiter,
            may_wait,
            is_for_slurm: false,
        });
        self.play(Round {
            newcomer,
            ..Round::default()
        })?;
        Ok(self.world.waiting.last_ticket)
    }

    fn borrow(&mut self, uid: u32, count: usize, length: Duration) -> Result<u64> {
        self.ask(wish(uid, Kind::Borrow, count, Some(length)), true)
    }

    fn start(&mut self, uid: u32, count: usize) -> u64 {
        self.ask(wish(uid, Kind::Run, count, Some(HOUR)), true)
            .unwrap()
    }

    fn finish(&mut self, ticket: u64) {
        self.play(Round {
            finished_runs: [ticket].into(),
            ..Round::default()
        })
        .unwrap();
    }

    /// As the daemon does after any change.
    fn settle(&mut self) {
        for _ in 0..2 {
            self.run(Command::Expire).unwrap();
            let seen = Observation {
                cleanups: self.world.cleanups.clone(),
                processes: self.processes.clone(),
                liveness: BTreeMap::new(),
            };
            self.run(Command::CleanUp(seen)).unwrap();
            self.play(Round::default()).unwrap();
        }
    }

    fn release(&mut self, uid: u32, id: u64) -> Result<()> {
        let grants = WhichGrants::Own {
            ids: [id].into(),
            uid,
        };
        self.run(Command::Revoke {
            grants,
            by: account(uid),
            reason: String::new(),
            reclaim: false,
        })?;
        self.settle();
        Ok(())
    }

    fn extend(&mut self, uid: u32, id: u64, by: Duration) -> Result<()> {
        self.run(Command::Extend {
            id,
            extension: Extension::By(by),
            by: account(uid),
            is_admin: uid == 0,
        })
    }

    fn wait(&mut self, time: Duration) {
        self.world.now.since_boot += time;
        self.world.now.utc += time;
        self.settle();
    }

    fn gpus(&self, ticket: u64) -> Vec<usize> {
        let holds = Hold::all(&self.world).filter(|hold| hold.ticket() == ticket);
        holds
            .flat_map(|hold| hold.units(&self.world))
            .map(|unit| unit.gpu.0)
            .collect()
    }

    fn signals(&self) -> Vec<Signal> {
        let kills = self.events.iter().filter_map(|event| match event {
            What::Kill { signal, .. } => Some(*signal),
            _ => None,
        });
        kills.collect()
    }
}

#[track_caller]
fn assert_refused<T: std::fmt::Debug>(result: Result<T>, parts: &[&str]) {
    let said = result.unwrap_err().to_string();
    assert!(parts.iter().all(|part| said.contains(part)), "{said}");
}
