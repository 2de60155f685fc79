//! Rights: small numbers that stand for "may open these nodes".
//!
//! Each follows from a device number alone, so no table has to change in step with the rules.

use super::inventory::{
    DRM_MAJOR, Device, GpuUnit, Inventory, LAST_GPU_MINOR, MODESET, NVIDIA_MAJOR,
};

// Where each kind of right starts. A right is that number plus the minor of a device.
const WHOLE_NVIDIA_GPUS: u32 = 256;
const WHOLE_DRM_GPUS: u32 = 512;
const CAPS: u32 = 1024;

/// The length of the bitmap that holds a set of rights in the filter, in 64-bit words.
pub const RIGHT_WORDS: usize = 84;

/// The capability minors that belong to MIG instances. The others configure the driver.
pub const MIG_CAPS: std::ops::RangeInclusive<u32> = 3..=4322;

/// The last render minor that can stand for a GPU.
pub const LAST_RENDER_MINOR: u32 = CAPS - WHOLE_DRM_GPUS - 1;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Right(pub u32);

impl Right {
    /// A right that no rule gives. It has the number of `/dev/nvidiactl`, which is not gated.
    pub const NOBODYS: Self = Self(255);

    /// Opens nothing, and marks the holder of an AMD GPU. The right to [`MODESET`] marks the holder
    /// of an NVIDIA one.
    pub const ANY_AMD_GPU: Self = Self(253);

    /// Opens one NVIDIA or capability node and nothing else.
    pub fn node(device: Device) -> Self {
        if device.major == NVIDIA_MAJOR {
            Self(device.minor)
        } else {
            Self(CAPS + device.minor)
        }
    }

    /// Opens every node of the GPU that `device` stands for.
    pub fn whole(device: Device) -> Self {
        if device.major == DRM_MAJOR {
            Self(WHOLE_DRM_GPUS + device.minor)
        } else {
            Self(WHOLE_NVIDIA_GPUS + device.minor)
        }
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
        } else {
            rights.push(Self::ANY_AMD_GPU);
        }
        rights
    }
}

/// Whether this is the `/dev/nvidiaN` of a GPU, present or not.
pub fn is_nvidia_gpu(device: Device) -> bool {
    device.major == NVIDIA_MAJOR && device.minor <= LAST_GPU_MINOR
}
