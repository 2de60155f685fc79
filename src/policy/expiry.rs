//! What follows for grants from time passing.

use std::time::Duration;

use jiff::Timestamp;

use super::cleanup::{self, Step};
use super::config::OnExpiry;
use super::deadline::Deadline;
use super::event::{ExpiryCause, LoggedGrant, What};
use super::records::Grant;
use super::time::Now;
use super::world::World;

const WARN_BEFORE: Duration = Duration::from_secs(600);

/// After a reboot only the wall clock says that a grant is over, and that clock may be wrong. So
/// such a grant gives nothing, but is kept for this long in case the clock is put right.
pub const KEPT_AFTER_BOOT: Duration = Duration::from_secs(86_400);

/// Expires the grants that are over, warns of those that soon will be, and rebases the others.
pub fn pass_time(world: &mut World) -> Vec<What> {
    let mut events = Vec::new();
    for mut grant in std::mem::take(&mut world.grants) {
        if let Some(cause) = expiry_cause(&grant, world) {
            events.push(What::Expire {
                grant: LoggedGrant::of(&grant, world),
                cause,
            });
            let step = match world.config.on_expiry {
                OnExpiry::Report => Step::Report,
                OnExpiry::Terminate => Step::Terminate,
            };
            cleanup::add(world, Some(grant), "gpu-gate", step, Duration::ZERO);
            continue;
        }
        // A clock that is earlier than the grant itself is certainly wrong.
        let may_rebase =
            grant.end.is_from_this_boot(&world.now) || world.now.utc >= grant.granted_at;
        if may_rebase && let Some(end) = grant.end.rebased(&world.now) {
            grant.end = end;
            events.push(What::Rebase {
                grant: LoggedGrant::of(&grant, world),
            });
        }
        let is_near = time_to_warning(&grant.end, grant.granted_at, &world.now).is_zero();
        if is_near && !grant.is_warned && world.is_live(&grant) {
            grant.is_warned = true;
            events.push(What::ExpiresSoon {
                grant: LoggedGrant::of(&grant, world),
            });
        }
        world.grants.push(grant);
    }
    events
}

fn expiry_cause(grant: &Grant, world: &World) -> Option<ExpiryCause> {
    let now = &world.now;
    let is_clock_trusted = grant.end.is_from_this_boot(now) || now.since_boot >= KEPT_AFTER_BOOT;
    if is_clock_trusted && grant.end.has_passed(now) {
        Some(ExpiryCause::TimeIsUp)
    } else if world.has_lost_its_placeholder(grant) {
        Some(ExpiryCause::PlaceholderEnded)
    } else {
        None
    }
}

/// A holder is warned ten minutes before the end, or halfway through a short grant.
pub fn time_to_warning(end: &Deadline, granted_at: Timestamp, now: &Now) -> Duration {
    let length = end
        .utc
        .duration_since(granted_at)
        .try_into()
        .unwrap_or(Duration::MAX);
    end.left(now).saturating_sub(WARN_BEFORE.min(length / 2))
}

/// The time until a warning, an expiry or a step of a clean-up is due.
pub fn next_deadline(world: &World) -> Option<Duration> {
    let mut times = Vec::new();
    for grant in &world.grants {
        if expiry_cause(grant, world).is_some() {
            times.push(Duration::ZERO);
        } else if world.is_live(grant) && grant.is_warned {
            times.push(grant.end.left(&world.now));
        } else if world.is_live(grant) {
            times.push(time_to_warning(&grant.end, grant.granted_at, &world.now));
        }
    }
    for cleanup in &world.cleanups {
        if matches!(cleanup.step, Step::Report | Step::Terminate | Step::Kill(_)) {
            times.push(cleanup.due.left(&world.now));
        }
    }
    times.into_iter().min()
}
