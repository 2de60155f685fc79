//! Draining the filter's reports into the tally and, sparingly, the journal.

use std::os::fd::AsFd;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, poll};

use crate::error::{Cannot, Result};
use crate::filter::{Denial, Denials, Filter};
use crate::gate::Gate;
use crate::host::{self, journal::OrWarn};
use crate::policy::cgroup::unit_of;
use crate::policy::containers::{Container, Containers};
use crate::policy::denials::RefusedOpen;
use crate::policy::inventory::Inventory;
use crate::policy::system_users::NOBODY;
use crate::report::denials::Tally;

use crate::text::printable;

/// Under a flood, how often the thread works and the tally is written.
const PAUSE: Duration = Duration::from_secs(2);
const LINES_PER_MINUTE: u32 = 120;
/// The most reports that are taken from the ring at a time.
const BATCH: usize = 4096;

pub struct Log(Mutex<Inner>);

struct Inner {
    gate: &'static Gate,
    ring: Denials,
    tally: Tally,
    budget: JournalBudget,
}

/// Keeps a flood of denials from filling the journal.
#[derive(Default)]
struct JournalBudget {
    /// Counted from boot.
    minute: u64,
    lines_in_minute: u32,
}

impl Log {
    pub fn start(gate: &'static Gate) -> Result<Arc<Self>> {
        let ring = Filter::of_host()?.denials()?;
        let waiting = ring
            .as_fd()
            .try_clone_to_owned()
            .cannot(|| "watch for denials")?;
        let tally = gate
            .store
            .denials()
            .load_if_valid()
            .or_warn()
            .flatten()
            .unwrap_or_default();
        let log = Arc::new(Self(Mutex::new(Inner {
            gate,
            ring,
            tally,
            budget: JournalBudget::default(),
        })));
        let shared = log.clone();
        super::spawn("denials", move || {
            loop {
                let _ = poll(&mut [PollFd::new(&waiting, PollFlags::IN)], None);
                drop(shared.drained());
                std::thread::sleep(PAUSE);
            }
        });
        Ok(log)
    }

    /// The tally, with everything that the filter has reported up to now.
    pub fn current(&self) -> Tally {
        self.drained().tally.clone()
    }

    /// Moves reports from the ring to the tally, and stores that at once. A restart of the daemon
    /// so loses nothing: the kernel keeps the ring.
    fn drained(&self) -> MutexGuard<'_, Inner> {
        let mut inner = host::lock(&self.0);
        let denials: Vec<Denial> = inner
            .ring
            .by_ref()
            .take(BATCH)
            .filter(|denial| !is_our_check(denial))
            .collect();
        if !denials.is_empty() {
            let Some(world) = inner.gate.world_for_hooks().or_warn() else {
                return inner;
            };
            let containers = inner.gate.followed_containers(&world.config);
            let containers = containers.or_warn().unwrap_or_default();
            for denial in &denials {
                let open = refused_open(denial, &containers);
                let is_worth_a_line = inner.tally.add(open, &world.inventory, world.now.utc);
                if is_worth_a_line && inner.budget.take_line(world.now.since_boot) {
                    log(denial, &world.inventory);
                }
            }
            inner.gate.store.denials().save(&inner.tally).or_warn();
        }
        inner
    }
}

impl JournalBudget {
    /// Returns whether one more line may be written now, and counts it.
    fn take_line(&mut self, since_boot: Duration) -> bool {
        let minute = since_boot.as_secs() / 60;
        if minute != self.minute {
            self.minute = minute;
            self.lines_in_minute = 0;
        }
        self.lines_in_minute += 1;
        self.lines_in_minute <= LINES_PER_MINUTE
    }
}

/// `gpu-gate check` opens GPUs in order to be refused. Those opens are not counted.
fn is_our_check(denial: &Denial) -> bool {
    [0, NOBODY].contains(&denial.uid) && denial.program == "gpu-gate"
}

fn refused_open<'a>(denial: &'a Denial, containers: &'a Containers) -> RefusedOpen<'a> {
    let container = containers.around(&denial.cgroup);
    let owner = container.and_then(Container::owner);
    RefusedOpen {
        uid: owner.map_or(denial.uid, |owner| owner.uid),
        container: container.map(|container| container.name.as_str()),
        cgroup: &denial.cgroup,
        program: &denial.program,
        device: denial.device,
        audit: denial.audit,
    }
}

fn log(denial: &Denial, inventory: &Inventory) {
    let Denial {
        uid,
        pid,
        device,
        audit,
        ..
    } = *denial;
    let program = printable(&denial.program);
    let unit = printable(unit_of(&denial.cgroup));
    let what = match inventory.owner_of(device) {
        Some(owner) => format!("GPU {}", owner.gpu.0),
        None => format!("device {}:{}", device.major, device.minor),
    };
    let verb = if audit { "would refuse" } else { "refused" };
    tracing::info!(
        event = "denial",
        uid,
        pid,
        program,
        unit,
        audit,
        "{verb} {what} to {program} (pid {pid}, uid {uid}) in {unit}"
    );
}
