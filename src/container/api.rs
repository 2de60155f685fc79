//! The few calls that we make to Docker ourselves. They go round the proxy.

use std::io::{self, BufReader, Read, Write};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::http::{self, Response};
use super::{gpu_requests, socket};
use crate::error::{Cannot, Error, Result};
use crate::host::cgroups;
use crate::text::printable;

const TIMEOUT: Duration = Duration::from_secs(60);

#[derive(Debug, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct Details {
    pub id: String,
    name: String,
    pub state: State,
    pub host_config: Value,
}

#[derive(Debug, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct State {
    pub running: bool,
    pub paused: bool,
}

#[derive(Debug, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct Listed {
    pub id: String,
    names: Option<Vec<String>>,
    pub state: String,
    labels: Option<Value>,
    mounts: Option<Vec<Value>>,
}

impl Details {
    pub fn name(&self) -> &str {
        self.name.trim_start_matches('/')
    }

    pub fn cgroup_parent(&self) -> &str {
        self.host_config["CgroupParent"]
            .as_str()
            .unwrap_or_default()
    }

    pub fn is_removed_when_it_stops(&self) -> bool {
        self.host_config["AutoRemove"] == true
    }
}

impl Listed {
    pub fn name(&self) -> String {
        // The others are names under which it is linked, like `/web/db`.
        let own = self
            .names
            .iter()
            .flatten()
            .min_by_key(|name| name.matches('/').count());
        printable(own.unwrap_or(&self.id).trim_start_matches('/'))
    }

    pub fn was_widened(&self) -> bool {
        let labels = self.labels.as_ref();
        labels.is_some_and(|labels| labels.get(gpu_requests::WIDENED_LABEL).is_some())
    }

    pub fn runs_with_the_socket(&self) -> bool {
        let mut sources = self.mounts.iter().flatten().map(|mount| &mount["Source"]);
        self.state == "running"
            && sources.any(|path| {
                path.as_str()
                    .is_some_and(|path| path.ends_with(socket::PUBLIC))
            })
    }
}

/// Ask this first where Docker must not be started, as a connection to its socket would.
pub fn is_running() -> bool {
    cgroups::exists("system.slice/docker.service")
}

fn exchange(method: &str, target: &str) -> io::Result<(u16, Vec<u8>)> {
    let mut stream = UnixStream::connect(socket::dockers_own())?;
    stream.set_read_timeout(Some(TIMEOUT))?;
    // Under HTTP/1.0, the body is simply all that follows.
    stream.write_all(format!("{method} {target} HTTP/1.0\r\n\r\n").as_bytes())?;
    let mut stream = BufReader::new(stream);
    let response = Response::parse(&http::read_head(&mut stream)?, false)?;
    let mut body = Vec::new();
    stream.read_to_end(&mut body)?;
    Ok((response.status, body))
}

/// `None` if Docker says that there is no such thing.
fn call(method: &str, target: &str) -> Result<Option<Vec<u8>>> {
    let (status, body) = exchange(method, target).cannot(|| "ask Docker")?;
    match status {
        200..300 | 304 => Ok(Some(body)),
        300..500 => Ok(None),
        _ => Err(Error::failed(format!(
            "Docker has failed: {}",
            printable(String::from_utf8_lossy(&body).trim())
        ))),
    }
}

fn get<T: DeserializeOwned>(target: &str) -> Result<Option<T>> {
    let parsed = call("GET", target)?.map(|body| serde_json::from_slice(&body));
    parsed.transpose().cannot(|| "read Docker's answer")
}

fn require<T: DeserializeOwned>(target: &str) -> Result<T> {
    get(target)?.ok_or_else(|| Error::failed(format!("Docker has refused GET {target}")))
}

/// `name` is a name or a part of an id, as it stands in a URL.
pub fn inspect(name: &str) -> Result<Option<Details>> {
    get(&format!("/containers/{name}/json"))
}

/// Also those that are stopped.
pub fn list() -> Result<Vec<Listed>> {
    require("/containers/json?all=1")
}

pub fn info() -> Result<Value> {
    require("/info")
}

/// Returns when it has stopped. No restart policy then starts it again.
pub fn stop(id: &str, grace: Duration) -> Result<()> {
    let seconds = grace.as_secs();
    call("POST", &format!("/containers/{id}/stop?t={seconds}")).map(drop)
}

pub fn remove(id: &str) -> Result<()> {
    call("DELETE", &format!("/containers/{id}?v=1")).map(drop)
}
