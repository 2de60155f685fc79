//! Wiring the gate into a host, and taking it out again.
//!
//! Each part says what it wants as a list of changes. Only those that are not in place yet are
//! shown and made, and how to undo each is written down before it is made.

#![forbid(unsafe_code)]

mod additions;
pub mod assets;
mod audit;
mod borrowing;
mod docker;
pub mod image;
mod impact;
pub mod ledger;
pub mod pam;
mod pam_auth_update;
pub mod placeholders;
mod plan;
mod preflight;
mod preview;
mod removal;
mod steps;
mod units;

pub use self::plan::{Options, Plan};
pub use self::preview::Preview;
pub use self::removal::{Removal, check_unwired};
pub use self::units::UNITS;

// The parts of the ledger, apart from one for each scheduler.

/// The files that a binary with no package has installed.
const FILES: &str = "files";
const AUDIT: &str = "config";
const ADDITIONS: &str = "additions";
const PAM: &str = "pam";
const DOCKER: &str = "docker";
const ENABLING: &str = "units";
