//! Putting the proxy on Docker's socket.

use std::path::Path;

use crate::container::api::{self, Listed};
use crate::container::site::Site;
use crate::container::socket::{self, PUBLIC, SERVICE_UNIT, SOCKET_UNIT};
use crate::error::{Error, Result};
use crate::host::systemd::{self, systemctl};
use crate::policy::containers::DOCKERS_CGROUPS;
use crate::policy::world::World;
use crate::report::containers::names_where;
use crate::store::CONFIG;
use crate::wiring::{Action, Change, Undo};

pub const SETTING: &str = "# A container has the GPUs of whoever starts it. See gpu-gate.toml(5).\n\
                           [docker]\nfollow_caller = true\n";

/// What to say if the config cannot take [`SETTING`].
pub fn has_own_table() -> Error {
    Error::failed(format!("{CONFIG} has a [docker] table already"))
        .fix("set follow_caller = true there, and run `gpu-gate setup`")
}

/// Also returns what the admin should know.
pub fn changes(world: &World) -> Result<(Vec<Change>, Vec<Error>)> {
    if !world.config.follow_caller {
        return Ok((Vec::new(), Vec::new()));
    }
    let site = Site::of_host()?;
    site.check()?;
    let mut warnings = site.other_ways_in();
    if !world.containers.are_followed {
        if !api::is_running() {
            return Err(
                Error::failed("setup must ask Docker which containers exist")
                    .fix("run `systemctl start docker` first"),
            );
        }
        warnings.extend(about_existing(&api::list()?, world));
    }
    let run = |words: [&str; 3]| {
        let words = ["systemctl"].into_iter().chain(words);
        Undo::Run(words.map(str::to_owned).collect())
    };
    let is_in_place = socket::is_taken() || !systemd::is_active("docker.socket");
    let change = Change::Action(Action {
        shown: format!(
            "enable {SOCKET_UNIT}, which takes over {PUBLIC}; Docker and its containers go on"
        ),
        is_done: world.containers.are_followed && systemd::is_enabled(SOCKET_UNIT) && is_in_place,
        writes: vec![Path::new("/etc/systemd/system").join(SOCKET_UNIT)],
        run: Box::new(|| {
            systemctl(&["enable", SOCKET_UNIT])?;
            systemctl(&["restart", SOCKET_UNIT]).map(drop)
        }),
        undo: vec![
            run(["disable", "--no-reload", SOCKET_UNIT]),
            run(["stop", SOCKET_UNIT, SERVICE_UNIT]),
        ],
    });
    Ok((vec![change], warnings))
}

fn about_existing(containers: &[Listed], world: &World) -> Vec<Error> {
    let mut notes = Vec::new();
    if let Some(names) = names_where(containers, |container| container.state == "running") {
        notes.push(Error::failed(format!(
            "These containers are running, and keep the GPUs that they may open now until a \
             person starts them again: {names}"
        )));
    }
    if let Some(names) = names_where(containers, Listed::runs_with_the_socket) {
        let message = format!(
            "These containers have Docker's own socket mounted, so what they start gets no GPU: \
             {names}"
        );
        notes.push(Error::failed(message).fix("restart them when it suits you"));
    }
    for rule in &world.config.access {
        if rule
            .cgroups
            .iter()
            .any(|path| path.as_str() == DOCKERS_CGROUPS)
        {
            notes.push(Error::failed(format!(
                "The rule at line {} of {CONFIG} is a ceiling: no container gets a GPU that it \
                 does not name",
                rule.line
            )));
        }
    }
    notes
}
