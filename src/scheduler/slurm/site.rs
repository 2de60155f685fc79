//! This host's Slurm: its slurmd, its programs and its configuration.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use super::conf::Conf;
use super::hostlist;
use crate::error::{Cannot, Error, Result};
use crate::host::command::{self, Program};
use crate::host::process::{self, Process};
use crate::host::{self, systemd};

/// Where slurmd keeps what it has fetched from the controller.
const CONFIGLESS: &str = "/run/slurm/conf/slurm.conf";
const USUAL_PLACES: [&str; 3] = ["/etc/slurm/slurm.conf", "/etc/slurm-llnl/slurm.conf", "/usr/local/etc/slurm.conf"];

pub struct Site {
    pub slurmd: Option<Process>,
    executable: PathBuf,
    pub conf_path: PathBuf,
}

/// The oldest, since slurmd runs its scripts through children of the same name.
pub fn running_slurmd() -> Option<Process> {
    let is_daemon = |process: &Process| {
        let is_query = process.arguments().iter().any(|argument| ["-G", "-V", "-C"].contains(&argument.as_str()));
        // Debian's is `slurmd-wlm`.
        let is_slurmd =
            |path: PathBuf| path.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"slurmd"));
        process.uid == 0 && !is_query && process.executable().is_some_and(is_slurmd)
    };
    process::named("slurmd").filter(is_daemon).min_by_key(|process| process.id.started)
}

pub fn read_file(path: &Path) -> Result<String> {
    Ok(String::from_utf8_lossy(&fs::read(path).cannot(|| format!("read {}", path.display()))?).into_owned())
}

/// The value of one of a process's options, given as `-f X`, `-fX`, `--conf X` or `--conf=X`.
fn option(process: &Process, name: &str) -> Option<String> {
    let arguments = process.arguments();
    let joined = if name.starts_with("--") { format!("{name}=") } else { name.to_owned() };
    let apart = arguments.iter().skip_while(|argument| *argument != name).nth(1).cloned();
    apart.or_else(|| arguments.iter().find_map(|argument| Some(argument.strip_prefix(&joined)?.to_owned())))
}

impl Site {
    pub fn find() -> Result<Self> {
        let slurmd = running_slurmd();
        // Slurm's library knows which daemon it is in by this name.
        let running = slurmd.as_ref().and_then(Process::executable).map(|path| path.with_file_name("slurmd"));
        let executable = running.or_else(|| command::find("slurmd"));
        let executable = executable.ok_or_else(|| Error::failed("slurmd is not installed"))?;
        let named = slurmd.as_ref().and_then(|slurmd| match option(slurmd, "--conf-server") {
            Some(_) => Some(CONFIGLESS.to_owned()),
            None => option(slurmd, "-f").or_else(|| slurmd.variable("SLURM_CONF")),
        });
        let beside = executable.with_file_name("../etc/slurm.conf");
        let usual = USUAL_PLACES.map(PathBuf::from).into_iter().chain([beside, CONFIGLESS.into()]);
        let conf_path = named.map(PathBuf::from).into_iter().chain(usual).find(|path| path.is_file());
        let missing = || {
            Error::failed("cannot find slurm.conf").fix("start slurmd, so that gpu-gate can see which file it reads")
        };
        Ok(Self { slurmd, executable, conf_path: conf_path.ok_or_else(missing)? })
    }

    pub fn starts_at_boot(&self) -> bool {
        systemd::is_enabled("slurmd.service")
    }

    pub fn is_configless(&self) -> bool {
        self.conf_path == Path::new(CONFIGLESS)
            || self.conf_path.parent().is_some_and(|directory| directory.ends_with("conf-cache"))
    }

    pub fn conf(&self) -> Result<Conf> {
        Conf::read(&self.conf_path, &read_file)
    }

    pub fn client(&self, name: &str) -> Program {
        let beside = self.executable.with_file_name("../bin").join(name);
        Program::new(if beside.is_file() { beside } else { name.into() }).env("SLURM_CONF", &self.conf_path)
    }

    /// A second slurmd that sees the node as the running one does.
    pub fn slurmd_query(&self) -> Program {
        let mut program = Program::new(&self.executable).unconfined().args(["-f"]).args([&self.conf_path]);
        if let Some(slurmd) = &self.slurmd {
            for name in ["-N", "--conf"] {
                program = program.args(option(slurmd, name).into_iter().flat_map(|value| [name.to_owned(), value]));
            }
            program = program.args(slurmd.arguments().into_iter().filter(|argument| argument == "-Z"));
        }
        program
    }

    /// Year and month.
    pub fn version(&self) -> Result<(u32, u32)> {
        let printed = self.client("scontrol").args(["--version"]).run()?;
        let mut numbers =
            printed.split_whitespace().last().unwrap_or_default().split('.').map(|number| number.parse().ok());
        let version = numbers.next().flatten().zip(numbers.next().flatten());
        version
            .ok_or_else(|| Error::failed(format!("cannot read Slurm's version from {}", crate::text::quoted(&printed))))
    }

    /// What Slurm calls this host.
    pub fn node_name(&self) -> String {
        let short = short_name(&host::name()).to_owned();
        let alias = || {
            let aliases =
                [short.clone(), host::name()].map(|name| self.client("scontrol").args(["show", "aliases", &name]));
            aliases.into_iter().find_map(|query| Some(query.run().ok()?.split_whitespace().next()?.to_owned()))
        };
        self.slurmd.as_ref().and_then(|slurmd| option(slurmd, "-N")).or_else(alias).unwrap_or(short)
    }

    /// Whether this host is the whole cluster, so that no other has a copy of the configuration.
    pub fn is_alone(&self, conf: &Conf) -> bool {
        let is_this_host = |name: &str| {
            let name = short_name(name.split('(').next().unwrap_or(name));
            name == "localhost" || name.eq_ignore_ascii_case(short_name(&host::name()))
        };
        let controllers = ["SlurmctldHost", "ControlMachine"]
            .into_iter()
            .flat_map(|key| conf.lines_with(key).filter_map(move |line| line.get(key)));
        let nodes = conf
            .lines_with("NodeName")
            .filter_map(|line| line.get("NodeName"))
            .filter(|name| !name.eq_ignore_ascii_case("DEFAULT"));
        let node_count: usize = nodes.map(|list| hostlist::expand(list).map_or(2, |names| names.len())).sum();
        let takes_more = conf.get("MaxNodeCount").is_some_and(|count| count != "1");
        !self.is_configless() && node_count == 1 && !takes_more && controllers.into_iter().all(is_this_host)
    }

    /// Whether Slurm's own device filter is on.
    pub fn constrains_devices(&self) -> Result<bool> {
        let path = self.conf_path.with_file_name("cgroup.conf");
        let cgroup = if path.exists() { Conf::read(&path, &read_file)? } else { Conf::default() };
        let is_on = cgroup
            .get("ConstrainDevices")
            .is_some_and(|value| ["yes", "true", "up", "on", "1"].contains(&value.to_lowercase().as_str()));
        Ok(is_on && self.conf()?.uses_cgroup("TaskPlugin") == Some(true))
    }

    /// Waits until a slurmd that `is_wanted` answers.
    pub fn wait_for_slurmd(&self, is_wanted: impl Fn(&Process) -> bool) -> Result<()> {
        let answers = || {
            running_slurmd().is_some_and(|slurmd| is_wanted(&slurmd))
                && self.client("scontrol").args(["show", "slurmd"]).run().is_ok()
        };
        let gone = || Error::failed("slurmd did not come back").fix("see `journalctl -u slurmd`");
        host::wait_until(Duration::from_secs(90), answers).then_some(()).ok_or_else(gone)
    }
}

pub fn short_name(host: &str) -> &str {
    host.split('.').next().unwrap_or(host)
}
