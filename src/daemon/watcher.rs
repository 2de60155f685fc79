//! The daemon's main loop. It follows the event log to send D-Bus signals, and runs the gate's
//! upkeep when something is due. The kernel has acted by then, so none of it is urgent.

use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::sync::mpsc::SyncSender;
use std::thread;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, poll};
use rustix::fs::inotify::{self, CreateFlags, WatchFlags};
use zbus::Connection;
use zbus::object_server::SignalEmitter;

use super::UPKEEP_EVERY;
use super::api::GateInterface;
use super::lender::Lender;
use super::notifier::Notifier;
use super::pins::Pins;
use super::queue::Reviewer;
use crate::error::{Cannot, Result};
use crate::filter::PINS;
use crate::gate::Gate;
use crate::host::process::Handle;
use crate::host::{self, disk, journal::OrWarn};
use crate::memory;
use crate::policy::borrow;
use crate::policy::cleanup::Step;
use crate::policy::config::OnConflict;
use crate::policy::event::{Event, What};
use crate::policy::expiry;
use crate::policy::records::{Job, JobKey, ProcessId};
use crate::policy::world::World;
use crate::store::events::Cursor;

/// Lets a burst of changes be seen to at once.
const SETTLE: Duration = Duration::from_millis(250);
const RETRY_AFTER: Duration = Duration::from_secs(10);

pub struct Watcher {
    gate: &'static Gate,
    queue: Arc<Reviewer>,
    lender: Arc<Lender>,
    notifier: Notifier,
    /// Whether the lender has had anything to do, as of the last upkeep.
    is_lending: bool,
    tidy_containers: SyncSender<()>,
    /// As of the last upkeep.
    follows_containers: bool,
    pins: Pins,
    log_changes: OwnedFd,
    pin_removals: OwnedFd,
    cursor: Cursor,
    /// Since boot.
    next_upkeep: Duration,
    /// Processes whose end calls for an upkeep.
    awaited: Vec<Handle>,
    /// Jobs whose GPUs have not yet been searched for conflicting processes.
    new_jobs: Vec<Job>,
}

fn new_inotify() -> Result<OwnedFd> {
    inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK).cannot(|| "watch for changes")
}

/// Returns whether there was anything to read.
fn drain(source: &OwnedFd) -> bool {
    let mut had_any = false;
    while rustix::io::read(source, &mut [0; 4096]).is_ok() {
        had_any = true;
    }
    had_any
}

impl Watcher {
    pub fn new(
        gate: &'static Gate,
        queue: Arc<Reviewer>,
        lender: Arc<Lender>,
        tidy_containers: SyncSender<()>,
    ) -> Result<Self> {
        let watcher = Self {
            gate,
            queue,
            lender,
            notifier: Notifier::start(gate),
            is_lending: false,
            tidy_containers,
            follows_containers: false,
            pins: Pins::new()?,
            log_changes: new_inotify()?,
            pin_removals: new_inotify()?,
            cursor: gate.store.end_of_events().or_warn().unwrap_or_default(),
            next_upkeep: Duration::ZERO,
            awaited: Vec::new(),
            new_jobs: Vec::new(),
        };
        inotify::add_watch(&watcher.pin_removals, PINS, WatchFlags::DELETE)
            .cannot(|| format!("watch {PINS}"))?;
        Ok(watcher)
    }

    /// Runs at every upkeep, since the directory cannot be made on a full disk, and may be deleted.
    fn watch_log(&self) -> Result<()> {
        let directory = self.gate.store.events_directory();
        disk::make_directory(&directory)?;
        let watched = inotify::add_watch(&self.log_changes, &directory, WatchFlags::MODIFY);
        watched
            .map(drop)
            .cannot(|| format!("watch {}", directory.display()))
    }

    pub fn run(mut self, bus: &Connection) {
        loop {
            if self.pins.are_replaced() {
                self.pins.mend_and_exit().or_warn();
            }
            if host::since_boot() >= self.next_upkeep {
                self.upkeep();
                memory::release_unused();
            }
            self.follow_log(bus).or_warn();
            self.wait();
        }
    }

    fn upkeep(&mut self) {
        self.awaited.clear();
        self.watch_log().or_warn();
        let world = self
            .gate
            .upkeep()
            .and_then(|world| self.gate.advance_due_cleanups(world));
        let Some(world) = world.or_warn() else {
            self.next_upkeep = host::since_boot() + RETRY_AFTER;
            return;
        };
        self.is_lending = !world.config.borrow.is_empty() || !world.waiting.waiters.is_empty();
        if self.is_lending {
            self.lender.wake();
        }
        self.follows_containers = world.follows_containers();
        if !world.containers.by_id.is_empty() {
            let _ = self.tidy_containers.try_send(());
        }
        let next = match expiry::next_deadline(&world) {
            // A cleanup has been put off until NVML answers.
            Some(Duration::ZERO) => Duration::from_secs(1),
            next => next.unwrap_or(UPKEEP_EVERY),
        };
        self.next_upkeep = world.now.since_boot + next.min(UPKEEP_EVERY);
        for process in awaited_processes(&world) {
            self.await_end_of(process);
        }
        if world
            .cleanups
            .iter()
            .any(|cleanup| cleanup.step == Step::CancelPlaceholder)
        {
            self.queue.request();
        }
    }

    fn await_end_of(&mut self, process: ProcessId) {
        match Handle::of(process) {
            Some(handle) => self.awaited.push(handle),
            // It has ended already.
            None => self.upkeep_within(Duration::from_secs(1)),
        }
    }

    fn upkeep_within(&mut self, time: Duration) {
        self.next_upkeep = self
            .next_upkeep
            .min(host::since_boot().saturating_add(time));
    }

    /// Reads only the new events, so a job's start and end cost the same however much else there
    /// is.
    fn follow_log(&mut self, bus: &Connection) -> Result<()> {
        let mut events = Vec::new();
        self.cursor = self
            .gate
            .store
            .read_events(&self.cursor, |event| events.push(event))?;
        if events.is_empty() {
            return Ok(());
        }
        for event in &events {
            self.plan_for(event);
        }
        if self.gate.store.needs_upkeep() != Ok(false) {
            self.upkeep_within(Duration::ZERO);
        }
        let emit = async {
            let emitter = SignalEmitter::new(bus, crate::bus::OBJECT)?;
            if events.iter().any(|event| event.what.changes_grants()) {
                GateInterface::grants_changed(&emitter).await?;
            }
            if events.iter().any(|event| event.what.changes_jobs()) {
                GateInterface::jobs_changed(&emitter).await?;
            }
            if events.iter().any(|event| event.what.changes_waiting_list()) {
                GateInterface::waiters_changed(&emitter).await?;
            }
            zbus::Result::Ok(())
        };
        let emitted = zbus::block_on(emit).cannot(|| "send a signal");
        events.retain(|event| !matches!(event.what, What::Load { .. }));
        self.notifier.send(events);
        self.warn_of_conflicts().or_warn();
        emitted
    }

    /// Does nothing under `on_conflict = "terminate"`, where each job's own hook searches.
    fn warn_of_conflicts(&mut self) -> Result<()> {
        let jobs = std::mem::take(&mut self.new_jobs);
        if !jobs.is_empty() && self.gate.settings()?.on_conflict == OnConflict::Warn {
            self.gate.resolve_conflicts(&jobs)?;
        }
        Ok(())
    }

    fn plan_for(&mut self, event: &Event) {
        let concerns_waiters = match &event.what {
            What::JobEnd { job, .. } => job.key.scheduler != borrow::RUN,
            what => matches!(
                what,
                What::Revoke { .. }
                    | What::Resume { .. }
                    | What::ContainerStop { .. }
                    | What::Drain { .. }
                    | What::Undrain { .. }
            ),
        };
        if self.is_lending && concerns_waiters {
            self.lender.wake();
        }
        if self.follows_containers && matches!(event.what, What::JobEnd { .. }) {
            let _ = self.tidy_containers.try_send(());
        }
        match &event.what {
            // The upkeep that wrote it has seen the records themselves.
            _ if event.is_late => {}
            What::Grant { grant } | What::Extend { grant, .. } => {
                let wait = expiry::time_to_warning(&grant.end, grant.granted_at, &event.moment());
                self.next_upkeep = self.next_upkeep.min(event.since_boot.saturating_add(wait));
            }
            What::JobStart { job } => {
                let Some(job) = self.gate.store.job(&job.key).or_warn().flatten() else {
                    return;
                };
                if let Some(process) = job.ends_with {
                    self.await_end_of(process);
                }
                if job.is_partial {
                    self.queue.request();
                }
                // A run is given only empty GPUs, and a job from the queue starts again.
                if !job.gpus.is_empty() && job.run.is_none() && !job.from_queue {
                    self.new_jobs.push(job);
                }
            }
            // A reserved grant ends with its placeholder.
            What::JobEnd { job, .. } if job.user.uid == 0 && self.is_placeholder(&job.key) => {
                self.upkeep_within(Duration::ZERO)
            }
            What::Reload if self.is_lending => self.upkeep_within(Duration::ZERO),
            What::Left { grant, .. } | What::Expire { grant, .. } if grant.is_borrowed => {
                self.upkeep_within(Duration::ZERO)
            }
            What::Wait { .. } => self.is_lending = true,
            // Whoever sent it may not live to take the next step.
            What::Kill { .. } => self.upkeep_within(Duration::from_secs(1)),
            _ => {}
        }
    }

    fn is_placeholder(&self, job: &JobKey) -> bool {
        let Some(stored) = self.gate.store.grants().load().or_warn() else {
            return false;
        };
        stored
            .grants
            .iter()
            .any(|grant| grant.placeholder.as_ref() == Some(job))
    }

    /// Sleeps until the log grows, the pins or mounts change, an awaited process ends, or upkeep is
    /// due.
    fn wait(&mut self) {
        let timeout = self.next_upkeep.saturating_sub(host::since_boot());
        let mut sources = vec![
            PollFd::from_borrowed_fd(self.pins.mounts(), PollFlags::PRI),
            PollFd::new(&self.log_changes, PollFlags::IN),
            PollFd::new(&self.pin_removals, PollFlags::IN),
        ];
        let first_process = sources.len();
        for process in &self.awaited {
            sources.push(PollFd::from_borrowed_fd(process.as_fd(), PollFlags::IN));
        }
        let _ = poll(&mut sources, timeout.try_into().ok().as_ref());
        let has_one_ended = sources[first_process..]
            .iter()
            .any(|process| !process.revents().is_empty());

        thread::sleep(SETTLE);
        drain(&self.log_changes);
        if drain(&self.pin_removals) || has_one_ended {
            self.next_upkeep = Duration::ZERO;
        }
    }
}

fn awaited_processes(world: &World) -> impl Iterator<Item = ProcessId> {
    let targets = world.cleanups.iter().flat_map(|cleanup| cleanup.awaited());
    world
        .jobs
        .iter()
        .filter_map(|job| job.ends_with)
        .chain(targets.map(|target| target.id))
}
