//! The grant or the job with which a request is served.

use std::time::Duration;

use super::{Borrowed, Kind, Run, Waiter, run_key};
use crate::error::Result;
use crate::policy::cgroup::Pattern;
use crate::policy::deadline::Deadline;
use crate::policy::event::{LoggedGrant, LoggedJob, What};
use crate::policy::expiry;
use crate::policy::inventory::GpuUnit;
use crate::policy::records::{Grant, Job};
use crate::policy::visible::Numbering;
use crate::policy::world::World;

pub fn start(
    waiter: &Waiter,
    units: &[GpuUnit],
    length: Duration,
    world: &mut World,
) -> Result<Vec<What>> {
    let grant = grant_for(waiter, units, length, world);
    let mut events = expiry::make_room_for(&grant, world);
    events.push(match waiter.kind {
        Kind::Borrow => add_grant(grant, world),
        Kind::Run => {
            let job = job_for(waiter, units, grant.end, world)?;
            let logged = LoggedJob::of(&job, &world.inventory);
            world.jobs.push(job);
            What::JobStart { job: logged }
        }
    });
    Ok(events)
}

/// It has no id yet.
pub fn grant_for(waiter: &Waiter, units: &[GpuUnit], length: Duration, world: &World) -> Grant {
    Grant {
        id: 0,
        user: waiter.user.clone(),
        gpus: units
            .iter()
            .map(|&unit| world.inventory.id_with_slice_uuid(unit))
            .collect(),
        end: Deadline::after(length, &world.now),
        granted_by: waiter.user.clone(),
        granted_at: world.now.utc,
        reason: waiter.reason.clone(),
        shares_with: Vec::new(),
        placeholder: None,
        placeholder_started: None,
        is_warned: false,
        live_in_boot: None,
        borrowed: Some(Borrowed {
            ticket: waiter.ticket,
            requester: waiter.requester,
            length,
        }),
        group: None,
    }
}

pub fn add_grant(mut grant: Grant, world: &mut World) -> What {
    world.last_grant_id += 1;
    grant.id = world.last_grant_id;
    let logged = LoggedGrant::of(&grant, world);
    world.grants.push(grant);
    What::Grant { grant: logged }
}

fn job_for(waiter: &Waiter, units: &[GpuUnit], end: Deadline, world: &World) -> Result<Job> {
    // Only root can make a cgroup there. The pid keeps the name apart from those of an earlier setup.
    let scope = format!(
        "user.slice/user-{}.slice/gpu-gate-run-{}-{}.scope",
        waiter.user.uid, waiter.ticket, waiter.requester.process.pid
    );
    let is_open_to_all = world.is_open_to_all();
    let mut job = Job {
        cgroups: vec![Pattern::parse(&scope)?],
        gpus: units.iter().map(|&unit| world.inventory.id(unit)).collect(),
        until: Some(end.utc),
        numbering: Numbering::supplied(units, world.config.naming(), is_open_to_all),
        ..Job::new(
            run_key(waiter.ticket),
            "`gpu-gate run`",
            waiter.user.clone(),
            world.now.since_boot,
        )
    };
    job.run = Some(Run {
        ticket: waiter.ticket,
        requester: waiter.requester,
        end,
        reason: waiter.reason.clone(),
        visible_devices: job.visible_devices(&world.inventory, is_open_to_all),
        is_warned: false,
        is_stopping: false,
    });
    Ok(job)
}

/// A grant that stands for a run that has ended, for its clean-up.
pub fn as_grant(job: &Job, run: &Run, world: &World) -> Grant {
    let waiter = Waiter {
        ticket: run.ticket,
        kind: Kind::Run,
        user: job.user.clone(),
        requester: run.requester,
        count: job.gpus.len(),
        gpus: Vec::new(),
        length: None,
        reason: run.reason.clone(),
        asked_at: job.started,
    };
    grant_for(
        &waiter,
        &world.inventory.resolve_all(&job.gpus),
        Duration::ZERO,
        world,
    )
}
