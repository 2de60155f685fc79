//! The limits of a `[[borrow]]` rule.

use super::*;
use crate::policy::config::OnExpiry;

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
fn a_program_that_will_not_die_counts_only_the_gpu_that_it_has_open() {
    let mut lab = Lab::new("max_gpus = 2");
    lab.world.config.on_expiry = OnExpiry::Terminate;
    lab.borrow(ALICE, 2, HOUR).unwrap();
    lab.processes = vec![fixtures::process(ALICE, &[1])];
    for _ in 0..2 {
        lab.wait(HOUR);
    }
    assert_eq!(lab.signals(), [Signal::Term, Signal::Kill]);
    assert_refused(
        lab.borrow(ALICE, 2, HOUR),
        &["you have 1 GPU already", "you still have GPU 1 open"],
    );
    let ticket = lab.borrow(ALICE, 1, HOUR).unwrap();
    assert_eq!(lab.gpus(ticket), [2]);
}
