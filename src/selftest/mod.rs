//! `gpu-gate selftest`: discovery and the filter against this machine's real GPUs.
//!
//! It needs no installation, and touches neither the host's gate nor its records.

#![forbid(unsafe_code)]

mod agreement;
mod enforcement;
pub mod report;
pub mod scratch;
pub mod tools;

use self::report::{Report, Step, Steps};
use crate::host;

/// Gives each step to `listener` as soon as it is over.
pub fn run(listener: &dyn Fn(&Step)) -> Report {
    let mut steps = Steps::new(listener);
    let inventory = agreement::find_gpus(&mut steps);
    if !inventory.gpus.is_empty() {
        if host::is_root() {
            enforcement::run(&inventory, &mut steps);
        } else {
            steps.skip("filter", "loading it needs root: run this again with sudo");
        }
    }
    Report::new(&inventory, steps)
}
