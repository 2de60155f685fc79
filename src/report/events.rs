//! Each event as one sentence, for the `[notify]` command, and the phrases that `announce` shares.

use std::time::Duration;

use super::term;
use crate::policy::borrow::idle::Inactivity;
use crate::policy::event::{
    Event, ExpiryCause, IdleAction, LoggedGrant, LoggedJob, LoggedProcess, WaitEnd, What,
};
use crate::policy::time::show_duration;
use crate::text::{self, count, list};

pub fn describe_event(event: &Event) -> String {
    match &event.what {
        What::Grant { grant } => {
            let verb = if grant.is_borrowed {
                "has borrowed"
            } else {
                "was granted"
            };
            format!(
                "{} {verb} {} {}{}",
                grant.user,
                text::gpus(&grant.gpus),
                term_at(event, grant),
                because(&grant.reason)
            )
        }
        What::Extend { grant, .. } | What::Rebase { grant } | What::ExpiresSoon { grant } => {
            format!(
                "{grant} of {} lasts {}",
                text::gpus(&grant.gpus),
                term_at(event, grant)
            )
        }
        What::Revoke { grant, by, reason } => format!(
            "{by} ended {grant} of {}{}",
            text::gpus(&grant.gpus),
            because(reason)
        ),
        What::Expire { grant, cause } => format!(
            "{grant} of {} {}",
            text::gpus(&grant.gpus),
            how_it_ended(*cause)
        ),
        What::Suspend { grant, gpus, job } => {
            format!("{job} has taken {} from {grant}", text::gpus(gpus))
        }
        What::Unsuspend { grant, gpus } => format!("{grant} has {} again", text::gpus(gpus)),
        What::JobStart { job } => format!("{job} has started, with {}", text::gpus(&job.gpus)),
        What::JobEnd { job, .. } => format!("{job} has ended"),
        What::Left { grant, processes } => format!(
            "{grant} has ended, but its GPU is still open in {}",
            list(processes)
        ),
        What::Kill {
            process,
            signal,
            reason,
            ..
        } => format!("{process} was sent {signal}: {reason}"),
        What::Pause { by, reason, .. } => format!("{by} paused the gate{}", because(reason)),
        What::Resume { by } => format!("{by} resumed the gate"),
        What::Load { busy, idle } => {
            format!("{} busy, {} idle", count(busy.len(), "GPU"), idle.len())
        }
        What::Drain { gpus, by, reason } => {
            format!("{by} drained {}{}", text::gpus(gpus), because(reason))
        }
        What::Undrain { gpus, by } => format!("{by} undrained {}", text::gpus(gpus)),
        What::Conflict { job, ended, left } => {
            format!("{job} has {}", describe_conflict(job, ended, left))
        }
        What::ContainerStart { container, user } => {
            format!(
                "{user} has started container {}",
                text::printable(container)
            )
        }
        What::ContainerStop {
            container,
            user,
            job,
        } => format!(
            "container {} of {user} was stopped, since it still had a GPU of job {} open",
            text::printable(container),
            text::printable(&job.id)
        ),
        What::Reload => "the config was reloaded".to_owned(),
        What::Wait { waiter } => format!(
            "{} is waiting for {}{}",
            waiter.user,
            count(waiter.count, "GPU"),
            because(&waiter.reason)
        ),
        What::StopWaiting { waiter, cause } => {
            let outcome = match cause {
                WaitEnd::Served => "has been served",
                WaitEnd::Left => "has left the waiting list",
                WaitEnd::Refused => {
                    "was taken off the waiting list, since the request can no longer be met"
                }
            };
            format!("{} {outcome}", waiter.user)
        }
        What::RunEndsSoon { job, end } => format!(
            "{job} lasts {}",
            term(end.utc, end.seconds_left(&event.moment()))
        ),
        What::Idle {
            hold,
            state,
            seconds,
            action,
            ..
        } => {
            let ending = if *action == IdleAction::Ended {
                ", and is ended"
            } else {
                ""
            };
            format!("{hold} {}{ending}", describe_spell(*state, *seconds))
        }
    }
}

/// `GPU 2, where python (pid 812) of alice is still at work with no right`
pub(super) fn describe_conflict(
    job: &LoggedJob,
    ended: &[LoggedProcess],
    left: &[LoggedProcess],
) -> String {
    let mut parts = Vec::new();
    for (processes, fate) in [
        (ended, "being ended"),
        (left, "still at work with no right"),
    ] {
        if !processes.is_empty() {
            let verb = if processes.len() == 1 { "is" } else { "are" };
            parts.push(format!("{} {verb} {fate}", list(processes)));
        }
    }
    format!("{}, where {}", text::gpus(&job.gpus), parts.join(", and "))
}

pub(super) fn describe_spell(state: Inactivity, seconds: u64) -> String {
    let length = show_duration(Duration::from_secs(seconds));
    match state {
        Inactivity::Unused => format!("has not been used for {length}"),
        Inactivity::Idle => format!("has been idle for {length}"),
    }
}

pub(super) fn term_at(event: &Event, grant: &LoggedGrant) -> String {
    let now = event.moment();
    term(grant.end.wall_clock_end(&now), grant.end.seconds_left(&now))
}

pub(super) fn because(reason: &str) -> String {
    if reason.is_empty() {
        String::new()
    } else {
        format!(": {}", text::printable(reason))
    }
}

pub(super) fn how_it_ended(cause: ExpiryCause) -> &'static str {
    match cause {
        ExpiryCause::TimeIsUp => "has expired",
        ExpiryCause::PlaceholderEnded => "has ended with its placeholder job",
        ExpiryCause::Unknown => "has ended",
    }
}
