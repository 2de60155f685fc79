//! What only NVML knows: load, memory, and the UUIDs of MIG slices.
//!
//! It is asked in a child process that lives for a moment. Holding it open would block MIG changes
//! and driver unloads, and when it hangs or crashes it takes only that child along.

use std::collections::BTreeSet;
use std::sync::Mutex;
use std::time::Duration;

use nvml_wrapper::Nvml;
use nvml_wrapper::error::NvmlError;
use serde::{Deserialize, Serialize};

use crate::error::{Cannot, Error, Result};
use crate::host::{self, command::Program};
use crate::policy::inventory::{Device, GpuUnit, Instance, Inventory};
use crate::policy::rights::is_nvidia_gpu;

const TIMEOUT: Duration = Duration::from_secs(5);
/// How long a timeout is remembered, so that a hung driver collects few children.
const BACK_OFF: Duration = Duration::from_secs(30);

/// The UUIDs of the MIG slices. They are stored for the hooks, which must not wait for NVML.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct SliceNames {
    /// The parent's UUID, the slice's place, and its own UUID.
    slices: Vec<(String, Instance, String)>,
}

impl SliceNames {
    /// A GPU that did not answer, or that the caller's cgroup hides, keeps the names that it had.
    pub fn update(&mut self, readings: &[Reading]) {
        self.slices
            .retain(|(gpu, ..)| readings.iter().all(|reading| reading.gpu != *gpu));
        for reading in readings {
            if let Some((instance, uuid)) = &reading.slice {
                self.slices
                    .push((reading.gpu.clone(), *instance, uuid.clone()));
            }
        }
        self.slices.sort();
    }

    pub fn apply_to(&self, inventory: &mut Inventory) {
        for gpu in &mut inventory.gpus {
            for slice in &mut gpu.slices {
                let mut names = self.slices.iter();
                let found = names.find(|(parent, place, _)| {
                    gpu.uuid.as_ref() == Some(parent) && *place == slice.instance
                });
                slice.uuid = found.map(|(_, _, uuid)| uuid.clone());
            }
        }
    }
}

/// Whether there are UUIDs that only NVML can give.
///
/// The driver may show a GPU's own UUID only once something has opened it. Its holder cannot be the
/// first, since their grant is for that UUID, so NVML is.
pub fn is_needed_for_names(inventory: &Inventory) -> bool {
    let mut gpus = inventory.gpus.iter();
    gpus.any(|gpu| !gpu.slices.is_empty() || (gpu.uuid.is_none() && is_nvidia_gpu(gpu.device)))
}

/// The driver goes on listing a GPU that has fallen off the bus, so only NVML shows the loss.
pub fn is_unreachable(readings: &[Reading], unit: GpuUnit, inventory: &Inventory) -> bool {
    let gpu = inventory.gpu(unit);
    let whole = GpuUnit::whole(unit.gpu);
    is_nvidia_gpu(gpu.device)
        && gpu.uuid.is_some()
        && reading_of(readings, whole, inventory).is_none()
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Reading {
    /// The UUID of the whole GPU.
    gpu: String,
    slice: Option<(Instance, String)>,
    pub load_percent: Option<u32>,
    pub memory_used: Option<u64>,
    pub memory_total: Option<u64>,
}

impl Reading {
    /// The driver keeps a little memory for itself even on an empty GPU.
    pub fn shows_work(&self) -> bool {
        let memory = self.memory_used.zip(self.memory_total);
        self.load_percent.is_some_and(|load| load > 0)
            || memory.is_some_and(|(used, total)| used > total / 10)
    }
}

pub fn reading_of<'a>(
    readings: &'a [Reading],
    unit: GpuUnit,
    inventory: &Inventory,
) -> Option<&'a Reading> {
    let gpu = inventory.gpu(unit).uuid.as_ref()?;
    readings.iter().find(|reading| {
        reading.gpu == *gpu && reading.slice.as_ref().map(|(instance, _)| *instance) == unit.slice
    })
}

struct Answer {
    /// The GPUs that the driver showed when it was asked.
    nodes: BTreeSet<Device>,
    /// Since boot.
    started: Duration,
    finished: Duration,
    readings: Result<Vec<Reading>>,
}

/// Asks the child, unless it has answered for these GPUs within `max_age` or has just hung.
pub fn ask(inventory: &Inventory, max_age: Duration) -> Result<Vec<Reading>> {
    static LAST: Mutex<Option<Answer>> = Mutex::new(None);
    let called = host::since_boot();
    let nodes = inventory.all_nodes();
    let mut last = host::lock(&LAST);
    if let Some(answer) = &*last {
        let has_hung =
            answer.finished - answer.started >= TIMEOUT && called < answer.finished + BACK_OFF;
        let is_fresh = called < answer.started + max_age && answer.nodes == nodes;
        if has_hung || is_fresh {
            return answer.readings.clone();
        }
    }
    let started = host::since_boot();
    let readings =
        run_child().map_err(|cause| Error::failed(format!("NVML is not available: {cause}")));
    *last = Some(Answer {
        nodes,
        started,
        finished: host::since_boot(),
        readings: readings.clone(),
    });
    readings
}

fn run_child() -> Result<Vec<Reading>, String> {
    let started = host::since_boot();
    match Program::new("/proc/self/exe")
        .args(["nvml"])
        .timeout(TIMEOUT)
        .finish()
    {
        Ok(child) => serde_json::from_str(&child.stdout).unwrap_or(Err("it crashed".into())),
        Err(_) if host::since_boot() - started >= TIMEOUT => {
            Err(format!("no answer in {} s", TIMEOUT.as_secs()))
        }
        Err(error) => Err(error.message),
    }
}

/// The child's whole work: its answer as JSON.
pub fn answer() -> Result<String> {
    crate::text::json(&read_all().map_err(describe)).cannot(|| "print NVML's readings")
}

fn describe(error: NvmlError) -> String {
    match error {
        NvmlError::LibloadingError(_) => "libnvidia-ml.so.1 does not load".to_owned(),
        other => other.to_string(),
    }
}

fn read_all() -> Result<Vec<Reading>, NvmlError> {
    let nvml = Nvml::init()?;
    let mut readings = Vec::new();
    // A GPU that has fallen off the bus, or that we may not open, costs only its own figures.
    for device in (0..nvml.device_count()?).filter_map(|index| nvml.device_by_index(index).ok()) {
        let Ok(gpu) = device.uuid() else { continue };
        let mut read = |device: &nvml_wrapper::Device, slice| {
            let memory = device.memory_info().ok();
            readings.push(Reading {
                gpu: gpu.clone(),
                slice,
                load_percent: device.utilization_rates().ok().map(|rates| rates.gpu),
                memory_used: memory.as_ref().map(|memory| memory.used),
                memory_total: memory.map(|memory| memory.total),
            });
        };
        read(&device, None);
        // The count is of slots, some of which are empty.
        for slice in (0..device.mig_device_count().unwrap_or(0))
            .filter_map(|slot| device.mig_device_by_index(slot).ok())
        {
            if let (Some(instance), Ok(uuid)) = (instance_of(&nvml, &slice), slice.uuid()) {
                read(&slice, Some((instance, uuid)));
            }
        }
    }
    Ok(readings)
}

/// nvml-wrapper does not wrap these two calls.
#[allow(unsafe_code)]
fn instance_of(nvml: &Nvml, slice: &nvml_wrapper::Device) -> Option<Instance> {
    let library = nvml.lib();
    let (gi_of, ci_of) = (
        library.nvmlDeviceGetGpuInstanceId.as_ref().ok()?,
        library.nvmlDeviceGetComputeInstanceId.as_ref().ok()?,
    );
    let (mut gi, mut ci) = (0, 0);
    // SAFETY: the handle is valid while `nvml` is open, and each call writes one unsigned int.
    let found =
        unsafe { gi_of(slice.handle(), &mut gi) == 0 && ci_of(slice.handle(), &mut ci) == 0 };
    found.then_some(Instance { gi, ci })
}
