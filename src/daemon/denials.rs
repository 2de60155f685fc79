//! Draining the filter's reports into the tally and, sparingly, the journal.

use std::os::fd::AsFd;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec, poll};

use crate::error::{Cannot, Result};
use crate::filter::{Denial, Denials, Filter};
use crate::host::{self, journal::OrWarn};
use crate::policy::cgroup::unit_of;
use crate::report::check::NOBODY;
use crate::report::denials::{STORED, Tally};
use crate::text::printable;

/// The most that a crash loses of the tally.
const SAVE_AFTER: Duration = Duration::from_secs(10);
const LINES_PER_MINUTE: u32 = 120;

pub struct Log(Mutex<Inner>);

struct Inner {
    ring: Denials,
    tally: Tally,
    is_saved: bool,
    /// A minute since boot, and the journal lines written in it.
    lines: (u64, u32),
}

impl Log {
    pub fn start() -> Result<Arc<Self>> {
        let ring = Filter::of_host()?.denials()?;
        let waiting = ring.as_fd().try_clone_to_owned().cannot(|| "watch for denials")?;
        let tally = STORED.load_or_set_aside().or_warn().unwrap_or_default();
        let log = Arc::new(Self(Mutex::new(Inner { ring, tally, is_saved: true, lines: (0, 0) })));
        let shared = log.clone();
        super::spawn("denials", move || {
            let mut next_save = Duration::ZERO;
            loop {
                let unsaved = !shared.drained().is_saved;
                if unsaved && host::since_boot() >= next_save {
                    shared.save();
                    next_save = host::since_boot() + SAVE_AFTER;
                }
                // Under a flood this thread then works once a second, not all the time.
                std::thread::sleep(Duration::from_secs(1));
                let timeout = (!shared.drained().is_saved).then_some(Timespec { tv_sec: 1, tv_nsec: 0 });
                let _ = poll(&mut [PollFd::new(&waiting, PollFlags::IN)], timeout.as_ref());
            }
        });
        Ok(log)
    }

    /// With everything that has been reported up to now.
    pub fn current(&self) -> Tally {
        self.save();
        self.drained().tally.clone()
    }

    fn save(&self) {
        let mut inner = self.drained();
        if !std::mem::replace(&mut inner.is_saved, true) {
            STORED.save(&inner.tally).or_warn();
        }
    }

    fn drained(&self) -> MutexGuard<'_, Inner> {
        let mut inner = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let is_our_check = |denial: &Denial| [0, NOBODY].contains(&denial.uid) && denial.program == "gpu-gate";
        let denials: Vec<Denial> = inner.ring.by_ref().take(4096).filter(|denial| !is_our_check(denial)).collect();
        if !denials.is_empty() {
            let world = crate::gate::surroundings();
            for denial in &denials {
                let gpu = world.inventory.owner_of(denial.device).map(|unit| unit.gpu.0);
                if inner.tally.add(denial, gpu, world.now.utc) && inner.may_log(world.now.since_boot) {
                    log(denial, gpu);
                }
            }
            inner.is_saved = false;
        }
        inner
    }
}

impl Inner {
    fn may_log(&mut self, since_boot: Duration) -> bool {
        let minute = since_boot.as_secs() / 60;
        self.lines = (minute, if self.lines.0 == minute { self.lines.1 + 1 } else { 1 });
        self.lines.1 <= LINES_PER_MINUTE
    }
}

fn log(denial: &Denial, gpu: Option<usize>) {
    let Denial { uid, pid, device, audit, .. } = *denial;
    let (program, unit) = (printable(&denial.program), printable(unit_of(&denial.cgroup)));
    let what = gpu.map_or_else(|| format!("device {}:{}", device.major, device.minor), |index| format!("GPU {index}"));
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
