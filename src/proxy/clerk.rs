//! The proxy's dealings with the gate: who is calling, and binding what they start.

use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::{fs, io};

use rustix::net::sockopt::socket_peercred;

use super::connection::{Answer, Clerk};
use super::route::StartCall;
use crate::container::api::{self, Details};
use crate::container::gpu_requests;
use crate::error::{Cannot, Error, Kind, Result};
use crate::gate::Gate;
use crate::host::{journal::OrWarn, process::Process, users};
use crate::policy::containers::start::{self, Caller, Start};
use crate::policy::containers::{Container, Containers};
use crate::policy::verdict::Opener;
use crate::report::advice;
use crate::store::Lock;

pub struct GatesClerk<'a> {
    gate: &'a Gate,
    uid: u32,
    /// As it was when it connected. Absent if it had gone by then.
    peer: Option<Process>,
    login_uid: Option<u32>,
}

impl<'a> GatesClerk<'a> {
    pub fn new(gate: &'a Gate, client: &UnixStream) -> Result<Self> {
        let peer = socket_peercred(client).cannot(|| "learn who has connected")?;
        let pid = peer.pid.as_raw_nonzero().get() as u32;
        Ok(Self {
            gate,
            uid: peer.uid.as_raw(),
            login_uid: users::login_uid(pid),
            peer: Process::find(pid)?,
        })
    }

    fn caller(&self) -> Result<Caller> {
        let Some(first) = &self.peer else {
            return Err(Error::failed("the process that connected has gone"));
        };
        // It may have moved into a job since.
        let now = Process::find(first.id.pid)?.filter(|now| now.id == first.id);
        // Under sudo, the container belongs to whoever logged in.
        let owner = match self.login_uid {
            Some(login_uid) if self.uid == 0 => login_uid,
            _ => self.uid,
        };
        Ok(Caller {
            opener: Opener {
                uid: self.uid,
                ..now.as_ref().unwrap_or(first).opener()
            },
            user: users::by_uid(owner),
        })
    }

    /// Describes a container while nobody else can start it. `None` if there is no such one.
    fn lock(&self, name: &str) -> Result<Option<(Details, Lock)>> {
        let mut id = name.to_owned();
        let mut lock = None;
        // `docker run` gives the id, so one question is enough for it.
        let is_whole_id = id.len() == 64 && id.bytes().all(|byte| byte.is_ascii_hexdigit());
        if is_whole_id {
            lock = Some(self.gate.store.lock_container(&id)?);
        }
        while let Some(details) = api::inspect(&id)? {
            if let Some(lock) = lock.take()
                && details.id == id
            {
                return Ok(Some((details, lock)));
            }
            id = details.id;
            lock = Some(self.gate.store.lock_container(&id)?);
        }
        Ok(None)
    }

    /// Returns the record before and after.
    fn bind(&self, details: &Details) -> Result<(Option<Container>, Container)> {
        let start = Start {
            id: details.id.clone(),
            name: details.name().to_owned(),
            cgroup: Container::cgroup_of(&details.id, details.cgroup_parent())?,
            wanted: gpu_requests::wanted(&details.host_config),
            caller: self.caller()?,
        };
        self.gate.bind_container(&start).map_err(|mut error| {
            if error.kind == Kind::NotAuthorized
                && error.fix.is_none()
                && let Ok(world) = self.gate.world()
            {
                for way in advice::ways_to_a_gpu(start.caller.user.uid, false, &world) {
                    error = error.add_hint(way);
                }
            }
            error
        })
    }

    /// Whether it harms nobody to start a container that could not be bound. Only in Docker's own
    /// slice does one without a rule get no GPU.
    fn may_start_unbound(&self, details: &Details) -> bool {
        let has_no_record = |stored: Containers| !stored.by_id.contains_key(&details.id);
        self.gate.is_open_to_all()
            || (gpu_requests::wanted(&details.host_config).is_none()
                && matches!(details.cgroup_parent(), "" | "system.slice")
                && self.gate.stored_containers().is_ok_and(has_no_record))
    }

    fn start_or_fail(
        &self,
        call: &StartCall,
        ask_docker: &mut dyn FnMut(&str) -> Option<u16>,
    ) -> Result<Option<Answer>> {
        let Some((details, _lock)) = self.lock(&call.name)? else {
            ask_docker(&call.name);
            return Ok(None);
        };
        // If it ended before Docker heard of this, it would start with its last starter's GPUs.
        if details.state.running && !call.is_restart {
            if !details.state.paused {
                return Ok(Some(Answer::NOT_MODIFIED));
            }
            ask_docker(&details.id);
            return Ok(None);
        }
        match self.bind(&details) {
            Ok((before, bound)) => {
                let status = ask_docker(&details.id);
                if status.is_some_and(|status| !(200..300).contains(&status)) {
                    self.gate.restore_container(bound, before).or_warn();
                }
            }
            Err(error) if self.may_start_unbound(&details) => {
                tracing::warn!("container {} starts with no rule: {error}", details.name());
                ask_docker(&details.id);
            }
            Err(error) => {
                // Docker does so when a start fails, and `docker run --rm` waits for it.
                if details.is_removed_when_it_stops() && !details.state.running {
                    api::remove(&details.id).or_warn();
                }
                return Err(error);
            }
        }
        Ok(None)
    }
}

impl Clerk for GatesClerk<'_> {
    fn amend(&self, body: &[u8]) -> Option<Vec<u8>> {
        let widened = gpu_requests::widen(body)?;
        let (caller, world) = (self.caller().or_warn()?, self.gate.world().or_warn()?);
        if !start::confines(&caller, &world) {
            return None;
        }
        Some(widened)
    }

    fn start(
        &self,
        call: &StartCall,
        ask_docker: &mut dyn FnMut(&str) -> Option<u16>,
    ) -> Option<Answer> {
        // A connection can outlast the setup.
        if self.gate.store.hooks_are_active() == Ok(false) {
            ask_docker(&call.name);
            return None;
        }
        match self.start_or_fail(call, ask_docker) {
            Ok(answer) => answer,
            Err(error) if error.kind == Kind::NotAuthorized => Some(Answer::refusal(403, &error)),
            Err(error) => Some(Answer::refusal(500, &error)),
        }
    }

    fn is_outdated(&self) -> bool {
        let path = fs::read_link("/proc/self/exe").unwrap_or_default();
        path.to_string_lossy().ends_with(" (deleted)")
    }

    fn hand_over(&self) -> io::Error {
        super::connection_command().exec()
    }
}
