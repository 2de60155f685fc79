//! Asking a scheduler's queue for what no hook reports: on a timer, and when someone needs to know.

use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use crate::error::Error;
use crate::gate::Gate;
use crate::host;

/// Where there is no queue, how often to see whether one has come.
const IDLE: Duration = Duration::from_secs(60);
/// While something waits on the queue, it is asked this many times as often.
const HURRY: u32 = 12;
/// A queue whose pause is longer than this is too busy to be asked for each report.
const SMALL_CLUSTER: Duration = Duration::from_secs(100);
const CATCH_UP_TIMEOUT: Duration = Duration::from_secs(8);
/// No user can have the queue asked more often than this.
const USERS_PAUSE: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Asker {
    /// GPUs are about to be lent.
    Grant,
    RootsReport,
    UsersReport,
}

#[derive(Default)]
struct State {
    is_requested: bool,
    /// When the last review that has ended began, since boot.
    reviewed_at: Duration,
    failure: Option<Error>,
}

pub struct Reviewer {
    gate: &'static Gate,
    state: Mutex<State>,
    changed: Condvar,
}

impl Reviewer {
    pub fn start(gate: &'static Gate) -> Arc<Self> {
        let reviewer = Arc::new(Self {
            gate,
            state: Mutex::default(),
            changed: Condvar::new(),
        });
        let shared = reviewer.clone();
        super::spawn("queue", move || {
            loop {
                let pause = shared.review();
                drop(
                    shared
                        .changed
                        .wait_timeout_while(shared.state(), pause, |state| !state.is_requested),
                );
            }
        });
        reviewer
    }

    fn state(&self) -> MutexGuard<'_, State> {
        host::lock(&self.state)
    }

    /// Returns the time to the next review.
    fn review(&self) -> Duration {
        self.state().is_requested = false;
        let began = host::since_boot();
        let outcome = self.gate.review_queue();
        let config = self.gate.settings().ok();
        let pace = config
            .as_ref()
            .and_then(|config| self.gate.queue_pace(config));

        let mut state = self.state();
        if let Err(error) = &outcome
            && state.failure.is_none()
        {
            tracing::warn!("{error}");
        }
        state.failure = outcome.clone().err();
        state.reviewed_at = began;
        self.changed.notify_all();
        let (Some(pace), Some(config)) = (pace, config) else {
            return IDLE;
        };
        let is_awaited =
            outcome != Ok(true) || (config.share_job_gpus && pace.hooks_miss_allocations);
        if is_awaited {
            pace.pause / HURRY
        } else {
            pace.pause
        }
    }

    /// Has the queue asked soon.
    pub fn request(&self) {
        self.state().is_requested = true;
        self.changed.notify_all();
    }

    /// Returns once the records show every allocation from before `asked`, a time since boot. Or
    /// else it returns a note that says why they may not.
    pub fn catch_up(&self, asker: Asker, asked: Duration) -> Option<String> {
        let allowed_age = if asker == Asker::UsersReport {
            USERS_PAUSE
        } else {
            Duration::ZERO
        };
        let needed = asked.saturating_sub(allowed_age);
        let pace = self.gate.queue_pace(&self.gate.settings().ok()?)?;
        if !pace.hooks_miss_allocations || (asker != Asker::Grant && pace.pause > SMALL_CLUSTER) {
            return None;
        }
        let mut state = self.state();
        if state.reviewed_at < needed {
            state.is_requested = true;
            self.changed.notify_all();
        }
        // A queue that did not answer last time is not waited for again.
        let is_awaited = |state: &mut State| state.reviewed_at < needed && state.failure.is_none();
        let timeout = (asked + CATCH_UP_TIMEOUT).saturating_sub(host::since_boot());
        let (state, waited) = self
            .changed
            .wait_timeout_while(state, timeout, is_awaited)
            .unwrap_or_else(PoisonError::into_inner);
        if !waited.timed_out() && state.failure.is_none() {
            return None;
        }
        let note = "Slurm does not answer, so a job that has not started a step may hold a GPU \
                    that is shown free";
        Some(note.to_owned())
    }
}
