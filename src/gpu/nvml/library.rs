//! The calls into NVML. Only a child process may make them.

use std::collections::BTreeMap;
use std::thread;

use nvml_wrapper::error::NvmlError;
use nvml_wrapper::{Device, Nvml};

use super::Reading;
use crate::policy::inventory::Instance;
use crate::policy::processes::Context;

pub fn describe(error: NvmlError) -> String {
    match error {
        NvmlError::LibloadingError(_) => "libnvidia-ml.so.1 does not load".to_owned(),
        other => other.to_string(),
    }
}

/// In NVML's order. A GPU that has fallen off the bus, or that we may not open, is left out.
pub fn devices(nvml: &Nvml) -> Result<impl Iterator<Item = Device<'_>>, NvmlError> {
    let indexes = 0..nvml.device_count()?;
    // NVML waits for each GPU that it attaches, and `gpu-gate run` waits for all of them.
    let attached: Vec<_> = thread::scope(|scope| {
        let attach = |index| scope.spawn(move || nvml.device_by_index(index));
        let threads: Vec<_> = indexes.map(attach).collect();
        threads.into_iter().map(|thread| thread.join()).collect()
    });
    Ok(attached.into_iter().flatten().flatten())
}

pub(super) fn read_all() -> Result<Vec<Reading>, NvmlError> {
    let nvml = Nvml::init()?;
    let mut readings = Vec::new();
    for device in devices(&nvml)? {
        let Ok(gpu) = device.uuid() else { continue };
        readings.push(read(&device, &gpu, None));
        // The count is of slots, some of which are empty.
        for slice in (0..device.mig_device_count().unwrap_or(0))
            .filter_map(|slot| device.mig_device_by_index(slot).ok())
        {
            if let (Some(instance), Ok(uuid)) = (instance_of(&nvml, &slice), slice.uuid()) {
                readings.push(read(&slice, &gpu, Some((instance, uuid))));
            }
        }
    }
    Ok(readings)
}

fn read(device: &Device, gpu: &str, slice: Option<(Instance, String)>) -> Reading {
    let memory = device.memory_info().ok();
    Reading {
        gpu: gpu.to_owned(),
        slice,
        load_percent: device.utilization_rates().ok().map(|rates| rates.gpu),
        memory_used: memory.as_ref().map(|memory| memory.used),
        memory_total: memory.map(|memory| memory.total),
        is_persistent: device.is_in_persistent_mode().ok(),
        contexts: contexts(device).ok(),
    }
}

fn contexts(device: &Device) -> Result<BTreeMap<u32, Context>, NvmlError> {
    let mut contexts = BTreeMap::new();
    for process in device.running_graphics_processes()? {
        contexts.insert(process.pid, Context::Graphics);
    }
    // The clients of an MPS server have a list of their own, which older GPUs lack.
    let through_mps = device.mps_running_compute_processes().unwrap_or_default();
    for process in device
        .running_compute_processes()?
        .iter()
        .chain(&through_mps)
    {
        contexts.insert(process.pid, Context::Compute);
    }
    Ok(contexts)
}

/// nvml-wrapper does not wrap these two calls.
#[allow(unsafe_code)]
fn instance_of(nvml: &Nvml, slice: &Device) -> Option<Instance> {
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
