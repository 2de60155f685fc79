//! Warnings, expiry, and clocks that are wrong.

use std::time::Duration;

use super::machine::Temper;
use super::rig::*;
use crate::policy::deadline::CLOCK_SETTLES;
use crate::policy::expiry::{KEPT_AFTER_BOOT, next_deadline};
use crate::policy::fixtures::{ALICE, BOB, HOUR};

const YEAR: Duration = Duration::from_secs(365 * 86_400);

fn with_a_grant() -> Rig {
    let rig = Rig::new("");
    rig.grant(ALICE, "0").unwrap();
    rig.heard();
    rig
}

fn minutes_left(rig: &Rig) -> u64 {
    let world = rig.gate.world().unwrap();
    world.grants[0].end.seconds_left(&world.now).div_ceil(60)
}

#[test]
fn a_holder_is_warned_once_even_across_a_restart_and_then_the_grant_expires() {
    let mut rig = with_a_grant();
    let sleep_until_due = |rig: &Rig| {
        rig.wait(next_deadline(&rig.gate.world().unwrap()).unwrap());
        rig.upkeep();
    };
    sleep_until_due(&rig);
    assert_eq!(
        (rig.heard(), minutes_left(&rig)),
        (vec!["expires_soon".to_owned()], 10)
    );
    rig.restart();
    rig.upkeep();
    assert_eq!(rig.opens(ALICE), [0]);

    sleep_until_due(&rig);
    assert_eq!(rig.heard(), ["expire"]);
    assert_eq!(rig.opens(ALICE), NONE);
    assert_eq!(next_deadline(&rig.gate.world().unwrap()), None);
}

#[test]
fn a_clock_that_is_ahead_at_boot_destroys_no_grant() {
    let mut rig = with_a_grant();
    rig.reboot();
    let right = rig.fake.state().now.utc;
    rig.fake.state().now.utc += YEAR;
    rig.gate.start().unwrap();
    for _ in 0..3 {
        rig.upkeep();
        rig.wait(CLOCK_SETTLES);
    }
    assert_eq!(rig.opens(ALICE), NONE);

    rig.fake.state().now.utc = right + HOUR / 2;
    rig.upkeep();
    assert_eq!((rig.opens(ALICE), minutes_left(&rig)), (vec![0], 30));
}

#[test]
fn a_clock_that_is_behind_at_boot_lengthens_no_grant_for_good() {
    let mut rig = with_a_grant();
    rig.reboot();
    let right = rig.fake.state().now.utc;
    rig.fake.state().now.utc -= YEAR;
    rig.wait(CLOCK_SETTLES * 2);
    rig.upkeep();
    rig.fake.state().now.utc = right;
    rig.upkeep();
    assert_eq!(minutes_left(&rig), 60);

    rig.fake.state().now.utc -= YEAR;
    rig.upkeep();
    assert_eq!(minutes_left(&rig), 60, "by now a step changes nothing");
    rig.assert_kernel_agrees();
}

#[test]
fn a_grant_that_ran_out_while_the_host_was_down_gives_nothing_and_is_dropped_later() {
    let mut rig = with_a_grant();
    rig.wait(2 * HOUR);
    rig.reboot();
    rig.upkeep();
    assert_eq!(rig.opens(ALICE), NONE);
    assert_eq!(next_deadline(&rig.gate.world().unwrap()), None);
    rig.wait(KEPT_AFTER_BOOT);
    rig.upkeep();
    assert_eq!(rig.gate.world().unwrap().grants, []);
}

#[test]
fn a_grant_that_runs_out_just_after_a_boot_expires_once_the_clock_has_settled() {
    let mut rig = with_a_grant();
    rig.wait(HOUR - CLOCK_SETTLES / 3);
    rig.reboot();
    rig.upkeep();
    assert_eq!(rig.opens(ALICE), [0]);
    rig.hold(ALICE, 0, Temper::Obliging);
    rig.wait(CLOCK_SETTLES);
    rig.upkeep();
    assert_eq!(rig.heard(), ["expires_soon", "expire", "left"]);
}

#[test]
fn a_grant_that_a_wrong_clock_hid_does_not_come_back_on_a_gpu_that_was_granted_again() {
    let mut rig = with_a_grant();
    rig.grant(ALICE, "1").unwrap();
    rig.reboot();
    rig.fake.state().now.utc += YEAR;
    rig.grant(BOB, "0").unwrap();
    rig.fake.state().now.utc -= YEAR;
    rig.upkeep();
    assert_eq!((rig.opens(ALICE), rig.opens(BOB)), (vec![1], vec![0]));
}
