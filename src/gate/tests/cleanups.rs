//! The processes that a grant leaves behind.

use std::time::Duration;

use super::machine::{Fault, Temper};
use super::rig::*;
use crate::gpu::nvml::Reading;
use crate::policy::decision::WhichGrants;
use crate::policy::event::{LoggedProcess, Signal};
use crate::policy::fixtures::{ALICE, BOB, HOUR, account, inventory};
use crate::policy::processes::{Context, Liveness};

const GRACE: Duration = Duration::from_secs(30);

fn pids(processes: &[LoggedProcess]) -> Vec<u32> {
    processes.iter().map(|process| process.id.pid).collect()
}

/// alice's grant has expired, and her process, whose pid is returned, has had SIGTERM.
fn in_grace_period() -> (Rig, u32) {
    let rig = Rig::new("[grants]\non_expiry = 'terminate'");
    rig.grant(ALICE, "0").unwrap();
    let pid = rig.hold(ALICE, 0, Temper::IgnoresTerm);
    rig.wait(HOUR);
    rig.upkeep();
    assert_eq!(rig.fake.state().signals, [(pid, Signal::Term)]);
    (rig, pid)
}

#[test]
fn a_restart_during_the_grace_period_neither_loses_nor_hastens_the_sigkill() {
    let (mut rig, pid) = in_grace_period();
    rig.restart();
    rig.upkeep();
    assert_eq!(rig.fake.state().signals.len(), 1);
    rig.wait(GRACE);
    rig.upkeep();
    assert_eq!(rig.fake.state().signals[1], (pid, Signal::Kill));
    rig.upkeep();
    assert_eq!(rig.gate.world().unwrap().cleanups, []);
}

#[test]
fn a_new_grant_or_a_pause_during_the_grace_period_saves_the_process() {
    let savers: [fn(&Rig); 2] = [
        |rig| assert!(rig.grant(ALICE, "0").is_ok()),
        |rig| rig.gate.pause(account(0), String::new(), None).unwrap(),
    ];
    for save in savers {
        let (rig, _) = in_grace_period();
        save(&rig);
        rig.wait(GRACE);
        rig.upkeep();
        assert_eq!(rig.fake.state().signals.len(), 1);
        assert_eq!(rig.gate.world().unwrap().cleanups, []);
    }
}

#[test]
fn a_revocation_reports_or_ends_only_its_users_processes_on_its_gpus() {
    for reclaim in [false, true] {
        let rig = Rig::new("");
        rig.put("/etc/subuid", "alice:100000:65536\n");
        let id = rig.grant(ALICE, "0").unwrap();
        let hers = [ALICE, 100_001].map(|uid| rig.hold(uid, 0, Temper::Obliging));
        for (uid, gpu) in [(ALICE, 1), (BOB, 0), (0, 0)] {
            rig.hold(uid, gpu, Temper::Obliging);
        }
        let report = rig.revoke(id, reclaim).unwrap();
        let (expected, other) = if reclaim {
            (report.ended, report.left)
        } else {
            (report.left, report.ended)
        };
        assert_eq!((pids(&expected), other), (hers.to_vec(), vec![]));
        assert_eq!(rig.fake.state().signals.len(), if reclaim { 2 } else { 0 });
    }
}

#[test]
fn all_of_a_users_grants_end_before_the_first_grace_period() {
    let rig = Rig::new("");
    for gpu in [0, 1] {
        rig.grant(ALICE, &gpu.to_string()).unwrap();
        rig.hold(ALICE, gpu, Temper::IgnoresTerm);
    }
    rig.heard();
    let began = rig.fake.state().now.since_boot;
    let hers = WhichGrants::Of {
        name: "alice".to_owned(),
        uid: Some(ALICE),
    };
    let report = rig
        .gate
        .revoke(hers, account(0), String::new(), true)
        .unwrap();
    assert_eq!(
        rig.heard(),
        ["revoke", "revoke", "kill", "kill", "kill", "kill"]
    );
    assert_eq!(report.ended.len(), 2);
    assert!(rig.fake.state().now.since_boot - began < GRACE * 2);
}

#[test]
fn a_process_that_cannot_die_is_not_counted_as_ended_and_stays_on_record_until_it_goes() {
    let rig = Rig::new("");
    let obliging = rig.hold(BOB, 0, Temper::Obliging);
    let stuck = rig.hold(BOB, 1, Temper::StuckInExit);
    let report = rig.gate.reclaim(account(0)).unwrap();
    assert_eq!(
        (pids(&report.ended), pids(&report.survivors)),
        (vec![obliging], vec![stuck])
    );
    rig.upkeep();
    assert_eq!(
        pids(rig.gate.world().unwrap().cleanups[0].targets()),
        [stuck]
    );
    rig.fake.state().processes[1].2 = Liveness::Gone;
    rig.upkeep();
    assert_eq!(rig.gate.world().unwrap().cleanups, []);
}

#[test]
fn grants_that_end_together_share_one_search_of_the_processes() {
    let rig = Rig::new("");
    for _ in 0..20 {
        rig.grant(ALICE, "0").unwrap();
    }
    rig.wait(HOUR);
    rig.set_fault(Fault::None);
    rig.upkeep();
    assert_eq!(rig.gate.world().unwrap().cleanups, []);
    assert_eq!(rig.accesses_to("the processes"), 1);
}

#[test]
fn a_child_that_inherits_the_gpu_during_the_grace_period_is_killed_at_its_end() {
    for parent_exits in [false, true] {
        let (rig, _) = in_grace_period();
        let child = rig.hold(ALICE, 0, Temper::IgnoresTerm);
        let strangers =
            [(BOB, 0), (ALICE, 1)].map(|(uid, gpu)| rig.hold(uid, gpu, Temper::Obliging));
        if parent_exits {
            rig.fake.state().processes[0].2 = Liveness::Gone;
        }
        rig.upkeep();
        assert_eq!(rig.fake.state().signals.len(), 1);
        rig.wait(GRACE);
        rig.upkeep();
        let signals = rig.fake.state().signals.clone();
        assert!(signals.contains(&(child, Signal::Kill)), "{signals:?}");
        assert!(signals.iter().all(|(pid, _)| !strangers.contains(pid)));
    }
}

#[test]
fn a_sigterm_that_is_on_record_is_sent_though_the_kernel_refuses_a_write() {
    let rig = Rig::new("[grants]\non_expiry = 'terminate'");
    rig.grant(ALICE, "0").unwrap();
    let pid = rig.hold(ALICE, 0, Temper::IgnoresTerm);
    rig.wait(HOUR);
    let world = rig.gate.upkeep().unwrap();
    rig.set_fault(Fault::KernelRefusesWrites);
    let _ = rig.gate.advance_due_cleanups(world);
    assert_eq!(rig.fake.state().signals, [(pid, Signal::Term)]);
}

#[test]
fn when_one_of_two_grants_ends_only_the_work_on_its_gpu_is_ended() {
    for has_nvml in [true, false] {
        let rig = Rig::new("");
        let ending = rig.grant(ALICE, "0").unwrap();
        rig.grant(ALICE, "1").unwrap();
        let pids_by_gpu = [(); 2].map(|()| rig.hold_all(ALICE, &[0, 1], Temper::Obliging));
        let gpus = inventory().gpus;
        let readings = gpus.iter().zip(pids_by_gpu).map(|(gpu, pid)| Reading {
            gpu: gpu.name(),
            contexts: Some([(pid, Context::Compute)].into()),
            ..Reading::default()
        });
        rig.fake.state().readings = has_nvml.then(|| readings.collect());
        let report = rig.revoke(ending, true).unwrap();
        let (ended, left) = (pids(&report.ended), pids(&report.left));
        if has_nvml {
            assert_eq!((ended, left), (vec![pids_by_gpu[0]], vec![]));
        } else {
            assert_eq!((ended, left), (vec![], pids_by_gpu.to_vec()));
        }
    }
}

#[test]
fn a_process_with_no_other_right_is_ended_without_waiting_for_nvml() {
    let rig = Rig::new("");
    let id = rig.grant(ALICE, "0").unwrap();
    rig.hold(ALICE, 0, Temper::Obliging);
    rig.fake.state().nvml_questions = 0;
    assert_eq!(rig.revoke(id, true).unwrap().ended.len(), 1);
    assert_eq!(rig.fake.state().nvml_questions, 0);
}

#[test]
fn a_slow_nvml_puts_off_only_the_clean_up_that_needs_its_answer() {
    let rig = Rig::new("[grants]\non_expiry = 'terminate'");
    rig.grant(ALICE, "0").unwrap();
    rig.grant(BOB, "2").unwrap();
    let hers = rig.hold_all(ALICE, &[0, 1], Temper::Obliging);
    let his = rig.hold(BOB, 2, Temper::Obliging);
    rig.wait(HOUR / 2);
    rig.grant(ALICE, "1").unwrap();
    rig.wait(HOUR / 2);
    rig.fake.state().is_nvml_late = true;
    rig.upkeep();
    assert_eq!(rig.fake.state().signals, [(his, Signal::Term)]);

    rig.fake.state().is_nvml_late = false;
    rig.fake.state().readings = Some(vec![Reading {
        gpu: inventory().gpus[0].name(),
        contexts: Some([(hers, Context::Compute)].into()),
        ..Reading::default()
    }]);
    rig.upkeep();
    assert_eq!(rig.fake.state().signals[1..], [(hers, Signal::Term)]);
}
