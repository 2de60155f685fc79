//! Draining the filter's reports into the tally and, sparingly, the journal.

use std::os::fd::AsFd;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, poll};

use crate::error::{Cannot, Result};
use crate::filter::{Denial, Denials, Filter};
use crate::host::journal::OrWarn;
use crate::host::users::NOBODY;
use crate::policy::cgroup::unit_of;
use crate::report::denials::{STORED, Tally};
use crate::text::printable;

/// Under a flood, how often the thread works and the tally is written.
const PAUSE: Duration = Duration::from_secs(2);
const LINES_PER_MINUTE: u32 = 120;

pub struct Log(Mutex<Inner>);

struct Inner {
    ring: Denials,
    tally: Tally,
    /// A minute since boot, and the journal lines written in it.
    lines: (u64, u32),
}

impl Log {
    pub fn start() -> Result<Arc<Self>> {
        let ring = Filter::of_host()?.denials()?;
        let waiting = ring
            .as_fd()
            .try_clone_to_owned()
            .cannot(|| "watch for denials")?;
        let tally = STORED
            .load_or_set_aside()
            .or_warn()
            .flatten()
            .unwrap_or_default();
        let log = Arc::new(Self(Mutex::new(Inner {
            ring,
            tally,
            lines: (0, 0),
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

    /// With everything that has been reported up to now.
    pub fn current(&self) -> Tally {
        self.drained().tally.clone()
    }

    /// What leaves the ring is stored at once. What is still in it outlasts the daemon.
    fn drained(&self) -> MutexGuard<'_, Inner> {
        let mut inner = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let is_our_check =
            |denial: &Denial| [0, NOBODY].contains(&denial.uid) && denial.program == "gpu-gate";
        let denials: Vec<Denial> = inner
            .ring
            .by_ref()
            .take(4096)
            .filter(|denial| !is_our_check(denial))
            .collect();
        if !denials.is_empty() {
            let world = crate::gate::surroundings();
            for denial in &denials {
                let gpu = world
                    .inventory
                    .owner_of(denial.device)
                    .map(|unit| unit.gpu.0);
                if inner.tally.add(denial, gpu, world.now.utc)
                    && inner.may_log(world.now.since_boot)
                {
                    log(denial, gpu);
                }
            }
            STORED.save(&inner.tally).or_warn();
        }
        inner
    }
}

impl Inner {
    fn may_log(&mut self, since_boot: Duration) -> bool {
        let minute = since_boot.as_secs() / 60;
        self.lines = (
            minute,
            if self.lines.0 == minute {
                self.lines.1 + 1
            } else {
                1
            },
        );
        self.lines.1 <= LINES_PER_MINUTE
    }
}

fn log(denial: &Denial, gpu: Option<usize>) {
    let Denial {
        uid,
        pid,
        device,
        audit,
        ..
    } = *denial;
    let (program, unit) = (
        printable(&denial.program),
        printable(unit_of(&denial.cgroup)),
    );
    let what = gpu.map_or_else(
        || format!("device {}:{}", device.major, device.minor),
        |index| format!("GPU {index}"),
    );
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
