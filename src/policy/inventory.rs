//! The GPUs of this host, and the different numbers that they go by.

use std::collections::BTreeSet;
use std::fmt::{self, Display};

use serde::{Deserialize, Serialize};

pub const NVIDIA_MAJOR: u32 = 195;
pub const LAST_GPU_MINOR: u32 = 247;
pub const MODESET: Device = Device {
    major: NVIDIA_MAJOR,
    minor: 254,
};
pub const DRM_MAJOR: u32 = 226;

/// A character device.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Device {
    pub major: u32,
    pub minor: u32,
}

/// A GPU's position in PCI order, which is not its minor. nvidia-smi shows root the same index while
/// every GPU works.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Index(pub usize);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct PciAddress {
    domain: u32,
    bus: u8,
    slot: u8,
    function: u8,
}

impl PciAddress {
    /// Reads the kernel's `0000:3b:00.0`, NVML's `00000000:3B:00.0` and lspci's `3b:00.0`.
    pub fn parse(text: &str) -> Option<Self> {
        let (rest, function) = text.rsplit_once('.')?;
        let (rest, slot) = rest.rsplit_once(':')?;
        let (domain, bus) = rest.rsplit_once(':').unwrap_or(("0", rest));
        Some(Self {
            domain: u32::from_str_radix(domain, 16).ok()?,
            bus: u8::from_str_radix(bus, 16).ok()?,
            slot: u8::from_str_radix(slot, 16).ok()?,
            function: u8::from_str_radix(function, 16).ok()?,
        })
    }
}

impl Display for PciAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self {
            domain,
            bus,
            slot,
            function,
        } = self;
        write!(f, "{domain:04x}:{bus:02x}:{slot:02x}.{function:x}")
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Gpu {
    pub pci: PciAddress,
    /// Absent until the driver has read it from the card.
    pub uuid: Option<String>,
    pub model: String,
    /// The node that stands for the GPU: `/dev/nvidiaN`, or an AMD GPU's render node.
    pub device: Device,
    /// Its card and render nodes.
    pub drm: Vec<Device>,
    pub slices: Vec<MigSlice>,
}

impl Gpu {
    pub fn node(&self) -> String {
        match self.device.major {
            NVIDIA_MAJOR => format!("/dev/nvidia{}", self.device.minor),
            _ => format!("/dev/dri/renderD{}", self.device.minor),
        }
    }

    /// What records call it: its UUID, or its PCI address while it has none.
    pub fn name(&self) -> String {
        self.uuid.clone().unwrap_or_else(|| self.pci.to_string())
    }

    fn is_named(&self, name: &str) -> bool {
        self.uuid.as_deref() == Some(name) || PciAddress::parse(name) == Some(self.pci)
    }
}

/// A MIG slice's GPU instance and compute instance.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Instance {
    pub gi: u32,
    pub ci: u32,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct MigSlice {
    pub instance: Instance,
    /// Absent unless NVML was asked, since nothing else knows a slice's UUID.
    pub uuid: Option<String>,
    /// The capability nodes of its GPU instance and its compute instance.
    pub caps: [Device; 2],
}

/// Something that can be held, in one inventory: a whole GPU or a slice of one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct GpuUnit {
    pub gpu: Index,
    pub slice: Option<Instance>,
}

impl GpuUnit {
    pub fn whole(gpu: Index) -> Self {
        Self { gpu, slice: None }
    }

    pub fn overlaps(self, other: Self) -> bool {
        self.gpu == other.gpu
            && (self.slice == other.slice || self.slice.is_none() || other.slice.is_none())
    }
}

/// `2`, or `2/1.0` for a slice.
impl Display for GpuUnit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.gpu.0)?;
        if let Some(Instance { gi, ci }) = self.slice {
            write!(f, "/{gi}.{ci}")?;
        }
        Ok(())
    }
}

/// A unit as records store it: by a name that stays the same when the GPUs' indexes change.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct GpuId {
    pub gpu: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub slice: Option<Instance>,
    /// If set, the id does not match a slice that is made later with the same instance numbers.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub slice_uuid: Option<String>,
}

impl GpuId {
    /// Whether its name is an NVIDIA UUID. Those have five groups of digits, and AMD's have one.
    pub fn is_nvidias(&self) -> bool {
        self.gpu
            .strip_prefix("GPU-")
            .is_some_and(|digits| digits.contains('-'))
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Inventory {
    /// NVIDIA's in PCI order, then any others.
    pub gpus: Vec<Gpu>,
    /// The major of the MIG capability nodes, which changes when the driver reloads.
    pub caps_major: Option<u32>,
    /// GPUs whose driver does not say what they are, each with its DRM nodes. Nobody can be given
    /// one.
    pub unidentified: Vec<(PciAddress, Vec<Device>)>,
    /// The nodes of AMD partitions that belong to no known card. Nobody can be given one.
    #[serde(default)]
    pub unused_partitions: Vec<Device>,
    /// Each card that its driver has described, with a number that changes when a driver is bound
    /// to it anew. Until then the driver need not be asked again.
    #[serde(default)]
    pub bindings: Vec<(PciAddress, u64)>,
}

impl Inventory {
    pub fn gpu_at(&self, pci: PciAddress) -> Option<&Gpu> {
        self.gpus.iter().find(|gpu| gpu.pci == pci)
    }

    pub fn has_slices(&self) -> bool {
        self.gpus.iter().any(|gpu| !gpu.slices.is_empty())
    }

    /// Whether NVIDIA's driver is loaded, and so NVML is worth asking.
    pub fn has_nvidia_driver(&self) -> bool {
        self.caps_major.is_some() || self.gpus.iter().any(|gpu| gpu.device.major == NVIDIA_MAJOR)
    }

    pub fn binding_at(&self, pci: PciAddress) -> Option<u64> {
        let found = self.bindings.iter().find(|(address, _)| *address == pci);
        found.map(|(_, binding)| *binding)
    }

    /// Every node that belongs to one GPU or slice.
    pub fn all_nodes(&self) -> BTreeSet<Device> {
        let mut nodes = BTreeSet::new();
        for gpu in &self.gpus {
            nodes.insert(gpu.device);
            nodes.extend(&gpu.drm);
            nodes.extend(gpu.slices.iter().map(|slice| slice.caps[1]));
        }
        nodes
    }

    pub fn gpu(&self, unit: GpuUnit) -> &Gpu {
        &self.gpus[unit.gpu.0]
    }

    pub fn slice(&self, unit: GpuUnit) -> Option<&MigSlice> {
        self.gpu(unit)
            .slices
            .iter()
            .find(|slice| Some(slice.instance) == unit.slice)
    }

    pub fn whole_gpus(&self) -> impl Iterator<Item = GpuUnit> + use<> {
        (0..self.gpus.len()).map(|index| GpuUnit::whole(Index(index)))
    }

    /// Each GPU, followed by its slices.
    pub fn units(&self) -> impl Iterator<Item = GpuUnit> {
        self.whole_gpus().flat_map(|whole| {
            let slices = self.gpu(whole).slices.iter();
            std::iter::once(whole).chain(slices.map(move |slice| GpuUnit {
                slice: Some(slice.instance),
                ..whole
            }))
        })
    }

    /// The id for a job's record. A running job keeps its slice in place, so this needs no NVML.
    pub fn id(&self, unit: GpuUnit) -> GpuId {
        GpuId {
            gpu: self.gpu(unit).name(),
            slice: unit.slice,
            slice_uuid: None,
        }
    }

    /// The id for a record that may outlast a repartitioning.
    pub fn id_with_slice_uuid(&self, unit: GpuUnit) -> GpuId {
        GpuId {
            slice_uuid: self.slice(unit).and_then(|slice| slice.uuid.clone()),
            ..self.id(unit)
        }
    }

    /// The index that the GPU with this UUID or PCI address has now.
    pub fn index_of(&self, name: &str) -> Option<Index> {
        self.gpus
            .iter()
            .position(|gpu| gpu.is_named(name))
            .map(Index)
    }

    /// The unit that a record means, if it is still present.
    pub fn resolve(&self, id: &GpuId) -> Option<GpuUnit> {
        let unit = GpuUnit {
            gpu: self.index_of(&id.gpu)?,
            slice: id.slice,
        };
        if id.slice.is_none() {
            return Some(unit);
        }
        let slice = self.slice(unit)?;
        if id.slice_uuid.is_some() && id.slice_uuid != slice.uuid {
            return None;
        }
        Some(unit)
    }

    /// Those of `ids` that are present.
    pub fn resolve_all(&self, ids: &[GpuId]) -> Vec<GpuUnit> {
        ids.iter().filter_map(|id| self.resolve(id)).collect()
    }

    /// The narrowest unit that a device node belongs to. A GPU instance's capability is shared by
    /// its slices, and so belongs to none.
    pub fn owner_of(&self, device: Device) -> Option<GpuUnit> {
        self.units().find(|&unit| match self.slice(unit) {
            Some(slice) => slice.caps[1] == device,
            None => self.gpu(unit).device == device || self.gpu(unit).drm.contains(&device),
        })
    }

    /// The nodes that it takes to use a unit.
    pub fn devices(&self, unit: GpuUnit) -> Vec<Device> {
        let mut devices = vec![self.gpu(unit).device];
        if let Some(slice) = self.slice(unit) {
            devices.extend(slice.caps);
        }
        devices
    }

    /// The node that sets a unit apart from the others.
    pub fn own_device(&self, unit: GpuUnit) -> Device {
        match self.slice(unit) {
            Some(slice) => slice.caps[1],
            None => self.gpu(unit).device,
        }
    }

    /// The path of that node.
    pub fn own_node(&self, unit: GpuUnit) -> String {
        match self.slice(unit) {
            Some(slice) => format!("/dev/nvidia-caps/nvidia-cap{}", slice.caps[1].minor),
            None => self.gpu(unit).node(),
        }
    }

    /// What `CUDA_VISIBLE_DEVICES` calls a unit.
    pub fn uuid(&self, unit: GpuUnit) -> Option<String> {
        let parent = self.gpu(unit).uuid.clone();
        let Some(slice) = self.slice(unit) else {
            return parent;
        };
        if slice.uuid.is_some() {
            return slice.uuid.clone();
        }
        let Instance { gi, ci } = slice.instance;
        Some(format!("MIG-{}/{gi}/{ci}", parent?))
    }

    /// `GPU 2 (/dev/nvidia0)`
    pub fn describe(&self, unit: GpuUnit) -> String {
        format!("GPU {unit} ({})", self.gpu(unit).node())
    }
}
