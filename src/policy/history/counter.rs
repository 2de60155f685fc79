//! Each user's GPU time since the boot, for the metrics. It is stored with a place in the log, so
//! that only newer events need be read.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::boots::start_of;
use super::{Share, Sink, Tracker};
use crate::policy::event::Event;
use crate::policy::time::Now;

/// An event reaches the log a moment after its time. Without this margin the count could fall, which
/// Prometheus would take for a restart.
const MARGIN: Duration = Duration::from_secs(10);

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Counter {
    tracker: Tracker,
    totals: Totals,
}

/// Milliseconds, by the user's name.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
struct Totals(BTreeMap<String, f64>);

impl Sink for Totals {
    fn share(&mut self, share: Share) {
        *self.0.entry(share.user.name.clone()).or_default() +=
            (share.to - share.from) as f64 * share.fraction;
    }

    fn new_boot(&mut self) {
        self.0.clear();
    }
}

impl Counter {
    pub fn apply(&mut self, event: &Event) {
        self.tracker
            .apply(event, start_of(&event.moment()), &mut self.totals);
    }

    pub fn seconds_by_user(mut self, now: &Now) -> BTreeMap<String, u64> {
        let earlier = Now {
            since_boot: now.since_boot.saturating_sub(MARGIN),
            ..now.clone()
        };
        self.tracker
            .finish(&earlier, start_of(now), &mut self.totals);
        let totals = self.totals.0.into_iter();
        totals
            .map(|(user, total)| (user, total.round() as u64 / 1000))
            .collect()
    }
}
