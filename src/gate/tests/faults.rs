//! Every kind of change, with each of its reads or writes spoilt in turn.

use std::time::Duration;

use super::machine::{Fault, Temper};
use super::rig::*;
use crate::error::Result;
use crate::filter::Attached;
use crate::policy::decision::Command;
use crate::policy::fixtures::{ALICE, BOB, HOUR, account};
use crate::policy::lending::Extension;
use crate::policy::processes::Liveness;
use crate::policy::rules::Rules;
use crate::store::{Access, CONFIG};

const SYSTEM_USER: u32 = 999;
const RULES: &str =
    "allow_system_users = false\n[[access]]\ncgroups = 'system.slice/docker-*'\ngpus = 'none'\n";

type Change = fn(&Rig) -> Result<()>;

const CHANGES: [(&str, Change); 12] = [
    ("sync", |rig| rig.gate.transact(Command::Sync).map(drop)),
    ("grant", |rig| rig.grant(BOB, "1").map(drop)),
    ("extend", |rig| {
        rig.gate
            .extend(1, Extension::By(HOUR), account(0))
            .map(drop)
    }),
    ("revoke", |rig| rig.revoke(1, true).map(drop)),
    ("revoke reserved", |rig| rig.revoke(2, false).map(drop)),
    ("start a job", |rig| rig.start_job("8", BOB, "1").map(drop)),
    ("suspend a grant", |rig| {
        rig.start_job("8", BOB, "0").map(drop)
    }),
    ("end a job", |rig| {
        rig.fake.state().queue.jobs.remove("7");
        rig.end_job("7");
        Ok(())
    }),
    ("reload", |rig| {
        rig.put(
            CONFIG,
            &format!("{RULES}[[access]]\nusers = 'bob'\ngpus = '1'"),
        );
        rig.gate.reload().map(drop)
    }),
    ("start", |rig| rig.gate.start().map(drop)),
    ("refresh", |rig| rig.gate.refresh()),
    ("upkeep", |rig| rig.gate.upkeep().map(drop)),
];

/// alice has a grant of GPU 0 with a process on it, and a reserved one of GPU 2. bob's job has GPU
/// 3.
fn busy_host() -> Rig {
    let rig = Rig::new(RULES);
    rig.put("/etc/subuid", "alice:100000:65536\n");
    rig.grant(ALICE, "0").unwrap();
    rig.reserve().unwrap();
    rig.start_job("7", BOB, "3").unwrap();
    rig.hold(ALICE, 0, Temper::IgnoresTerm);
    rig
}

#[derive(Debug, PartialEq)]
struct Verdicts {
    /// The GPUs that each of a range of people can open.
    opened: [Vec<usize>; 7],
    /// The nodes that are gated at all.
    gated: String,
}

fn verdicts(rig: &Rig) -> Verdicts {
    let opened = [
        rig.opens(ALICE),
        rig.opens(100_000),
        rig.opens(BOB),
        rig.opens(SYSTEM_USER),
        rig.opens_in(0, "/system.slice/docker-1.scope"),
        rig.opens_in(BOB, &job_cgroup("7")),
        rig.opens_in(BOB, &job_cgroup("8")),
    ];
    let maps = &rig.fake.state().maps;
    let gated = format!("{:?} {:?}", maps.devices, maps.caps_major);
    Verdicts { opened, gated }
}

/// Nobody opens a GPU that they could open neither before the change nor after a sound one.
fn assert_nothing_is_opened(now: &Verdicts, before: &Verdicts, sound: &Verdicts, context: &str) {
    assert_eq!(now.gated, sound.gated, "{context}");
    for (person, gpus) in now.opened.iter().enumerate() {
        for gpu in gpus {
            let is_theirs = |verdicts: &Verdicts| verdicts.opened[person].contains(gpu);
            assert!(is_theirs(before) || is_theirs(sound), "{context}: {now:?}");
        }
    }
}

/// The ids of the grants and of the jobs, and the config's text.
fn records(rig: &Rig) -> (Vec<u64>, Vec<String>, String) {
    let world = rig.gate.world().unwrap();
    let grants = world.grants.iter().map(|grant| grant.id).collect();
    let jobs = world.jobs.iter().map(|job| job.key.id.clone()).collect();
    (grants, jobs, world.resolved.config)
}

/// Runs `check` once for each access of this kind that the change makes, on a new host each time.
/// It gets the host before the fault, a host that the change went well on, and the access's number.
fn for_each_access(kind: Access, change: Change, mut check: impl FnMut(Rig, &Rig, usize)) {
    let sound = busy_host();
    sound.set_fault(Fault::None);
    change(&sound).unwrap();
    let count = sound
        .fake
        .state()
        .accesses
        .iter()
        .filter(|(access, _)| *access == kind)
        .count();
    for number in 0..count {
        check(busy_host(), &sound, number);
    }
}

fn spoilt_access(rig: &Rig, kind: Access, number: usize) -> String {
    let state = rig.fake.state();
    let mut of_kind = state.accesses.iter().filter(|(access, _)| *access == kind);
    of_kind
        .nth(number)
        .map(|(_, name)| name.clone())
        .unwrap_or_default()
}

#[test]
fn a_failure_of_any_one_read_ungates_nothing_and_deletes_nothing() {
    let mut failures = 0;
    for (name, change) in CHANGES {
        for_each_access(Access::Read, change, |rig, sound, number| {
            let before = (verdicts(&rig), records(&rig));
            rig.set_fault(Fault::Fail(Access::Read, number));
            let outcome = change(&rig);
            let context = format!(
                "{name}, reading {}: {outcome:?}",
                spoilt_access(&rig, Access::Read, number)
            );
            rig.set_fault(Fault::None);
            failures += usize::from(outcome.is_err());
            if outcome.is_err() {
                assert_eq!((verdicts(&rig), records(&rig)), before, "{context}");
            }
            assert_nothing_is_opened(&verdicts(&rig), &before.0, &verdicts(sound), &context);
            // The daemon's timers do what a hook or a lookup had to leave out.
            rig.wait(Duration::from_secs(30));
            rig.upkeep();
            if name == "reload" {
                rig.gate.refresh().unwrap();
            }
            let expected = if outcome.is_ok() {
                (verdicts(sound), records(sound))
            } else {
                before
            };
            assert_eq!((verdicts(&rig), records(&rig)), expected, "{context}");
        });
    }
    assert!(failures > 100, "only {failures} reads mattered");
}

#[test]
fn after_a_crash_between_any_two_writes_the_change_is_whole_or_absent() {
    for (name, change) in CHANGES {
        for_each_access(Access::Write, change, |mut rig, sound, number| {
            let before = (verdicts(&rig), records(&rig));
            rig.set_fault(Fault::CrashAtWrite(number));
            let outcome = change(&rig);
            let context = format!(
                "{name}, writing {}",
                spoilt_access(&rig, Access::Write, number)
            );
            rig.restart();
            for _ in 0..3 {
                rig.wait(Duration::from_secs(30));
                rig.upkeep();
            }
            let after = (verdicts(&rig), records(&rig));
            assert!(
                after == (verdicts(sound), records(sound)) || (after == before && outcome.is_err()),
                "{context}: {after:?}"
            );
            rig.assert_kernel_agrees();
            rig.assert_log_agrees();

            let (grants, ..) = after.1;
            let is_left_running = rig.fake.state().processes[0].2 == Liveness::Running;
            assert_eq!(is_left_running, grants.contains(&1), "{context}");
            assert_eq!(rig.has_placeholder(), grants.contains(&2), "{context}");
            assert_eq!(rig.gate.world().unwrap().cleanups, [], "{context}");
        });
    }
}

#[test]
fn what_would_give_a_gpu_is_rolled_back_if_the_kernel_refuses_it() {
    for (name, change) in CHANGES {
        if ![
            "grant",
            "extend",
            "start a job",
            "suspend a grant",
            "reload",
        ]
        .contains(&name)
        {
            continue;
        }
        let rig = busy_host();
        let before = (
            verdicts(&rig),
            records(&rig),
            rig.gate.world().unwrap().grants,
        );
        rig.set_fault(Fault::KernelRefusesWrites);
        assert!(change(&rig).is_err(), "{name}");
        rig.set_fault(Fault::None);
        rig.upkeep();
        assert_eq!(
            (
                verdicts(&rig),
                records(&rig),
                rig.gate.world().unwrap().grants
            ),
            before,
            "{name}"
        );
        rig.assert_log_agrees();
    }
}

#[test]
fn a_revocation_that_the_kernel_refuses_fails_and_is_tried_again() {
    let rig = busy_host();
    rig.set_fault(Fault::KernelRefusesWrites);
    assert!(rig.revoke(1, false).is_err());
    assert_eq!(rig.opens(ALICE), [0, 2]);
    rig.set_fault(Fault::None);
    rig.upkeep();
    assert_eq!(rig.opens(ALICE), [2]);
}

#[test]
fn on_a_full_disk_nothing_is_granted_and_everything_can_be_taken_away() {
    let mut rig = busy_host();
    rig.set_fault(Fault::DiskFull);
    assert!(rig.grant(BOB, "1").is_err());
    assert_eq!(rig.revoke(1, true).unwrap().ended.len(), 1);
    rig.start_job("8", BOB, "1").unwrap();
    rig.upkeep();
    assert_eq!((rig.opens(ALICE), rig.opens(BOB)), (vec![2], vec![]));
    assert_eq!(rig.gate.has_unsaved_records(), Ok(true));

    rig.set_fault(Fault::None);
    rig.upkeep();
    rig.assert_log_agrees();
    rig.reboot();
    rig.gate.start().unwrap();
    assert_eq!(rig.opens(ALICE), NONE);
}

#[test]
fn at_boot_a_failure_of_any_one_read_leaves_the_gate_shut_and_the_grant_stored() {
    let rebooted = || {
        let mut rig = busy_host();
        rig.reboot();
        rig
    };
    let sound = rebooted();
    sound.gate.start().unwrap();
    let reads = sound
        .fake
        .state()
        .accesses
        .iter()
        .filter(|(access, _)| *access == Access::Read)
        .count();
    for number in 0..reads {
        let rig = rebooted();
        rig.set_fault(Fault::Fail(Access::Read, number));
        let _ = rig.gate.start();
        let context = spoilt_access(&rig, Access::Read, number);
        rig.set_fault(Fault::None);
        assert_eq!(
            [rig.opens(BOB), rig.opens(SYSTEM_USER)],
            [NONE; 2],
            "{context}"
        );
        rig.upkeep();
        assert_eq!(rig.opens(ALICE), [0], "{context}");
    }
}

#[test]
fn upkeep_mends_a_kernel_that_has_lost_its_link_and_its_rules() {
    let rig = busy_host();
    let before = verdicts(&rig);
    rig.fake.state().attached = Attached::Nothing;
    rig.fake.state().maps = Rules::default();
    assert_eq!(rig.opens(BOB), ALL);
    rig.upkeep();
    assert_eq!(verdicts(&rig), before);
}

#[test]
fn reading_the_world_writes_nothing_and_a_grant_reads_the_jobs_once() {
    let rig = busy_host();
    rig.set_fault(Fault::None);
    let mut world = rig.gate.world().unwrap();
    rig.gate.all_gpu_processes(&world, None).unwrap();
    let _ = rig.gate.ask_nvml(
        &mut world.inventory,
        &world.config,
        crate::gpu::nvml::Question::FRESH,
    );
    rig.gate
        .preview(&crate::gate::config_file::ConfigFile::from_text(String::new()).unwrap())
        .unwrap();
    assert!(
        rig.fake
            .state()
            .accesses
            .iter()
            .all(|(access, _)| *access == Access::Read)
    );

    rig.set_fault(Fault::None);
    rig.grant(BOB, "1").unwrap();
    let times = |end| rig.accesses_to(end);
    assert_eq!(
        [times("jobs/slurm.7.json"), times("maps")],
        [1, 2],
        "the maps are read and written"
    );
}
