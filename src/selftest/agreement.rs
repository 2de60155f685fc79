//! Whether discovery finds what NVIDIA's own tools find.

use std::fs::File;
use std::io::ErrorKind;
use std::path::Path;
use std::time::Duration;

use super::report::{Outcome, Steps};
use super::tools::{Listing, Look, Seen, Tool, answer_of, run_child};
use crate::error::Result;
use crate::gpu::Discovery;
use crate::gpu::nvml::{Answer, Reading};
use crate::host;
use crate::policy::inventory::Inventory;
use crate::text::{count, list};

fn timed<T>(work: impl FnOnce() -> T) -> (T, Option<Duration>) {
    let start = host::since_boot();
    (work(), Some(host::since_boot() - start))
}

fn discover() -> Result<Inventory> {
    Discovery::of_host(false, Inventory::default(), None).run()
}

/// Returns no GPU if there is no point in going on.
pub fn find_gpus(steps: &mut Steps) -> Inventory {
    let (found, took) = timed(discover);
    let mut inventory = match found {
        Ok(inventory) if inventory.unidentified.is_empty() => inventory,
        Ok(inventory) => {
            let addresses = list(inventory.unidentified.iter().map(|(pci, _)| pci));
            steps.fail(
                "discovery",
                format!("the driver does not say what it has at {addresses}; see the kernel's log"),
            );
            return Inventory::default();
        }
        Err(error) => {
            steps.fail("discovery", error);
            return Inventory::default();
        }
    };
    let look = |tool| timed(|| Look::new(tool, &Inventory::default(), None).in_child(&[]));
    if inventory.gpus.is_empty() {
        // Where there is no driver, NVML would load it.
        let has_driver = Path::new("/dev/nvidiactl").exists();
        if has_driver && matches!(look(Tool::Nvml).0, Ok(Ok(seen)) if !seen.is_empty()) {
            steps.fail(
                "discovery",
                "NVML finds GPUs, but /proc/driver/nvidia/gpus lists none",
            );
        } else {
            steps.skip(
                "discovery",
                "this machine has no NVIDIA GPU with its driver loaded",
            );
        }
        return inventory;
    }
    let slices = inventory.units().count() - inventory.gpus.len();
    let message = format!(
        "found {} and {}",
        count(inventory.gpus.len(), "GPU"),
        count(slices, "MIG slice")
    );
    steps.add("discovery", Outcome::Passed, message, took);

    for tool in [Tool::Nvml, Tool::NvidiaSmi] {
        let (listing, took) = look(tool);
        if inventory.gpus.iter().any(|gpu| gpu.uuid.is_none()) {
            // The tool has opened them, so the driver may show their UUIDs now.
            inventory = discover().unwrap_or(inventory);
        }
        compare_listing(tool, listing, took, &inventory, steps);
    }
    check_readings(&inventory, steps);
    inventory
}

fn compare_listing(
    tool: Tool,
    listing: Result<Listing>,
    took: Option<Duration>,
    inventory: &Inventory,
    steps: &mut Steps,
) {
    let step = tool.to_string();
    match listing {
        Ok(Ok(seen)) if seen.is_empty() => {
            steps.skip(&step, "it finds no GPU that this process may open")
        }
        Ok(Ok(seen)) => steps.judge(
            &step,
            check_unlisted(&seen, inventory).and_then(|()| compare(&seen, inventory)),
            took,
        ),
        Ok(Err(reason)) => steps.skip(&step, reason),
        Err(error) => steps.fail(&step, error),
    }
}

/// In a container or a job, procfs lists more GPUs than the tools do. But one that this process has
/// a node for and is not refused is faulty.
fn check_unlisted(listed: &[Seen], inventory: &Inventory) -> Result<(), String> {
    for unit in inventory.whole_gpus() {
        let gpu = inventory.gpu(unit);
        if listed.iter().any(|seen| seen.name == gpu.name()) {
            continue;
        }
        if let Err(error) = File::open(gpu.node())
            && !matches!(
                error.kind(),
                ErrorKind::NotFound | ErrorKind::PermissionDenied
            )
        {
            return Err(format!(
                "it does not list {}, which does not open: {error}",
                inventory.describe(unit)
            ));
        }
    }
    Ok(())
}

fn compare(listed: &[Seen], inventory: &Inventory) -> Result<String, String> {
    let mut indexes = Vec::new();
    for Seen { name, pci, minor } in listed {
        let Some(index) = inventory.index_of(name) else {
            return Err(format!("it lists {name}, which discovery does not"));
        };
        let gpu = &inventory.gpus[index.0];
        if let Some(pci) = pci.filter(|&pci| pci != gpu.pci) {
            return Err(format!(
                "it has {name} at {pci}, and discovery at {}",
                gpu.pci
            ));
        }
        if let Some(minor) = minor.filter(|&minor| minor != gpu.device.minor) {
            return Err(format!(
                "it has {name} as minor {minor}, and discovery as {}",
                gpu.node()
            ));
        }
        indexes.push(index.0);
    }
    if !indexes.is_sorted() {
        return Err(format!("it lists the GPUs in the order {}", list(indexes)));
    }
    Ok(format!(
        "agrees on {} of {}, and on their order",
        listed.len(),
        count(inventory.gpus.len(), "GPU")
    ))
}

/// What the daemon would get from NVML.
fn check_readings(inventory: &Inventory, steps: &mut Steps) {
    const STEP: &str = "readings";
    let (answer, took) =
        timed(|| answer_of::<Result<Vec<Reading>, String>>(&run_child(&["nvml"], &[])?));
    match answer {
        Ok(Ok(readings)) if readings.is_empty() => {
            steps.skip(STEP, "NVML finds no GPU that this process may open")
        }
        Ok(Ok(readings)) => steps.judge(STEP, describe_readings(readings, inventory), took),
        Ok(Err(reason)) => steps.skip(STEP, reason),
        Err(error) => steps.fail(STEP, error),
    }
}

fn describe_readings(readings: Vec<Reading>, inventory: &Inventory) -> Result<String, String> {
    let answer = Answer {
        asked_at: Duration::ZERO,
        readings,
    };
    let matched = inventory
        .units()
        .filter_map(|unit| answer.reading_of(unit, inventory));
    if matched.count() != answer.readings.len() {
        return Err("NVML has a GPU or a MIG slice that discovery does not".to_owned());
    }
    let with = |has: fn(&Reading) -> bool| {
        answer
            .readings
            .iter()
            .filter(|reading| has(reading))
            .count()
    };
    Ok(format!(
        "of {} GPUs and slices, NVML gives load for {}, memory for {} and processes for {}; {} are in persistence mode",
        answer.readings.len(),
        with(|reading| reading.load_percent.is_some()),
        with(|reading| reading.memory_used.is_some()),
        with(|reading| reading.contexts.is_some()),
        with(|reading| reading.is_persistent == Some(true)),
    ))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::policy::fixtures::inventory;

    fn seen(index: usize) -> Seen {
        let gpu = &inventory().gpus[index];
        Seen {
            name: gpu.name(),
            pci: Some(gpu.pci),
            minor: Some(gpu.device.minor),
        }
    }

    #[test]
    fn a_tool_may_list_fewer_gpus_but_no_other_order_address_minor_or_uuid() {
        assert!(compare(&[seen(1), seen(3)], &inventory()).is_ok());
        for (wrong, fault) in [
            (seen(0), "in the order 1, 0"),
            (
                Seen {
                    pci: seen(0).pci,
                    ..seen(3)
                },
                "at 0000:3b:00.0",
            ),
            (
                Seen {
                    minor: Some(9),
                    ..seen(3)
                },
                "as minor 9",
            ),
            (
                Seen {
                    name: "GPU-0".to_owned(),
                    ..seen(3)
                },
                "which discovery does not",
            ),
        ] {
            let said = compare(&[seen(1), wrong], &inventory()).unwrap_err();
            assert!(said.contains(fault), "{said}");
        }
    }
}
