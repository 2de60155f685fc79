//! What only NVML knows: load, memory, who uses each GPU, and the UUIDs of MIG slices.
//!
//! It is asked in a child process that lives for a moment. Holding it open would block MIG changes
//! and driver unloads, and when it hangs or crashes it takes only that child along.

pub mod child;
pub mod library;
mod names;
mod record;

use std::collections::BTreeMap;
use std::time::Duration;

use serde::{Deserialize, Serialize};

pub use self::child::ask;
pub use self::names::{SliceNames, are_names_missing};
pub use self::record::is_late;
use crate::policy::inventory::{GpuUnit, Instance, Inventory};
use crate::policy::processes::{Context, SeenProcess};
use crate::policy::rights::is_nvidia_gpu;

/// What to do about an NVML that is slow to start.
pub const PERSISTENCE_ADVICE: &str =
    "turn persistence mode on, with nvidia-persistenced or `nvidia-smi -pm 1`";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Question {
    /// An answer this old will do, if the GPUs are the same.
    pub max_age: Duration,
    /// How long to wait for a new one. After that, the last one stands in.
    pub patience: Duration,
    /// Whether to ask even though NVML was slow a moment ago.
    pub is_urgent: bool,
}

impl Question {
    pub const FRESH: Self = Self {
        max_age: Duration::ZERO,
        patience: Duration::from_secs(5),
        is_urgent: false,
    };

    /// For what an admin is about to decide, and before a process is ended.
    pub const THOROUGH: Self = Self {
        max_age: Duration::ZERO,
        patience: Duration::from_secs(60),
        is_urgent: true,
    };
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Answer {
    /// When NVML was asked, since boot.
    pub asked_at: Duration,
    pub readings: Vec<Reading>,
}

impl Answer {
    pub fn reading_of(&self, unit: GpuUnit, inventory: &Inventory) -> Option<&Reading> {
        let gpu = inventory.gpu(unit).uuid.as_ref()?;
        self.readings.iter().find(|reading| {
            reading.gpu == *gpu
                && reading.slice.as_ref().map(|(instance, _)| *instance) == unit.slice
        })
    }

    /// The driver goes on listing a GPU that has fallen off the bus, so only NVML shows the loss.
    pub fn is_unreachable(&self, unit: GpuUnit, inventory: &Inventory) -> bool {
        let gpu = inventory.gpu(unit);
        let whole = GpuUnit::whole(unit.gpu);
        is_nvidia_gpu(gpu.device)
            && gpu.uuid.is_some()
            && self.reading_of(whole, inventory).is_none()
    }

    /// Fills in what each process has on each GPU, as far as NVML has said.
    pub fn add_contexts(&self, processes: &mut [SeenProcess], inventory: &Inventory) {
        for unit in inventory.units() {
            let reading = self.reading_of(unit, inventory);
            let Some(contexts) = reading.and_then(|reading| reading.contexts.as_ref()) else {
                continue;
            };
            for process in processes.iter_mut() {
                if crate::host::process::start_of(process.id) <= self.asked_at {
                    let context = contexts
                        .get(&process.id.pid)
                        .copied()
                        .unwrap_or(Context::Absent);
                    process.contexts.insert(inventory.own_device(unit), context);
                }
            }
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Reading {
    /// The UUID of the whole GPU.
    pub gpu: String,
    pub slice: Option<(Instance, String)>,
    pub load_percent: Option<u32>,
    pub memory_used: Option<u64>,
    pub memory_total: Option<u64>,
    pub is_persistent: Option<bool>,
    /// By pid. Absent if NVML would not list them.
    pub contexts: Option<BTreeMap<u32, Context>>,
}

impl Reading {
    pub fn has_compute_context(&self) -> bool {
        let mut contexts = self.contexts.iter().flatten();
        contexts.any(|(_, context)| *context == Context::Compute)
    }

    /// The driver keeps a little memory for itself even on an empty GPU.
    pub fn shows_work(&self) -> bool {
        let memory = self.memory_used.zip(self.memory_total);
        self.has_compute_context()
            || self.load_percent.is_some_and(|load| load > 0)
            || memory.is_some_and(|(used, total)| used > total / 10)
    }
}
