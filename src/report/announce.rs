//! Events in words: for the journal, and for the terminals of those whom they concern.
//!
//! A job's start and end are only in the event log, since its scheduler has a log of its own.

use super::events::{
    because, describe_conflict, describe_event, describe_spell, how_it_ended, term_at,
};
use super::term;
use crate::host::terminals;
use crate::policy::borrow::idle::Inactivity;
use crate::policy::event::{Event, IdleAction, JobEndCause, LoggedGpu, LoggedGrant, What};
use crate::text::{self, list, printable};

pub fn announce(events: &[Event]) {
    events.iter().for_each(write_to_journal);
    let mut messages: Vec<(u32, String)> = events.iter().filter_map(message_to_user).collect();
    messages.extend(events.iter().flat_map(messages_to_squatters));
    terminals::tell(&messages);
}

/// What the user whom an event concerns is told, with their uid.
fn message_to_user(event: &Event) -> Option<(u32, String)> {
    match &event.what {
        // Their own command has told them.
        What::Grant { grant } if grant.is_borrowed => None,
        What::Extend { grant, by } | What::Revoke { grant, by, .. }
            if grant.is_borrowed && *by == grant.user =>
        {
            None
        }
        What::Conflict { job, ended, left } => {
            let name = format!("{} job {}", job.title, printable(&job.key.id));
            let conflict = describe_conflict(job, ended, left);
            Some((job.user.uid, format!("your {name} has {conflict}.")))
        }
        What::ContainerStop { user, .. } => Some((user.uid, describe_event(event) + ".")),
        What::RunEndsSoon { job, end } => {
            let term = term(end.utc, end.seconds_left(&event.moment()));
            Some((
                job.user.uid,
                format!(
                    "your run on {} lasts only {term}, and is then ended.",
                    text::gpus(&job.gpus)
                ),
            ))
        }
        What::Idle {
            user,
            gpus,
            state,
            seconds,
            action,
            ..
        } => {
            let advice = match (action, state) {
                (IdleAction::Warned, Inactivity::Unused) => "Use it, or it will be released.",
                (IdleAction::Warned, Inactivity::Idle) => {
                    "If you have finished, please give it back."
                }
                (IdleAction::Ended, Inactivity::Unused) => return None,
                (IdleAction::Ended, Inactivity::Idle) => {
                    "Someone is waiting, so your programs on it are being ended."
                }
            };
            let spell = describe_spell(*state, *seconds);
            Some((
                user.uid,
                format!("what you borrowed ({}) {spell}. {advice}", text::gpus(gpus)),
            ))
        }
        _ => {
            let (grant, message) = message_to_holder(event)?;
            // An orphaned grant's uid is someone else's.
            (!grant.is_orphaned).then_some((grant.user.uid, message))
        }
    }
}

/// For the owners of the processes that are in a job's way.
fn messages_to_squatters(event: &Event) -> Vec<(u32, String)> {
    let What::Conflict { job, ended, left } = &event.what else {
        return Vec::new();
    };
    let mut messages = Vec::new();
    for (processes, outcome) in [(ended, "It is being ended"), (left, "Please stop it")] {
        for process in processes {
            let message = format!("{job} has been given a GPU that {process} is on. {outcome}.");
            messages.push((process.user.uid, message));
        }
    }
    messages
}

fn message_to_holder(event: &Event) -> Option<(&LoggedGrant, String)> {
    Some(match &event.what {
        What::Grant { grant } => {
            let message = format!(
                "{} granted you {} {}. Programs started from now on can use it.",
                grant.granted_by,
                text::gpus(&grant.gpus),
                term_at(event, grant)
            );
            (grant, message)
        }
        What::Extend { grant, by } => {
            let gpus = text::gpus(&grant.gpus);
            (
                grant,
                format!(
                    "{by} extended your grant of {gpus} {}.",
                    term_at(event, grant)
                ),
            )
        }
        What::Revoke { grant, by, reason } => {
            let gpus = text::gpus(&grant.gpus);
            (
                grant,
                format!("{by} ended your grant of {gpus}{}.", because(reason)),
            )
        }
        What::ExpiresSoon { grant } => {
            let gpus = text::gpus(&grant.gpus);
            (
                grant,
                format!(
                    "your grant of {gpus} lasts only {}. Save your work.",
                    term_at(event, grant)
                ),
            )
        }
        What::Expire { grant, cause } => {
            let gpus = text::gpus(&grant.gpus);
            (
                grant,
                format!("your grant of {gpus} {}.", how_it_ended(*cause)),
            )
        }
        What::Suspend { grant, gpus, job } => {
            let gpus = text::gpus(gpus);
            let message = format!(
                "{job} has taken {gpus}. Grant {} is suspended there until the job ends, so \
                 please stop your work on {gpus}.",
                grant.id
            );
            (grant, message)
        }
        What::Unsuspend { grant, gpus } => {
            let gpus = text::gpus(gpus);
            (
                grant,
                format!("you may use {gpus} again, under grant {}.", grant.id),
            )
        }
        What::Left { grant, processes } => {
            let pids = list(processes.iter().map(|process| process.id.pid));
            let mut message = format!("pid {pids} still has the GPU open. Please stop it.");
            if grant.is_borrowed {
                message +=
                    " It counts against your limits, and is ended when someone needs the GPU.";
            }
            (grant, message)
        }
        _ => return None,
    })
}

/// For the field `GPUS`.
fn names(gpus: &[LoggedGpu]) -> String {
    let names = gpus
        .iter()
        .map(|gpu| gpu.id.slice_uuid.as_ref().unwrap_or(&gpu.id.gpu).as_str());
    names.collect::<Vec<_>>().join(",")
}

fn journal_grant(event: &str, grant: &LoggedGrant, by: &str, reason: &str, what: &str) {
    tracing::info!(
        event,
        grant = grant.id,
        by,
        user = %grant.user,
        uid = grant.user.uid,
        gpus = names(&grant.gpus),
        reason = printable(reason),
        grant_reason = printable(&grant.reason),
        until = %grant.end.utc,
        "{grant} of {} {what}{}",
        text::gpus(&grant.gpus),
        because(reason)
    );
}

fn write_to_journal(event: &Event) {
    match &event.what {
        What::Grant { grant } => {
            let by = grant.granted_by.to_string();
            let what = format!("made by {by}, {}", term_at(event, grant));
            journal_grant("grant", grant, &by, &grant.reason, &what);
        }
        What::Extend { grant, by } => {
            let what = format!("extended by {by}, {}", term_at(event, grant));
            journal_grant("extend", grant, &by.to_string(), &grant.reason, &what);
        }
        What::Revoke { grant, by, reason } => {
            journal_grant(
                "revoke",
                grant,
                &by.to_string(),
                reason,
                &format!("revoked by {by}"),
            );
        }
        What::Expire { grant, cause } => {
            journal_grant(
                "expire",
                grant,
                "gpu-gate",
                &grant.reason,
                how_it_ended(*cause),
            );
        }
        What::Suspend { grant, gpus, job } => tracing::info!(
            event = "suspend",
            grant = grant.id,
            user = %grant.user,
            uid = grant.user.uid,
            "{grant} is suspended on {} while {job} runs",
            text::gpus(gpus)
        ),
        What::Unsuspend { grant, gpus } => tracing::info!(
            event = "unsuspend",
            grant = grant.id,
            user = %grant.user,
            uid = grant.user.uid,
            "{grant} has {} again",
            text::gpus(gpus)
        ),
        What::Left { grant, processes } => {
            let pids = list(processes.iter().map(|process| process.id.pid));
            tracing::warn!(
                event = "left",
                grant = grant.id,
                user = %grant.user,
                pids,
                "{grant} has ended, but pid {pids} still has its GPU open; \
                 `gpu-gate reclaim` ends it"
            );
        }
        What::Kill {
            process,
            signal,
            by,
            reason,
        } => tracing::warn!(
            event = "kill",
            by,
            user = %process.user,
            uid = process.user.uid,
            gpus = names(&process.gpus),
            reason,
            pid = process.id.pid,
            signal = %signal,
            "sent {signal} to {process} on {}: {reason}",
            text::gpus(&process.gpus)
        ),
        What::JobEnd {
            job,
            cause: JobEndCause::Unreported,
        } => {
            tracing::warn!("{job} ended without its end hook; its rule is removed");
        }
        What::Pause { by, reason, until } => tracing::warn!(
            event = "pause",
            by = %by,
            gpus = "all",
            reason = printable(reason),
            until = until.map(|until| until.to_string()),
            "the gate is paused by {by}"
        ),
        What::Resume { by } => {
            tracing::info!(event = "resume", by = %by, gpus = "all", "the gate is resumed by {by}");
        }
        What::Reload => tracing::info!(event = "reload", "the config is reloaded"),
        What::Idle {
            hold,
            user,
            gpus,
            state,
            seconds,
            action,
        } => {
            let action = if *action == IdleAction::Warned {
                "its holder is warned"
            } else {
                "it is ended"
            };
            let spell = describe_spell(*state, *seconds);
            tracing::info!(
                event = "idle",
                user = %user,
                uid = user.uid,
                gpus = names(gpus),
                "{hold} {spell}, and {action}"
            );
        }
        What::Drain { gpus, by, reason } => tracing::info!(
            event = "drain",
            by = %by,
            gpus = names(gpus),
            reason = printable(reason),
            "{}",
            describe_event(event)
        ),
        What::Undrain { gpus, by } => tracing::info!(
            event = "undrain",
            by = %by,
            gpus = names(gpus),
            "{}",
            describe_event(event)
        ),
        What::Conflict { job, ended, left } => tracing::warn!(
            event = "conflict",
            user = %job.user,
            uid = job.user.uid,
            gpus = names(&job.gpus),
            pids = list(ended.iter().chain(left).map(|process| process.id.pid)),
            "{}",
            describe_event(event)
        ),
        What::ContainerStop { user, .. } => tracing::info!(
            event = "container_stop",
            user = %user,
            uid = user.uid,
            "{}",
            describe_event(event)
        ),
        What::Wait { .. }
        | What::ContainerStart { .. }
        | What::Load { .. }
        | What::StopWaiting { .. }
        | What::RunEndsSoon { .. }
        | What::Rebase { .. }
        | What::ExpiresSoon { .. }
        | What::JobStart { .. }
        | What::JobEnd { .. } => {}
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::policy::fixtures::*;

    #[test]
    fn the_holder_hears_why_a_grant_was_revoked_and_not_why_it_was_made() {
        let mut world = world("");
        lend(&mut world, ALICE, "2");
        world.grants[0].reason = "a deadline".to_owned();
        let told = |reason: &str| {
            let grant = LoggedGrant::of(&world.grants[0], &world);
            let what = What::Revoke {
                grant,
                by: account(0),
                reason: reason.to_owned(),
            };
            message_to_holder(&Event::new(what, &world.now)).unwrap().1
        };
        assert_eq!(told("a fan"), "root ended your grant of GPU 2: a fan.");
        assert_eq!(told(""), "root ended your grant of GPU 2.");
    }
}
