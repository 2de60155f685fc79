//! The self-test's own cgroup.
//!
//! A child makes it, and removes it once the self-test has gone. So it goes even after a SIGKILL.

use std::fs;
use std::io::{self, BufRead, BufReader, Write};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use nix::sys::signal::SigSet;
use rustix::process::Signal;

use crate::error::{Cannot, Error, Result};
use crate::host::process::{Handle, Process};
use crate::host::{self, cgroups};

const REMOVAL_TIMEOUT: Duration = Duration::from_secs(30);

pub struct Scratch {
    pub directory: PathBuf,
    keeper: Child,
}

impl Scratch {
    /// It lies below our own cgroup, so that the limits of a job or a container still hold.
    pub fn make() -> Result<Self> {
        let own = Process::read(std::process::id())?;
        let directory =
            cgroups::directory(&own.cgroup).join(format!("gpu-gate-selftest-{}", own.id.pid));
        let mut keeper = Command::new("/proc/self/exe")
            .arg("selftest-keeper")
            .arg(&directory)
            .process_group(0)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .cannot(|| "start a process")?;
        let answer = keeper.stdout.take();
        let scratch = Self { directory, keeper };
        let line = answer.and_then(|answer| BufReader::new(answer).lines().next()?.ok());
        match line {
            Some(fault) if fault.is_empty() => Ok(scratch),
            Some(fault) => Err(Error::failed(fault)),
            None => Err(Error::failed("the scratch cgroup's keeper has crashed")),
        }
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        // This closes its standard input first.
        let _ = self.keeper.wait();
    }
}

/// The child's work. It prints one line, which is empty once the cgroup is there.
pub fn keep(directory: &Path) -> Result<()> {
    SigSet::all().thread_block().cannot(|| "block signals")?;
    if let Err(error) = fs::create_dir(directory).cannot(|| format!("make {}", directory.display()))
    {
        let _ = writeln!(io::stdout(), "{error}");
        return Ok(());
    }
    // Whatever fails from here on, the cgroup must go.
    let _ = writeln!(io::stdout());
    let _ = io::copy(&mut io::stdin(), &mut io::sink());
    let is_gone = host::wait_until(REMOVAL_TIMEOUT, || {
        kill_all_in(directory);
        fs::remove_dir(directory).is_ok() || !directory.exists()
    });
    if is_gone {
        return Ok(());
    }
    Err(
        Error::failed(format!("a process is stuck in {}", directory.display()))
            .fix("remove that directory with `rmdir` once the driver lets it go"),
    )
}

fn kill_all_in(directory: &Path) {
    let members = || fs::read_to_string(directory.join("cgroup.procs")).unwrap_or_default();
    for pid in members().lines() {
        // Looking again shows that the handle is for that process, and for no later one.
        if let Ok(Ok(handle)) = pid.parse().map(Handle::open)
            && members().lines().any(|member| member == pid)
        {
            let _ = handle.signal(Signal::KILL);
        }
    }
}
