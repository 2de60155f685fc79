use super::*;
use crate::policy::fixtures::*;
use crate::policy::lending::{self, Request};
use crate::policy::records::JobKey;
use crate::policy::system_users::NOBODY;
use crate::policy::world::World;

const LOGIN: &str = "/user.slice/user-1000.slice/session-1.scope";
const NONE: [usize; 0] = [];
const ALL: [usize; 4] = [0, 1, 2, 3];

fn may(world: &World, uid: u32, cgroup: &str, major: u32, minor: u32) -> bool {
    let opener = Opener {
        uid,
        cgroup: cgroup.to_owned(),
        cgroup_ids: vec![1, 2, 3],
    };
    Rules::of(world)
        .decide(&opener, Device { major, minor }, world.now.since_boot)
        .allowed
}

/// The indexes of the GPUs that open.
fn opens(world: &World, uid: u32, cgroup: &str) -> Vec<usize> {
    let gpus = world.inventory.gpus.iter().enumerate();
    gpus.filter(|(_, gpu)| may(world, uid, cgroup, 195, gpu.device.minor))
        .map(|(index, _)| index)
        .collect()
}

#[test]
fn a_login_gets_no_gpu_and_every_other_device() {
    let world = world("");
    assert_eq!(opens(&world, ALICE, LOGIN), NONE);
    for (major, minor) in [
        (195, 200),
        (195, 254),
        (226, 1),
        (226, 128),
        (CAPS_MAJOR, 300),
    ] {
        assert!(!may(&world, ALICE, LOGIN, major, minor), "{major}:{minor}");
    }
    for (major, minor) in [
        (195, 255),
        (226, 0),
        (10, 229),
        (CAPS_MAJOR, 2),
        (CAPS_MAJOR + 1, 147),
    ] {
        assert!(may(&world, ALICE, LOGIN, major, minor), "{major}:{minor}");
    }
}

#[test]
fn system_users_get_all_unless_the_config_says_root_only() {
    assert_eq!(opens(&world(""), 999, LOGIN), ALL);
    let strict = world("allow_system_users = false");
    assert_eq!(opens(&strict, 999, LOGIN), NONE);
    assert_eq!(opens(&strict, 0, LOGIN), ALL);
}

#[test]
fn a_job_gets_exactly_its_gpus_whatever_the_uid_or_its_grants() {
    let mut world = world("");
    lend(&mut world, ALICE, "0");
    let task = start(&mut world, "1", ALICE, "1-2");
    assert_eq!(opens(&world, ALICE, &task), [1, 2]);
    assert_eq!(opens(&world, 0, &task), [1, 2]);
    assert_eq!(opens(&world, ALICE, LOGIN), [0]);
    assert_eq!(opens(&world, ALICE, &format!("/{SLURM_TREE}/job_12")), NONE);
    assert_eq!(opens(&world, 0, &format!("/{SLURM_TREE}/system")), ALL);
}

#[test]
fn a_bound_rule_is_void_in_a_later_cgroup_of_the_same_name() {
    let mut world = world("");
    let task = start(&mut world, "1", ALICE, "1");
    world.jobs[0].cgroup_id = Some(3);
    assert_eq!(
        (opens(&world, ALICE, &task), opens(&world, 0, &task)),
        (vec![1], vec![1])
    );
    world.jobs[0].cgroup_id = Some(4);
    assert_eq!(opens(&world, ALICE, &task), NONE);
}

#[test]
fn a_grant_covers_its_user_and_their_subuids_until_it_ends() {
    let mut world = world("");
    lend(&mut world, ALICE, "0");
    for (uid, expected) in [
        (ALICE, &[0][..]),
        (100_000, &[0]),
        (165_535, &[0]),
        (165_536, &[]),
        (BOB, &[]),
    ] {
        assert_eq!(opens(&world, uid, LOGIN), expected, "uid {uid}");
    }
    assert!(may(&world, ALICE, LOGIN, 226, 128) && may(&world, ALICE, LOGIN, 195, 254));
    assert!(!may(&world, ALICE, LOGIN, 226, 129));
    world.now.since_boot += HOUR;
    assert_eq!(opens(&world, ALICE, LOGIN), NONE);
}

#[test]
fn the_wall_clock_counts_only_after_a_reboot() {
    let mut world = world("");
    lend(&mut world, ALICE, "0");
    world.now.utc += 2 * HOUR;
    assert_eq!(opens(&world, ALICE, LOGIN), [0]);
    world.now.boot_id = "second".to_owned();
    assert_eq!(opens(&world, ALICE, LOGIN), NONE);
    world.now.utc -= 2 * HOUR;
    assert_eq!(opens(&world, ALICE, LOGIN), [0]);
}

#[test]
fn a_grant_follows_its_uuid_to_another_minor() {
    let mut world = world("");
    lend(&mut world, ALICE, "0");
    world.inventory.gpus[0].device.minor = 7;
    assert!(may(&world, ALICE, LOGIN, 195, 7) && !may(&world, ALICE, LOGIN, 195, 2));
    world.inventory.gpus.remove(0);
    assert_eq!(opens(&world, ALICE, LOGIN), NONE);
}

#[test]
fn a_later_job_suspends_a_grant_but_one_that_it_was_forced_on_does_not() {
    let mut world = world("");
    start(&mut world, "1", BOB, "0");
    let forced = lending::grant(
        &Request {
            force: true,
            ..request(ALICE, "0-1")
        },
        1,
        &world,
    )
    .unwrap();
    world.grants.push(forced);
    assert_eq!(opens(&world, ALICE, LOGIN), [0, 1]);
    start(&mut world, "2", BOB, "1");
    assert_eq!(opens(&world, ALICE, LOGIN), [0]);
}

#[test]
fn a_reserved_grant_lives_and_ends_with_its_placeholder() {
    let mut world = world("");
    start(&mut world, "1", 0, "2");
    let wanted = lending::Wanted::HeldBy(JobKey::new("slurm", "1"));
    let reserved = lending::grant(
        &Request {
            wanted,
            ..request(ALICE, "0")
        },
        1,
        &world,
    )
    .unwrap();
    world.grants.push(reserved);
    assert_eq!(opens(&world, ALICE, LOGIN), [2]);
    world.jobs.clear();
    assert_eq!(opens(&world, ALICE, LOGIN), NONE);
}

#[test]
fn a_slice_opens_its_parent_and_its_own_caps_and_a_whole_gpu_all_of_them() {
    let caps = |world: &World, uid| {
        [147, 148, 156, 157].map(|minor| may(world, uid, LOGIN, CAPS_MAJOR, minor))
    };
    let mut world = world("[[access]]\nusers = ['bob']\ngpus = '3'");
    lend(&mut world, ALICE, "MIG-a");
    assert_eq!(opens(&world, ALICE, LOGIN), [3]);
    assert_eq!(caps(&world, ALICE), [true, true, false, false]);
    assert_eq!(caps(&world, BOB), [true; 4]);
    world.inventory.gpus[3].slices[0].uuid = Some("MIG-new".to_owned());
    assert_eq!(caps(&world, ALICE), [false; 4]);
}

#[test]
fn access_rules_add_up_for_users_and_are_exact_for_cgroups() {
    let world = world(
        "[[access]]\nusers = ['bob']\ngpus = '0'\n[[access]]\ngroups = ['lab']\ngpus = '2'\n\
         [[access]]\ncgroups = ['system.slice/docker-*']\ngpus = 'none'\n\
         [[access]]\ncgroups = ['system.slice/docker-a.scope']\ngpus = '1'",
    );
    assert_eq!(opens(&world, BOB, LOGIN), [0, 2]);
    assert_eq!(opens(&world, 0, "/system.slice/docker-b.scope"), NONE);
    assert_eq!(opens(&world, BOB, "/system.slice/docker-a.scope/init"), [1]);
}

#[test]
fn logins_share_their_jobs_gpus_only_if_the_config_says_so() {
    let mut world = world("[logins]\nshare_job_gpus = true");
    start(&mut world, "1", ALICE, "1");
    assert_eq!(
        (opens(&world, ALICE, LOGIN), opens(&world, BOB, LOGIN)),
        (vec![1], vec![])
    );
    world.config.share_job_gpus = false;
    assert_eq!(opens(&world, ALICE, LOGIN), NONE);
}

#[test]
fn a_tree_left_to_its_scheduler_gets_the_gpus_that_it_manages() {
    let mut world = world("");
    let task = start(&mut world, "1", ALICE, "1");
    let managed = world
        .inventory
        .whole_gpus()
        .take(3)
        .map(|unit| world.inventory.id(unit))
        .collect();
    world
        .resolved
        .trees
        .get_mut("slurm")
        .unwrap()
        .enforced_by_scheduler = Some(managed);
    assert_eq!(opens(&world, ALICE, &task), [0, 1, 2]);
}

#[test]
fn a_raised_uid_min_makes_nobody_a_system_user_and_a_lowered_one_counts() {
    let mut world = world("");
    world.resolved.uid_min = Some(5000);
    assert_eq!(
        (opens(&world, ALICE, LOGIN), opens(&world, 999, LOGIN)),
        (vec![], ALL.to_vec())
    );
    world.resolved.uid_min = Some(500);
    assert_eq!(opens(&world, 600, LOGIN), NONE);
}

#[test]
fn an_orphaned_grant_gives_nothing_to_its_uid_or_its_subuids() {
    let mut world = world("");
    lend(&mut world, ALICE, "0");
    world.resolved.orphans.insert(account(ALICE));
    assert_eq!(
        (opens(&world, ALICE, LOGIN), opens(&world, 100_000, LOGIN)),
        (vec![], vec![])
    );
}

#[test]
fn a_real_account_among_a_holders_subuids_has_only_its_own_rights() {
    let mut world = world("");
    lend(&mut world, ALICE, "0");
    world.resolved.among_subuids.insert(account(123_456));
    assert_eq!(
        [123_455, 123_456, 123_457].map(|uid| opens(&world, uid, LOGIN)),
        [vec![0], vec![], vec![0]]
    );
}

#[test]
fn a_job_with_host_wide_numbers_is_unconfined() {
    let mut world = world("");
    let task = start(&mut world, "1", ALICE, "2");
    world.jobs[0].numbering = Some(crate::policy::visible::Numbering::HostWide);
    assert_eq!(
        (opens(&world, ALICE, &task), opens(&world, ALICE, LOGIN)),
        (ALL.to_vec(), vec![])
    );
}

#[test]
fn a_job_can_exempt_its_schedulers_root_helper_and_not_its_owner() {
    let mut world = world("");
    let task = start(&mut world, "1", ALICE, "2");
    world.jobs[0].exempts_root = true;
    assert_eq!(
        (opens(&world, 0, &task), opens(&world, ALICE, &task)),
        (ALL.to_vec(), vec![2])
    );
}

#[test]
fn a_later_job_with_the_placeholders_id_does_not_keep_the_grant_alive() {
    let mut world = world("");
    start(&mut world, "1", 0, "2");
    let wanted = lending::Wanted::HeldBy(JobKey::new("slurm", "1"));
    world.grants.push(
        lending::grant(
            &Request {
                wanted,
                ..request(ALICE, "0")
            },
            1,
            &world,
        )
        .unwrap(),
    );
    for owner in [BOB, 0] {
        world.jobs.clear();
        world.now.since_boot += HOUR / 4;
        start(&mut world, "1", owner, "2");
        assert_eq!(opens(&world, ALICE, LOGIN), NONE, "a job of uid {owner}");
    }
}

#[test]
fn a_login_screen_is_a_system_user_unless_a_person_has_one_of_those_uids() {
    let mut world = world("");
    let seen =
        |world: &World| [60_577, 60_578, 60_705, 60_706].map(|uid| may(world, uid, LOGIN, 195, 0));
    assert_eq!(seen(&world), [false, true, true, false]);
    let usual = std::mem::replace(&mut world.subuids[0].range, 50_000..=60_578);
    assert_eq!(seen(&world), [false; 4]);
    world.subuids[0].range = usual;
    world.resolved.among_greeters.insert(account(60_600));
    assert_eq!(seen(&world), [false; 4]);
    assert_eq!(seen(&self::world("allow_system_users = false")), [false; 4]);
}

#[test]
fn the_container_hooks_uid_opens_gpus_in_the_runtimes_cgroup_and_nowhere_else() {
    const RUNTIME: &str = "/system.slice/containerd.service";
    let mut world = world("");
    lend(&mut world, BOB, "1");
    assert_eq!(opens(&world, NOBODY, RUNTIME), ALL);
    for elsewhere in [
        LOGIN,
        "/system.slice/docker-1.scope",
        "/system.slice/containerd.service2",
        "/user.slice/containerd.service",
        "/system.slice/containerd.service/pod",
    ] {
        assert_eq!(opens(&world, NOBODY, elsewhere), NONE, "{elsewhere}");
    }
    for uid in [0, 999, ALICE, BOB] {
        assert_eq!(opens(&world, uid, RUNTIME), opens(&world, uid, LOGIN));
    }
    let confined = self::world("[[access]]\ncgroups = 'system.slice'\ngpus = '2'");
    assert_eq!(opens(&confined, NOBODY, RUNTIME), [2]);
}
