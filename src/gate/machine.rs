//! What the gate asks of the machine that it runs on. Unit tests give it another.

use std::time::Duration;

use crate::container::api;
use crate::error::Result;
use crate::gpu::Discovery;
use crate::gpu::nvml::{self, Answer, Question};
use crate::host::descriptors::{self, Found, Search};
use crate::host::directory::Directory;
use crate::host::process::{self, Handle};
use crate::host::{self, users};
use crate::policy::config::Config;
use crate::policy::event::Signal;
use crate::policy::inventory::Inventory;
use crate::policy::processes::Liveness;
use crate::policy::records::ProcessId;
use crate::policy::time::Now;
use crate::scheduler::{self, Scheduler};
use crate::store::Store;

pub trait Machine: Send + Sync {
    fn now(&self) -> Result<Now>;

    /// See [`Discovery`].
    fn discover(&self, store: &Store, with_amd: bool, last: Inventory) -> Result<Inventory>;

    /// See [`nvml::ask`].
    fn ask_nvml(&self, store: &Store, inventory: &Inventory, question: Question) -> Result<Answer>;

    fn directory(&self) -> &dyn Directory;

    fn schedulers(&self, config: &Config) -> Vec<Box<dyn Scheduler>>;

    fn find_processes(&self, search: &Search) -> Result<Found>;

    fn liveness(&self, process: ProcessId) -> Liveness;

    /// Does nothing if the process has gone.
    fn signal(&self, process: ProcessId, signal: Signal);

    /// Returns when all of them have gone, or after `timeout`.
    fn wait_for_exits(&self, processes: &[ProcessId], timeout: Duration);

    /// Returns when it has stopped, or is found to be gone.
    fn stop_container(&self, id: &str, grace: Duration) -> Result<()>;
}

pub struct ThisHost;

impl Machine for ThisHost {
    fn now(&self) -> Result<Now> {
        host::now()
    }

    fn discover(&self, store: &Store, with_amd: bool, last: Inventory) -> Result<Inventory> {
        // Before setup, looking must leave nothing behind.
        let store = store.is_set_up()?.then_some(store);
        Discovery::of_host(with_amd, last, store).run()
    }

    fn ask_nvml(&self, store: &Store, inventory: &Inventory, question: Question) -> Result<Answer> {
        nvml::ask(store, inventory, question)
    }

    fn directory(&self) -> &dyn Directory {
        &users::Nss
    }

    fn schedulers(&self, config: &Config) -> Vec<Box<dyn Scheduler>> {
        scheduler::all(config)
    }

    fn find_processes(&self, search: &Search) -> Result<Found> {
        let mut found = descriptors::search(search)?;
        found
            .processes
            .retain(|process| !nvml::child::is_our_child(process));
        Ok(found)
    }

    fn liveness(&self, process: ProcessId) -> Liveness {
        process::liveness(process)
    }

    fn signal(&self, process: ProcessId, signal: Signal) {
        let signal = match signal {
            Signal::Term => rustix::process::Signal::TERM,
            Signal::Kill => rustix::process::Signal::KILL,
        };
        if let Some(handle) = Handle::of(process) {
            let _ = handle.signal(signal);
        }
    }

    fn stop_container(&self, id: &str, grace: Duration) -> Result<()> {
        api::stop(id, grace)
    }

    fn wait_for_exits(&self, processes: &[ProcessId], timeout: Duration) {
        let mut remaining = processes.to_vec();
        host::wait_until(timeout, || {
            remaining.retain(|&process| process::liveness(process) != Liveness::Gone);
            remaining.is_empty()
        });
    }
}
