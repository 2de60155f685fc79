//! Running other programs: never through a shell, with a fixed environment and a deadline.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, Read, Seek};
use std::os::unix::fs::FileExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Duration;

use rustix::fs::{MemfdFlags, memfd_create};
use rustix::process::{Pid, Signal, kill_process_group};
use rustix::thread::{CapabilitySet, capabilities};

use super::process::{Handle, Process};
use crate::error::{Cannot, Error, Result};
use crate::policy::records::ProcessId;
use crate::text::{printable, shorten};

const PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(90);

/// Looks for a program in the system's directories.
pub fn find(name: &str) -> Option<PathBuf> {
    PATH.split(':')
        .map(|directory| Path::new(directory).join(name))
        .find(|path| path.is_file())
}

pub struct Program {
    command: Command,
    timeout: Duration,
}

pub struct Finished {
    pub success: bool,
    pub stdout: String,
    pub stderr: String,
}

pub enum Attempt {
    Finished(Finished),
    /// It has had SIGKILL. One that is stuck in a driver dies only when the driver lets go.
    TimedOut {
        process: Option<ProcessId>,
    },
}

/// The answer of a program that reports "there is no such thing" by failing.
#[derive(Debug, PartialEq, Eq)]
pub enum Lookup {
    /// Its standard output.
    Found(String),
    NotFound,
}

impl Finished {
    fn into_stdout(self, command_line: &str) -> Result<String> {
        if !self.success {
            let complaint = self.complaint();
            return Err(Error::failed(format!("{command_line} failed: {complaint}")));
        }
        Ok(self.stdout)
    }

    /// What it said of its failure, on one line.
    pub fn complaint(&self) -> String {
        let said = if self.stderr.trim().is_empty() {
            &self.stdout
        } else {
            &self.stderr
        };
        let words: Vec<&str> = said.split_whitespace().collect();
        shorten(&printable(&words.join(" ")), 600)
    }
}

/// Whether this process is root, but under limits that its children would inherit: the daemon's
/// sandbox, or the device filter of a Slurm job.
fn is_confined_root() -> bool {
    let lacks_capabilities =
        capabilities(None).is_ok_and(|sets| !sets.effective.contains(CapabilitySet::SETGID));
    let is_in_a_job =
        Process::read(std::process::id()).is_ok_and(|own| own.cgroup.contains("slurmstepd.scope/"));
    super::is_root() && (lacks_capabilities || is_in_a_job)
}

impl Program {
    pub fn new(program: impl AsRef<OsStr>) -> Self {
        let mut command = Command::new(program);
        command
            .env_clear()
            .env("PATH", PATH)
            .env("LC_ALL", "C")
            .current_dir("/")
            .stdin(Stdio::null())
            .process_group(0);
        Self {
            command,
            timeout: DEFAULT_TIMEOUT,
        }
    }

    /// For a program that needs more than a sandbox or a job allows. From there, systemd runs it.
    /// Of what is set after this call, only arguments reach the program.
    pub fn unconfined(self) -> Self {
        if is_confined_root() {
            self.through_systemd()
        } else {
            self
        }
    }

    /// Runs it as a service of its own, which inherits nothing from this process.
    pub fn through_systemd(self) -> Self {
        let Self { command, timeout } = self;
        let variables = command.get_envs().filter_map(|(name, value)| {
            Some(format!("--setenv={}={}", name.display(), value?.display()))
        });
        Self::new("systemd-run")
            .args([
                "--wait",
                "--pipe",
                "--quiet",
                "--collect",
                // It may be needed before the boot has come far.
                "--property=DefaultDependencies=no",
                &format!("--property=RuntimeMaxSec={}", timeout.as_secs()),
            ])
            .args(variables)
            .args([OsStr::new("--"), command.get_program()])
            .args(command.get_args())
            .timeout(timeout)
    }

    pub fn args(mut self, args: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Self {
        self.command.args(args);
        self
    }

    pub fn env(mut self, name: &str, value: impl AsRef<OsStr>) -> Self {
        self.command.env(name, value);
        self
    }

    pub fn input(mut self, bytes: &[u8]) -> Result<Self> {
        let file = memory_file().and_then(|file| file.write_all_at(bytes, 0).map(|()| file));
        self.command
            .stdin(file.cannot(|| "keep a program's input")?);
        Ok(self)
    }

    /// Runs it as this user and group, with no other groups.
    pub fn user(mut self, uid: u32, gid: u32) -> Self {
        self.command.uid(uid).gid(gid);
        self
    }

    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    /// The command line, for messages.
    fn shown(&self) -> String {
        let mut words = vec![self.command.get_program().to_string_lossy()];
        words.extend(self.command.get_args().map(OsStr::to_string_lossy));
        format!("`{}`", printable(&words.join(" ")))
    }

    /// Runs it to its end, whatever its exit status.
    pub fn finish(self) -> Result<Finished> {
        let shown = self.shown();
        let seconds = self.timeout.as_secs();
        match self.attempt()? {
            Attempt::Finished(finished) => Ok(finished),
            Attempt::TimedOut { .. } => Err(Error::failed(format!(
                "{shown} did not finish in {seconds} s"
            ))),
        }
    }

    /// As [`Program::finish`], for a caller to whom running out of time is no error.
    pub fn attempt(mut self) -> Result<Attempt> {
        let shown = self.shown();
        self.capture().cannot(|| format!("run {shown}"))
    }

    /// Starts it, and leaves it to end by itself. Its output is dropped.
    pub fn start(mut self, stdin: File) -> Result<Handle> {
        let shown = self.shown();
        self.command
            .stdin(stdin)
            .stdout(Stdio::null())
            .stderr(Stdio::null());
        let mut child = self.command.spawn().cannot(|| format!("run {shown}"))?;
        let handle = Handle::open(child.id());
        std::thread::spawn(move || child.wait());
        handle.cannot(|| format!("watch {shown}"))
    }

    /// Its standard output, if it succeeds.
    pub fn run(self) -> Result<String> {
        let shown = self.shown();
        self.finish()?.into_stdout(&shown)
    }

    /// As [`Program::run`], but a failure in which the program prints `not_found` is no error.
    pub fn look_up(self, not_found: &str) -> Result<Lookup> {
        let shown = self.shown();
        let finished = self.finish()?;
        let says_so = finished.stderr.contains(not_found) || finished.stdout.contains(not_found);
        if !finished.success && says_so {
            return Ok(Lookup::NotFound);
        }
        finished.into_stdout(&shown).map(Lookup::Found)
    }

    fn capture(&mut self) -> io::Result<Attempt> {
        // Memory files, unlike pipes, never fill up, and a daemon that inherits one blocks nothing.
        let stdout = memory_file()?;
        let stderr = memory_file()?;
        let mut child = self
            .command
            .stdout(stdout.try_clone()?)
            .stderr(stderr.try_clone()?)
            .spawn()?;
        if !Handle::open(child.id())?.ends_within(self.timeout) {
            let _ = kill_process_group(Pid::from_child(&child), Signal::KILL);
            let process = Process::read(child.id()).ok().map(|process| process.id);
            std::thread::spawn(move || child.wait());
            return Ok(Attempt::TimedOut { process });
        }

        Ok(Attempt::Finished(Finished {
            success: child.wait()?.success(),
            stdout: read_from_start(stdout)?,
            stderr: read_from_start(stderr)?,
        }))
    }
}

fn memory_file() -> io::Result<File> {
    Ok(memfd_create("output", MemfdFlags::CLOEXEC)?.into())
}

fn read_from_start(mut file: File) -> io::Result<String> {
    let mut bytes = Vec::new();
    file.rewind()?;
    file.read_to_end(&mut bytes)?;
    Ok(String::from_utf8_lossy(&bytes).into_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_failure_carries_the_command_and_what_it_said() {
        let failure = Program::new("sh")
            .args(["-c", "echo no >&2; false"])
            .run()
            .unwrap_err();
        assert_eq!(failure.message, "`sh -c echo no >&2; false` failed: no");
    }

    #[test]
    fn a_program_that_never_ends_is_given_up() {
        let failure = Program::new("sleep")
            .args(["infinity"])
            .timeout(Duration::ZERO)
            .run()
            .unwrap_err();
        assert!(failure.message.contains("did not finish"), "{failure}");
    }

    #[test]
    fn not_found_is_told_from_the_programs_whole_output_and_not_from_its_command_line() {
        let look_up = |script| Program::new("sh").args(["-c", script]).look_up("not found");
        assert_eq!(
            look_up("seq 1000 >&2; echo not found >&2; false"),
            Ok(Lookup::NotFound)
        );
        assert_eq!(
            look_up("echo not found"),
            Ok(Lookup::Found("not found\n".into()))
        );
        assert!(look_up("false # not found").is_err());
    }
}
