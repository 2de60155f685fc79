//! How Docker is set up on this host, as far as it matters to the proxy.

use serde_json::Value;

use super::api;
use super::socket::PUBLIC;
use crate::error::{Error, Result};
use crate::host::{self, process, systemd};
use crate::text::{list, printable};

const DAEMON_JSON: &str = "/etc/docker/daemon.json";
const FROM_SYSTEMD: &str = "fd://";

pub struct Site {
    /// Where `docker.socket` listens.
    listeners: Vec<String>,
    /// Those of dockerd. There are none while it is stopped.
    arguments: Vec<String>,
    daemon_json: Value,
    has_snap: bool,
    /// What Docker says of itself, if it runs.
    info: Option<Value>,
}

impl Site {
    pub fn of_host() -> Result<Self> {
        let listeners = systemd::property("Listen", Some("docker.socket"))?;
        let listeners = listeners.lines().filter_map(|line| line.split(' ').next());
        let daemons = process::named(&["dockerd"]);
        let in_unit = |unit: &str| daemons.iter().find(|daemon| daemon.cgroup == unit);
        let daemon = in_unit("/system.slice/docker.service");
        let mut site = Self {
            listeners: listeners.map(str::to_owned).collect(),
            arguments: daemon.map(process::Process::arguments).unwrap_or_default(),
            daemon_json: Value::Null,
            has_snap: in_unit("/system.slice/snap.docker.dockerd.service").is_some(),
            info: api::is_running().then(api::info).transpose()?,
        };
        let path = site.flag(&["--config-file"]).pop().unwrap_or(DAEMON_JSON);
        let text = host::read_lossy(path).unwrap_or_default();
        site.daemon_json =
            serde_json::from_str(text.trim_start_matches('\u{feff}')).unwrap_or_default();
        Ok(site)
    }

    /// Each value of a flag of dockerd's that has these names.
    fn flag(&self, names: &[&str]) -> Vec<&str> {
        let mut values = Vec::new();
        let mut words = self.arguments.iter().map(String::as_str);
        while let Some(word) = words.next() {
            match word.split_once('=') {
                Some((name, value)) if names.contains(&name) => values.push(value),
                _ if names.contains(&word) => values.extend(words.next()),
                _ => {}
            }
        }
        values
    }

    fn hosts(&self) -> Vec<&str> {
        let in_file = self.daemon_json["hosts"].as_array().into_iter().flatten();
        let mut hosts = self.flag(&["-H", "--host"]);
        hosts.extend(in_file.filter_map(Value::as_str));
        hosts
    }

    /// Fails if the proxy could not do its work here.
    pub fn check(&self) -> Result<()> {
        self.check_settings()?;
        if let Some(info) = &self.info
            && info["CgroupDriver"] != "systemd"
        {
            return Err(
                Error::failed("Docker does not use the systemd cgroup driver").fix(format!(
                    "boot with cgroup v2, and take native.cgroupdriver out of {DAEMON_JSON}"
                )),
            );
        }
        Ok(())
    }

    fn check_settings(&self) -> Result<()> {
        if self.has_snap {
            return Err(Error::failed("Docker's snap makes its own socket")
                .fix("install Docker from Debian's or Docker's own packages"));
        }
        if !self.listeners.iter().any(|path| path.ends_with(PUBLIC)) {
            return Err(
                Error::failed(format!("no docker.socket listens at {PUBLIC}"))
                    .fix("install Docker, with its own systemd units"),
            );
        }
        if !self.arguments.is_empty() && !self.hosts().contains(&FROM_SYSTEMD) {
            return Err(Error::failed("dockerd makes its own socket").fix(format!(
                "start it with `-H {FROM_SYSTEMD}`, as its own unit does"
            )));
        }
        let parent = self.flag(&["--cgroup-parent"]).pop();
        match parent.or(self.daemon_json["cgroup-parent"].as_str()) {
            None | Some("" | "system.slice") => Ok(()),
            Some(parent) => Err(Error::failed(format!(
                "Docker puts containers in {}, where they have no rule",
                printable(parent)
            ))
            .fix("take cgroup-parent out of dockerd's settings")),
        }
    }

    /// A warning for each way to start a container that does not lead through the proxy.
    pub fn other_ways_in(&self) -> Vec<Error> {
        self.other_listeners()
            .into_iter()
            .chain(self.swarm())
            .collect()
    }

    fn swarm(&self) -> Option<Error> {
        if self.info.as_ref()?["Swarm"]["LocalNodeState"] != "active" {
            return None;
        }
        let message = "this host is in a swarm, and the tasks that Docker starts for it get no GPU";
        Some(Error::failed(message).fix("run GPU services with compose instead"))
    }

    fn other_listeners(&self) -> Option<Error> {
        let mut others = self.hosts();
        others.extend(self.listeners.iter().map(String::as_str));
        others.retain(|address| *address != FROM_SYSTEMD && !address.ends_with(PUBLIC));
        if others.is_empty() {
            return None;
        }
        let message = format!(
            "Docker also listens at {}. A container that is started there gets no GPU, or those \
             of whoever started it last",
            printable(&list(others))
        );
        Some(Error::failed(message).fix("for remote use, set DOCKER_HOST=ssh://USER@HOST"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn site(arguments: &str, daemon_json: &str) -> Site {
        Site {
            listeners: vec!["/var/run/docker.sock".to_owned()],
            arguments: arguments.split_whitespace().map(String::from).collect(),
            daemon_json: serde_json::from_str(daemon_json).unwrap(),
            has_snap: false,
            info: None,
        }
    }

    #[test]
    fn what_the_proxy_cannot_work_with_is_named() {
        assert_eq!(site("dockerd -H fd://", "{}").check_settings(), Ok(()));
        assert_eq!(site("", "null").check_settings(), Ok(()));
        for (arguments, daemon_json, said) in [
            ("dockerd", "{}", "its own socket"),
            ("dockerd -H fd:// --cgroup-parent=a.slice", "{}", "a.slice"),
            ("", r#"{"cgroup-parent": "b.slice"}"#, "b.slice"),
        ] {
            let error = site(arguments, daemon_json).check_settings().unwrap_err();
            assert!(error.message.contains(said), "{error}");
        }
    }

    #[test]
    fn another_listener_is_found_wherever_it_is_set() {
        assert_eq!(site("dockerd -H fd://", "{}").other_ways_in(), []);
        let mut in_unit = site("dockerd -H fd://", "{}");
        in_unit.listeners.push("[::]:2375".to_owned());
        for site in [
            in_unit,
            site("dockerd -H fd:// --host=tcp://:2375", "{}"),
            site("dockerd", r#"{"hosts": ["fd://", "tcp://:2375"]}"#),
        ] {
            assert!(site.other_ways_in()[0].message.contains(":2375"));
        }
    }
}
