//! Asking for GPUs, and waiting until the daemon has served the request.
//!
//! A waiter keeps no connection to the bus. The daemon wakes it with a signal, and it then reads the
//! records. So it keeps its place through a restart of either.

use std::os::fd::AsFd;
use std::time::Duration;

use nix::sys::signal::{SigSet, SigmaskHow, Signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use rustix::event::{PollFd, PollFlags, poll};

use super::args::Wish;
use super::print_error;
use crate::bus::TOO_MANY_CALLS;
use crate::bus::client::{self, Options};
use crate::error::{Cannot, Error, Kind as ErrorKind, Result};
use crate::gate::Gate;
use crate::host::{self, process::Process};
use crate::policy::borrow::{Hold, Kind, run_key};
use crate::policy::event::LoggedGpu;
use crate::policy::time::{parse_duration, show_duration};
use crate::report::JobView;
use crate::report::borrowing::{Progress, WaiterView};
use crate::text::{self, count, printable};

/// The records are also read this often, in case the daemon dies before it can send its signal.
const LOOK_EVERY: Duration = Duration::from_secs(60);
const FIRST_PAUSE: Duration = Duration::from_millis(250);
const LONGEST_PAUSE: Duration = Duration::from_secs(8);
const MOST_HOLDERS_SHOWN: usize = 16;

pub struct Request<'a> {
    pub kind: Kind,
    pub wish: &'a Wish,
    pub length: Option<Duration>,
    /// How long to wait for the GPUs. Without it, there is no limit.
    pub patience: Option<Duration>,
}

impl<'a> Request<'a> {
    pub fn new(kind: Kind, wish: &'a Wish) -> Result<Self> {
        let length = wish.length.as_deref().map(parse_duration).transpose()?;
        if length == Some(Duration::ZERO) {
            return Err(Error::invalid("--for must be at least one second"));
        }
        let patience = wish.wait.as_deref().map(parse_duration).transpose()?;
        Ok(Self {
            kind,
            wish,
            length,
            patience: if wish.no_wait {
                Some(Duration::ZERO)
            } else {
                patience
            },
        })
    }

    pub fn options(&self) -> Options {
        let wish = self.wish;
        let mut options = Options::from([("reason", wish.reason.clone().into())]);
        if let Some(count) = wish.count {
            options.insert("count", count.into());
        }
        options
    }

    fn send(&self, gate: &Gate) -> Result<Progress> {
        let wish = self.wish;
        let mut options = self.options();
        options.insert("wait", (self.patience != Some(Duration::ZERO)).into());
        options.insert("signal", true.into());
        options.insert(
            "slurm",
            (wish.partition.is_some() || wish.account.is_some()).into(),
        );
        match client::ask_for_gpus(self.kind, wish.gpu_ids.as_slice(), self.length, &options) {
            // The daemon may have stored the request, and died before it answered.
            Err(error) if error.kind == ErrorKind::Failed => {
                own_progress(gate).ok().flatten().ok_or(error)
            }
            answer => answer,
        }
    }

    /// A script may start more runs at once than the daemon takes calls from one user.
    fn send_when_there_is_room(&self, gate: &Gate, deadline: Option<Duration>) -> Result<Progress> {
        let mut pause = FIRST_PAUSE;
        loop {
            let answer = self.send(gate);
            let is_crowded_out = matches!(&answer, Err(error) if error.message == TOO_MANY_CALLS);
            if !is_crowded_out || deadline.is_some_and(|end| host::since_boot() + pause > end) {
                return answer;
            }
            std::thread::sleep(pause);
            pause = (pause * 2).min(LONGEST_PAUSE);
        }
    }

    /// Never returns [`Progress::Waiting`]. It must be called before any thread is started.
    pub fn wait_for_turn(&self, gate: &Gate) -> Result<Progress> {
        let wakeups = SigSet::from(Signal::SIGURG);
        let mask = wakeups
            .thread_swap_mask(SigmaskHow::SIG_BLOCK)
            .cannot(|| "block a signal")?;
        let signals =
            SignalFd::with_flags(&wakeups, SfdFlags::SFD_CLOEXEC | SfdFlags::SFD_NONBLOCK);
        let progress = self.follow(gate, &signals.cannot(|| "wait for a signal")?);
        // A command that takes this process over would inherit the mask.
        mask.thread_set_mask().cannot(|| "unblock a signal")?;
        progress
    }

    fn follow(&self, gate: &Gate, signals: &SignalFd) -> Result<Progress> {
        let deadline = self
            .patience
            .map(|patience| host::since_boot().saturating_add(patience));
        let mut progress = self.send_when_there_is_room(gate, deadline)?;
        if let Progress::Waiting { waiter } = &progress {
            show_place(waiter, gate);
        }
        loop {
            let ticket = match &progress {
                Progress::Waiting { waiter } => Some(waiter.ticket),
                Progress::Running { job, .. } if !is_inside(job)? => None,
                _ => return Ok(progress),
            };
            let left = deadline.map_or(LOOK_EVERY, |deadline| {
                deadline.saturating_sub(host::since_boot())
            });
            if left.is_zero() {
                return give_up(ticket, gate);
            }
            let timeout = left.min(LOOK_EVERY).try_into().ok();
            let _ = poll(
                &mut [PollFd::from_borrowed_fd(signals.as_fd(), PollFlags::IN)],
                timeout.as_ref(),
            );
            let _ = signals.read_signal();
            if let Some(running) = ticket.and_then(|ticket| started_run(ticket, gate)) {
                return Ok(running);
            }
            progress = match own_progress(gate)? {
                Some(progress) => progress,
                // Asking again shows why it was dropped.
                None => Self {
                    patience: Some(Duration::ZERO),
                    ..*self
                }
                .send(gate)
                .map_err(|error| error.context("your request was taken off the waiting list"))?,
            };
        }
    }
}

fn own_progress(gate: &Gate) -> Result<Option<Progress>> {
    let own = Process::read(std::process::id())?.id;
    let find = || Ok(Progress::find(&gate.world()?, |_, process| process == own));
    match find()? {
        // It may have been served between our reads of the holders and of the list.
        None => find(),
        found => Ok(found),
    }
}

fn is_inside(job: &JobView) -> Result<bool> {
    let own = Process::read(std::process::id())?;
    Ok(job.cgroup.as_deref() == Some(own.cgroup.trim_start_matches('/')))
}

/// As [`own_progress`] for a run that has begun, without reading the whole list.
fn started_run(ticket: u64, gate: &Gate) -> Option<Progress> {
    let job = gate.store.job(&run_key(ticket)).ok()??;
    let view = JobView::of(&job, &gate.world_for_hooks().ok()?);
    let visible_devices = job.run?.visible_devices;
    if !is_inside(&view).ok()? {
        return None;
    }
    Some(Progress::Running {
        job: view,
        visible_devices,
    })
}

fn give_up(ticket: Option<u64>, gate: &Gate) -> Result<Progress> {
    if let Some(ticket) = ticket {
        // If the daemon is down, our exit takes us off the list.
        let _ = client::withdraw(ticket);
    }
    match own_progress(gate)? {
        Some(granted @ Progress::Granted { .. }) => Ok(granted),
        _ => Err(Error::new(ErrorKind::GpuBusy, "gave up waiting for GPUs")
            .fix("`gpu-gate queue` shows who is waiting")),
    }
}

fn show_place(waiter: &WaiterView, gate: &Gate) {
    let mut lines = vec![format!(
        "you are number {} on the waiting list, for {}. Ctrl-C leaves it.",
        waiter.place,
        count(waiter.count, "GPU")
    )];
    if let Ok(world) = gate.world() {
        let mut holders = Vec::new();
        for grant in world.live_grants().filter(|grant| grant.borrowed.is_none()) {
            holders.push((&grant.user, grant.gpus.as_slice(), &grant.end));
        }
        holders.extend(
            Hold::all(&world)
                .filter(|hold| hold.is_current(&world))
                .map(|hold| (hold.user(), hold.gpus(), hold.end())),
        );
        for (user, gpus, end) in holders.into_iter().take(MOST_HOLDERS_SHOWN) {
            let gpus = text::gpus(LoggedGpu::of_ids(gpus, &world.inventory));
            lines.push(format!(
                "{user} has {gpus} for up to {} more.",
                show_duration(end.left(&world.now))
            ));
        }
    }
    lines.push(match (&waiter.limit, waiter.starts_in_seconds) {
        (Some(limit), _) => format!(
            "This waits until you are within your limits: {}. `gpu-gate release` gives back any \
             that you have borrowed.",
            printable(limit)
        ),
        (None, Some(0)) => {
            "Nobody holds the GPUs that you need, so you start as soon as they are empty."
                .to_owned()
        }
        (None, None) => {
            "There is no telling when you will start; `gpu-gate status` shows what is on each GPU."
                .to_owned()
        }
        (None, Some(seconds)) => format!(
            "You should start within {}.",
            show_duration(Duration::from_secs(seconds))
        ),
    });
    print_error(lines.join("\n  "));
}
