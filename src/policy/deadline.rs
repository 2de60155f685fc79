//! A moment in the future, on both clocks.

use std::time::Duration;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::time::Now;

/// How long after a boot the wall clock may still be waiting to be set.
pub const CLOCK_SETTLES: Duration = Duration::from_secs(600);

/// A smaller difference between the two clocks is drift, and is not worth a write.
const SMALLEST_STEP: Duration = Duration::from_secs(5);

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Deadline {
    /// Counts after a reboot.
    pub utc: Timestamp,
    /// Counts during the boot with this id, so that a step of the wall clock changes nothing.
    pub since_boot: Duration,
    pub boot_id: String,
}

impl Deadline {
    pub fn after(length: Duration, now: &Now) -> Self {
        Self {
            utc: now.utc.checked_add(length).unwrap_or(Timestamp::MAX),
            since_boot: now.since_boot.saturating_add(length),
            boot_id: now.boot_id.clone(),
        }
    }

    pub fn is_from_this_boot(&self, now: &Now) -> bool {
        self.boot_id == now.boot_id
    }

    pub fn left(&self, now: &Now) -> Duration {
        if self.is_from_this_boot(now) {
            self.since_boot.saturating_sub(now.since_boot)
        } else {
            self.utc
                .duration_since(now.utc)
                .try_into()
                .unwrap_or_default()
        }
    }

    pub fn has_passed(&self, now: &Now) -> bool {
        self.left(now).is_zero()
    }

    /// Rounded up, so that a new grant of an hour shows an hour.
    pub fn seconds_left(&self, now: &Now) -> u64 {
        let left = self.left(now);
        left.as_secs()
            .saturating_add((left.subsec_nanos() > 0).into())
    }

    /// When it falls, as the wall clock now has it.
    pub fn wall_clock_end(&self, now: &Now) -> Timestamp {
        self.rebased(now).map_or(self.utc, |end| end.utc)
    }

    /// The same deadline as both clocks have it now, if a reboot or a step has set them apart.
    pub fn rebased(&self, now: &Now) -> Option<Self> {
        if self.has_passed(now) {
            return None;
        }
        let current = Self::after(self.left(now), now);
        let is_outdated = if self.is_from_this_boot(now) {
            current.utc.duration_since(self.utc).unsigned_abs() >= SMALLEST_STEP
        } else {
            now.since_boot >= CLOCK_SETTLES
        };
        is_outdated.then_some(current)
    }
}
