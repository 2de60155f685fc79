//! Serving the waiting list whenever something changes, and handing over what was decided.
//!
//! The records say who is served. What is kept here only spares doing a hand-over twice.

use std::collections::BTreeSet;
use std::fs::File;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Mutex;
use std::time::Duration;

use rustix::event::{EventfdFlags, PollFd, PollFlags, eventfd, poll};
use rustix::process::Signal;
use zbus::Connection;

use crate::error::{Cannot, Error, Result};
use crate::gate::{Gate, Lending};
use crate::host::process::{self, Handle};
use crate::host::{self, cgroups, journal::OrWarn, systemd};
use crate::memory;
use crate::policy::borrow::round::{self, Newcomer};
use crate::policy::borrow::{Hold, Requester, Run, idle};
use crate::policy::event::{WaitEnd, What};
use crate::policy::processes::Liveness;
use crate::policy::records::{Job, ProcessId};
use crate::policy::world::World;

const RETRY_AFTER: Duration = Duration::from_secs(5);
/// The two values that can be posted to the thread. An eventfd adds up what is posted, so `PASS` is
/// far above any sum of `NEW_AGENDA`s.
const NEW_AGENDA: u64 = 1;
const PASS: u64 = 1 << 32;

pub struct Lender {
    gate: &'static Gate,
    wakeups: OwnedFd,
    /// Held for a whole pass.
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// The tickets whose requesters have been moved and woken.
    delivered: BTreeSet<u64>,
    /// Since boot.
    next_sample: Duration,
    /// What the last pass left to wait for, until the thread takes it.
    agenda: Option<Agenda>,
}

#[derive(Default)]
struct Agenda {
    processes: Vec<ProcessId>,
    scopes: Vec<String>,
    /// Since boot.
    deadline: Option<Duration>,
}

fn scope_of(job: &Job) -> &str {
    job.cgroups.first().map_or("", |cgroup| cgroup.as_str())
}

fn is_populated(job: &Job) -> bool {
    // A scope that cannot be read keeps its GPUs.
    !matches!(cgroups::watch_if_populated(scope_of(job)), Ok(None))
}

fn signal(requester: Requester) {
    if requester.wants_signal
        && let Some(handle) = Handle::of(requester.process)
    {
        let _ = handle.signal(Signal::URG);
    }
}

impl Lender {
    pub fn new(gate: &'static Gate) -> Result<Self> {
        Ok(Self {
            gate,
            wakeups: eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)
                .cannot(|| "make an eventfd")?,
            state: Mutex::default(),
        })
    }

    /// Has the thread make a pass soon.
    pub fn wake(&self) {
        self.post(PASS);
    }

    fn post(&self, what: u64) {
        let _ = rustix::io::write(&self.wakeups, &what.to_ne_bytes());
    }

    /// Returns the world in which the newcomer has the last ticket.
    pub fn admit(&self, newcomer: Newcomer, bus: &Connection) -> Result<World> {
        self.pass_for_caller(Some(newcomer), BTreeSet::new(), bus)
    }

    pub fn withdraw(&self, ticket: u64, bus: &Connection) -> Result<()> {
        self.pass_for_caller(None, [ticket].into(), bus).map(drop)
    }

    fn pass_for_caller(
        &self,
        newcomer: Option<Newcomer>,
        withdrawn: BTreeSet<u64>,
        bus: &Connection,
    ) -> Result<World> {
        let world = self.pass(&mut host::lock(&self.state), newcomer, withdrawn, bus);
        self.post(NEW_AGENDA);
        world
    }

    pub fn run(&self, bus: &Connection) {
        let mut agenda = Agenda::default();
        let mut is_pass_due = true;
        loop {
            let mut state = host::lock(&self.state);
            if is_pass_due
                && self
                    .pass(&mut state, None, BTreeSet::new(), bus)
                    .or_warn()
                    .is_none()
            {
                state.agenda = Some(Agenda {
                    deadline: Some(host::since_boot() + RETRY_AFTER),
                    ..Agenda::default()
                });
            }
            agenda = state.agenda.take().unwrap_or(agenda);
            drop(state);
            if agenda.processes.is_empty() && agenda.scopes.is_empty() {
                memory::release_unused();
            }
            is_pass_due = self.wait(&agenda);
        }
    }

    fn pass(
        &self,
        state: &mut State,
        newcomer: Option<Newcomer>,
        withdrawn: BTreeSet<u64>,
        bus: &Connection,
    ) -> Result<World> {
        let has_newcomer = newcomer.is_some();
        let is_sample_due = !has_newcomer && host::since_boot() >= state.next_sample;
        let is_run_finished = |job: &Job| {
            let may_still_start = |run: &Run| {
                !state.delivered.contains(&run.ticket)
                    && process::liveness(run.requester.process) == Liveness::Running
                    && host::since_boot() < run.end.since_boot
            };
            !is_populated(job) && !job.run.as_ref().is_some_and(may_still_start)
        };
        let lent = self.gate.lend(Lending {
            newcomer,
            withdrawn,
            is_run_finished: &is_run_finished,
            is_sample_due,
        })?;
        let world = lent.world;
        let has_holds = Hold::all(&world).next().is_some();
        if is_sample_due || !has_holds || state.delivered.is_empty() {
            state.next_sample = world.now.since_boot + idle::period(world.config.idle);
        }

        let mut failure: Option<Error> = None;
        for hold in Hold::all(&world) {
            let delivered = deliver(hold, state.delivered.contains(&hold.ticket()), &world, bus);
            if has_newcomer && hold.ticket() == world.waiting.last_ticket {
                failure = delivered.err();
            } else {
                delivered.or_warn();
            }
        }
        state.delivered = Hold::all(&world).map(Hold::ticket).collect();
        for event in &lent.events {
            if let What::StopWaiting {
                waiter,
                cause: WaitEnd::Refused | WaitEnd::Left,
            } = &event.what
            {
                signal(waiter.requester);
            }
        }
        state.agenda = Some(Agenda::of(
            &world,
            lent.squatters,
            has_holds.then_some(state.next_sample),
        ));
        match failure {
            Some(failure) => Err(failure),
            None => Ok(world),
        }
    }

    /// Returns whether a pass is due. If not, there is only a new agenda.
    fn wait(&self, agenda: &Agenda) -> bool {
        let scopes = agenda
            .scopes
            .iter()
            .filter_map(|scope| cgroups::watch_if_populated(scope).or_warn());
        let Some(scopes) = scopes.collect::<Option<Vec<File>>>() else {
            return true;
        };
        let mut processes = Vec::new();
        for &process in &agenda.processes {
            match Handle::of(process) {
                Some(handle) => processes.push(handle),
                None if process::liveness(process) == Liveness::Gone => return true,
                // It cannot be watched, so its end is noticed at the daemon's next upkeep.
                None => {}
            }
        }
        let mut sources = vec![PollFd::new(&self.wakeups, PollFlags::IN)];
        sources.extend(
            scopes
                .iter()
                .map(|scope| PollFd::new(scope, PollFlags::PRI)),
        );
        sources.extend(
            processes
                .iter()
                .map(|process| PollFd::from_borrowed_fd(process.as_fd(), PollFlags::IN)),
        );
        let timeout = agenda
            .deadline
            .and_then(|deadline| deadline.saturating_sub(host::since_boot()).try_into().ok());
        let ready = poll(&mut sources, timeout.as_ref());

        let mut posted = [0; 8];
        let _ = rustix::io::read(&self.wakeups, &mut posted);
        ready == Ok(0)
            || u64::from_ne_bytes(posted) >= PASS
            || sources[1..]
                .iter()
                .any(|source| !source.revents().is_empty())
    }
}

impl Agenda {
    fn of(world: &World, squatters: Vec<ProcessId>, next_sample: Option<Duration>) -> Self {
        let waiters = &world.waiting.waiters;
        let mut processes: Vec<ProcessId> = waiters
            .iter()
            .map(|waiter| waiter.requester.process)
            .collect();
        if !waiters.is_empty() {
            processes.extend(squatters);
        }
        let runs = || world.jobs.iter().filter(|job| job.run.is_some());
        let warnings = runs().filter_map(|job| round::time_to_warning(job, world));
        Self {
            processes,
            scopes: runs().map(|job| scope_of(job).to_owned()).collect(),
            deadline: warnings
                .map(|time| world.now.since_boot + time)
                .chain(next_sample)
                .min(),
        }
    }
}

fn deliver(hold: Hold, was_delivered: bool, world: &World, bus: &Connection) -> Result<()> {
    let mut outcome = Ok(());
    if let Hold::Run(job, run) = hold {
        let mut names = scope_of(job).rsplit('/');
        let (scope, slice) = (
            names.next().unwrap_or_default(),
            names.next().unwrap_or_default(),
        );
        if run.is_stopping {
            outcome = zbus::block_on(systemd::stop(bus, scope));
        } else if !was_delivered && !is_populated(job) && process::is_running(run.requester.process)
        {
            let times = [run.end.left(&world.now), world.config.grace];
            outcome = zbus::block_on(systemd::start_timed_scope(
                bus,
                scope,
                slice,
                run.requester.process.pid,
                times,
            ));
        }
    }
    if !was_delivered && hold.end().is_from_this_boot(&world.now) {
        signal(hold.requester());
    }
    outcome
}
