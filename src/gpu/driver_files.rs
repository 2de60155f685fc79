//! Reading the files that call into a GPU's driver.
//!
//! Such a read can block for ever, and then not even SIGKILL ends the reader or lets its process
//! exit. So a child does it.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

use crate::error::{Error, Result};
use crate::host::command::{Attempt, Program};
use crate::host::journal::OrWarn;
use crate::host::process;
use crate::policy::processes::Liveness;
use crate::store::Store;

pub const TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Clone, Copy)]
pub struct Reader<'a> {
    pub timeout: Duration,
    /// Where a stuck child is remembered, so that no others join it.
    pub store: Option<&'a Store>,
}

impl Reader<'_> {
    /// Leaves out the files that are empty or cannot be read, and all of them if the driver hangs.
    pub fn read(self, paths: &[PathBuf]) -> BTreeMap<PathBuf, String> {
        if paths.is_empty() {
            return BTreeMap::new();
        }
        let mut texts: BTreeMap<PathBuf, String> = BTreeMap::new();
        let printed = self.run_child(paths).or_warn().unwrap_or_default();
        for (path, line) in printed.lines().filter_map(|line| line.split_once('\0')) {
            *texts.entry(path.into()).or_default() += &format!("{line}\n");
        }
        texts
    }

    /// Returns each line of each file, after the file's path and a NUL.
    fn run_child(self, paths: &[PathBuf]) -> Result<String> {
        let hung = Error::failed("the GPU driver does not answer").fix("see the kernel's log");
        if self.is_a_child_stuck() {
            return Err(hung);
        }
        let child = Program::new("grep")
            .args(["--text", "--with-filename", "--null", "--regexp=", "--"])
            .args(paths);
        match child.timeout(self.timeout).attempt()? {
            Attempt::Finished(finished) => Ok(finished.stdout),
            Attempt::TimedOut { process } => {
                if let Some((store, process)) = self.store.zip(process) {
                    // Only root can.
                    let _ = store.stuck_reader().overwrite(&process);
                }
                Err(hung)
            }
        }
    }

    fn is_a_child_stuck(self) -> bool {
        let Some(store) = self.store else {
            return false;
        };
        let stuck = store.stuck_reader().load_if_valid().ok().flatten();
        stuck.is_some_and(|stuck| process::liveness(stuck) != Liveness::Gone)
    }
}
