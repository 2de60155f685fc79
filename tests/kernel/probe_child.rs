//! What a new, unprivileged process finds.
//! CUDA keeps its first answer, so each question gets a process of its own.

use std::ffi::{c_int, c_uint, c_void};
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};

use nvml_wrapper::Nvml;
use nvml_wrapper::error::NvmlError;
use serde::{Deserialize, Serialize};

use super::scratch::Scratch;
use crate::gpu;
use crate::host::command::{self, Program};

/// A system account, so that a gate on this host lets it pass. The scratch rules exempt only root.
pub const UID: u32 = 1;
const IS_CHILD: &str = "GPU_GATE_WITNESS";
const CUDA_ERROR_NO_DEVICE: c_int = 100;

/// The UUIDs that each way of looking for GPUs finds. `None` where that tool is not installed.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct Seen {
    pub opened: Vec<String>,
    nvml: Option<Vec<String>>,
    nvidia_smi: Option<Vec<String>>,
    cuda: Option<Vec<String>>,
}

impl Seen {
    pub fn by_child_in(scratch: &Scratch) -> Self {
        let mut command = Command::new("/proc/self/exe");
        command.args([
            "--ignored",
            "--exact",
            "--nocapture",
            "kernel_tests::probe_child::child",
        ]);
        command
            .env(IS_CHILD, "1")
            .env_remove("CUDA_VISIBLE_DEVICES")
            .current_dir("/")
            .uid(UID)
            .gid(UID);
        let child = command
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        scratch.adopt(child.id());
        let printed = String::from_utf8(child.wait_with_output().unwrap().stdout).unwrap();
        let answer = printed.lines().find(|line| line.starts_with('{'));
        serde_json::from_str(answer.expect("the child failed")).unwrap()
    }

    pub fn narrowed_to(&self, gpus: &[&str]) -> Self {
        let narrow = |all: &Vec<String>| {
            all.iter()
                .filter(|gpu| gpus.contains(&gpu.as_str()))
                .cloned()
                .collect()
        };
        Self {
            opened: narrow(&self.opened),
            nvml: self.nvml.as_ref().map(narrow),
            nvidia_smi: self.nvidia_smi.as_ref().map(narrow),
            cuda: self.cuda.as_ref().map(narrow),
        }
    }

    /// Names the tools that find `gpu`. The others are reported as skipped: that they do not find
    /// it under the filter will prove nothing.
    pub fn witnesses_of(&self, gpu: &String) -> String {
        let mut names = vec!["open(2)"];
        for (name, found) in [
            ("NVML", &self.nvml),
            ("`nvidia-smi -L`", &self.nvidia_smi),
            ("CUDA", &self.cuda),
        ] {
            match found {
                Some(found) if found.contains(gpu) => names.push(name),
                Some(_) => {
                    println!("SKIPPED: {name}, which does not find {gpu} even with no filter")
                }
                None => println!("SKIPPED: {name}, which is not installed"),
            }
        }
        names.join(", ")
    }
}

#[test]
#[ignore = "a part of `make test-gpu`"]
fn child() {
    if std::env::var_os(IS_CHILD).is_none() {
        return;
    }
    // The parent closes this once it has moved us.
    std::io::read_to_string(std::io::stdin()).unwrap();
    let gpus = gpu::Discovery::of_host(false, None).run().unwrap().gpus;
    let nvml = match list_by_nvml() {
        Err(NvmlError::LibloadingError(_)) => None,
        listed => Some(
            listed
                .unwrap_or_default()
                .into_iter()
                .map(|(uuid, _)| uuid)
                .collect(),
        ),
    };
    let nvidia_smi = command::find("nvidia-smi").map(|program| {
        let printed = Program::new(program).args(["-L"]).finish().unwrap().stdout;
        printed
            .split([' ', ')'])
            .filter(|word| word.starts_with("GPU-"))
            .map(Into::into)
            .collect()
    });
    let opened = gpus
        .iter()
        .filter(|gpu| std::fs::File::open(gpu.node()).is_ok())
        .map(|gpu| gpu.name())
        .collect();
    let seen = Seen {
        opened,
        nvml,
        nvidia_smi,
        cuda: list_by_cuda(),
    };
    println!("\n{}", serde_json::to_string(&seen).unwrap());
}

/// The UUID and minor of each GPU that this process may use, in NVML's order.
pub fn list_by_nvml() -> Result<Vec<(String, u32)>, NvmlError> {
    let nvml = Nvml::init()?;
    let devices = (0..nvml.device_count()?).filter_map(|index| nvml.device_by_index(index).ok());
    devices
        .map(|device| Ok((device.uuid()?, device.minor_number()?)))
        .collect()
}

#[allow(unsafe_code)]
fn list_by_cuda() -> Option<Vec<String>> {
    type Init = extern "C" fn(c_uint) -> c_int;
    type Get = extern "C" fn(&mut c_int, c_int) -> c_int;
    type GetUuid = extern "C" fn(&mut [u8; 16], c_int) -> c_int;
    // SAFETY: the library is never closed, the pointers are checked, and the types are cuda.h's.
    let (init, get, get_uuid) = unsafe {
        let library = libc::dlopen(c"libcuda.so.1".as_ptr(), libc::RTLD_NOW);
        if library.is_null() {
            return None;
        }
        let symbols = [c"cuInit", c"cuDeviceGet", c"cuDeviceGetUuid"]
            .map(|name| libc::dlsym(library, name.as_ptr()));
        assert!(
            !symbols.iter().any(|symbol| symbol.is_null()),
            "libcuda.so.1 lacks a function"
        );
        (
            std::mem::transmute::<*mut c_void, Init>(symbols[0]),
            std::mem::transmute::<*mut c_void, Get>(symbols[1]),
            std::mem::transmute::<*mut c_void, GetUuid>(symbols[2]),
        )
    };
    let result = init(0);
    if result != 0 && result != CUDA_ERROR_NO_DEVICE {
        eprintln!("cuInit returned {result}");
    }
    let mut uuids = Vec::new();
    for ordinal in 0.. {
        let mut device = 0;
        let mut uuid = [0; 16];
        if get(&mut device, ordinal) != 0 || get_uuid(&mut uuid, device) != 0 {
            break;
        }
        uuids.push(show_uuid(uuid));
    }
    Some(uuids)
}

fn show_uuid(bytes: [u8; 16]) -> String {
    let hex = format!("{:032x}", u128::from_be_bytes(bytes));
    let groups = [
        &hex[..8],
        &hex[8..12],
        &hex[12..16],
        &hex[16..20],
        &hex[20..],
    ];
    format!("GPU-{}", groups.join("-"))
}
