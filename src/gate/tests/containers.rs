//! Containers whose job ends.

use super::machine::Temper;
use super::rig::{NONE, Rig, job_cgroup};
use crate::policy::containers::Container;
use crate::policy::containers::start::{Caller, Start};
use crate::policy::decision::Command;
use crate::policy::fixtures::{ALICE, account};
use crate::policy::records::JobKey;
use crate::policy::verdict::Opener;

const BUSY: &str = "/system.slice/docker-b057.scope";
const IDLE: &str = "/system.slice/docker-1d1e.scope";

/// alice's job has GPU 1 and two containers, of which one has that GPU open.
fn rig() -> Rig {
    let rig = Rig::new("[docker]\nfollow_caller = true");
    rig.gate
        .transact(Command::FollowContainers(Vec::new()))
        .unwrap();
    rig.start_job("7", ALICE, "1").unwrap();
    for id in ["b057", "1d1e"] {
        let opener = Opener {
            uid: ALICE,
            cgroup: job_cgroup("7"),
            ..Opener::default()
        };
        let start = Start {
            id: id.to_owned(),
            name: id.to_owned(),
            cgroup: Container::cgroup_of(id, "").unwrap(),
            wanted: None,
            caller: Caller {
                opener,
                user: account(ALICE),
            },
        };
        rig.gate.bind_container(&start).unwrap();
    }
    rig.hold(ALICE, 1, Temper::Obliging);
    rig.fake.state().processes[0].0.cgroup = BUSY.to_owned();
    assert_eq!([rig.opens_in(0, BUSY), rig.opens_in(0, IDLE)], [[1]; 2]);
    rig.heard();
    rig
}

#[test]
fn a_jobs_end_takes_its_containers_gpus_at_once_and_stops_only_the_one_that_has_one_open() {
    let rig = rig();
    rig.end_job("7");
    assert_eq!([rig.opens_in(0, BUSY), rig.opens_in(0, IDLE)], [NONE; 2]);
    rig.gate
        .stop_containers_of(&JobKey::new("slurm", "7"))
        .unwrap();
    assert_eq!(rig.heard(), ["job_end", "container_stop"]);
    assert!(rig.fake.state().processes.is_empty());

    // A later job with the same id is no heir to them.
    rig.start_job("7", ALICE, "2").unwrap();
    assert_eq!(rig.opens_in(0, IDLE), NONE);
    rig.assert_kernel_agrees();
}

#[test]
fn a_damaged_record_of_the_containers_gives_none_of_them_a_gpu() {
    let rig = rig();
    rig.put("/var/lib/gpu-gate/containers.json", "{");
    rig.gate.transact(Command::Sync).unwrap();
    assert_eq!(rig.opens_in(0, BUSY), NONE);
}
