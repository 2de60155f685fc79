//! Rights: small numbers that stand for "may open these nodes".
//!
//! Each follows from a device number alone, so no table has to change in step with the rules.

use super::inventory::{
    DRM_MAJOR, Device, GpuUnit, Inventory, LAST_GPU_MINOR, MODESET, NVIDIA_MAJOR,
};

const WHOLE_NVIDIA_GPUS: u32 = 256;
const WHOLE_DRM_GPUS: u32 = 512;
const CAPS: u32 = 1024;
pub const RIGHT_WORDS: usize = 84;

/// The capability minors that belong to MIG instances. The others configure the driver.
pub const MIG_CAPS: std::ops::RangeInclusive<u32> = 3..=4322;

/// The last render minor that can stand for a GPU.
pub const LAST_RENDER_MINOR: u32 = CAPS - WHOLE_DRM_GPUS - 1;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Right(pub u32);

impl Right {
    /// Opens one NVIDIA or capability node and nothing else.
    pub fn node(device: Device) -> Self {
        Self(if device.major == NVIDIA_MAJOR {
            device.minor
        } else {
            CAPS + device.minor
        })
    }

    /// Opens every node of the GPU that `device` stands for.
    pub fn whole(device: Device) -> Self {
        Self(
            device.minor
                + if device.major == DRM_MAJOR {
                    WHOLE_DRM_GPUS
                } else {
                    WHOLE_NVIDIA_GPUS
                },
        )
    }

    /// What the holder of `unit` gets.
    pub fn of(unit: GpuUnit, inventory: &Inventory) -> Vec<Self> {
        let device = inventory.gpu(unit).device;
        let mut rights = match unit.slice {
            None => vec![Self::whole(device)],
            Some(_) => inventory
                .devices(unit)
                .into_iter()
                .map(Self::node)
                .collect(),
        };
        if device.major == NVIDIA_MAJOR {
            rights.push(Self::node(MODESET));
        }
        rights
    }
}

/// Whether this is the `/dev/nvidiaN` of a GPU, present or not.
pub fn is_nvidia_gpu(device: Device) -> bool {
    device.major == NVIDIA_MAJOR && device.minor <= LAST_GPU_MINOR
}
