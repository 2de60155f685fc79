//! What follows from time passing and from the hooks' changes: telling people, sending signals,
//! and clearing up. The kernel has acted by then, so none of it is urgent.

use std::collections::{BTreeMap, BTreeSet};
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, poll};
use rustix::fs::inotify;
use zbus::Connection;
use zbus::object_server::SignalEmitter;

use super::api::GateInterface;
use super::queue::Reviewer;
use crate::error::{Cannot, Result};
use crate::gate::{self, grants};
use crate::host::disk;
use crate::host::journal::OrWarn;
use crate::host::process::Handle;
use crate::policy::inventory::GpuUnit;
use crate::policy::occupancy::Occupancy;
use crate::policy::records::Grant;
use crate::policy::world::World;
use crate::{scheduler, store, text};

const REFRESH_EVERY: Duration = Duration::from_secs(60);
const WARN_BEFORE: Duration = Duration::from_secs(600);
/// Lets a burst of changes be seen to at once.
const SETTLE: Duration = Duration::from_millis(250);

pub fn refresh_forever() {
    loop {
        gate::standing::refresh().or_warn();
        drop_finished_jobs();
        gate::Turn::take()
            .and_then(|turn| turn.rebase_deadlines())
            .or_warn();
        thread::sleep(REFRESH_EVERY);
    }
}

/// Clears up after end hooks that never ran.
pub fn drop_finished_jobs() {
    let jobs = store::jobs::load_all();
    for scheduler in scheduler::all(&gate::config_in_force()) {
        let own: Vec<_> = jobs
            .iter()
            .filter(|job| job.key.scheduler == scheduler.name())
            .cloned()
            .collect();
        let finished = if own.is_empty() {
            own
        } else {
            scheduler.finished(own).or_warn().unwrap_or_default()
        };
        for job in gate::jobs::end_unchanged(finished)
            .or_warn()
            .unwrap_or_default()
        {
            tracing::warn!("{job} ended without its end hook; its rule is removed");
        }
    }
}

pub struct Watcher {
    bus: Connection,
    changes: OwnedFd,
    queue: Arc<Reviewer>,
    /// Grants whose holders know that the end is near, each with that end.
    warned: BTreeSet<(u64, Duration)>,
}

/// How long before its end a grant's holder is warned: ten minutes, or half of a short grant.
fn warning_time(grant: &Grant) -> Duration {
    let length: Duration = grant
        .end
        .utc
        .duration_since(grant.granted_at)
        .try_into()
        .unwrap_or(Duration::MAX);
    WARN_BEFORE.min(length / 2)
}

fn suspensions(world: &World) -> BTreeSet<(u64, GpuUnit)> {
    let occupancy = Occupancy::of(world);
    let of_grant = |grant: &Grant| {
        let units = world.inventory.resolve_all(&grant.gpus).into_iter();
        units
            .filter(|&unit| occupancy.suspended_by(grant, unit).is_some())
            .map(|unit| (grant.id, unit))
            .collect::<Vec<_>>()
    };
    world.live_grants().flat_map(of_grant).collect()
}

impl Watcher {
    pub fn new(bus: Connection, queue: Arc<Reviewer>) -> Result<Self> {
        let changes = inotify::init(inotify::CreateFlags::CLOEXEC | inotify::CreateFlags::NONBLOCK)
            .cannot(|| "watch the records")?;
        for directory in [store::STATE, store::jobs::DIRECTORY] {
            disk::make_directory(Path::new(directory))?;
            let replaced_or_removed = inotify::WatchFlags::MOVED_TO | inotify::WatchFlags::DELETE;
            inotify::add_watch(&changes, directory, replaced_or_removed)
                .cannot(|| format!("watch {directory}"))?;
        }
        Ok(Self {
            bus,
            changes,
            queue,
            warned: BTreeSet::new(),
        })
    }

    pub fn run(mut self) {
        let mut before = gate::look_after_grants();
        loop {
            let (world, is_cleared_up) = self.clear_up();
            self.announce(&before, &world);
            if world
                .jobs
                .iter()
                .any(|job| job.is_partial && !before.jobs.contains(job))
            {
                self.queue.request();
            }
            let next = self.warn(&world);
            if !is_cleared_up {
                // The attempt wrote the records and put them back, which must not start the next.
                self.forget_changes();
            }
            self.wait(
                &world,
                if is_cleared_up {
                    next
                } else {
                    Some(REFRESH_EVERY)
                },
            );
            before = world;
        }
    }

    /// Returns the world afterwards, and whether all that has ended is gone from the records.
    fn clear_up(&self) -> (World, bool) {
        gate::jobs::end_unchanged(gate::jobs::abandoned()).or_warn();
        let world = gate::look_after_grants();
        if world.grants.iter().all(|grant| world.is_live(grant)) {
            return (world, true);
        }
        let Some((ended, world)) = grants::expire().or_warn() else {
            return (world, false);
        };
        for ended in ended {
            let (world, queue) = (world.clone(), self.queue.clone());
            thread::spawn(move || {
                let has_placeholder = ended.has_placeholder();
                grants::after_expiry(ended, &world).or_warn();
                if has_placeholder {
                    queue.request();
                }
            });
        }
        (world, true)
    }

    fn announce(&self, before: &World, world: &World) {
        let occupancy = Occupancy::of(world);
        let (was, is) = (suspensions(before), suspensions(world));
        // One message for all the GPUs that one job takes from one grant, or that come back to it.
        let mut changes: BTreeMap<_, (&Grant, Vec<GpuUnit>)> = BTreeMap::new();
        for &(id, unit) in was.symmetric_difference(&is) {
            let Some(grant) = world.live_grants().find(|grant| grant.id == id) else {
                continue;
            };
            let taker = occupancy.suspended_by(grant, unit).map(ToString::to_string);
            changes
                .entry((id, taker))
                .or_insert((grant, Vec::new()))
                .1
                .push(unit);
        }
        for ((id, taker), (grant, units)) in changes {
            let gpus = text::gpus(units);
            let (event, news) = match taker {
                Some(job) => (
                    "suspend",
                    format!(
                        "{job} has taken {gpus}. Grant {id} is suspended there until the job ends, so please stop your work on {gpus}."
                    ),
                ),
                None => (
                    "unsuspend",
                    format!("you may use {gpus} again, under grant {id}."),
                ),
            };
            tracing::info!(event, grant = id, user = %grant.user, uid = grant.user.uid, "told {}: {news}", grant.user);
            grants::tell_holder(grant, world, &news);
        }
        let emit = async {
            let emitter = SignalEmitter::new(&self.bus, crate::bus::OBJECT)?;
            if before.grants != world.grants || was != is {
                GateInterface::grants_changed(&emitter).await?;
            }
            if before.jobs != world.jobs {
                GateInterface::jobs_changed(&emitter).await?;
            }
            zbus::Result::Ok(())
        };
        zbus::block_on(emit).cannot(|| "send a signal").or_warn();
    }

    /// Returns the time to the next warning or end.
    fn warn(&mut self, world: &World) -> Option<Duration> {
        let key = |grant: &Grant| (grant.id, grant.end.since_boot);
        self.warned
            .retain(|warned| world.live_grants().any(|grant| key(grant) == *warned));
        let next_event = |grant: &Grant| {
            let left = grant.end.left(&world.now);
            if left > warning_time(grant) {
                return left - warning_time(grant);
            }
            if self.warned.insert(key(grant)) {
                let news = format!(
                    "your grant of {} lasts only {}. Save your work.",
                    grants::gpus_of(grant, world),
                    grants::term_of(grant, world)
                );
                grants::tell_holder(grant, world, &news);
            }
            left
        };
        world.live_grants().map(next_event).min()
    }

    /// Sleeps until a record changes, a job's process ends, or `limit` has passed.
    fn wait(&self, world: &World, limit: Option<Duration>) {
        let processes: Option<Vec<Handle>> = world
            .jobs
            .iter()
            .filter_map(|job| job.ends_with)
            .map(Handle::of)
            .collect();
        // Otherwise one has ended already.
        if let Some(processes) = processes {
            let sources = processes
                .iter()
                .map(AsFd::as_fd)
                .chain([self.changes.as_fd()]);
            let mut sources: Vec<PollFd> = sources
                .map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN))
                .collect();
            let _ = poll(
                &mut sources,
                limit.and_then(|limit| limit.try_into().ok()).as_ref(),
            );
        }
        thread::sleep(SETTLE);
        self.forget_changes();
    }

    fn forget_changes(&self) {
        while rustix::io::read(&self.changes, &mut [0; 4096]).is_ok() {}
    }
}
