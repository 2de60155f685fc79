//! `make test-gpu`: discovery and the filter against a real driver. It changes nothing on the host.

use std::time::Duration;

use super::probe_child::{Seen, UID, list_by_nvml};
use super::scratch::Scratch;
use crate::gpu::{self, nvml};
use crate::host::{self, command, process::Process};
use crate::policy::fixtures;
use crate::policy::inventory::{Inventory, PciAddress};
use crate::policy::lending::{self, Request};
use crate::policy::records::ResolvedConfig;
use crate::policy::rules::Rules;
use crate::policy::world::World;

const SHORT_GRANT: Duration = Duration::from_secs(2);

#[test]
#[ignore = "needs an NVIDIA GPU: run `make test-gpu`"]
fn on_this_machine() {
    // Opening the GPUs also makes the driver show their UUIDs.
    let by_nvml = list_by_nvml();
    let inventory = gpu::Discovery::of_host(false, None).run().unwrap();
    if inventory.gpus.is_empty() {
        assert!(
            by_nvml.unwrap_or_default().is_empty(),
            "NVML finds GPUs, but /proc/driver/nvidia/gpus lists none"
        );
        return println!(
            "NOTHING WAS TESTED: this machine has no NVIDIA GPU with its driver loaded"
        );
    }
    for unit in inventory.whole_gpus() {
        let gpu = inventory.gpu(unit);
        println!(
            "found: {}, {}, {}, {} MIG slices",
            inventory.describe(unit),
            gpu.model,
            gpu.name(),
            gpu.slices.len()
        );
    }
    match by_nvml {
        Ok(listed) => compare_with_nvml(&inventory, &listed),
        Err(error) => println!("SKIPPED: the comparison with NVML: {error}"),
    }
    compare_with_nvidia_smi(&inventory);
    // Below our own cgroup, so that the limits of a job or a container still hold.
    match Process::read(std::process::id()).and_then(|own| Scratch::below(&own.cgroup, "test")) {
        Ok(scratch) => enforce(&scratch, inventory),
        Err(error) => println!("SKIPPED: enforcement: {}", error.message),
    }
}

/// In a container or a job, procfs lists more GPUs than the tools do.
fn assert_among<T: PartialEq + std::fmt::Debug>(
    tool: &str,
    listed: &[T],
    found: impl Iterator<Item = T>,
) {
    let found: Vec<T> = found.collect();
    assert!(!listed.is_empty(), "{tool} lists no GPU");
    assert!(
        found.iter().filter(|gpu| listed.contains(gpu)).eq(listed),
        "{tool} has {listed:?}, discovery {found:?}"
    );
    println!(
        "passed: discovery agrees with {tool} on {} of {} GPUs, and on their order",
        listed.len(),
        found.len()
    );
}

fn compare_with_nvml(inventory: &Inventory, listed: &[(String, u32)]) {
    assert_among(
        "NVML",
        listed,
        inventory
            .gpus
            .iter()
            .map(|gpu| (gpu.name(), gpu.device.minor)),
    );
    let answer: Result<Vec<nvml::Reading>, String> =
        serde_json::from_str(&nvml::answer().unwrap()).unwrap();
    let readings = answer.unwrap();
    let matched = inventory
        .units()
        .filter_map(|unit| nvml::reading_of(&readings, unit, inventory));
    assert_eq!(
        matched.count(),
        readings.len(),
        "discovery lacks some of {readings:?}"
    );
}

fn compare_with_nvidia_smi(inventory: &Inventory) {
    let Some(program) = command::find("nvidia-smi") else {
        return println!("SKIPPED: the comparison with nvidia-smi, which is not installed");
    };
    let printed = command::Program::new(program)
        .args(["--query-gpu=uuid,pci.bus_id", "--format=csv,noheader"])
        .run();
    let parse = |line: &str| {
        line.split_once(", ")
            .map(|(uuid, pci)| (uuid.to_owned(), PciAddress::parse(pci)))
    };
    let listed: Vec<_> = printed.unwrap().lines().filter_map(parse).collect();
    assert_among(
        "nvidia-smi",
        &listed,
        inventory.gpus.iter().map(|gpu| (gpu.name(), Some(gpu.pci))),
    );
}

fn enforce(scratch: &Scratch, inventory: Inventory) {
    let usual = Seen::by_child_in(scratch);
    let usable = inventory
        .gpus
        .iter()
        .filter(|gpu| usual.opened.contains(&gpu.name()));
    // The last is the one that a mistake about numbering is least likely to hit by chance.
    let Some(lent) = usable
        .max_by_key(|gpu| gpu.slices.is_empty())
        .map(|gpu| gpu.name())
    else {
        return println!(
            "SKIPPED: enforcement: even with no filter, uid {UID} can open no GPU here"
        );
    };
    let witnesses = usual.witnesses_of(&lent);
    let mut world = World {
        resolved: ResolvedConfig::default(),
        inventory,
        subuids: Vec::new(),
        ..fixtures::world("allow_system_users = false")
    };
    let mut lend_for = |length: Option<Duration>| {
        (world.now, world.grants) = (host::now().unwrap(), Vec::new());
        let request = length.map(|length| Request {
            length,
            ..fixtures::request(UID, &lent)
        });
        world.grants = request
            .iter()
            .map(|request| lending::grant(request, 1, &world).unwrap())
            .collect();
        scratch.write(&Rules::of(&world));
        scratch.filter.attach()
    };
    let expect = |state: &str, gpus: &[&str]| {
        assert_eq!(
            Seen::by_child_in(scratch),
            usual.narrowed_to(gpus),
            "when {state}"
        );
        println!("passed: when {state}, {witnesses} found {gpus:?}");
    };

    if let Err(error) = lend_for(None) {
        return println!("SKIPPED: enforcement: {}", error.message);
    }
    expect("refused", &[]);
    lend_for(Some(fixtures::HOUR)).unwrap();
    expect("granted", &[&lent]);
    lend_for(Some(SHORT_GRANT)).unwrap();
    // The maps are left alone from here on, so it is the kernel that ends the grant.
    let end = host::since_boot() + SHORT_GRANT;
    assert!(host::wait_until(SHORT_GRANT * 10, || host::since_boot() > end));
    expect("expired", &[]);
}
