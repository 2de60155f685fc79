//! This host's HTCondor: its daemons, its tools and its configuration.

use std::fs;
use std::path::PathBuf;

use rustix::process::Signal;

use crate::error::{Cannot, Error, Result};
use crate::host::command::{self, Program};
use crate::host::process::{self, Handle, Process};

pub const MASTER: &str = "condor_master";
pub const STARTD: &str = "condor_startd";
pub const STARTER: &str = "condor_starter";
const CONFIG_VAL: &str = "condor_config_val";
const EXCLUDE: &str = "LOCAL_CONFIG_DIR_EXCLUDE_REGEXP";

/// A user can give any name to a setuid program, so the executable counts too. Only root can see
/// it, and only root decides anything.
pub fn is_daemon(process: &Process, name: &str) -> bool {
    let is_the_program = || {
        process
            .executable()
            .is_some_and(|path| path.ends_with(name))
    };
    process.uid == 0 && process.name == name && (!crate::host::is_root() || is_the_program())
}

pub fn daemons(name: &'static str) -> impl Iterator<Item = Process> {
    process::named(&[name])
        .into_iter()
        .filter(move |process| is_daemon(process, name))
}

/// Has a daemon reread its configuration. One too young to catch the signal has yet to read it.
pub fn reconfigure(daemon: &Process) {
    let status = fs::read_to_string(format!("/proc/{}/status", daemon.id.pid)).unwrap_or_default();
    let caught = status
        .lines()
        .find_map(|line| u64::from_str_radix(line.strip_prefix("SigCgt:")?.trim(), 16).ok());
    // SIGHUP is the lowest bit.
    let catches_hangup = caught.is_some_and(|signals| signals & 1 != 0);
    if catches_hangup && let Some(handle) = Handle::of(daemon.id) {
        // It may have ended since.
        let _ = handle.signal(Signal::HUP);
    }
}

/// The `condor_config_val` of the installation that a master runs from.
fn config_val_beside(master: &Process) -> Option<PathBuf> {
    let tools = master.executable()?.parent()?.with_file_name("bin");
    Some(tools.join(CONFIG_VAL)).filter(|path| path.is_file())
}

/// A configuration that reads the file `name` from its `LOCAL_CONFIG_DIR`, unless `pattern`
/// excludes it. Its main file is `main`, and the other sets `IS_READ`.
fn scratch_config(name: &str, pattern: &str) -> std::io::Result<tempfile::TempDir> {
    let scratch = tempfile::tempdir()?;
    let directory = scratch.path().join("local");
    fs::create_dir(&directory)?;
    fs::write(directory.join(name), "IS_READ = true\n")?;
    let main = format!(
        "{EXCLUDE} = {pattern}\nLOCAL_CONFIG_DIR = {}\n",
        directory.display()
    );
    fs::write(scratch.path().join("main"), main)?;
    Ok(scratch)
}

pub struct Site {
    tools: PathBuf,
    /// `CONDOR_CONFIG`, where the daemons were started with one.
    config: Option<String>,
}

impl Site {
    pub fn find() -> Result<Self> {
        Self::of(daemons(MASTER).next())
    }

    /// The installation that a master runs from, or with none, the one in the system's directories.
    pub fn of(master: Option<Process>) -> Result<Self> {
        let tool = master
            .as_ref()
            .and_then(config_val_beside)
            .or_else(|| command::find(CONFIG_VAL));
        let tools = tool
            .and_then(|tool| Some(tool.parent()?.to_owned()))
            .ok_or_else(|| {
                Error::failed(format!("cannot find {CONFIG_VAL}"))
                    .fix("start HTCondor, or link its tools into /usr/local/bin")
            })?;
        Ok(Self {
            tools,
            config: master.and_then(|master| master.variable("CONDOR_CONFIG")),
        })
    }

    pub fn starts_startd(&self) -> Result<bool> {
        let list = self.value("DAEMON_LIST")?.unwrap_or_default();
        Ok(list
            .split([',', ' ', '\t'])
            .any(|daemon| daemon.eq_ignore_ascii_case("STARTD")))
    }

    pub fn tool(&self, name: &str) -> Program {
        let program = Program::new(self.tools.join(name));
        match &self.config {
            Some(config) => program.env("CONDOR_CONFIG", config),
            None => program,
        }
    }

    /// A setting's value, or `None` if it is unset or empty.
    pub fn value(&self, name: &str) -> Result<Option<String>> {
        self.look_up(&[name])
    }

    /// As a starter sees it, for which `STARTER.name` comes before `name`.
    pub fn starters_value(&self, name: &str) -> Result<Option<String>> {
        self.look_up(&["-subsystem", "STARTER", name])
    }

    pub fn required(&self, name: &str) -> Result<String> {
        let unset = || {
            Error::failed(format!("HTCondor's {name} is not set"))
                .fix("set it, and restart HTCondor")
        };
        self.value(name)?.ok_or_else(unset)
    }

    pub fn hides_gpus(&self) -> Result<bool> {
        Ok(self
            .starters_value("STARTER_HIDE_GPU_DEVICES")?
            .is_some_and(|value| is_true(&value)))
    }

    /// Whether a file of this name in `LOCAL_CONFIG_DIR` would go unread. HTCondor itself tries the
    /// site's pattern, on a scratch configuration.
    pub fn would_skip(&self, name: &str) -> Result<bool> {
        let Some(pattern) = self.value(EXCLUDE)? else {
            return Ok(false);
        };
        let scratch = scratch_config(name, &pattern)
            .cannot(|| "write a scratch configuration for HTCondor")?;
        let config = Some(scratch.path().join("main").display().to_string());
        let tools = self.tools.clone();
        let scratch_site = Self { tools, config };
        Ok(scratch_site.value("IS_READ")?.is_none())
    }

    fn look_up(&self, arguments: &[&str]) -> Result<Option<String>> {
        let found = self.tool(CONFIG_VAL).args(arguments).finish()?;
        let said = format!("{}{}", found.stderr, found.stdout);
        if !found.success && !said.contains("Not defined") {
            return Err(Error::failed(format!(
                "cannot read HTCondor's configuration: {}",
                crate::text::printable(said.trim())
            ))
            .fix(format!(
                "mend it until `{CONFIG_VAL} {}` works",
                arguments.join(" ")
            )));
        }
        let value = found.stdout.trim();
        if !found.success || value.is_empty() {
            return Ok(None);
        }
        Ok(Some(value.to_owned()))
    }
}

/// An expression, which only HTCondor can work out, is taken for true.
pub fn is_true(value: &str) -> bool {
    !["false", "f", "no", "0"]
        .iter()
        .any(|word| value.eq_ignore_ascii_case(word))
}
