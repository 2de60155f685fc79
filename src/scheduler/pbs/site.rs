//! This host's OpenPBS: where it is installed, and its MoM.

use std::fs;
use std::path::{Path, PathBuf};

use crate::error::{Cannot, Error, Result};
use crate::host::{self, command::Program, process::Process};

const CONF: &str = "/etc/pbs.conf";

#[derive(Debug, PartialEq, Eq)]
pub struct Site {
    exec: PathBuf,
    pub mom_priv: PathBuf,
    pub starts_mom: bool,
    pub starts_server: bool,
    /// This host's name in PBS, in the form that [`host_of`] gives.
    pub host: String,
}

/// `gpu01`, `gpu01[1]` and `gpu01.example.org` are all on the host `gpu01`.
pub fn host_of(vnode: &str) -> String {
    let name = vnode.split('[').next().unwrap_or_default().trim();
    let is_address = name.chars().all(|c| c.is_ascii_digit() || c == '.');
    if is_address {
        return name.to_owned();
    }
    name.split('.').next().unwrap_or_default().to_lowercase()
}

impl Site {
    pub fn find() -> Result<Self> {
        Self::parse(
            &host::read_lossy(CONF).cannot(|| format!("read {CONF}"))?,
            &host::name(),
        )
    }

    fn parse(conf: &str, host_name: &str) -> Result<Self> {
        let value = |key: &str| {
            conf.lines()
                .rev()
                .find_map(|line| line.trim().strip_prefix(key)?.strip_prefix('='))
        };
        let required = |key| {
            value(key).ok_or_else(|| {
                Error::failed(format!("{CONF} does not set {key}")).fix("run pbs_postinstall")
            })
        };
        let exec = required("PBS_EXEC")?;
        let mom_home = match value("PBS_MOM_HOME") {
            Some(home) => home,
            None => required("PBS_HOME")?,
        };
        Ok(Self {
            exec: exec.into(),
            mom_priv: Path::new(mom_home).join("mom_priv"),
            starts_mom: value("PBS_START_MOM") == Some("1"),
            starts_server: value("PBS_START_SERVER") == Some("1"),
            host: host_of(value("PBS_MOM_NODE_NAME").unwrap_or(host_name)),
        })
    }

    pub fn tool(&self, name: &str) -> Program {
        Program::new(self.exec.join("bin").join(name))
    }

    pub fn qmgr_words(&self, command: &str) -> Vec<String> {
        vec![
            self.exec.join("bin/qmgr").display().to_string(),
            "-c".to_owned(),
            command.to_owned(),
        ]
    }

    pub fn qmgr(&self, command: &str) -> Program {
        self.tool("qmgr").args(["-c", command])
    }

    pub fn mom(&self) -> Option<Process> {
        let pid = fs::read_to_string(self.mom_priv.join("mom.lock"))
            .ok()?
            .trim()
            .parse()
            .ok()?;
        Process::read(pid)
            .ok()
            .filter(|process| process.uid == 0 && process.name == "pbs_mom")
    }

    /// The jobs that MoM holds.
    pub fn job_ids(&self) -> Result<Vec<String>> {
        let directory = self.mom_priv.join("jobs");
        let files = fs::read_dir(&directory).cannot(|| format!("list {}", directory.display()))?;
        Ok(files
            .flatten()
            .filter_map(|file| Some(file.file_name().to_str()?.strip_suffix(".JB")?.to_owned()))
            .collect())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_last_setting_counts_and_a_comment_does_not() {
        let conf =
            "PBS_EXEC=/opt/pbs\nPBS_HOME=/a\nPBS_HOME=/b\n#PBS_START_SERVER=1\nPBS_START_MOM=1\n";
        let site = Site::parse(conf, "GPU01.example.org").unwrap();
        assert_eq!(
            (site.mom_priv.to_str(), site.host.as_str()),
            (Some("/b/mom_priv"), "gpu01")
        );
        assert!(site.starts_mom && !site.starts_server);
        assert!(
            Site::parse("", "a")
                .unwrap_err()
                .message
                .contains("PBS_EXEC")
        );
    }

    proptest::proptest! {
        #![proptest_config(crate::policy::fixtures::seeded())]

        #[test]
        fn no_file_makes_the_parser_panic(
            text in r"(PBS_EXEC=|PBS_HOME=|PBS_MOM_NODE_NAME=|[\n\[.1]|.){0,12}",
        ) {
            if let Ok(site) = Site::parse(&text, "a") {
                assert!(text.contains("PBS_EXEC=") && !site.host.contains('['));
            }
        }
    }
}
