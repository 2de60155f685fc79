//! What a job's start and end read, change and announce.

use std::time::Duration;

use super::machine::{Fault, Temper};
use super::rig::*;
use crate::policy::decision::Command;
use crate::policy::fixtures::{ALICE, BOB};
use crate::policy::processes::Liveness;
use crate::policy::records::Job;

#[test]
fn a_job_that_concerns_nobody_else_reads_no_other_job_and_no_map() {
    let rig = Rig::new("");
    rig.grant(ALICE, "0").unwrap();
    rig.start_job("1", BOB, "1").unwrap();
    rig.set_fault(Fault::None);
    rig.start_job("2", BOB, "2").unwrap();
    assert_eq!(rig.opens_in(BOB, &job_cgroup("2")), [2]);
    assert!(rig.end_job("2"));
    let times = |end| rig.accesses_to(end);
    assert_eq!(
        [times("slurm.1.json"), times("subuid"), times("maps")],
        [0, 0, 2]
    );
    rig.assert_kernel_agrees();
}

#[test]
fn a_job_on_a_granted_gpu_suspends_the_grant_and_its_holder_hears_of_both_ends() {
    let rig = Rig::new("");
    rig.grant(ALICE, "0-1").unwrap();
    rig.start_job("1", BOB, "1").unwrap();
    assert_eq!(rig.opens(ALICE), [0]);
    rig.end_job("1");
    assert_eq!(rig.opens(ALICE), [0, 1]);
    assert_eq!(
        rig.heard(),
        ["grant", "job_start", "suspend", "job_end", "unsuspend"]
    );
}

#[test]
fn a_job_ends_with_the_process_that_it_names() {
    let rig = Rig::new("");
    rig.grant(ALICE, "1").unwrap();
    rig.hold(0, 0, Temper::Obliging);
    let ends_with = Some(rig.fake.state().processes[0].0.id);
    let job = Job {
        ends_with,
        ..rig.start_job("1", BOB, "1").unwrap()
    };
    rig.gate.start_job(&|_| Ok(job.clone())).unwrap();
    rig.heard();
    rig.fake.state().processes[0].2 = Liveness::Gone;
    rig.upkeep();
    assert_eq!(rig.heard(), ["job_end", "unsuspend"]);
    assert_eq!(
        (rig.gate.store.jobs().unwrap(), rig.opens(ALICE)),
        (vec![], vec![1])
    );
}

#[test]
fn gpus_found_before_the_lock_never_replace_those_of_a_later_transaction() {
    let rig = Rig::new("");
    rig.grant(ALICE, "0").unwrap();
    let stale = rig.gate.gpus_for(&Command::Sync);
    rig.fake.state().inventory.gpus[0].device.minor = 7;
    rig.gate.transact(Command::Sync).unwrap();
    rig.gate
        .begin(stale, Duration::ZERO)
        .unwrap()
        .commit(Command::Sync)
        .unwrap();
    assert_eq!(rig.opens(ALICE), [0]);
}

#[test]
fn the_driver_is_never_asked_under_the_lock() {
    let rig = Rig::new("");
    let gpus = rig.gate.gpus_for(&Command::Sync);
    let mut transaction = rig.gate.begin(gpus, Duration::ZERO).unwrap();
    rig.set_fault(Fault::None);
    transaction.commit(Command::Sync).unwrap();
    let accesses = &rig.fake.state().accesses;
    assert!(
        accesses
            .iter()
            .all(|(_, name)| name != "the driver" && name != "NSS")
    );
}

#[test]
fn the_log_is_told_of_jobs_that_a_reboot_ended() {
    let mut rig = Rig::new("");
    rig.start_job("1", BOB, "1").unwrap();
    rig.upkeep();
    rig.reboot();
    rig.upkeep();
    rig.assert_log_agrees();
    let logged = rig.logged();
    assert!(logged.len() == 2 && logged[1].is_late, "{logged:?}");
}

#[test]
fn a_job_that_starts_without_the_lock_warns_the_holder_and_asks_for_an_upkeep() {
    let rig = Rig::new("");
    rig.grant(ALICE, "0").unwrap();
    let stuck = rig.gate.store.lock(Duration::ZERO).unwrap();
    rig.start_job("1", BOB, "0").unwrap();
    drop(stuck);
    assert_eq!(rig.heard(), ["grant", "job_start", "suspend"]);
    assert_eq!(rig.gate.store.needs_upkeep(), Ok(true));
    rig.upkeep();
    assert_eq!(rig.opens(ALICE), NONE);
    assert_eq!(rig.gate.store.needs_upkeep(), Ok(false));
}
