//! Wiring the gate into a host, and taking it out again.
//!
//! Each part says what it wants as a list of changes. Only those that are not in place yet are
//! shown and made, and how to undo each is written down before it is made.

#![forbid(unsafe_code)]

mod additions;
pub mod assets;
mod borrowing;
mod docker;
mod impact;
pub mod ledger;
pub mod pam;
mod pam_auth_update;
pub mod placeholders;
mod plan;
mod preflight;
mod preview;
mod removal;

pub use self::plan::{Options, Plan};
pub use self::removal::{Removal, check_unwired};

pub const UNITS: [&str; 2] = ["gpu-gate-early.service", "gpu-gate.service"];

/// The part of the ledger that lists the files which a binary with no package has installed.
const FILES: &str = "files";
