//! What only NVML knows: load, memory, and the UUIDs of MIG slices.
//!
//! It is asked in a child process that lives for a moment. Holding it open would block MIG changes
//! and driver unloads, and when it hangs or crashes it takes only that child along.

use std::sync::Mutex;
use std::time::Duration;

use nvml_wrapper::Nvml;
use nvml_wrapper::error::NvmlError;
use serde::{Deserialize, Serialize};

use crate::error::{Cannot, Result};
use crate::host::{self, command::Program};
use crate::policy::inventory::{GpuUnit, Instance, Inventory};
use crate::policy::rights::is_nvidia_gpu;
use crate::store::Stored;

const LIMIT: Duration = Duration::from_secs(5);
/// How long a timeout is remembered, so that a hung driver collects few children.
const BACK_OFF: Duration = Duration::from_secs(30);

/// The last answer, for hooks, which must not wait for NVML.
const SLICES: Stored<Slices> = Stored::at("/run/gpu-gate/slices.json");

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
struct Slices {
    slices: Vec<(String, Instance, String)>,
}

impl Slices {
    /// A GPU that did not answer, or that the caller's cgroup hides, keeps the names that it had.
    fn with(mut self, readings: &[Reading]) -> Self {
        self.slices
            .retain(|(gpu, ..)| readings.iter().all(|reading| reading.gpu != *gpu));
        let named = |reading: &Reading| {
            reading
                .slice
                .clone()
                .map(|(instance, uuid)| (reading.gpu.clone(), instance, uuid))
        };
        self.slices.extend(readings.iter().filter_map(named));
        self.slices.sort();
        self
    }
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

struct Asked {
    at: Duration,
    hung: bool,
    answer: Result<Vec<Reading>>,
}

/// Asks the child, unless it was asked within `fresh`, and keeps the slices' UUIDs.
pub fn ask(fresh: Duration) -> Result<Vec<Reading>> {
    static LAST: Mutex<Option<Asked>> = Mutex::new(None);
    let called = host::since_boot();
    let mut last = LAST.lock().unwrap_or_else(|poisoned| poisoned.into_inner());
    if let Some(Asked { at, hung, answer }) = &*last
        && called < *at + if *hung { BACK_OFF } else { fresh }
    {
        return answer.clone();
    }
    let started = host::since_boot();
    let printed = Program::new("/proc/self/exe")
        .args(["nvml"])
        .timeout(LIMIT)
        .finish();
    let answer = match printed {
        Ok(child) => {
            serde_json::from_str::<std::result::Result<Vec<Reading>, String>>(&child.stdout)
                .unwrap_or(Err("it crashed".into()))
        }
        Err(_) if host::since_boot() - started >= LIMIT => {
            Err(format!("no answer in {} s", LIMIT.as_secs()))
        }
        Err(error) => Err(error.message),
    };
    let answer = answer
        .map_err(|cause| crate::error::Error::failed(format!("NVML is not available: {cause}")));
    if let Ok(readings) = &answer
        && host::is_root()
    {
        let known = SLICES.load().ok();
        let slices = known.clone().unwrap_or_default().with(readings);
        if known.as_ref() != Some(&slices) {
            SLICES.save(&slices)?;
        }
    }
    let finished = host::since_boot();
    *last = Some(Asked {
        at: finished,
        hung: finished - started >= LIMIT,
        answer: answer.clone(),
    });
    answer
}

/// Learns the UUIDs that procfs does not show. If NVML fails, what was known stands.
///
/// The driver may show a GPU's own UUID only once something has opened it. Its holder cannot be the
/// first, since their grant is for that UUID, so NVML is.
pub fn learn_names(inventory: &Inventory) {
    if inventory
        .gpus
        .iter()
        .any(|gpu| !gpu.slices.is_empty() || (gpu.uuid.is_none() && is_nvidia_gpu(gpu.device)))
    {
        let _ = ask(Duration::ZERO);
    }
}

pub(super) fn name_slices(inventory: &mut Inventory) {
    if inventory.gpus.iter().all(|gpu| gpu.slices.is_empty()) {
        return;
    }
    for (parent, instance, uuid) in SLICES.load().unwrap_or_default().slices {
        let gpu = inventory
            .gpus
            .iter_mut()
            .find(|gpu| gpu.uuid.as_ref() == Some(&parent));
        if let Some(slice) = gpu.and_then(|gpu| {
            gpu.slices
                .iter_mut()
                .find(|slice| slice.instance == instance)
        }) {
            slice.uuid = Some(uuid);
        }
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
