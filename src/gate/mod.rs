//! The one path to the kernel. [`Gate::transact`] takes the lock, reads the records, has `policy`
//! decide, saves the result, writes the maps and logs the events. Boot, reload, the daemon and the
//! hooks all go through it.
//!
//! The other files here do what is slow, such as asking NSS, a scheduler or the driver, before or
//! after a transaction.

#![forbid(unsafe_code)]

mod borrowing;
mod cleanups;
pub mod config_file;
mod configure;
mod conflicts;
pub mod containers;
mod gpus;
mod grants;
mod history;
mod jobs;
mod kernel;
mod load;
mod login;
mod machine;
mod processes;
mod queue;
mod resolve;
mod summary;
mod switch;
mod transaction;
mod upkeep;

#[cfg(test)]
mod tests;

use std::sync::Mutex;

pub use self::borrowing::Lending;
pub use self::cleanups::CleanupReport;
pub use self::grants::Granted;
use self::kernel::{HostsFilter, Kernel};
use self::machine::Machine;
use crate::error::Result;
use crate::policy::event::Event;
use crate::store::Store;

/// Is given the events of each transaction, once the lock is free again.
pub type Listener = Box<dyn Fn(&[Event]) + Send + Sync>;

pub struct Gate {
    pub store: Store,
    machine: Box<dyn Machine>,
    kernel: Box<dyn Kernel>,
    listener: Listener,
    /// Held from before a placeholder is asked for until its grant is stored, and while any is
    /// cancelled.
    reserving: Mutex<()>,
    login_cache: login::Cache,
}

impl Gate {
    fn new(
        store: Store,
        machine: Box<dyn Machine>,
        kernel: Box<dyn Kernel>,
        listener: Listener,
    ) -> Self {
        Self {
            store,
            machine,
            kernel,
            listener,
            reserving: Mutex::default(),
            login_cache: login::Cache::default(),
        }
    }

    pub fn of_host(listener: Listener) -> Result<Self> {
        Ok(Self::new(
            Store::of_host()?,
            Box::new(machine::ThisHost),
            Box::new(HostsFilter),
            listener,
        ))
    }
}
