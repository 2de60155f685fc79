//! After each step of a random history, the kernel must allow just what the pure policy allows,
//! and replaying the events must give the holders that the records give.

use std::time::Duration;

use proptest::prelude::*;
use proptest::sample::{select, subsequence};

use super::scratch::Scratch;
use crate::host::{self, cgroups};
use crate::policy::cgroup::Pattern;
use crate::policy::config::{Config, Mode};
use crate::policy::containers::start::{Caller, Start};
use crate::policy::decision::{Command, WhichGrants, decide};
use crate::policy::fixtures::{self, ALICE, BOB, CAPS_MAJOR, HOUR, account, seeded};
use crate::policy::inventory::{Device, GpuId};
use crate::policy::lending::Request;
use crate::policy::records::{Job, JobKey};
use crate::policy::replay::Holders;
use crate::policy::rules::{Effect, Rules};
use crate::policy::system_users::NOBODY;
use crate::policy::verdict::{Opener, Reason};
use crate::policy::world::World;

const UIDS: [u32; 10] = [
    0,
    999,
    ALICE,
    BOB,
    60_578,
    60_706,
    NOBODY,
    100_000,
    165_536,
    3_000_000_000,
];
const FOLLOW_CALLER: &str = "[docker]\nfollow_caller = true";
const CALLERS_PER_STEP: usize = 4;

/// Cgroups below the scratch one that jobs and rules name: neighbours, and the longest that fit.
fn places() -> Vec<String> {
    let long = "n".repeat(126);
    [
        "tree/job_1",
        "tree/job_12",
        "tree",
        "svc-a",
        "svc-ab",
        "1/2/3/4/5/6/7",
        &long,
    ]
    .map(str::to_owned)
    .to_vec()
}

/// What a caller's path adds to one of those: a longer name, or more than the filter reads.
fn suffixes() -> Vec<String> {
    vec![
        String::new(),
        "/step/task".into(),
        "2".into(),
        "n".repeat(129),
        "/d".repeat(80),
        format!("/{}", "l".repeat(250)).repeat(18),
    ]
}

#[derive(Clone, Debug)]
enum Step {
    StartJob {
        place: String,
        uid: u32,
        units: Vec<usize>,
        bound: Option<bool>,
    },
    EndJob(usize),
    Grant {
        uid: u32,
        units: Vec<usize>,
        has_ended: bool,
    },
    Revoke(usize),
    /// It is started from the cgroup `from`.
    StartContainer {
        place: String,
        from: String,
        uid: u32,
    },
    Configure {
        text: String,
        cgroup: String,
        enforced_by_scheduler: bool,
    },
    ReloadDriver {
        minors: Vec<u32>,
        gpus: usize,
        caps_major: u32,
    },
}

fn step() -> impl Strategy<Value = Step> {
    let (uid, units) = (
        || select(UIDS.to_vec()),
        || subsequence((0..6).collect::<Vec<_>>(), 0..4),
    );
    let lines = vec![
        "mode = 'audit'",
        "allow_system_users = false",
        "[logins]\nshare_job_gpus = true",
        "[[access]]\ngroups = 'lab'\ngpus = '1,3'",
    ];
    let config = (
        subsequence(lines, 0..3),
        select(places()),
        select(vec!["", "*"]),
        any::<bool>(),
    );
    let configure =
        config.prop_map(
            |(lines, place, star, enforced_by_scheduler)| Step::Configure {
                text: lines.join("\n"),
                cgroup: place + star,
                enforced_by_scheduler,
            },
        );
    let start_job = (select(places()), uid(), units(), any::<Option<bool>>()).prop_map(
        |(place, uid, units, bound)| Step::StartJob {
            place,
            uid,
            units,
            bound,
        },
    );
    let grant = (uid(), units(), prop::bool::weighted(0.2)).prop_map(|(uid, units, has_ended)| {
        Step::Grant {
            uid,
            units,
            has_ended,
        }
    });
    let start_container = (select(places()), select(places()), uid())
        .prop_map(|(place, from, uid)| Step::StartContainer { place, from, uid });
    let minors = Just(vec![0, 1, 2, 247]).prop_shuffle();
    let reload_driver =
        (minors, 0..=4usize, CAPS_MAJOR..CAPS_MAJOR + 2).prop_map(|(minors, gpus, caps_major)| {
            Step::ReloadDriver {
                minors,
                gpus,
                caps_major,
            }
        });
    prop_oneof![
        3 => start_job,
        1 => (0..3usize).prop_map(Step::EndJob),
        3 => grant,
        3 => start_container,
        1 => (0..3usize).prop_map(Step::Revoke),
        2 => configure,
        1 => reload_driver,
    ]
}

fn ids(units: Vec<usize>) -> Vec<GpuId> {
    let all = fixtures::inventory();
    let units = units.into_iter().filter_map(|n| all.units().nth(n));
    units.map(|unit| all.id_with_slice_uuid(unit)).collect()
}

/// A command that is refused, as for a GPU that has gone, changes nothing.
fn run(command: Command, world: &mut World, log: &mut Holders) {
    if let Ok(decision) = decide(world, command) {
        decision.events.iter().for_each(|event| log.apply(event));
        *world = decision.world;
    }
}

fn take(step: Step, world: &mut World, log: &mut Holders, scratch: &Scratch) {
    let path = |place: &str| format!("{}/{place}", scratch.cgroup);
    match step {
        Step::StartJob {
            place,
            uid,
            units,
            bound,
        } => {
            drop(scratch.enter(&place));
            let own_id = *cgroups::ids(&path(&place)).last().unwrap();
            let job = Job {
                cgroups: vec![Pattern::parse(&path(&place)).unwrap()],
                gpus: ids(units),
                cgroup_id: bound.map(|is_current| if is_current { own_id } else { 1 }),
                ..Job::new(
                    JobKey::new("slurm", &place),
                    "Slurm",
                    account(uid),
                    world.now.since_boot,
                )
            };
            run(Command::StartJob(job), world, log);
        }
        Step::Grant {
            uid,
            units,
            has_ended,
        } => {
            let names = ids(units)
                .into_iter()
                .map(|id| id.slice_uuid.unwrap_or(id.gpu));
            let request = Request {
                length: if has_ended {
                    Duration::from_nanos(1)
                } else {
                    HOUR
                },
                force: true,
                ..fixtures::request(uid, &crate::text::list(names))
            };
            run(Command::Grant(request), world, log);
        }
        Step::StartContainer { place, from, uid } => {
            let cgroup = format!("/{}", path(&from));
            let start = Start {
                id: place.clone(),
                name: place.clone(),
                cgroup: Pattern::parse(&path(&place)).unwrap(),
                wanted: None,
                caller: Caller {
                    opener: Opener {
                        uid,
                        cgroup_ids: cgroups::ids(&cgroup),
                        cgroup,
                    },
                    user: account(uid),
                },
            };
            run(Command::StartContainer(&start), world, log);
        }
        Step::EndJob(n) if n < world.jobs.len() => {
            run(Command::EndJob(world.jobs[n].key.clone()), world, log);
        }
        Step::Revoke(n) if n < world.grants.len() => {
            let revoke = Command::Revoke {
                grants: WhichGrants::Ids([world.grants[n].id].into()),
                by: account(0),
                reason: String::new(),
                reclaim: false,
            };
            run(revoke, world, log);
        }
        Step::EndJob(_) | Step::Revoke(_) => run(Command::Expire, world, log),
        Step::Configure {
            text,
            cgroup,
            enforced_by_scheduler,
        } => {
            let rule = format!(
                "[[access]]\ncgroups = '{}'\ngpus = '0,MIG-a'",
                path(cgroup.trim_start_matches('n'))
            );
            world.config = Config::parse(&format!("{text}\n{rule}\n{FOLLOW_CALLER}")).unwrap();
            world
                .resolved
                .trees
                .get_mut("slurm")
                .unwrap()
                .enforced_by_scheduler = enforced_by_scheduler.then(|| ids(vec![1, 2]));
        }
        Step::ReloadDriver {
            minors,
            gpus,
            caps_major,
        } => {
            world.inventory = fixtures::inventory();
            world.inventory.caps_major = Some(caps_major);
            for (gpu, minor) in world.inventory.gpus.iter_mut().zip(minors) {
                gpu.device.minor = minor;
                gpu.slices
                    .iter_mut()
                    .flat_map(|slice| &mut slice.caps)
                    .for_each(|cap| cap.major = caps_major);
            }
            world.inventory.gpus.drain(..4 - gpus);
        }
    }
}

fn devices() -> Vec<Device> {
    let nvidia = [0, 1, 2, 3, 247, 248, 254, 255].map(|minor| (195, minor));
    let others = [(1, 3), (226, 0), (226, 1), (226, 129), (226, 131)];
    let caps = [CAPS_MAJOR, CAPS_MAJOR + 1]
        .into_iter()
        .flat_map(|major| [2, 3, 147, 148, 157, 4322, 4323].map(|minor| (major, minor)));
    nvidia
        .into_iter()
        .chain(others)
        .chain(caps)
        .map(|(major, minor)| Device { major, minor })
        .collect()
}

#[test]
#[ignore = "needs root: make test-kernel"]
fn the_kernel_allows_just_what_the_policy_allows() {
    let scratch = Scratch::below("", "model").unwrap();
    assert_eq!(
        scratch.may_read("", ALICE, true, &devices()),
        vec![true; devices().len()],
        "without the filter"
    );
    scratch.filter.attach().unwrap();

    let caller = (
        select(places()),
        select(suffixes()),
        select(UIDS.to_vec()),
        any::<bool>(),
    );
    let history = prop::collection::vec(
        (step(), prop::collection::vec(caller, CALLERS_PER_STEP)),
        12,
    );
    let compared = std::cell::Cell::new([0; 2]);
    let as_owner = std::cell::Cell::new([0; 2]);
    let config = ProptestConfig {
        cases: 40,
        max_shrink_iters: 50,
        ..seeded()
    };
    proptest!(config, |(history in history)| {
        let mut world = fixtures::world(FOLLOW_CALLER);
        world.containers.follow(Vec::new());
        let tree = world.resolved.trees.get_mut("slurm").unwrap();
        tree.cgroup = Pattern::parse(&format!("{}/tree", scratch.cgroup)).ok();
        tree.exempt_uid = 999;
        let mut log = Holders::default();
        for (step, callers) in history {
            world.now.since_boot = host::since_boot();
            take(step, &mut world, &mut log, &scratch);
            prop_assert_eq!(log.missing_events(&world), []);
            let mut rules = Rules::of(&world);
            rules.allow_container_hook_in(&format!("{}/svc-ab", scratch.cgroup));
            scratch.write(&rules);
            for (place, suffix, uid, in_namespaces) in callers {
                let below = format!("{place}{suffix}");
                let seen = scratch.may_read(&below, uid, in_namespaces, &devices());
                let cgroup = format!("/{}/{place}{suffix}", scratch.cgroup);
                let caller = Opener { uid, cgroup_ids: cgroups::ids(&cgroup), cgroup };
                for (device, opened) in devices().into_iter().zip(seen) {
                    let verdict = rules.decide(&caller, device, host::since_boot());
                    let expected = verdict.allowed || world.config.mode == Mode::Audit;
                    prop_assert_eq!(opened, expected, "{:?} {:?} {:?}", caller, device, verdict);
                    let mut counts = compared.get();
                    counts[usize::from(opened)] += 1;
                    compared.set(counts);
                    let rule = rules.cgroup_rule(&caller.cgroup);
                    if rule.is_some_and(|rule| matches!(rule.effect, Effect::AsOwner(_)))
                        && verdict.reason != Reason::NotGated
                    {
                        let mut counts = as_owner.get();
                        counts[usize::from(verdict.allowed)] += 1;
                        as_owner.set(counts);
                    }
                }
            }
        }
    });
    let [refused, allowed] = compared.get();
    println!("the kernel and the policy agreed on {allowed} allowed and {refused} refused checks");
    assert!(refused > 1000 && allowed > 1000);
    println!(
        "in containers that are judged as their owner: {:?}",
        as_owner.get()
    );
    assert!(as_owner.get().iter().all(|&count| count > 10));
}
