use super::start::{self, Caller, Start, gpus_of};
use super::*;
use crate::policy::fixtures::{self, ALICE, BOB, HOUR, SLURM_TREE, account, lend};
use crate::policy::rules::Rules;
use crate::policy::verdict::Opener;

const LOGIN: &str = "/user.slice/user-1000.slice/session-1.scope";
const SERVICE: &str = "/system.slice/web.service";
const ALL: [usize; 4] = [0, 1, 2, 3];
const NONE: [usize; 0] = [];

fn host(config: &str) -> World {
    let mut world = fixtures::world(&format!("{config}\n[docker]\nfollow_caller = true"));
    world.containers.follow(Vec::new());
    world
}

fn inside(name: &str) -> String {
    format!("/system.slice/docker-{name}.scope")
}

fn request(name: &str, uid: u32, cgroup: &str) -> Start {
    let opener = Opener {
        uid,
        cgroup: cgroup.to_owned(),
        ..Opener::default()
    };
    Start {
        id: name.to_owned(),
        name: name.to_owned(),
        cgroup: Container::cgroup_of(name, "").unwrap(),
        wanted: None,
        caller: Caller {
            opener,
            user: account(uid),
        },
    }
}

fn run(world: &mut World, name: &str, uid: u32, cgroup: &str) {
    start::bind(world, &request(name, uid, cgroup)).unwrap();
}

/// The whole GPUs that this uid may open in a container.
fn opens_as(uid: u32, name: &str, world: &World) -> Vec<usize> {
    let rules = Rules::of(world);
    let opener = request(name, uid, &inside(name)).caller.opener;
    let now = world.now.since_boot;
    let gpus = world.inventory.whole_gpus();
    gpus.filter(|&gpu| {
        rules
            .decide_unit(&opener, gpu, &world.inventory, now)
            .allowed
    })
    .map(|gpu| gpu.gpu.0)
    .collect()
}

#[track_caller]
fn opens(name: &str, world: &World) -> Vec<usize> {
    let roots = opens_as(0, name, world);
    assert_eq!(opens_as(BOB, name, world), roots);
    roots
}

#[test]
fn a_container_has_its_starters_gpus_from_moment_to_moment_whatever_its_uid() {
    let mut world = host("");
    lend(&mut world, BOB, "2");
    run(&mut world, "a", ALICE, LOGIN);
    assert_eq!(opens("a", &world), NONE);
    lend(&mut world, ALICE, "1");
    assert_eq!(opens("a", &world), [1]);
    assert_eq!(opens("never-started", &world), NONE);
    run(&mut world, "a", BOB, LOGIN);
    assert_eq!(opens("a", &world), [2]);
    world.now.since_boot += HOUR;
    assert_eq!(opens("a", &world), NONE);
}

#[test]
fn a_jobs_container_has_only_that_jobs_gpus_and_only_in_its_boot() {
    let mut world = host("");
    lend(&mut world, ALICE, "0");
    let task = fixtures::start(&mut world, "7", ALICE, "1,2");
    run(&mut world, "a", 0, &task);
    run(&mut world, "nested", 0, &inside("a"));
    assert_eq!([opens("a", &world), opens("nested", &world)], [[1, 2]; 2]);
    world.now.boot_id += "+";
    assert_eq!(opens("a", &world), NONE);
    assert!(world.containers.by_id["a"].has_lost_its_job(&world));
}

#[test]
fn root_changes_no_binding_and_a_place_with_no_gpu_gives_none() {
    let mut world = host("[[access]]\ncgroups = 'system.slice/ruled.service'\ngpus = '3'");
    lend(&mut world, ALICE, "1");
    run(&mut world, "a", ALICE, LOGIN);
    assert!(start::confines(&request("a", ALICE, LOGIN).caller, &world));
    for cgroup in [SERVICE, SLURM_TREE, LOGIN] {
        run(&mut world, "a", 0, cgroup);
        assert_eq!(opens("a", &world), [1]);
        assert!(!start::confines(&request("a", 0, cgroup).caller, &world));
    }
    for (uid, cgroup) in [(0, SERVICE), (0, SLURM_TREE), (0, LOGIN)] {
        world.containers.by_id.remove("b");
        run(&mut world, "b", uid, cgroup);
        assert_eq!(opens_as(0, "b", &world), ALL);
        assert_eq!(opens_as(ALICE, "b", &world), [1]);
    }
    run(&mut world, "b", 0, "/system.slice/ruled.service");
    assert_eq!(opens("b", &world), [3]);
    for (uid, cgroup) in [(0, inside("unknown")), (ALICE, SLURM_TREE.to_owned())] {
        run(&mut world, "a", uid, &cgroup);
        assert_eq!(opens("a", &world), NONE);
    }
}

#[test]
fn a_name_that_a_user_chooses_is_no_container() {
    let mut world = host("");
    lend(&mut world, ALICE, "1");
    run(&mut world, "a", ALICE, LOGIN);
    let forged = "/user.slice/user-1001.slice/user@1001.service/docker-a.scope";
    run(&mut world, "b", BOB, forged);
    assert_eq!(opens("b", &world), NONE);
}

#[test]
fn a_rule_for_all_containers_is_a_ceiling_and_one_for_a_name_decides_alone() {
    let mut world = host(
        "[[access]]\ncgroups = 'system.slice/docker-*'\ngpus = '0,1,MIG-aaaa'\n\
         [[access]]\ncontainers = 'ollama'\ngpus = '2'",
    );
    lend(&mut world, ALICE, "1,2");
    let task = fixtures::start(&mut world, "7", BOB, "0,3");
    run(&mut world, "lent", ALICE, LOGIN);
    run(&mut world, "job", BOB, &task);
    run(&mut world, "old", 0, SERVICE);
    run(&mut world, "ollama", BOB, LOGIN);
    run(&mut world, "inner", 0, &inside("ollama"));
    let given = ["lent", "job", "old", "ollama", "inner"].map(|name| {
        let mut units = gpus_of(&world.containers.by_id[name], &world);
        // The holder of a slice can open its GPU's node too.
        units.retain(|unit| unit.gpu.0 != 3 || unit.slice.is_some());
        crate::text::list(units)
    });
    assert_eq!(given, ["1", "0, 3/1.0", "0, 1, 3/1.0", "2", "2"]);
    assert_eq!(opens("unknown", &world), NONE);
}

#[test]
fn the_ceiling_that_is_named_is_the_one_that_the_filter_applies() {
    let wide = "[[access]]\ncgroups = 'system.slice'\ngpus = '0'\n";
    let near = "[[access]]\ncgroups = 'system.slice/docker-*'\ngpus = '1'\n";
    for (config, line) in [(format!("{wide}{near}"), 4), (format!("{near}{wide}"), 1)] {
        let mut world = host(&config);
        lend(&mut world, ALICE, "0,1");
        run(&mut world, "lent", ALICE, LOGIN);
        let container = &world.containers.by_id["lent"];
        assert_eq!(crate::text::list(gpus_of(container, &world)), "1");
        assert_eq!(container.ceiling(&world.config).unwrap().line, line);
    }
}

#[test]
fn a_wish_that_cannot_be_met_is_refused_but_not_in_an_audit() {
    let ask = |config: &str, uid, names: &[&str]| {
        let mut world = host(config);
        lend(&mut world, ALICE, "1");
        let start = Start {
            wanted: Some(names.iter().map(|name| name.to_string()).collect()),
            ..request("a", uid, LOGIN)
        };
        let said = start::bind(&mut world, &start).err();
        said.map(|error| error.message).unwrap_or_default()
    };
    for names in [&[][..], &["all"], &["1"], &["GPU-7c1e1"], &["unknown"]] {
        assert_eq!(ask("", ALICE, names), "");
        assert!(ask("", BOB, names).contains("you have none"));
        assert_eq!(ask("mode = 'audit'", BOB, names), "");
    }
    let ceiling = "[[access]]\ncgroups = 'system.slice/docker-*'\ngpus = '0'";
    assert!(ask(ceiling, ALICE, &[]).contains("the rule at line 1"));
    assert!(ask("", ALICE, &["0", "1"]).contains("GPU 0 of this host, and you have GPU 1"));
}

#[test]
fn nothing_is_taken_from_any_container_before_setup_has_recorded_them() {
    let mut world = host("");
    world.containers.are_followed = false;
    run(&mut world, "a", ALICE, LOGIN);
    assert_eq!(
        [opens_as(0, "a", &world), opens_as(0, "b", &world)],
        [ALL; 2]
    );
}

#[test]
fn a_parent_slice_is_placed_as_systemd_places_it() {
    for (parent, path) in [
        ("", "system.slice/docker-a.scope"),
        ("-.slice", "docker-a.scope"),
        ("lab-x.slice", "lab.slice/lab-x.slice/docker-a.scope"),
    ] {
        assert_eq!(Container::cgroup_of("a", parent).unwrap().as_str(), path);
    }
}
