//! The proxy on Docker's socket. It learns from the kernel who starts each container, and has the
//! container's rule written first. All else passes through unchanged.
//!
//! Each connection has a process of its own. So none holds up another, and a restart or an upgrade
//! of the listener cuts no terminal and no build.

#![forbid(unsafe_code)]

mod clerk;
mod connection;
mod route;
mod wire;

#[cfg(test)]
mod tests;

use std::io::{ErrorKind, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::{UnixListener, UnixStream};
use std::process::{Child, Command};
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, poll};
use rustix::net::sockopt::socket_peercred;
use sd_notify::NotifyState;

use self::clerk::GatesClerk;
use self::connection::Answer;
use crate::container::socket;
use crate::error::{Cannot, Error, Kind, Result};
use crate::gate::Gate;
use crate::host::{journal::OrWarn, process};
use crate::setup::assets::BINARY;

const MAX_CONNECTIONS_PER_USER: usize = 1024;
/// A third of the unit's `WatchdogSec`.
const SIGN_OF_LIFE_EVERY: Duration = Duration::from_secs(5);
const SPARES_PATIENCE: Duration = Duration::from_millis(100);

fn standard_input() -> Result<OwnedFd> {
    let socket = std::io::stdin().as_fd().try_clone_to_owned();
    socket.cannot(|| "take the socket on standard input")
}

fn connection_command() -> Command {
    let mut command = Command::new(BINARY);
    command.args(["docker", "connection"]);
    command
}

/// Serves the listening socket on standard input. It returns only on failure.
///
/// The `docker` command gives up after two seconds, long before systemd would replace a listener
/// that hangs. So a spare one takes each client that has been left waiting.
pub fn listen(is_spare: bool) -> Result<()> {
    let listener = UnixListener::from(standard_input()?);
    listener.set_nonblocking(true).cannot(|| "listen")?;
    let mut spare = None;
    if is_spare {
        process::end_with_parent()?;
    } else {
        let started = Command::new(BINARY)
            .args(["docker", "listen", "--spare"])
            .spawn();
        spare = Some(started.cannot(|| "start the spare listener")?);
    }
    // Each with its client's uid.
    let mut children: Vec<(u32, Child)> = Vec::new();
    loop {
        if let Some(spare) = &mut spare {
            if has_ended(spare) {
                return Err(Error::failed("the spare listener has ended"));
            }
            let _ = sd_notify::notify(&[NotifyState::Watchdog]);
        }
        let timeout = SIGN_OF_LIFE_EVERY.try_into().ok();
        let ready = poll(
            &mut [PollFd::new(&listener, PollFlags::IN)],
            timeout.as_ref(),
        );
        if is_spare && ready == Ok(1) {
            std::thread::sleep(SPARES_PATIENCE);
        }
        children.retain_mut(|(_, child)| !has_ended(child));
        match listener.accept() {
            Ok((client, _)) => {
                let child = hand_over(client, &children).or_warn();
                children.extend(child);
            }
            Err(error) if error.kind() == ErrorKind::WouldBlock => {}
            Err(error) => return Err(error).cannot(|| "accept a connection"),
        }
    }
}

fn has_ended(child: &mut Child) -> bool {
    !matches!(child.try_wait(), Ok(None))
}

fn hand_over(mut client: UnixStream, children: &[(u32, Child)]) -> Result<(u32, Child)> {
    let peer = socket_peercred(&client).cannot(|| "learn who has connected")?;
    let uid = peer.uid.as_raw();
    if children.iter().filter(|(other, _)| *other == uid).count() >= MAX_CONNECTIONS_PER_USER {
        let message = format!("uid {uid} has {MAX_CONNECTIONS_PER_USER} connections to Docker");
        let error = Error::new(Kind::LimitExceeded, message).fix("close some");
        let _ = client.write_all(&Answer::refusal(429, &error).to_bytes());
        return Err(error);
    }
    let child = connection_command().stdin(OwnedFd::from(client)).spawn();
    Ok((uid, child.cannot(|| "start a process for a connection")?))
}

/// Serves the connection on standard input.
pub fn serve(gate: &Gate) -> Result<()> {
    let client = UnixStream::from(standard_input()?);
    let clerk = GatesClerk::new(gate, &client)?;
    let docker = UnixStream::connect(socket::dockers_own()).cannot(|| "connect to Docker")?;
    connection::serve(&client, &docker, &clerk).cannot(|| "pass a connection on to Docker")
}
