//! The daemon: the D-Bus interface, and the work that follows from time passing.
//!
//! It holds no state that enforcement depends on, and may be killed at any moment.

#![forbid(unsafe_code)]

mod api;
mod authorizer;
mod borrowers;
mod changes;
mod denials;
mod history;
mod internal;
mod lender;
mod notifier;
mod pins;
mod queue;
mod reports;
mod unplaced_logins;
mod watcher;

use std::ffi::CString;
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::Duration;

use sd_notify::NotifyState;

use self::api::GateInterface;
use self::authorizer::Authorizer;
use self::internal::Internal;
use self::watcher::Watcher;
use crate::bus::{NAME, OBJECT};
use crate::error::{Cannot, Error, Result};
use crate::gate::Gate;
use crate::host::{self, journal::OrWarn, systemd};
use crate::memory;
use crate::policy::history::sampler::Sampler;

/// How often names are resolved again, and the kernel is compared with the records.
const UPKEEP_EVERY: Duration = Duration::from_secs(60);

const SHORTEST_REST: Duration = Duration::from_secs(1);

/// Returns only on failure. When the bus goes away, systemd starts the daemon again.
pub fn run(gate: &'static Gate) -> Result<()> {
    host::require_root()?;
    gate.require_set_up()?;
    let authorizer = Arc::new(Authorizer::default());
    let queue = queue::Reviewer::start(gate);
    let lender = Arc::new(lender::Lender::new(gate)?);
    let (refresh, refresh_requests) = mpsc::sync_channel(1);
    let public = GateInterface {
        gate,
        authorizer: authorizer.clone(),
        denials: denials::Log::start(gate)?,
        lender: lender.clone(),
        queue: queue.clone(),
        reports: Arc::new(reports::Reports::new(gate, queue.clone(), refresh)),
    };
    let internal = Internal {
        gate,
        authorizer,
        sweeper: unplaced_logins::Sweeper::start(),
        queue: queue.clone(),
    };
    let (tidy, tidy_requests) = mpsc::sync_channel(1);
    // Made before any call is served, so that it misses no event.
    let watcher = Watcher::new(gate, queue, lender.clone(), tidy)?;
    zbus::block_on(async {
        let bus = systemd::bus()
            .serve_at(OBJECT, public)
            .serve_at(OBJECT, internal)
            .name(NAME)
            .build()
            .await
            .cannot(|| format!("take the name {NAME} on the system bus"))?;
        let signals = bus.clone();
        spawn("watcher", move || watcher.run(&signals));
        let lenders_bus = bus.clone();
        spawn("lender", move || lender.run(&lenders_bus));
        spawn("refresh", move || refresh_forever(gate, &refresh_requests));
        spawn("containers", move || {
            tidy_containers_forever(gate, &tidy_requests)
        });
        sd_notify::notify(&[NotifyState::Ready])
            .cannot(|| "tell systemd that the daemon is ready")?;
        bus.closed().await;
        Err(Error::failed("the system bus has gone away"))
    })
}

/// This has a thread of its own, since NSS, the schedulers and the driver can hang.
fn refresh_forever(gate: &Gate, requests: &mpsc::Receiver<()>) {
    let mut sampler = Sampler::default();
    loop {
        gate.refresh().or_warn();
        gate.drop_finished_jobs().or_warn();
        gate.log_load(&mut sampler).or_warn();
        memory::release_unused();
        // However often it is asked for, it rests in between.
        thread::sleep(SHORTEST_REST);
        let _ = requests.recv_timeout(UPKEEP_EVERY - SHORTEST_REST);
    }
}

/// This has a thread of its own, since Docker can hang. The watcher asks for each pass.
fn tidy_containers_forever(gate: &Gate, requests: &mpsc::Receiver<()>) {
    while requests.recv().is_ok() {
        gate.tidy_containers().or_warn();
    }
}

/// Starts a thread that never ends. If it does, so does the daemon, rather than run on without it.
fn spawn(name: &'static str, work: impl FnOnce() + Send + 'static) {
    thread::spawn(move || {
        if let Ok(name) = CString::new(name) {
            let _ = rustix::thread::set_name(&name);
        }
        let _ = std::panic::catch_unwind(std::panic::AssertUnwindSafe(work));
        tracing::error!("the daemon's {name} thread has ended");
        std::process::exit(1);
    });
}
