//! The config file. `config/config.toml` describes each key.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use toml::Value;

pub use self::borrow::{BorrowRule, IdleConfig};
use self::file::{AccessKeys, File, SlurmKeys, Table};
use self::value::{Lines, boolean, one_of, string, strings};
use super::cgroup::Pattern;
use super::select::GpuList;
use super::time::parse_duration;
use super::visible::Naming;
use crate::error::{Error, Result};
use crate::text::quoted;

mod borrow;
mod file;
mod value;

pub const MAX_BYTES: usize = 1 << 20;
const MAX_MESSAGE_BYTES: usize = 1024;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Mode {
    Enforce,
    Audit,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum OnExpiry {
    Report,
    Terminate,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum OnConflict {
    #[default]
    Warn,
    Terminate,
}

/// A standing rule: for users and groups, or for cgroups and containers.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Access {
    /// Where it starts in the file, which is how messages name it.
    pub line: usize,
    pub users: Vec<String>,
    pub groups: Vec<String>,
    pub cgroups: Vec<Pattern>,
    /// Docker's, by name.
    pub containers: Vec<String>,
    pub gpus: GpuList,
}

/// The keys that only `[slurm]` has.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct SlurmConfig {
    pub conf: Option<PathBuf>,
    pub reserve_options: Vec<String>,
    /// The site's own scripts call our hooks, in a way that setup cannot see.
    pub wired_by_site: bool,
}

/// Its serde form is the cached copy that hooks read. [`Config::parse`] reads the file.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Config {
    pub mode: Mode,
    pub allow_system_users: bool,
    pub gate_amd_gpus: bool,
    #[serde(skip)]
    pub access: Vec<Access>,
    #[serde(skip)]
    pub borrow: Vec<BorrowRule>,
    #[serde(default)]
    pub idle: IdleConfig,
    /// Empty if there is none.
    #[serde(default)]
    pub notify_command: Vec<String>,
    #[serde(default)]
    pub login_message: String,
    /// Absent unless the file sets it, since `job start` has another default than the hooks.
    pub visible_devices: Option<Naming>,
    #[serde(default)]
    pub on_conflict: OnConflict,
    pub share_job_gpus: bool,
    pub max_duration: Duration,
    pub on_expiry: OnExpiry,
    pub grace: Duration,
    /// Whether a GPU that is open with no right counts as used, whatever NVML says.
    #[serde(default)]
    pub open_counts_as_use: bool,
    /// The schedulers with `enforced_by = "scheduler"`.
    pub enforced_by_scheduler: BTreeSet<String>,
    pub slurm: SlurmConfig,
    /// Whether a Docker container has the GPUs of whoever starts it.
    #[serde(default)]
    pub follow_caller: bool,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            mode: Mode::Enforce,
            allow_system_users: true,
            gate_amd_gpus: false,
            access: Vec::new(),
            borrow: Vec::new(),
            idle: IdleConfig::default(),
            notify_command: Vec::new(),
            login_message: String::new(),
            visible_devices: None,
            on_conflict: OnConflict::Warn,
            share_job_gpus: false,
            max_duration: Duration::from_secs(30 * 86_400),
            on_expiry: OnExpiry::Report,
            grace: Duration::from_secs(30),
            open_counts_as_use: false,
            enforced_by_scheduler: BTreeSet::new(),
            slurm: SlurmConfig::default(),
            follow_caller: false,
        }
    }
}

impl Config {
    /// The `[[access]]` rules for the Docker container of this name.
    pub fn rules_naming<'a>(&'a self, container: &'a str) -> impl Iterator<Item = &'a Access> {
        let rules = self.access.iter();
        rules.filter(move |rule| rule.containers.iter().any(|name| name == container))
    }

    /// Reads a file's text, in time that grows in step with its length.
    pub fn parse(text: &str) -> Result<Self> {
        let text = text.trim_start_matches('\u{feff}');
        let lines = Lines::of(text);
        let file = File::parse(text, &lines)?;
        let Table(jobs) = &file.jobs;
        let Table(logins) = &file.logins;
        let Table(grants) = &file.grants;
        let default = Self::default();
        Ok(Self {
            mode: lines
                .read("mode", &file.mode, mode)?
                .unwrap_or(default.mode),
            allow_system_users: lines
                .read("allow_system_users", &file.allow_system_users, boolean)?
                .unwrap_or(default.allow_system_users),
            gate_amd_gpus: lines
                .read("gate_amd_gpus", &file.gate_amd_gpus, boolean)?
                .unwrap_or(default.gate_amd_gpus),
            access: access_rules(&file, &lines)?,
            borrow: borrow_rules(&file, &lines)?,
            idle: IdleConfig::read(&file.idle.0, &lines)?,
            notify_command: lines
                .read("command", &file.notify.0.command, borrow::command)?
                .unwrap_or_default(),
            login_message: lines
                .read("message", &logins.message, message)?
                .unwrap_or_default(),
            visible_devices: lines.read("visible_devices", &jobs.visible_devices, naming)?,
            on_conflict: lines
                .read("on_conflict", &jobs.on_conflict, on_conflict)?
                .unwrap_or(default.on_conflict),
            share_job_gpus: lines
                .read("share_job_gpus", &logins.share_job_gpus, boolean)?
                .unwrap_or(default.share_job_gpus),
            max_duration: lines
                .read("max_duration", &grants.max_duration, duration)?
                .unwrap_or(default.max_duration),
            on_expiry: lines
                .read("on_expiry", &grants.on_expiry, on_expiry)?
                .unwrap_or(default.on_expiry),
            grace: lines
                .read("grace", &grants.grace, duration)?
                .unwrap_or(default.grace),
            open_counts_as_use: lines
                .read("open_counts_as_use", &grants.open_counts_as_use, boolean)?
                .unwrap_or(default.open_counts_as_use),
            enforced_by_scheduler: enforcing_schedulers(&file, &lines)?,
            slurm: SlurmConfig::read(&file.slurm.0, &lines)?,
            follow_caller: lines
                .read("follow_caller", &file.docker.0.follow_caller, boolean)?
                .unwrap_or(default.follow_caller),
        })
    }

    /// The `[[access]]` rules, and the parts of the `[[borrow]]` rules that name users and GPUs.
    pub fn scopes(&self) -> impl Iterator<Item = &Access> {
        self.access
            .iter()
            .chain(self.borrow.iter().map(|rule| &rule.scope))
    }

    pub fn without_rules(&self) -> Self {
        Self {
            access: Vec::new(),
            borrow: Vec::new(),
            notify_command: self.notify_command.clone(),
            login_message: self.login_message.clone(),
            enforced_by_scheduler: self.enforced_by_scheduler.clone(),
            slurm: self.slurm.clone(),
            ..*self
        }
    }

    /// How the hooks name a job's GPUs.
    pub fn naming(&self) -> Naming {
        self.visible_devices.unwrap_or_default()
    }
}

fn mode(value: &Value) -> Result<Mode> {
    one_of(value, &[("enforce", Mode::Enforce), ("audit", Mode::Audit)])
}

fn naming(value: &Value) -> Result<Naming> {
    one_of(
        value,
        &[("numbers", Naming::Numbers), ("uuid", Naming::Uuids)],
    )
}

fn container_names(value: &Value) -> Result<Vec<String>> {
    let names = strings(value)?;
    let is_allowed = |c: char| c.is_ascii_alphanumeric() || "_.-".contains(c);
    match names.iter().find(|name| !name.chars().all(is_allowed)) {
        Some(name) => Err(
            Error::invalid(format!("{} is no container's name", quoted(name)))
                .fix("write it in full, as `docker ps` shows it"),
        ),
        None => Ok(names),
    }
}

fn on_conflict(value: &Value) -> Result<OnConflict> {
    one_of(
        value,
        &[
            ("warn", OnConflict::Warn),
            ("terminate", OnConflict::Terminate),
        ],
    )
}

fn on_expiry(value: &Value) -> Result<OnExpiry> {
    one_of(
        value,
        &[
            ("report", OnExpiry::Report),
            ("terminate", OnExpiry::Terminate),
        ],
    )
}

fn duration(value: &Value) -> Result<Duration> {
    parse_duration(&string(value)?)
}

fn message(value: &Value) -> Result<String> {
    let text = string(value)?;
    if text.len() > MAX_MESSAGE_BYTES {
        return Err(
            Error::invalid(format!("it is longer than {MAX_MESSAGE_BYTES} bytes"))
                .fix("shorten it"),
        );
    }
    Ok(text)
}

fn is_scheduler(value: &Value) -> Result<bool> {
    one_of(value, &[("gate", false), ("scheduler", true)])
}

/// The names of the tables that have `enforced_by = "scheduler"`.
fn enforcing_schedulers(file: &File, lines: &Lines) -> Result<BTreeSet<String>> {
    let mut names = BTreeSet::new();
    for (name, setting) in [
        ("slurm", &file.slurm.0.enforced_by),
        ("htcondor", &file.htcondor.0.enforced_by),
        ("pbs", &file.pbs.0.enforced_by),
    ] {
        if lines.read("enforced_by", setting, is_scheduler)? == Some(true) {
            names.insert(name.to_owned());
        }
    }
    Ok(names)
}

impl SlurmConfig {
    fn read(keys: &SlurmKeys, lines: &Lines) -> Result<Self> {
        Ok(Self {
            conf: lines.read("conf", &keys.conf, absolute_path)?,
            reserve_options: lines
                .read("reserve_options", &keys.reserve_options, long_options)?
                .unwrap_or_default(),
            wired_by_site: lines
                .read("wired_by_site", &keys.wired_by_site, boolean)?
                .unwrap_or_default(),
        })
    }
}

fn absolute_path(value: &Value) -> Result<PathBuf> {
    let text = string(value)?;
    if !text.starts_with('/') {
        return Err(
            Error::invalid(format!("{} is not a full path", quoted(&text)))
                .fix("write it like \"/opt/slurm/etc/slurm.conf\""),
        );
    }
    Ok(text.into())
}

fn long_options(value: &Value) -> Result<Vec<String>> {
    strings(value)?.into_iter().map(long_option).collect()
}

/// Accepts only `--name` and `--name=value`. salloc would take any other word for a command to run.
fn long_option(text: String) -> Result<String> {
    let name = text.split('=').next().unwrap_or_default();
    if name.len() <= 2
        || !name.starts_with("--")
        || name.contains(char::is_whitespace)
        || text.contains(" --")
    {
        return Err(
            Error::invalid(format!("{} is not one long option", quoted(&text)))
                .fix("write them like [\"--account=admin\", \"--qos=normal\"]"),
        );
    }
    Ok(text)
}

fn access_rules(file: &File, lines: &Lines) -> Result<Vec<Access>> {
    let mut rules = Vec::new();
    for table in &file.access {
        let line = lines.number_at(table.span().start);
        rules.push(Access::read(&table.get_ref().0, line, lines)?);
    }
    Ok(rules)
}

fn borrow_rules(file: &File, lines: &Lines) -> Result<Vec<BorrowRule>> {
    let mut rules = Vec::new();
    for table in &file.borrow {
        let line = lines.number_at(table.span().start);
        rules.push(BorrowRule::read(&table.get_ref().0, line, lines)?);
    }
    Ok(rules)
}

impl Access {
    fn read(keys: &AccessKeys, line: usize, lines: &Lines) -> Result<Self> {
        let users = lines.read("users", &keys.users, strings)?;
        let groups = lines.read("groups", &keys.groups, strings)?;
        let cgroups = lines.read("cgroups", &keys.cgroups, cgroups)?;
        let containers = lines.read("containers", &keys.containers, container_names)?;
        let Some(gpus) = lines.read("gpus", &keys.gpus, gpu_list)? else {
            return Err(bad_rule(line, "has no gpus")
                .fix("add one like gpus = \"0-1\", \"all\" or \"none\""));
        };
        let rule = Self {
            line,
            users: users.unwrap_or_default(),
            groups: groups.unwrap_or_default(),
            cgroups: cgroups.unwrap_or_default(),
            containers: containers.unwrap_or_default(),
            gpus,
        };
        rule.validate()?;
        Ok(rule)
    }

    /// Whether it names cgroups or containers, and so holds for every uid in them.
    pub fn is_for_places(&self) -> bool {
        !self.cgroups.is_empty() || !self.containers.is_empty()
    }

    fn validate(&self) -> Result<()> {
        let is_for_people = !self.users.is_empty() || !self.groups.is_empty();
        let is_for_places = self.is_for_places();
        if !is_for_people && !is_for_places {
            return Err(bad_rule(self.line, "is for nobody").fix("add users, groups or cgroups"));
        }
        if is_for_people && is_for_places {
            return Err(bad_rule(self.line, "mixes cgroups with users or groups")
                .fix("a cgroup's rule holds for every uid in it; write two rules"));
        }
        if is_for_people && self.gpus.text.eq_ignore_ascii_case("none") {
            return Err(
                bad_rule(self.line, "gives users no GPU, which changes nothing")
                    .fix("a user's rules only add up; remove it"),
            );
        }
        Ok(())
    }
}

fn bad_rule(line: usize, why: &str) -> Error {
    Error::invalid(format!("line {line}: this [[access]] rule {why}"))
}

fn gpu_list(value: &Value) -> Result<GpuList> {
    GpuList::parse(&strings(value)?.join(","))
}

fn cgroups(value: &Value) -> Result<Vec<Pattern>> {
    strings(value)?.iter().map(|text| cgroup(text)).collect()
}

fn cgroup(text: &str) -> Result<Pattern> {
    let pattern = Pattern::parse(text)?;
    if pattern.is_named_by_a_user() {
        return Err(Error::invalid(format!(
            "{pattern} is a name that a user can give to any process"
        ))
        .fix("use users = [...] instead"));
    }
    let is_unit_name = text.ends_with(".service") || text.ends_with(".scope");
    if pattern.depth() == 1 && is_unit_name && pattern.as_str() != "init.scope" {
        return Err(
            Error::invalid(format!("{pattern} is a unit's name, not its cgroup"))
                .fix(format!("write its path, like system.slice/{pattern}")),
        );
    }
    Ok(pattern)
}

#[cfg(test)]
mod tests;
