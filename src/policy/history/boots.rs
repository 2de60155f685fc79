//! When each boot began.
//!
//! The wall clock can be wrong and then be put right, but nothing steps the time since boot. So
//! all of a boot's events are placed by that time, and by the last that is known of its wall clock.

use std::collections::BTreeMap;
use std::time::Duration;

use super::Milliseconds;
use crate::policy::time::Now;

pub fn milliseconds(time: Duration) -> Milliseconds {
    // Far beyond any real time, and small enough to add to.
    time.as_millis().min(1 << 60) as Milliseconds
}

/// When the boot began, going by this one reading of the clocks.
pub fn start_of(moment: &Now) -> Milliseconds {
    moment.utc.as_millisecond() - milliseconds(moment.since_boot)
}

pub struct Boots {
    current: String,
    /// The latest reading of each boot's clocks, by its id.
    latest: BTreeMap<String, Now>,
}

impl Boots {
    pub fn new(now: &Now) -> Self {
        Self {
            current: now.boot_id.clone(),
            latest: [(now.boot_id.clone(), now.clone())].into(),
        }
    }

    pub fn note(&mut self, moment: Now) {
        let latest = self.latest.get(&moment.boot_id);
        if latest.is_none_or(|latest| latest.since_boot < moment.since_boot) {
            self.latest.insert(moment.boot_id.clone(), moment);
        }
    }

    pub fn start(&self, boot_id: &str) -> Milliseconds {
        self.latest.get(boot_id).map_or(0, start_of)
    }

    /// Sorts moments in the order in which they happened.
    pub fn order(&self, boot_id: &str, since_boot: Duration) -> impl Ord + use<> {
        (boot_id == self.current, self.start(boot_id), since_boot)
    }
}
