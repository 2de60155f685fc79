//! What follows for grants from time passing.

use std::time::Duration;

use jiff::Timestamp;

use super::cleanup::{self, Step};
use super::config::OnExpiry;
use super::deadline::{CLOCK_SETTLES, Deadline};
use super::event::{ExpiryCause, LoggedGrant, What};
use super::inventory::GpuUnit;
use super::records::Grant;
use super::time::Now;
use super::world::World;

pub const WARN_BEFORE: Duration = Duration::from_secs(600);

/// After a reboot only the wall clock says that a grant is over, and that clock may be wrong. So
/// such a grant gives nothing, but is kept for this long in case the clock is put right.
pub const KEPT_AFTER_BOOT: Duration = Duration::from_secs(86_400);

/// Expires the grants that are over, warns of those that soon will be, and rebases the others.
pub fn pass_time(world: &mut World) -> Vec<What> {
    let mut events = Vec::new();
    for mut grant in std::mem::take(&mut world.grants) {
        if let Some(cause) = expiry_cause(&grant, world) {
            events.push(expire(grant, cause, world));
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
        if !grant.end.is_from_this_boot(&world.now) && world.is_live(&grant) {
            grant.live_in_boot = Some(world.now.boot_id.clone());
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

/// Expires the grants that are only kept in case the clock is wrong, if they have a GPU of `new`.
/// Otherwise two grants would hold it once the clock is put right.
pub fn make_room_for(new: &Grant, world: &mut World) -> Vec<What> {
    let wanted = world.inventory.resolve_all(&new.gpus);
    let mut events = Vec::new();
    for grant in std::mem::take(&mut world.grants) {
        let is_kept = !grant.end.is_from_this_boot(&world.now) && grant.end.has_passed(&world.now);
        let is_wanted = |unit: &GpuUnit| wanted.iter().any(|other| other.overlaps(*unit));
        if is_kept
            && world
                .inventory
                .resolve_all(&grant.gpus)
                .iter()
                .any(is_wanted)
        {
            events.push(expire(grant, ExpiryCause::TimeIsUp, world));
        } else {
            world.grants.push(grant);
        }
    }
    events
}

/// Adds the clean-up for a grant that has been taken out of the world.
fn expire(grant: Grant, cause: ExpiryCause, world: &mut World) -> What {
    let event = What::Expire {
        grant: LoggedGrant::of(&grant, world),
        cause,
    };
    let step = cleanup::first_step(&grant, world.config.on_expiry == OnExpiry::Terminate);
    cleanup::add(world, Some(grant), "gpu-gate", step, Duration::ZERO);
    event
}

fn expiry_cause(grant: &Grant, world: &World) -> Option<ExpiryCause> {
    let now = &world.now;
    // A clock that let the grant live at first is not far out, and processes may be using the GPU.
    let was_live = grant.live_in_boot.as_ref() == Some(&now.boot_id);
    let doubted_for = if was_live {
        CLOCK_SETTLES
    } else {
        KEPT_AFTER_BOOT
    };
    let is_clock_trusted = grant.end.is_from_this_boot(now) || now.since_boot >= doubted_for;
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
