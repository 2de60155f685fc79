//! What the driver and NVML say of the GPUs. None of it stops the gate, so it is all warnings.

use super::Finding;
use crate::error::{Error, Result};
use crate::gpu::nvml::{self, Answer, PERSISTENCE_ADVICE};
use crate::policy::inventory::Inventory;
use crate::policy::world::World;
use crate::report::drains;
use crate::text::{self, list};

const SEE_LOG: &str = "see `nvidia-smi` and the kernel's log";

/// `nvml` is absent on a host without NVIDIA's driver.
pub fn check(inventory: &Inventory, nvml: Option<&Result<Answer>>) -> Vec<Finding> {
    let mut warnings = Vec::new();
    if !inventory.unidentified.is_empty() {
        let addresses = list(inventory.unidentified.iter().map(|(pci, _)| pci));
        let message = format!("the driver does not say what it has at {addresses}");
        warnings.push(Error::failed(message).fix(SEE_LOG));
    }
    match nvml {
        Some(Ok(answer)) => {
            warnings.extend(lost(inventory, answer));
            warnings.extend(not_persistent(inventory, answer));
        }
        Some(Err(error)) if nvml::is_late(error) => {
            let effect = "the figures in `status` are old or missing";
            warnings.push(error.clone().context(effect));
        }
        Some(Err(error)) => {
            let effect = "until it answers, `status` has no figures, and cannot tell a GPU in use \
                          from one that is only open";
            warnings.push(error.clone().add_hint(effect));
        }
        None => {}
    }
    warnings
        .into_iter()
        .map(|warning| Finding::warning("gpus", warning))
        .collect()
}

pub fn drained(world: &World) -> Vec<Finding> {
    let mut findings = Vec::new();
    for drain in &world.drains {
        let unit = world.inventory.resolve(&drain.gpu);
        let name = unit.map_or(drain.gpu.gpu.clone(), |unit| unit.to_string());
        let mut warning = Error::failed(drain.describe(world))
            .fix(format!("`gpu-gate undrain {name}` ends that"));
        for advice in drains::advice_for_schedulers(unit.as_slice(), world) {
            warning = warning.add_hint(advice);
        }
        findings.push(Finding::warning("gpus", warning));
    }
    findings
}

fn lost(inventory: &Inventory, answer: &Answer) -> Option<Error> {
    let lost: Vec<_> = inventory
        .whole_gpus()
        .filter(|&gpu| answer.is_unreachable(gpu, inventory))
        .collect();
    if lost.is_empty() {
        return None;
    }
    Some(Error::failed(format!("NVML cannot reach {}", text::gpus(lost))).fix(SEE_LOG))
}

fn not_persistent(inventory: &Inventory, answer: &Answer) -> Option<Error> {
    let mut off = Vec::new();
    for gpu in inventory.whole_gpus() {
        let reading = answer.reading_of(gpu, inventory);
        if reading.is_some_and(|reading| reading.is_persistent == Some(false)) {
            off.push(gpu);
        }
    }
    if off.is_empty() {
        return None;
    }
    let message = format!(
        "persistence mode is off for {}, so programs and `status` must wait for an idle GPU to start",
        text::gpus(off)
    );
    Some(Error::failed(message).fix(PERSISTENCE_ADVICE))
}
