//! What is charged against `hours_per_week`.

use super::*;
use crate::policy::cleanup::Step;
use crate::policy::config::OnExpiry;
use crate::policy::processes::Context;

fn used_by_alice(lab: &Lab) -> Duration {
    lab.world.hours.used_by(&account(ALICE), &lab.world.now)
}

#[test]
fn an_ended_grant_costs_nothing_while_it_waits_for_its_cleanup() {
    for on_expiry in [OnExpiry::Report, OnExpiry::Terminate] {
        let mut lab = Lab::new("hours_per_week = 10");
        lab.world.config.on_expiry = on_expiry;
        lab.borrow(ALICE, 4, HOUR).unwrap();
        lab.world.now.since_boot += HOUR;
        lab.run(Command::Expire).unwrap();
        assert_eq!(leftovers::all(&lab.world).len(), 1);
        lab.wait(5 * HOUR);
        assert_eq!(used_by_alice(&lab), 4 * HOUR);
    }
}

#[test]
fn a_gpu_that_is_kept_open_after_its_grant_costs_hours_until_it_is_closed() {
    let mut lab = Lab::new("hours_per_week = 10");
    let ticket = lab.borrow(ALICE, 4, HOUR).unwrap();
    assert_eq!(lab.gpus(ticket), [0, 1, 2, 3]);
    lab.processes = vec![fixtures::process(ALICE, &[1])];
    lab.wait(HOUR);
    lab.wait(2 * HOUR);
    lab.processes.clear();
    lab.settle();
    lab.wait(HOUR);
    assert_eq!(used_by_alice(&lab), 6 * HOUR);
}

#[test]
fn a_program_that_is_found_late_costs_hours_from_the_expiry_of_its_grant() {
    for on_expiry in [OnExpiry::Report, OnExpiry::Terminate] {
        let mut lab = Lab::new("hours_per_week = 10");
        lab.world.config.on_expiry = on_expiry;
        lab.borrow(ALICE, 4, HOUR).unwrap();
        lab.processes = vec![fixtures::process(ALICE, &[1])];
        lab.world.now.since_boot += HOUR;
        lab.run(Command::Expire).unwrap();
        lab.wait(5 * HOUR);
        assert_eq!(used_by_alice(&lab), 4 * HOUR + 5 * HOUR, "{on_expiry:?}");
    }
}

#[test]
fn a_program_that_will_not_die_costs_only_the_gpu_that_it_has_open() {
    let mut lab = Lab::new("hours_per_week = 10");
    lab.world.config.on_expiry = OnExpiry::Terminate;
    lab.borrow(ALICE, 4, HOUR).unwrap();
    lab.processes = vec![fixtures::process(ALICE, &[1])];
    for _ in 0..3 {
        lab.wait(HOUR);
    }
    assert_eq!(lab.signals(), [Signal::Term, Signal::Kill]);
    assert_eq!(used_by_alice(&lab), 4 * HOUR + 2 * HOUR);
}

#[test]
fn a_program_costs_hours_without_a_gap_when_someone_else_needs_its_gpu() {
    let mut lab = Lab::new("hours_per_week = 10");
    lab.borrow(ALICE, 1, HOUR).unwrap();
    lab.processes = vec![fixtures::process(ALICE, &[0])];
    lab.wait(HOUR);
    lab.wait(HOUR);
    lab.borrow(BOB, 4, HOUR).unwrap();
    assert_eq!(lab.world.cleanups[0].step, Step::Terminate);
    lab.wait(HOUR);
    assert_eq!(used_by_alice(&lab), 3 * HOUR);
}

/// It also has GPU 0 open.
fn working_on_gpu_1() -> SeenProcess {
    let mut process = fixtures::process(ALICE, &[0, 1]);
    let contexts = [Context::Absent, Context::Compute];
    process.contexts = process.devices.iter().copied().zip(contexts).collect();
    process
}

/// Alice holds GPU 1, and her program there also has GPU 0 open, which she has given back.
fn with_spared_program() -> Lab {
    let mut lab = Lab::new("hours_per_week = 100");
    for _ in 0..2 {
        lab.borrow(ALICE, 1, 10 * HOUR).unwrap();
    }
    lab.processes = vec![working_on_gpu_1()];
    lab.release(ALICE, 1).unwrap();
    lab
}

#[test]
fn a_gpu_that_a_user_both_holds_and_has_left_open_is_charged_once() {
    let mut lab = with_spared_program();
    let run = lab.start(ALICE, 1);
    assert_eq!(lab.gpus(run), [0]);
    lab.wait(HOUR / 2);
    assert_eq!(used_by_alice(&lab), HOUR);
    // The run's time is up halfway through this, and the program's goes on.
    lab.wait(HOUR);
    assert_eq!(used_by_alice(&lab), 3 * HOUR);
}

#[test]
fn runs_beside_a_program_that_was_left_add_neither_hours_nor_records() {
    let mut lab = with_spared_program();
    for _ in 0..20 {
        let run = lab.start(ALICE, 1);
        assert_eq!(lab.gpus(run), [0]);
        lab.finish(run);
    }
    lab.wait(HOUR);
    assert_eq!(
        (used_by_alice(&lab), lab.world.cleanups.len()),
        (2 * HOUR, 1)
    );
}

#[test]
fn a_gpu_that_is_borrowed_again_and_given_back_is_charged_once() {
    let mut lab = Lab::new("hours_per_week = 100");
    lab.borrow(ALICE, 1, HOUR).unwrap();
    lab.processes = vec![fixtures::process(ALICE, &[0])];
    lab.wait(HOUR);
    // Her program is not looked at again until the second grant has ended too.
    lab.borrow(ALICE, 1, HOUR).unwrap();
    lab.world.now.since_boot += HOUR;
    lab.run(Command::Expire).unwrap();
    lab.wait(HOUR);
    assert_eq!(used_by_alice(&lab), 3 * HOUR);
    lab.wait(HOUR);
    assert_eq!(
        (used_by_alice(&lab), lab.world.cleanups.len()),
        (4 * HOUR, 1)
    );
}

#[test]
fn hours_that_were_charged_by_a_clock_far_ahead_block_nobody_once_it_is_put_right() {
    let mut lab = Lab::new("hours_per_week = 1");
    let year = 365 * 24 * HOUR;
    lab.world.now.utc += year;
    lab.borrow(ALICE, 1, HOUR).unwrap();
    lab.wait(HOUR);
    assert_refused(lab.borrow(ALICE, 1, HOUR), &["you have used 1h"]);
    lab.world.now.utc -= year;
    lab.borrow(ALICE, 1, HOUR).unwrap();
}

#[test]
fn a_run_on_one_gpu_of_an_ended_grant_does_not_end_the_watch_on_its_others() {
    let mut lab = Lab::new("hours_per_week = 100");
    lab.borrow(ALICE, 2, HOUR).unwrap();
    lab.processes = vec![working_on_gpu_1()];
    lab.wait(HOUR);
    fixtures::lend(&mut lab.world, ALICE, "1");
    lab.settle();
    let run = lab.start(ALICE, 1);
    assert_eq!(lab.gpus(run), [0]);
    lab.finish(run);
    lab.world.grants.clear();
    lab.settle();
    lab.wait(HOUR);
    assert_eq!(used_by_alice(&lab), 2 * HOUR + 2 * HOUR);
}

#[test]
fn a_search_does_not_charge_for_a_gpu_that_a_run_has_paid_for_meanwhile() {
    let mut lab = Lab::new("gpus = '0'\nhours_per_week = 100");
    lab.borrow(ALICE, 1, HOUR).unwrap();
    fixtures::lend(&mut lab.world, ALICE, "1");
    lab.processes = vec![working_on_gpu_1()];
    lab.release(ALICE, 1).unwrap();
    lab.start(ALICE, 1);
    // As when someone needs another GPU of the same grant.
    lab.world.cleanups[0].step = Step::Terminate;
    lab.world.cleanups[0].due = Deadline::after(Duration::ZERO, &lab.world.now);
    lab.wait(HOUR / 2);
    assert_eq!(used_by_alice(&lab), HOUR / 2);
}
