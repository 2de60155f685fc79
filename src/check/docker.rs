//! Whether Docker's clients reach the proxy, and Docker through it.

use std::io::{BufReader, Write};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use super::{Finding, SET_UP_AGAIN};
use crate::container::api;
use crate::container::http::{self, Response};
use crate::container::site::Site;
use crate::container::socket::{self, PUBLIC, SERVICE_UNIT, SOCKET_UNIT};
use crate::error::{Cannot, Error, Result};
use crate::host::systemd;
use crate::policy::world::World;

const CHECK: &str = "docker";

pub fn check(world: &World) -> Vec<Finding> {
    if !world.config.follow_caller {
        let mut rules = world.config.access.iter();
        let Some(rule) = rules.find(|rule| !rule.containers.is_empty()) else {
            return Vec::new();
        };
        let message = format!(
            "the rule at line {} names containers, and does nothing",
            rule.line
        );
        let warning = Error::failed(message).fix("it needs `gpu-gate setup --docker`");
        return vec![Finding::warning(CHECK, warning)];
    }
    let site = match Site::of_host() {
        Ok(site) => site,
        Err(error) => return vec![Finding::failed(CHECK, error)],
    };
    let mut findings = vec![Finding::of(CHECK, site.check().and_then(|()| proxy(world)))];
    findings.extend(
        site.other_ways_in()
            .into_iter()
            .map(|warning| Finding::warning(CHECK, warning)),
    );
    findings
}

fn proxy(world: &World) -> Result<String> {
    if !world.containers.are_followed || !systemd::is_enabled(SOCKET_UNIT) {
        return Err(
            Error::failed("follow_caller is set, but the proxy is not set up").fix(SET_UP_AGAIN),
        );
    }
    if !api::is_running() {
        return Ok("the proxy is set up; Docker is not running".to_owned());
    }
    if !socket::is_taken() {
        return Err(Error::failed(format!(
            "{PUBLIC} is not the proxy's, so new containers get no GPU"
        ))
        .fix(format!("run `systemctl restart {SOCKET_UNIT}`")));
    }
    ping()
        .cannot(|| "reach Docker through the proxy")
        .map_err(|error| error.fix(format!("see `journalctl -u {SERVICE_UNIT}`")))?;
    Ok("the proxy has Docker's socket, and Docker answers through it".to_owned())
}

fn ping() -> std::io::Result<Response> {
    let mut stream = UnixStream::connect(PUBLIC)?;
    stream.set_read_timeout(Some(Duration::from_secs(30)))?;
    stream.write_all(b"HEAD /_ping HTTP/1.0\r\n\r\n")?;
    Response::parse(&http::read_head(&mut BufReader::new(stream))?, true)
}
