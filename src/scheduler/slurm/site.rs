//! This host's Slurm: its programs and its files, and what its slurmd says of itself.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use super::conf::{Conf, Line};
use super::hostlist;
use super::slurmd::{CONFIGLESS, Slurmd};
use super::version::Version;
use crate::error::{Cannot, Error, Result};
use crate::host::{self, command, command::Program};
use crate::text::quoted;

/// Where packages put slurm.conf. These are tried only while no slurmd runs.
const USUAL_PLACES: [&str; 3] = [
    "/etc/slurm/slurm.conf",
    "/etc/slurm-llnl/slurm.conf",
    "/usr/local/etc/slurm.conf",
];
const NAME_THE_FILE: &str = "give its path as `conf` under [slurm] in /etc/gpu-gate/config.toml";

pub struct Site {
    pub slurmd: Option<Slurmd>,
    executable: PathBuf,
    pub conf_path: PathBuf,
    /// An image has no host name of its own yet.
    is_image: bool,
}

/// The running slurmd's answer to `scontrol show slurmd`.
pub struct Status {
    pub node_name: String,
    pub version: Version,
    /// When it last read its configuration, in seconds since 1970.
    pub booted: i64,
}

impl Status {
    fn parse(printed: &str) -> Result<Self> {
        let field = |name: &str| {
            let value = printed
                .lines()
                .find_map(|line| line.strip_prefix(name)?.trim_start().strip_prefix("= "));
            value.ok_or_else(|| Error::failed(format!("`scontrol show slurmd` gives no {name}")))
        };
        Ok(Self {
            node_name: field("Hostname")?.trim().to_owned(),
            version: Version::parse(field("Version")?)?,
            booted: field("Boot time")?
                .trim()
                .parse()
                .cannot(|| "read slurmd's boot time")?,
        })
    }
}

pub fn read_file(path: &Path) -> Result<String> {
    host::read_lossy(path).cannot(|| format!("read {}", path.display()))
}

fn given_conf(path: &Path) -> Result<PathBuf> {
    if !path.is_file() {
        let message = format!("there is no slurm.conf at {}", path.display());
        return Err(Error::failed(message).fix(NAME_THE_FILE));
    }
    Ok(path.to_owned())
}

/// The slurm.conf that a running slurmd reads.
fn running_conf(slurmd: &Slurmd) -> Result<PathBuf> {
    if let Some(path) = slurmd.conf_path()
        && path.is_file()
    {
        return Ok(path);
    }
    let pid = slurmd.process.id.pid;
    let message =
        format!("slurmd runs as pid {pid}, but the slurm.conf that it reads cannot be found");
    Err(Error::failed(message).fix(NAME_THE_FILE))
}

/// The first slurm.conf in the places where a slurmd at `executable` may look.
fn installed_conf(executable: &Path) -> Result<PathBuf> {
    let mut places = USUAL_PLACES.map(PathBuf::from).to_vec();
    places.push(executable.with_file_name("../etc/slurm.conf"));
    places.push(CONFIGLESS.into());
    match places.into_iter().find(|path| path.is_file()) {
        Some(path) => Ok(path),
        None => Err(Error::failed("cannot find slurm.conf")
            .fix(format!("start slurmd, or {NAME_THE_FILE}"))),
    }
}

impl Site {
    /// `conf_path` is slurm.conf's path, if slurmd's environment or the config gives it.
    pub fn find(conf_path: Option<&Path>) -> Result<Self> {
        let slurmd = Slurmd::find();
        // Slurm's library knows which daemon it is in by this name.
        let executable = match &slurmd {
            Some(slurmd) => slurmd
                .process
                .executable()
                .map(|path| path.with_file_name("slurmd")),
            None => command::find("slurmd"),
        };
        let executable = executable.ok_or_else(|| Error::failed("slurmd is not installed"))?;
        let conf_path = match (conf_path, &slurmd) {
            (Some(path), _) => given_conf(path)?,
            (None, Some(slurmd)) => running_conf(slurmd)?,
            (None, None) => installed_conf(&executable)?,
        };
        Ok(Self {
            slurmd,
            executable,
            conf_path,
            is_image: false,
        })
    }

    /// The Slurm that an image has installed. `None` if its slurm.conf is not in the image.
    pub fn in_image(executable: PathBuf, conf_path: Option<&Path>) -> Option<Self> {
        let conf_path = match conf_path {
            Some(path) => given_conf(path).ok()?,
            None => installed_conf(&executable).ok()?,
        };
        Some(Self {
            slurmd: None,
            executable,
            conf_path,
            is_image: true,
        })
    }

    pub fn is_configless(&self) -> bool {
        self.conf_path == Path::new(CONFIGLESS)
            || self
                .conf_path
                .parent()
                .is_some_and(|directory| directory.ends_with("conf-cache"))
    }

    /// Whether slurmd runs with `-F`. Such a node is part of a cluster, and its slurmd must not be
    /// made to reread its files.
    pub fn is_future_node(&self) -> bool {
        self.slurmd
            .as_ref()
            .is_some_and(|slurmd| slurmd.options.is_future_node)
    }

    pub fn conf(&self) -> Result<Conf> {
        Conf::read(&self.conf_path, &read_file)
    }

    /// A file beside slurm.conf, such as cgroup.conf. One that is absent is empty.
    pub fn conf_beside(&self, name: &str) -> Result<Conf> {
        let path = self.conf_path.with_file_name(name);
        if path.exists() {
            Conf::read(&path, &read_file)
        } else {
            Ok(Conf::default())
        }
    }

    pub fn client(&self, name: &str) -> Program {
        let beside = self.executable.with_file_name("../bin").join(name);
        let program = if beside.is_file() {
            beside
        } else {
            name.into()
        };
        Program::new(program)
            .env("SLURM_CONF", &self.conf_path)
            .env("SLURM_TIME_FORMAT", "%s")
    }

    /// A second slurmd that sees the node as the running one does.
    pub fn slurmd_query(&self, node_name: &str) -> Program {
        let program = Program::new(&self.executable)
            .unconfined()
            .args(["-N", node_name, "-f"])
            .args([&self.conf_path]);
        match self
            .slurmd
            .as_ref()
            .and_then(|slurmd| slurmd.options.dynamic_node.as_deref())
        {
            Some("") => program.args(["-Z"]),
            Some(description) => program.args(["-Z", "--conf", description]),
            None => program,
        }
    }

    pub fn status(&self) -> Result<Status> {
        let slurmd = self
            .slurmd
            .as_ref()
            .ok_or_else(|| Error::failed("slurmd is not running").fix("start it"))?;
        let answer = match &slurmd.options.node_name {
            Some(name) => self
                .ask_slurmd(Some(name))
                .or_else(|error| self.ask_slurmd(None).map_err(|_| error)),
            None => self.ask_slurmd(None).or_else(|error| {
                let names = self.aliases().unwrap_or_default();
                names
                    .iter()
                    .find_map(|name| self.ask_slurmd(Some(name)).ok())
                    .ok_or(error)
            }),
        };
        answer.map_err(|error| {
            let fix = format!(
                "mend that until the command works here with SLURM_CONF={};\n\
                 if slurmd reads another file, {NAME_THE_FILE}",
                self.conf_path.display()
            );
            let pid = slurmd.process.id.pid;
            error
                .context(format!("slurmd runs as pid {pid}, but cannot be asked"))
                .fix(fix)
        })
    }

    /// With no name, scontrol tries `SlurmdPort` on localhost. With one, it tries that node's own
    /// address and port.
    fn ask_slurmd(&self, node_name: Option<&str>) -> Result<Status> {
        let mut scontrol = self.client("scontrol");
        if let Some(name) = node_name {
            scontrol = scontrol.env("SLURMD_NODENAME", name);
        }
        Status::parse(&scontrol.args(["show", "slurmd"]).run()?)
    }

    /// The nodes that slurm.conf places on this host.
    fn aliases(&self) -> Result<Vec<String>> {
        let printed = self.client("scontrol").args(["show", "aliases"]).run()?;
        Ok(printed.split_whitespace().map(str::to_owned).collect())
    }

    /// Pings the controller. Other commands keep trying for a long time while it is down.
    pub fn controller_answers(&self) -> bool {
        let ping = self
            .client("scontrol")
            .args(["ping"])
            .timeout(Duration::from_secs(10))
            .finish();
        ping.is_ok_and(|ping| ping.stdout.contains(" is UP"))
    }

    /// What Slurm calls this host, and its version: from slurmd if it runs, or else from the files.
    pub fn name_and_version(&self) -> Result<(String, Version)> {
        if self.slurmd.is_some() {
            return self
                .status()
                .map(|status| (status.node_name, status.version));
        }
        let version = self.installed_version()?;
        let name = self.aliases()?.into_iter().next().ok_or_else(|| {
            Error::failed(format!(
                "{} names no node for the host {}",
                self.conf_path.display(),
                quoted(&host::name())
            ))
            .fix("start slurmd, so that it can say which node it is")
        })?;
        Ok((name, version))
    }

    pub fn installed_version(&self) -> Result<Version> {
        Version::parse(&self.client("scontrol").args(["--version"]).run()?)
    }

    /// Whether this host is the whole cluster, so that no other has a copy of the configuration.
    pub fn is_single_host(&self, conf: &Conf) -> bool {
        let this_host = if self.is_image {
            only_node(conf).to_owned()
        } else {
            host::name()
        };
        let is_this_host = |name: &str| {
            let name = short_name(name.split('(').next().unwrap_or(name));
            name == "localhost" || name.eq_ignore_ascii_case(short_name(&this_host))
        };
        let mut controllers = ["SlurmctldHost", "ControlMachine"]
            .into_iter()
            .flat_map(|key| conf.values(key));
        !self.is_configless()
            && !self.is_future_node()
            && cluster_size(conf) == 1
            && controllers.all(is_this_host)
    }

    /// Whether a file beside slurm.conf was written after slurmd read it. A time in the future is
    /// the mistake of some clock, and says nothing.
    pub fn is_newer_than_slurmd(&self, name: &str, status: &Status) -> bool {
        let edited =
            fs::metadata(self.conf_path.with_file_name(name)).and_then(|file| file.modified());
        let Some(edited) = edited
            .ok()
            .and_then(|time| jiff::Timestamp::try_from(time).ok())
        else {
            return false;
        };
        !self.is_configless()
            && edited.as_second() > status.booted
            && edited <= jiff::Timestamp::now()
    }

    /// Whether the files turn Slurm's own device filter on.
    pub fn constrains_devices(&self, conf: &Conf) -> Result<bool> {
        Ok(self.conf_beside("cgroup.conf")?.is_on("ConstrainDevices")
            && conf.uses_cgroup("TaskPlugin") == Some(true))
    }
}

/// The name of a cluster's only node. It is empty if there are several.
pub fn only_node(conf: &Conf) -> &str {
    if cluster_size(conf) != 1 {
        return "";
    }
    conf.get("NodeName").unwrap_or_default()
}

/// How many nodes the cluster has or may get.
pub fn cluster_size(conf: &Conf) -> usize {
    let lists = conf
        .values("NodeName")
        .filter(|name| !name.eq_ignore_ascii_case("DEFAULT"));
    let listed: usize = lists
        .map(|list| hostlist::expand(list).map_or(2, |names| names.len()))
        .sum();
    listed.max(
        conf.get("MaxNodeCount")
            .and_then(|count| count.parse().ok())
            .unwrap_or(0),
    )
}

/// The lines of a file like gres.conf that hold for a node: those that name it, and those that name
/// none.
pub fn lines_for<'a>(
    conf: &'a Conf,
    key: &'a str,
    node_name: &'a str,
) -> impl Iterator<Item = &'a Line> {
    conf.lines_with(key)
        .filter(move |line| match line.get("NodeName") {
            Some(list) => {
                list.eq_ignore_ascii_case("DEFAULT") || hostlist::contains(list, node_name)
            }
            None => true,
        })
}

pub fn short_name(host: &str) -> &str {
    host.split('.').next().unwrap_or(host)
}
