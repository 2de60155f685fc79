//! Waiting for facts.

use std::thread;
use std::time::{Duration, Instant};

/// Long enough for any one command or event on a busy, emulated node.
pub(crate) const DEADLINE: Duration = Duration::from_secs(120);

pub(crate) fn poll(limit: Duration, mut fact: impl FnMut() -> bool) -> bool {
    let start = Instant::now();
    while !fact() {
        if start.elapsed() > limit {
            return false;
        }
        // Asking more often would take the guest's CPU from what is being waited for.
        thread::sleep(Duration::from_millis(250));
    }
    true
}

#[track_caller]
pub fn wait_for(what: &str, fact: impl FnMut() -> bool) {
    wait_for_within(what, DEADLINE, fact);
}

#[track_caller]
pub fn wait_for_within(what: &str, limit: Duration, fact: impl FnMut() -> bool) {
    assert!(poll(limit, fact), "waited {limit:?} for {what}");
}
