//! Wiring the gate into a host, and taking it out again.
//!
//! Each part says what it wants as a list of changes. Only those that are not in place yet are
//! shown and made, and how to undo each is written down before it is made.

#![forbid(unsafe_code)]

pub mod assets;
mod block;
mod change;
mod impact;
pub mod ledger;
pub mod pam;
pub mod placeholders;
mod plan;
mod preflight;
mod removal;

pub use self::block::{Block, without_ours};
pub use self::change::{Action, Change, Undo};
pub use self::plan::{Plan, UNITS};
pub use self::removal::Removal;
