//! Asking the CUDA driver which GPUs it finds. It creates no context, and so uses no GPU memory.
//!
//! CUDA keeps its first answer for as long as the process lives, so only a child may ask.

#![allow(unsafe_code)]

use std::ffi::{c_int, c_uint};

use libloading::{Library, Symbol};

const SUCCESS: c_int = 0;
const NO_DEVICE: c_int = 100;

type Init = extern "C" fn(c_uint) -> c_int;
type DeviceGet = extern "C" fn(&mut c_int, c_int) -> c_int;
type DeviceGetUuid = extern "C" fn(&mut [u8; 16], c_int) -> c_int;

/// The UUIDs of device 0, 1 and so on.
pub fn list() -> Result<Vec<String>, String> {
    // SAFETY: the driver's library is made to be loaded like this. It is never unloaded, since it
    // starts threads.
    let library = unsafe { Library::new("libcuda.so.1") };
    let library = Box::leak(Box::new(library.map_err(|_| "libcuda.so.1 does not load")?));
    let describe = |error: libloading::Error| error.to_string();
    // SAFETY: the three types are those of cuda.h.
    let (init, get, get_uuid): (Symbol<Init>, Symbol<DeviceGet>, Symbol<DeviceGetUuid>) = unsafe {
        (
            library.get(b"cuInit").map_err(describe)?,
            library.get(b"cuDeviceGet").map_err(describe)?,
            library.get(b"cuDeviceGetUuid").map_err(describe)?,
        )
    };
    match init(0) {
        SUCCESS => {}
        NO_DEVICE => return Ok(Vec::new()),
        error => return Err(format!("cuInit returned error {error}")),
    }
    let mut uuids = Vec::new();
    for ordinal in 0.. {
        let mut device = 0;
        let mut uuid = [0; 16];
        if get(&mut device, ordinal) != SUCCESS || get_uuid(&mut uuid, device) != SUCCESS {
            break;
        }
        uuids.push(show_uuid(uuid));
    }
    Ok(uuids)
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
