//! Who held which GPU when, worked out from the event log.
//!
//! [`Tracker`] follows the events, and tells a [`Sink`] of each stretch of time that has ended. So
//! memory grows with what is held at once, and not with the length of the log.

pub mod boots;
pub mod counter;
pub mod period;
pub mod sampler;
pub mod stays;
pub mod sums;
mod tracker;

#[cfg(test)]
mod tests;

use serde::{Deserialize, Serialize};

pub use self::tracker::Tracker;
use super::event::LoggedGpu;
use super::records::Account;

/// A time since 1970, or a length of time.
pub type Milliseconds = i64;

/// A job or a grant.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Holder {
    /// Absent for a grant.
    pub scheduler: Option<String>,
    pub id: String,
    pub user: Account,
    /// The group that a grant was made to.
    pub group: Option<String>,
    pub reason: String,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Load {
    #[default]
    Unknown,
    Idle,
    Busy,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Ending {
    Finished,
    /// It was found to be over at that time, and may have ended earlier.
    Unreported,
    Expired,
    Revoked,
    Released,
    PlaceholderEnded,
    Suspended,
    /// That is the last time at which the host is known to have been up.
    HostDown,
}

/// A time in which one holder had a fixed part of one GPU, and its load did not change.
#[derive(Clone, Copy)]
pub struct Share<'a> {
    pub user: &'a Account,
    /// The stored name of the whole GPU.
    pub gpu: &'a str,
    pub from: Milliseconds,
    pub to: Milliseconds,
    pub fraction: f64,
    pub load: Load,
}

/// An unbroken time in which one holder had one GPU or slice.
pub struct Stay<'a> {
    pub holder: &'a Holder,
    pub gpu: &'a LoggedGpu,
    pub from: Milliseconds,
    pub to: Milliseconds,
    /// Absent if it goes on.
    pub ending: Option<Ending>,
}

pub trait Sink {
    fn share(&mut self, _: Share) {}

    fn stay(&mut self, _: Stay) {}

    /// The log has an event from this time. The first call is for its oldest.
    fn event(&mut self, _at: Milliseconds) {}

    /// A user has started a container that had GPUs.
    fn container(&mut self, _name: &str, _user: &Account, _at: Milliseconds) {}

    fn new_boot(&mut self) {}
}
