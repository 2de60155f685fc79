use std::collections::BTreeMap;

use proptest::prelude::*;

use super::estimate::{self, Estimate};
use super::idle::{Activity, Inactivity, Sample};
use super::round::{Newcomer, Round};
use super::*;
use crate::error::Result;
use crate::policy::cleanup::{Observation, Step};
use crate::policy::decision::{Command, WhichGrants, decide};
use crate::policy::event::{IdleAction, Signal, What};
use crate::policy::fixtures::{self, ALICE, BOB, HOUR, account, seeded};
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

#[test]
fn the_head_collects_gpus_so_that_small_requests_cannot_starve_it() {
    let mut lab = Lab::new("");
    let first = [ALICE; 4].map(|uid| lab.start(uid, 1));
    let (large, small) = (lab.start(BOB, 3), lab.start(CAROL, 1));
    assert_eq!(
        estimate::starts(&lab.world),
        [Estimate::Within(HOUR), Estimate::Within(HOUR)]
    );
    lab.finish(first[0]);
    lab.finish(first[1]);
    assert_eq!([lab.gpus(large), lab.gpus(small)], [[0; 0]; 2]);
    assert_refused(
        lab.ask(wish(CAROL, Kind::Borrow, 1, None), false),
        &["cannot be had at once"],
    );
    lab.finish(first[3]);
    assert_eq!(lab.gpus(large), [0, 1, 3]);
    lab.finish(first[2]);
    assert_eq!(lab.gpus(small), [2]);
}

#[test]
fn someone_at_their_own_limit_blocks_nobody_and_a_second_borrow_says_when_it_lifts() {
    let mut lab = Lab::new("max_gpus = 2");
    let run = lab.start(ALICE, 1);
    lab.borrow(ALICE, 1, 3 * HOUR).unwrap();
    let third = lab.start(ALICE, 1);
    let bobs = lab.start(BOB, 1);
    assert_eq!((lab.gpus(third), lab.gpus(bobs)), (vec![], vec![2]));
    assert_refused(
        lab.borrow(ALICE, 1, HOUR),
        &["max_gpus is 2", "lifts in 1h"],
    );
    assert_refused(
        lab.borrow(CAROL, 3, HOUR),
        &["that is 3 GPUs, and max_gpus is 2"],
    );
    lab.finish(run);
    assert_eq!(lab.gpus(third), [0]);
}

#[test]
fn an_admins_grant_is_not_limited_and_does_not_count() {
    let mut lab = Lab::new("max_gpus = 1\nmax_duration = '30m'\nhours_per_week = 1");
    fixtures::lend(&mut lab.world, ALICE, "0,1");
    let ticket = lab.ask(wish(ALICE, Kind::Borrow, 1, None), false).unwrap();
    assert_eq!(lab.gpus(ticket), [2]);
    assert_refused(
        lab.extend(ALICE, 1, MINUTE),
        &["only an admin can extend it"],
    );
    lab.extend(0, 2, 5 * HOUR).unwrap();
    lab.release(ALICE, 1).unwrap();
}

#[test]
fn only_its_holder_extends_or_releases_a_grant_up_to_its_limit_and_while_nobody_waits() {
    let mut lab = Lab::new("max_duration = '3h'");
    lab.borrow(ALICE, 4, HOUR).unwrap();
    assert_refused(lab.extend(BOB, 1, MINUTE), &["not yours"]);
    assert_refused(lab.release(BOB, 1), &["not yours"]);
    for _ in 0..2 {
        lab.wait(50 * MINUTE);
        lab.extend(ALICE, 1, 50 * MINUTE).unwrap();
    }
    assert_refused(
        lab.extend(ALICE, 1, 21 * MINUTE),
        &["max_duration is 3h", "add 20m at most"],
    );
    let waiting = lab.start(BOB, 1);
    assert_refused(lab.extend(ALICE, 1, MINUTE), &["someone is waiting"]);
    lab.release(ALICE, 1).unwrap();
    assert_eq!(lab.gpus(waiting), [0]);
}

#[test]
fn the_weeks_hours_count_what_was_held_and_come_back_a_week_later() {
    let mut lab = Lab::new("hours_per_week = 10");
    lab.borrow(ALICE, 2, 4 * HOUR).unwrap();
    assert_refused(
        lab.borrow(ALICE, 1, 3 * HOUR),
        &["hours_per_week is 10h", "booked 8h"],
    );
    assert_refused(lab.extend(ALICE, 1, 2 * HOUR), &["hours_per_week"]);
    lab.wait(3 * HOUR);
    lab.release(ALICE, 1).unwrap();
    lab.wait(24 * HOUR);
    let run = lab.ask(wish(ALICE, Kind::Run, 2, None), false).unwrap();
    assert_eq!(
        Hold::all(&lab.world)
            .next()
            .unwrap()
            .end()
            .left(&lab.world.now),
        2 * HOUR
    );
    // With the daemon dead, the end is noticed late, and costs no more.
    lab.wait(5 * HOUR);
    lab.finish(run);
    assert_refused(
        lab.borrow(ALICE, 1, HOUR),
        &["you have used 10h", "lifts in 5d19h"],
    );
    lab.wait(139 * HOUR);
    lab.borrow(ALICE, 1, 6 * HOUR).unwrap();
}

#[test]
fn a_released_gpu_that_stays_open_counts_and_is_emptied_only_for_someone_who_needs_it() {
    let mut lab = Lab::new("max_gpus = 3\nhours_per_week = 100");
    lab.borrow(ALICE, 2, HOUR).unwrap();
    lab.processes = vec![fixtures::process(100_001, &[0, 1])];
    lab.release(ALICE, 1).unwrap();
    assert_refused(
        lab.ask(wish(ALICE, Kind::Run, 2, None), false),
        &["you still have GPUs 0, 1 open"],
    );
    lab.wait(HOUR);
    assert_eq!(
        lab.world.hours.used_by(&account(ALICE), &lab.world.now),
        2 * HOUR
    );

    let (easy, hard) = (lab.start(BOB, 2), lab.world.waiting.last_ticket + 1);
    lab.settle();
    assert_eq!((lab.gpus(easy), lab.signals()), (vec![2, 3], vec![]));
    lab.start(CAROL, 1);
    lab.wait(Duration::ZERO);
    assert_eq!(
        (lab.gpus(hard), lab.signals()),
        (vec![], vec![Signal::Term])
    );
    lab.wait(MINUTE);
    assert_eq!(
        (lab.gpus(hard), lab.signals()),
        (vec![], vec![Signal::Term, Signal::Kill])
    );
    lab.processes.clear();
    lab.world
        .cleanups
        .retain(|cleanup| !matches!(cleanup.step, Step::Wait(_)));
    lab.settle();
    assert_eq!(lab.gpus(hard), [0]);
}

#[test]
fn borrowing_again_gives_the_gpu_that_ones_own_programs_are_still_on() {
    let mut lab = Lab::new("max_gpus = 1");
    let bobs = lab.start(BOB, 1);
    lab.borrow(ALICE, 1, HOUR).unwrap();
    lab.finish(bobs);
    lab.processes = vec![fixtures::process(ALICE, &[1])];
    lab.wait(HOUR);
    let again = lab.borrow(ALICE, 1, HOUR).unwrap();
    lab.settle();
    assert_eq!((lab.gpus(again), lab.signals()), (vec![1], vec![]));
    assert_eq!(lab.world.cleanups, []);
}

#[test]
fn a_gpu_that_is_in_use_unreachable_or_a_services_is_not_handed_out_but_a_monitors_is() {
    let mut lab = Lab::new("[[access]]\ncgroups = 'system.slice/a.service'\ngpus = '0'");
    let mut monitor = fixtures::process(BOB, &[0, 1, 2, 3]);
    monitor.name = "nvtop".to_owned();
    lab.processes = vec![monitor, fixtures::process(0, &[1])];
    let survey = Survey {
        unreachable: vec![lab.world.inventory.id(GpuUnit::whole(Index(2)))],
        ..Survey::default()
    };
    for count in [2, 1] {
        let newcomer = Newcomer {
            waiter: wish(ALICE, Kind::Run, count, None),
            may_wait: true,
            is_for_slurm: false,
        };
        lab.play(Round {
            newcomer: Some(newcomer),
            survey: Some(survey.clone()),
            ..Round::default()
        })
        .unwrap();
    }
    assert_eq!([lab.gpus(1), lab.gpus(2)], [vec![], vec![3]]);
    assert_refused(lab.borrow(BOB, 4, HOUR), &["this host has 3 GPUs"]);
}

#[test]
fn a_request_must_fit_one_rule_whole() {
    let mut lab = Lab::new(
        "gpus = '0'\nmax_duration = '8h'\n[[borrow]]\ngroups = 'lab'\ngpus = '1-3'\nmax_duration = '1h'",
    );
    assert_refused(lab.borrow(ALICE, 2, HOUR), &["1 GPU that you can borrow"]);
    assert_refused(lab.borrow(BOB, 2, 2 * HOUR), &["max_duration is 1h"]);
    let tickets =
        [(2, HOUR), (1, 2 * HOUR)].map(|(count, length)| lab.borrow(BOB, count, length).unwrap());
    assert_eq!(
        tickets.map(|ticket| lab.gpus(ticket)),
        [vec![1, 2], vec![0]]
    );
    lab.world.config.borrow.clear();
    assert_refused(lab.borrow(BOB, 1, HOUR), &["not turned on"]);
}

#[test]
fn a_waiter_whose_hold_was_stored_before_a_crash_is_not_served_twice() {
    let mut lab = Lab::new("");
    let first = lab.start(ALICE, 4);
    lab.start(BOB, 1);
    let list = lab.world.waiting.clone();
    lab.finish(first);
    lab.world.waiting = WaitingList {
        last_ticket: 0,
        ..list
    };
    assert_eq!(lab.start(CAROL, 1), 3);
    assert_eq!(
        (lab.world.jobs.len(), lab.world.waiting.waiters.len()),
        (2, 0)
    );
}

#[test]
fn a_mixed_host_lends_its_own_free_gpus_first_and_a_grant_is_tied_only_to_ones_own_job() {
    let mut lab = Lab::new("");
    lab.world.resolved.trees = fixtures::world("").resolved.trees;
    let slurms = [0, 1, 2].map(|index| lab.world.inventory.id(GpuUnit::whole(Index(index))));
    lab.world.resolved.trees.get_mut("slurm").unwrap().gpus = Some(slurms.to_vec());
    let tickets = [ALICE, BOB].map(|uid| lab.borrow(uid, 1, HOUR).unwrap());
    assert_eq!(tickets.map(|ticket| lab.gpus(ticket)), [vec![3], vec![]]);
    assert_eq!(lab.world.waiting.waiters, []);

    fixtures::start(&mut lab.world, "7", BOB, "1,2");
    let tie =
        |uid, count| Command::BorrowFromJob(wish(uid, Kind::Borrow, count, None), "7".to_owned());
    assert_refused(lab.run(tie(ALICE, 1)), &["not one of yours"]);
    assert_refused(lab.run(tie(BOB, 3)), &["has 2 GPUs here"]);
    lab.run(tie(BOB, 1)).unwrap();
    assert_eq!(lab.gpus(lab.world.waiting.last_ticket), [1]);
    assert_refused(lab.run(tie(BOB, 1)), &["tied to that job already"]);
    assert_refused(lab.extend(BOB, 2, MINUTE), &["cannot be extended"]);
    lab.processes = vec![fixtures::process(BOB, &[1])];
    lab.run(Command::EndJob(JobKey::new("slurm", "7"))).unwrap();
    lab.settle();
    assert_eq!(lab.signals(), [Signal::Term]);
}

#[test]
fn nobody_keeps_more_gpus_from_others_by_waiting_than_max_gpus() {
    let mut lab = Lab::new("max_gpus = 2");
    lab.start(BOB, 1);
    for other in 1..4 {
        let gpus = [0, other].map(|gpu| lab.world.inventory.id(GpuUnit::whole(Index(gpu))));
        let waiter = Waiter {
            gpus: gpus.into(),
            ..wish(ALICE, Kind::Run, 2, Some(HOUR))
        };
        lab.ask(waiter, true).unwrap();
    }
    let carols = lab.start(CAROL, 2);
    assert_eq!(lab.gpus(carols), [2, 3]);
    assert_refused(
        lab.borrow(ALICE, 1, HOUR),
        &["waiting for 2 GPUs already", "max_gpus is 2"],
    );
}

#[test]
fn borrows_cannot_queue_up_behind_each_other() {
    let mut lab = Lab::new("");
    lab.borrow(ALICE, 3, HOUR).unwrap();
    lab.start(BOB, 1);
    assert_refused(lab.borrow(ALICE, 2, HOUR), &["which you hold"]);
    lab.borrow(ALICE, 1, HOUR).unwrap();
    assert_refused(lab.borrow(ALICE, 1, HOUR), &["waiting to borrow already"]);
    lab.borrow(CAROL, 1, HOUR).unwrap();
    assert_eq!(lab.world.waiting.waiters.len(), 2);
}

#[test]
fn an_estimate_counts_those_ahead_who_are_at_their_limit() {
    let mut lab = Lab::new("max_gpus = 2");
    lab.borrow(BOB, 2, 9 * HOUR).unwrap();
    let batch = [(); 3].map(|()| lab.start(ALICE, 2));
    let carols = lab.start(CAROL, 1);
    assert_eq!(estimate::starts(&lab.world)[2], Estimate::Within(3 * HOUR));
    for run in batch {
        assert_eq!(lab.gpus(carols), [0; 0]);
        lab.wait(HOUR);
        lab.finish(run);
    }
    assert_eq!(lab.gpus(carols), [2]);
}

#[test]
fn a_run_waits_for_its_users_bookings_rather_than_start_with_scraps() {
    let mut lab = Lab::new("max_duration = '8h'\nhours_per_week = 9");
    let [first, second] = [(); 2].map(|()| lab.ask(wish(ALICE, Kind::Run, 1, None), true).unwrap());
    assert_eq!((lab.gpus(first), lab.gpus(second)), (vec![0], vec![]));
    lab.wait(10 * MINUTE);
    lab.finish(first);
    let run = Hold::all(&lab.world).next().unwrap();
    assert_eq!(
        (run.ticket(), run.end().left(&lab.world.now)),
        (second, 8 * HOUR)
    );
}

#[test]
fn a_drained_gpu_is_lent_to_nobody_and_a_waiter_for_it_holds_nobody_up() {
    let mut lab = Lab::new("");
    let gpus = || crate::policy::select::GpuList::parse("0").unwrap();
    let first = lab.start(ALICE, 1);
    let large = lab.start(BOB, 4);
    let (by, reason) = (account(0), String::new());
    lab.run(Command::Drain {
        gpus: gpus(),
        by: by.clone(),
        reason,
    })
    .unwrap();
    lab.finish(first);
    let small = lab.start(CAROL, 1);
    assert_eq!((lab.gpus(large), lab.gpus(small)), (vec![], vec![1]));
    lab.run(Command::Undrain { gpus: gpus(), by }).unwrap();
    lab.finish(small);
    assert_eq!(lab.gpus(large), [0, 1, 2, 3]);
}

#[test]
fn a_rule_that_offers_another_schedulers_gpus_is_refused() {
    let mut world = fixtures::world("[[borrow]]\ngpus = '0-1'");
    let mut tree = world.resolved.trees.remove("slurm").unwrap();
    tree.gpus = Some(vec![world.inventory.id(GpuUnit::whole(Index(1)))]);
    world.resolved.trees.insert("htcondor".to_owned(), tree);
    assert_refused(pool::check(&world), &["line 1", "offers GPU 1"]);
}

/// Takes a sample of GPU 0 each minute, and returns what was done at which minute.
fn watch(
    lab: &mut Lab,
    activity: &mut Activity,
    minutes: u64,
    sample: impl Fn(u64) -> Option<Sample>,
) -> Vec<(u64, Inactivity, IdleAction)> {
    let mut done = Vec::new();
    for minute in 0..minutes {
        lab.wait(MINUTE);
        let samples = sample(minute)
            .map(|sample| (GpuUnit::whole(Index(0)), sample))
            .into_iter()
            .collect();
        let idle = activity.update(&samples, lab.world.now.since_boot, &lab.world);
        lab.events.clear();
        lab.play(Round {
            idle,
            ..Round::default()
        })
        .unwrap();
        for event in &lab.events {
            if let What::Idle { state, action, .. } = event {
                done.push((minute, *state, *action));
            }
        }
    }
    done
}

const IDLE: &str =
    "gpus = '0'\n[idle]\nrelease_unused_after = '10m'\nwarn_after = '20m'\nend_after = '30m'";
const QUIET: Sample = Sample {
    load_percent: 0,
    memory_used: 1,
    has_program: true,
};

#[test]
fn an_unused_gpu_is_released_after_a_warning() {
    let mut lab = Lab::new(IDLE);
    lab.borrow(ALICE, 1, 9 * HOUR).unwrap();
    let unused = |_| {
        Some(Sample {
            has_program: false,
            ..QUIET
        })
    };
    assert_eq!(
        watch(&mut lab, &mut Activity::default(), 15, unused),
        [
            (5, Inactivity::Unused, IdleAction::Warned),
            (10, Inactivity::Unused, IdleAction::Ended)
        ]
    );
    assert_eq!(lab.world.grants, []);
}

#[test]
fn idle_work_is_ended_only_while_someone_else_waits() {
    for kind in [Kind::Borrow, Kind::Run] {
        let mut lab = Lab::new(IDLE);
        let mut activity = Activity::default();
        lab.ask(wish(ALICE, kind, 1, Some(9 * HOUR)), false)
            .unwrap();
        lab.start(ALICE, 1);
        assert_eq!(
            watch(&mut lab, &mut activity, 60, |_| Some(QUIET)),
            [(20, Inactivity::Idle, IdleAction::Warned)]
        );
        assert_eq!(
            activity
                .idle_times(&lab.world)
                .into_values()
                .collect::<Vec<_>>(),
            [59 * MINUTE]
        );
        lab.start(BOB, 1);
        assert_eq!(
            watch(&mut lab, &mut activity, 3, |_| Some(QUIET)),
            [(0, Inactivity::Idle, IdleAction::Ended)]
        );
    }
}

#[test]
fn a_burst_of_load_a_growing_model_and_a_failed_reading_each_start_the_count_again() {
    let breaks = [
        Some(Sample {
            load_percent: 1,
            ..QUIET
        }),
        Some(Sample {
            memory_used: 2,
            ..QUIET
        }),
        None,
    ];
    for sample in breaks {
        let mut lab = Lab::new(IDLE);
        lab.borrow(ALICE, 1, 9 * HOUR).unwrap();
        lab.start(BOB, 1);
        let samples = |minute| {
            if minute % 19 == 0 {
                sample
            } else {
                Some(QUIET)
            }
        };
        assert_eq!(watch(&mut lab, &mut Activity::default(), 100, samples), []);
    }
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn no_history_shares_a_gpu_passes_a_limit_or_leaves_anyone_waiting(
        steps in prop::collection::vec((0..6, 0..3u32, 1..4usize, 1..200u32), 40)
    ) {
        let mut lab = Lab::new("max_gpus = 3\nmax_duration = '3h'\nhours_per_week = 12");
        for (step, user, count, minutes) in steps {
            let (uid, length) = (ALICE + user, minutes * MINUTE);
            let user = Account { uid, name: uid.to_string() };
            let own = lab.world.grants.iter().find(|grant| grant.user.uid == uid).map_or(0, |grant| grant.id);
            let _ = match step {
                0 => lab.ask(Waiter { user, ..wish(uid, Kind::Borrow, count, Some(length)) }, true).map(drop),
                1 => lab.ask(Waiter { user, ..wish(uid, Kind::Run, count, None) }, true).map(drop),
                2 => lab.extend(uid, own, length),
                3 => lab.release(uid, own),
                _ => pass(&mut lab, length),
            };
            let mut holders = BTreeMap::new();
            for hold in Hold::all(&lab.world) {
                prop_assert!(hold.end().left(&lab.world.now) <= 3 * HOUR);
                prop_assert!(lab.world.hours.used_by(hold.user(), &lab.world.now) <= 12 * HOUR);
                for unit in hold.units(&lab.world) {
                    prop_assert_eq!(holders.insert(unit, hold.user().uid), None);
                }
            }
            prop_assert!(holders.values().filter(|&&holder| holder == uid).count() <= 3);
        }
        for _ in 0..lab.world.waiting.waiters.len() {
            pass(&mut lab, 3 * HOUR).unwrap();
        }
        prop_assert_eq!(lab.world.waiting.waiters, []);
    }
}

/// Lets time pass, and ends the runs whose time is up, as systemd would.
fn pass(lab: &mut Lab, time: Duration) -> Result<()> {
    lab.wait(time);
    let over = Hold::all(&lab.world).filter(|hold| hold.end().has_passed(&lab.world.now));
    lab.play(Round {
        finished_runs: over.map(Hold::ticket).collect(),
        ..Round::default()
    })
}
