//! Pauses that end by themselves, and boots from an image.

use std::time::Duration;

use super::rig::*;
use crate::policy::fixtures::{ALICE, HOUR, account};
use crate::store::{CONFIG, STATE};

fn pause(rig: &Rig, length: Option<Duration>) {
    rig.gate.pause(account(0), String::new(), length).unwrap();
}

/// What a timer does, and whether the gate is then still open.
fn is_open_after(rig: &Rig, time: Duration) -> bool {
    rig.wait(time);
    rig.gate.resume_if_due(account(0)).unwrap();
    !rig.opens(ALICE).is_empty()
}

#[test]
fn a_pause_for_a_time_ends_then_and_not_before() {
    let rig = Rig::new("");
    pause(&rig, Some(HOUR));
    assert!(is_open_after(&rig, HOUR - Duration::from_secs(1)));
    assert!(!is_open_after(&rig, Duration::from_secs(1)));
    assert_eq!(rig.gate.pause_end(), Ok(None));
}

#[test]
fn the_timer_of_an_earlier_pause_does_not_end_a_later_one() {
    for later in [None, Some(HOUR * 3)] {
        let rig = Rig::new("");
        pause(&rig, Some(HOUR));
        pause(&rig, later);
        assert!(is_open_after(&rig, HOUR * 2), "{later:?}");
    }
}

#[test]
fn a_boot_with_nothing_stored_shuts_the_gate_only_if_the_image_is_set_up() {
    let config = "[[access]]\ncgroups = 'system.slice/llm.service'\ngpus = 1";
    for is_set_up in [false, true] {
        let mut rig = Rig::new(config);
        if is_set_up {
            rig.gate.store.enable_in_image().unwrap();
        }
        std::fs::remove_dir_all(rig.path(STATE)).unwrap();
        rig.reboot();
        assert_eq!(rig.gate.start() == Ok(None), is_set_up);
        assert_eq!(rig.opens(ALICE).is_empty(), is_set_up);
        if is_set_up {
            // An edit is not in force until a reload, as on any other host.
            rig.put(CONFIG, "");
            rig.upkeep();
            assert_eq!(rig.opens_in(ALICE, "system.slice/llm.service"), [1]);
        }
    }
}
