//! The config file. `config/config.toml` describes each key.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::time::Duration;

use self::reader::{Table, Value};
use super::cgroup::Pattern;
use super::select::GpuList;
use super::time::parse_duration;
use super::visible::Naming;
use crate::error::{Error, Result};
use crate::text::quoted;

mod reader;

pub const MAX_BYTES: usize = 1 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    Enforce,
    Audit,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OnExpiry {
    Report,
    Terminate,
}

/// A standing rule: for users and groups, or for cgroups.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Access {
    /// Where it starts in the file, which is how messages name it.
    pub line: usize,
    pub users: Vec<String>,
    pub groups: Vec<String>,
    pub cgroups: Vec<Pattern>,
    pub gpus: GpuList,
}

/// The keys that only `[slurm]` has.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct SlurmConfig {
    pub conf: Option<PathBuf>,
    pub reserve_options: Vec<String>,
    /// The site's own scripts call our hooks, in a way that setup cannot see.
    pub wired_by_site: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Config {
    pub mode: Mode,
    pub allow_system_users: bool,
    pub gate_amd_gpus: bool,
    pub access: Vec<Access>,
    /// Absent unless the file sets it, since `job start` has another default than the hooks.
    pub visible_devices: Option<Naming>,
    pub share_job_gpus: bool,
    pub max_duration: Duration,
    pub on_expiry: OnExpiry,
    pub grace: Duration,
    /// The schedulers with `enforced_by = "scheduler"`.
    pub enforced_by_scheduler: BTreeSet<String>,
    pub slurm: SlurmConfig,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            mode: Mode::Enforce,
            allow_system_users: true,
            gate_amd_gpus: false,
            access: Vec::new(),
            visible_devices: None,
            share_job_gpus: false,
            max_duration: Duration::from_secs(30 * 86_400),
            on_expiry: OnExpiry::Report,
            grace: Duration::from_secs(30),
            enforced_by_scheduler: BTreeSet::new(),
            slurm: SlurmConfig::default(),
        }
    }
}

impl Config {
    /// Reads a file's text. Each of `schedulers` may have a table in it.
    pub fn parse(text: &str, schedulers: &[&str]) -> Result<Self> {
        let text = text.trim_start_matches('\u{feff}');
        let document = reader::parse(text)?;
        let mut keys = vec![
            "mode",
            "allow_system_users",
            "gate_amd_gpus",
            "access",
            "jobs",
            "logins",
            "grants",
        ];
        keys.extend(schedulers);
        let top = Table::top(&document, text, &keys)?;

        let mut config = Self::default();
        top.read("mode", &mut config.mode, |v| {
            v.one_of([("enforce", Mode::Enforce), ("audit", Mode::Audit)])
        })?;
        top.read(
            "allow_system_users",
            &mut config.allow_system_users,
            Value::boolean,
        )?;
        top.read("gate_amd_gpus", &mut config.gate_amd_gpus, Value::boolean)?;
        for table in top.tables("access", &["users", "groups", "cgroups", "gpus"])? {
            config.access.push(Access::read(&table)?);
        }

        let jobs = top.table("jobs", &["visible_devices"])?;
        let namings = [
            ("numbers", Some(Naming::Numbers)),
            ("uuid", Some(Naming::Uuids)),
        ];
        jobs.read("visible_devices", &mut config.visible_devices, |value| {
            value.one_of(namings)
        })?;

        let logins = top.table("logins", &["share_job_gpus"])?;
        logins.read("share_job_gpus", &mut config.share_job_gpus, Value::boolean)?;

        let grants = top.table("grants", &["max_duration", "on_expiry", "grace"])?;
        let duration = |value: Value| parse_duration(&value.text()?);
        grants.read("max_duration", &mut config.max_duration, duration)?;
        grants.read("grace", &mut config.grace, duration)?;
        let actions = [
            ("report", OnExpiry::Report),
            ("terminate", OnExpiry::Terminate),
        ];
        grants.read("on_expiry", &mut config.on_expiry, |value| {
            value.one_of(actions)
        })?;

        for name in schedulers {
            let mut left = false;
            let is_slurm = *name == "slurm";
            let table = top.table(
                name,
                if is_slurm {
                    &SlurmConfig::KEYS
                } else {
                    &["enforced_by"]
                },
            )?;
            if is_slurm {
                config.slurm = SlurmConfig::read(&table)?;
            }
            table.read("enforced_by", &mut left, |value| {
                value.one_of([("gate", false), ("scheduler", true)])
            })?;
            config
                .enforced_by_scheduler
                .extend(left.then(|| name.to_string()));
        }
        Ok(config)
    }

    /// How the hooks name a job's GPUs.
    pub fn naming(&self) -> Naming {
        self.visible_devices.unwrap_or_default()
    }
}

impl SlurmConfig {
    const KEYS: [&str; 4] = ["enforced_by", "conf", "reserve_options", "wired_by_site"];

    fn read(table: &Table) -> Result<Self> {
        let mut slurm = Self::default();
        table.read("conf", &mut slurm.conf, |value| {
            absolute_path(&value.text()?).map(Some)
        })?;
        table.read("reserve_options", &mut slurm.reserve_options, |value| {
            value.texts()?.into_iter().map(long_option).collect()
        })?;
        table.read("wired_by_site", &mut slurm.wired_by_site, Value::boolean)?;
        Ok(slurm)
    }
}

fn absolute_path(text: &str) -> Result<PathBuf> {
    if !text.starts_with('/') {
        return Err(
            Error::invalid(format!("{} is not a full path", quoted(text)))
                .fix("write it like \"/opt/slurm/etc/slurm.conf\""),
        );
    }
    Ok(text.into())
}

/// Any other word would be taken for a command to run.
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

impl Access {
    fn read(table: &Table) -> Result<Self> {
        let (mut users, mut groups, mut cgroups, mut gpus) =
            (Vec::new(), Vec::new(), Vec::new(), None);
        table.read("users", &mut users, Value::texts)?;
        table.read("groups", &mut groups, Value::texts)?;
        table.read("cgroups", &mut cgroups, |value| {
            value.texts()?.iter().map(|text| cgroup(text)).collect()
        })?;
        table.read("gpus", &mut gpus, |value| {
            GpuList::parse(&value.texts()?.join(",")).map(Some)
        })?;

        let refuse = |why: &str, fix: &str| {
            Error::invalid(format!("line {}: this [[access]] rule {why}", table.line)).fix(fix)
        };
        let for_people = !users.is_empty() || !groups.is_empty();
        match gpus {
            None => Err(refuse(
                "has no gpus",
                "add one like gpus = \"0-1\", \"all\" or \"none\"",
            )),
            Some(_) if !for_people && cgroups.is_empty() => {
                Err(refuse("is for nobody", "add users, groups or cgroups"))
            }
            Some(_) if for_people && !cgroups.is_empty() => Err(refuse(
                "mixes cgroups with users or groups",
                "a cgroup's rule holds for every uid in it; write two rules",
            )),
            Some(gpus) if for_people && gpus.text.eq_ignore_ascii_case("none") => Err(refuse(
                "gives users no GPU, which changes nothing",
                "a user's rules only add up; remove it",
            )),
            Some(gpus) => Ok(Self {
                line: table.line,
                users,
                groups,
                cgroups,
                gpus,
            }),
        }
    }
}

fn cgroup(text: &str) -> Result<Pattern> {
    let pattern = Pattern::parse(text)?;
    if pattern.is_named_by_a_user() {
        return Err(Error::invalid(format!(
            "{pattern} is a name that a user can give to any process"
        ))
        .fix("use users = [...] instead"));
    }
    if pattern.depth() == 1
        && [".service", ".scope"]
            .iter()
            .any(|kind| text.ends_with(kind))
        && pattern.as_str() != "init.scope"
    {
        return Err(
            Error::invalid(format!("{pattern} is a unit's name, not its cgroup"))
                .fix(format!("write its path, like system.slice/{pattern}")),
        );
    }
    Ok(pattern)
}

#[cfg(test)]
mod tests;
