//! The daemon: the D-Bus interface, and the work that follows from time passing.
//!
//! It holds no state that enforcement depends on, and may be killed at any moment.

#![forbid(unsafe_code)]

mod api;
mod authorizer;
mod denials;
mod internal;
mod queue;
mod unplaced_logins;
mod upkeep;

use std::sync::Arc;
use std::thread;

use sd_notify::NotifyState;

use crate::bus::{NAME, OBJECT};
use crate::error::{Cannot, Error, Result};
use crate::host::{self, systemd};

/// Returns only on failure. When the bus goes away, systemd starts the daemon again.
pub fn run() -> Result<()> {
    host::require_root()?;
    crate::gate::require_enabled()?;
    let (authorizer, denials) = (
        Arc::new(authorizer::Authorizer::default()),
        denials::Log::start()?,
    );
    let queue = queue::Reviewer::start();
    zbus::block_on(async {
        let bus = systemd::bus()
            .serve_at(
                OBJECT,
                api::GateInterface {
                    authorizer: authorizer.clone(),
                    denials,
                    queue: queue.clone(),
                },
            )
            .serve_at(
                OBJECT,
                internal::Internal {
                    authorizer,
                    sweeper: unplaced_logins::Sweeper::start(),
                    queue: queue.clone(),
                },
            )
            .name(NAME)
            .build()
            .await
            .cannot(|| format!("take the name {NAME} on the system bus"))?;
        let watcher = upkeep::Watcher::new(bus.clone(), queue)?;
        spawn("watcher", move || watcher.run());
        spawn("refresh", upkeep::refresh_forever);
        sd_notify::notify(&[NotifyState::Ready])
            .cannot(|| "tell systemd that the daemon is ready")?;
        bus.closed().await;
        Err(Error::failed("the system bus has gone away"))
    })
}

/// Starts a thread that never ends. If it does, so does the daemon, rather than run on without it.
fn spawn(name: &'static str, work: impl FnOnce() + Send + 'static) {
    thread::spawn(move || {
        let _ = std::panic::catch_unwind(std::panic::AssertUnwindSafe(work));
        tracing::error!("the daemon's {name} thread has ended");
        std::process::exit(1);
    });
}
