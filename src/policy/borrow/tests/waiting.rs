//! The order in which waiters are served.

use super::*;
use crate::policy::borrow::estimate::{self, Estimate};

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
