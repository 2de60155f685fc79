//! A small world for unit tests: four GPUs whose minors are not in PCI order, the last in slices.

use std::time::Duration;

use proptest::test_runner::{Config as Runs, RngSeed};

use super::cgroup::Pattern;
use super::config::Config;
use super::inventory::{
    DRM_MAJOR, Device, Gpu, Instance, Inventory, MigSlice, NVIDIA_MAJOR, PciAddress,
};
use super::lending::{self, Request, Wanted};
use super::processes::SeenProcess;
use super::records::{Account, Job, JobKey, ProcessId, ResolvedConfig, Tree};
use super::select::GpuList;
use super::subuids::Subuids;
use super::time::Now;
use super::world::{Switch, World};
use crate::error::Result;

pub const ALICE: u32 = 1000;
pub const BOB: u32 = 1001;
pub const HOUR: Duration = Duration::from_secs(3600);
pub const CAPS_MAJOR: u32 = 240;
pub const SLURM_TREE: &str = "system.slice/slurmstepd.scope";

pub fn seeded() -> Runs {
    Runs {
        rng_seed: RngSeed::Fixed(195),
        failure_persistence: None,
        ..Runs::default()
    }
}

pub fn account(uid: u32) -> Account {
    let name = match uid {
        0 => "root",
        ALICE => "alice",
        _ => "bob",
    };
    Account {
        uid,
        name: name.to_owned(),
    }
}

pub fn inventory() -> Inventory {
    let gpu = |(index, minor): (u32, u32)| Gpu {
        pci: PciAddress::parse(&format!("0000:{:x}:00.0", 0x3b + index)).unwrap(),
        uuid: Some(format!("GPU-7c1e{index}000-0000-4000-8000-000000000000")),
        model: "NVIDIA A100-SXM4-80GB".to_owned(),
        device: Device {
            major: NVIDIA_MAJOR,
            minor,
        },
        drm: [1 + index, 128 + index]
            .map(|minor| Device {
                major: DRM_MAJOR,
                minor,
            })
            .to_vec(),
        slices: Vec::new(),
    };
    let slice = |gi, uuid: &str| MigSlice {
        instance: Instance { gi, ci: 0 },
        uuid: Some(uuid.to_owned()),
        caps: [138 + 9 * gi, 139 + 9 * gi].map(|minor| Device {
            major: CAPS_MAJOR,
            minor,
        }),
    };
    let mut gpus: Vec<Gpu> = (0..).zip([2, 3, 0, 1]).map(gpu).collect();
    gpus[3].slices = vec![slice(1, "MIG-aaaa"), slice(2, "MIG-bbbb")];
    Inventory {
        gpus,
        caps_major: Some(CAPS_MAJOR),
        ..Inventory::default()
    }
}

pub fn world(config: &str) -> World {
    let slurm = Tree {
        title: "Slurm".to_owned(),
        queue_command: "srun --gres=gpu:1 --pty bash".to_owned(),
        cgroup: Pattern::parse(SLURM_TREE).ok(),
        exempt_uid: 0,
        enforced_by_scheduler: None,
        gpus: None,
    };
    let now = Now {
        since_boot: HOUR,
        boot_id: "first".to_owned(),
        utc: "2031-03-04T12:00:00Z".parse().unwrap(),
    };
    let resolved = ResolvedConfig {
        users: [ALICE, BOB]
            .map(account)
            .map(|user| (user.name.clone(), user))
            .into(),
        groups: [("lab".to_owned(), [account(BOB)].into())].into(),
        trees: [("slurm".to_owned(), slurm)].into(),
        ..ResolvedConfig::default()
    };
    World {
        inventory: inventory(),
        subuids: vec![Subuids {
            owner: "alice".to_owned(),
            range: 100_000..=165_535,
        }],
        ..World::new(now, Switch::On, Config::parse(config).unwrap(), resolved)
    }
}

pub fn request(uid: u32, gpus: &str) -> Request {
    Request {
        user: account(uid),
        group: None,
        wanted: Wanted::These(GpuList::parse(gpus).unwrap()),
        length: HOUR,
        by: account(0),
        reason: String::new(),
        force: false,
        conditions: Vec::new(),
    }
}

/// Grants `gpus` for an hour.
pub fn lend(world: &mut World, uid: u32, gpus: &str) {
    world.last_grant_id += 1;
    let id = world.last_grant_id;
    world
        .grants
        .push(lending::grant(&request(uid, gpus), id, world).unwrap());
}

pub fn job_cgroup(id: &str) -> String {
    format!("/{SLURM_TREE}/job_{id}")
}

pub fn slurm_job(world: &World, id: &str, uid: u32, gpus: &str) -> Result<Job> {
    let units = GpuList::parse(gpus)?.resolve(&world.inventory)?;
    Ok(Job {
        cgroups: vec![Pattern::parse(&job_cgroup(id))?],
        gpus: units
            .into_iter()
            .map(|unit| world.inventory.id(unit))
            .collect(),
        ..Job::new(
            JobKey::new("slurm", id),
            "Slurm",
            account(uid),
            world.now.since_boot,
        )
    })
}

/// Starts a Slurm job, and returns the cgroup of a task in it.
pub fn start(world: &mut World, id: &str, uid: u32, gpus: &str) -> String {
    world.jobs.push(slurm_job(world, id, uid, gpus).unwrap());
    format!("{}/step_0/user/task_0", job_cgroup(id))
}

/// A process in a login that has the GPUs with these indexes open.
pub fn process(uid: u32, gpus: &[usize]) -> SeenProcess {
    SeenProcess {
        id: ProcessId {
            pid: 100,
            started: 1,
        },
        user: account(uid),
        container: None,
        name: "python".to_owned(),
        cgroup: "/user.slice/session-1.scope".to_owned(),
        cgroup_ids: Vec::new(),
        devices: gpus
            .iter()
            .map(|&gpu| inventory().gpus[gpu].device)
            .collect(),
        contexts: Default::default(),
    }
}
