//! Paths in the cgroup v2 tree, and the prefixes of them that rules are keyed by.

use std::fmt::{self, Display};

use serde::{Deserialize, Serialize};

use crate::error::{Error, Result};
use crate::text::quoted;

/// How many levels and bytes of a process's path the filter reads. A longer rule could never match.
pub const MAX_DEPTH: usize = 8;
pub const KEY_BYTES: usize = 196;
const MAX_NAME: usize = 126;

/// Services in which logins begin.
const LOGIN_SERVICES: [&str; 7] = [
    "ssh",
    "sshd",
    "getty",
    "autovt",
    "serial-getty",
    "console-getty",
    "container-getty",
];

/// Other services that are known to run any user's programs.
const SHARED_SERVICES: [&str; 10] = [
    "cron",
    "crond",
    "atd",
    "jupyterhub",
    "tailscaled",
    "slurmd",
    "slurmctld",
    "slurmdbd",
    "condor",
    "pbs",
];

/// A cgroup and everything below it, or with a trailing `*` every cgroup whose name starts
/// with what comes before the `*`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Pattern(String);

impl Pattern {
    /// Takes `a/b`, `/a/b` as in `/proc/PID/cgroup`, or `/sys/fs/cgroup/a/b`.
    pub fn parse(text: &str) -> Result<Self> {
        let refuse = |why: &str| Error::invalid(format!("the cgroup {} {why}", quoted(text)));
        let mut names: Vec<&str> = names(text.trim()).collect();
        for mount in [
            &["sys", "fs", "cgroup", "unified"][..],
            &["sys", "fs", "cgroup"],
        ] {
            if names.starts_with(mount) {
                names.drain(..mount.len());
            }
        }
        let path = names.join("/");
        if path.is_empty() || path == "*" {
            return Err(refuse("covers every process")
                .fix("name a cgroup below the root, like system.slice/my.service"));
        }
        if names.iter().any(|name| *name == "." || *name == "..") || path.contains(char::is_control)
        {
            return Err(refuse("is not a plain path in the cgroup tree")
                .fix("write it as /proc/PID/cgroup shows it"));
        }
        if path.strip_suffix('*').unwrap_or(&path).contains('*') {
            return Err(refuse("has a * before its end")
                .fix("only a trailing * is allowed, as in system.slice/docker-*"));
        }
        if names.len() > MAX_DEPTH
            || path.len() >= KEY_BYTES
            || names.iter().any(|name| name.len() > MAX_NAME)
        {
            let limits = format!(
                "a rule may have {MAX_DEPTH} levels, {MAX_NAME} bytes a name and {} in all",
                KEY_BYTES - 1
            );
            return Err(refuse("is too deep or too long").fix(limits));
        }
        Ok(Self(path))
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }

    pub fn depth(&self) -> usize {
        names(&self.0).count()
    }

    pub fn is_wildcard(&self) -> bool {
        self.0.ends_with('*')
    }

    /// The bytes that the filter matches: each whole name ends with a NUL.
    pub fn key(&self) -> Vec<u8> {
        let mut key = path_key(&self.0);
        if self.is_wildcard() {
            key.truncate(key.len() - "*\0".len());
        }
        key
    }

    pub fn matches(&self, path: &str) -> bool {
        path_key(path).starts_with(&self.key())
    }

    /// Whether everything that `other` matches is matched by this too.
    pub fn contains(&self, other: &Self) -> bool {
        other.key().starts_with(&self.key())
    }

    /// Whether it lies inside a user's service manager, where that user chooses the names.
    pub fn is_named_by_a_user(&self) -> bool {
        names(&self.0)
            .take(self.depth() - 1)
            .any(|name| name.starts_with("user@"))
    }
}

fn names(path: &str) -> impl Iterator<Item = &str> {
    path.split('/').filter(|name| !name.is_empty())
}

/// A path as the filter reads it: each name ends with a NUL.
pub fn path_key(path: &str) -> Vec<u8> {
    names(path)
        .flat_map(|name| name.bytes().chain([0]))
        .collect()
}

/// The system manager's unit that a path lies in, with the slices above it. Names below that unit
/// may be a user's choice, and are left out.
pub fn unit_path(path: &str) -> String {
    let slices = names(path)
        .take_while(|name| name.ends_with(".slice"))
        .count();
    names(path).take(slices + 1).collect::<Vec<_>>().join("/")
}

/// The name of the unit that [`unit_path`] ends in.
pub fn unit_of(path: &str) -> &str {
    names(path)
        .find(|name| !name.ends_with(".slice"))
        .unwrap_or_default()
}

/// Units in which logins begin, and stay unless something moves them.
pub fn is_login_unit(unit: &str) -> bool {
    let Some(name) = unit.strip_suffix(".service") else {
        return false;
    };
    let template = name.split('@').next().unwrap_or(name);
    LOGIN_SERVICES.contains(&template)
}

/// Whether a path in a v1 tree is like `/slurm/uid_1000/job_7/step_extern`, or `/slurm_gpu01/…`.
pub fn is_slurm_v1_job(path: &str) -> bool {
    let names: Vec<&str> = names(path).collect();
    let [top, _user, job, ..] = names[..] else {
        return false;
    };
    top.starts_with("slurm") && job.starts_with("job_")
}

/// Whether a cgroup is in a system service that is not known to run logins, jobs or crontabs.
/// The lists cannot be complete, so see `services` before suggesting a rule for one.
pub fn is_service(cgroup: &str) -> bool {
    let unit = unit_of(cgroup);
    let Some(name) = unit.strip_suffix(".service") else {
        return false;
    };
    !name.starts_with("user@") && !SHARED_SERVICES.contains(&name) && !is_login_unit(unit)
}

impl Display for Pattern {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl TryFrom<String> for Pattern {
    type Error = Error;

    fn try_from(text: String) -> Result<Self> {
        Self::parse(&text)
    }
}

impl From<Pattern> for String {
    fn from(pattern: Pattern) -> Self {
        pattern.0
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_matches_whole_unless_it_ends_in_a_star() {
        let job = Pattern::parse("/sys/fs/cgroup/a.slice/job_1/").unwrap();
        assert!(job.matches("/a.slice/job_1") && job.matches("/a.slice/job_1/step_0"));
        assert!(!job.matches("/a.slice/job_12") && !job.matches("/b/a.slice/job_1"));
        assert!(
            Pattern::parse("a.slice/job_1*")
                .unwrap()
                .matches("/a.slice/job_12/x")
        );
    }

    #[test]
    fn a_rule_that_the_filter_could_not_match_is_refused() {
        let long = "n".repeat(MAX_NAME);
        assert!(Pattern::parse(&long).is_ok() && Pattern::parse("1/2/3/4/5/6/7/8").is_ok());
        let too_long = [format!("{long}n"), format!("{long}/{long}")];
        let malformed = [
            "/",
            "/sys/fs/cgroup",
            "*",
            "a/../b",
            "a*/b",
            "a\0b",
            "1/2/3/4/5/6/7/8/9",
        ];
        for text in too_long.iter().map(String::as_str).chain(malformed) {
            assert!(Pattern::parse(text).is_err(), "{text}");
        }
    }

    #[test]
    fn a_unit_is_never_one_that_a_user_named() {
        let path = "/user.slice/user-1000.slice/user@1000.service/app.slice/ssh.service";
        assert_eq!(unit_of(path), "user@1000.service");
        assert_eq!(
            unit_path(path),
            "user.slice/user-1000.slice/user@1000.service"
        );
    }
}
