//! Making reports for anyone who asks, so that no user's requests can hold up root's.

use std::sync::mpsc::SyncSender;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use zruntime::unblock;

use super::queue::{Asker, Reviewer};
use crate::error::Result;
use crate::gate::Gate;
use crate::gpu::nvml::Question;
use crate::host;
use crate::policy::world::World;
use crate::report::status::{Gathering, Status};

/// However many people watch, the driver is opened no more often than this for them.
const USERS_NVML_MAX_AGE: Duration = Duration::from_secs(5);

/// Reports in one lane are made one at a time, so that they take one thread however many are asked
/// for.
#[derive(Default)]
struct Lane {
    turn: zruntime::lock::Mutex<()>,
    /// The last status, and when its gathering began.
    last_status: Mutex<Option<(Duration, Arc<Status>)>>,
}

pub struct Reports {
    gate: &'static Gate,
    queue: Arc<Reviewer>,
    /// Asks for a refresh.
    refresh: SyncSender<()>,
    roots: Lane,
    users: Lane,
    /// Reading the whole event log can take seconds, and must hold up no status.
    history: Lane,
}

#[derive(Clone, Copy)]
pub struct Request {
    is_roots: bool,
    /// Since boot.
    asked_at: Duration,
}

impl Reports {
    pub fn new(gate: &'static Gate, queue: Arc<Reviewer>, refresh: SyncSender<()>) -> Self {
        Self {
            gate,
            queue,
            refresh,
            roots: Lane::default(),
            users: Lane::default(),
            history: Lane::default(),
        }
    }

    fn lane(&self, request: Request) -> &Lane {
        if request.is_roots {
            &self.roots
        } else {
            &self.users
        }
    }

    /// Runs `make` on another thread when this uid's turn has come.
    pub async fn make<T: Send + 'static>(
        self: &Arc<Self>,
        uid: u32,
        make: impl FnOnce(&Self, Request) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let request = Request {
            is_roots: uid == 0,
            asked_at: host::since_boot(),
        };
        let _turn = self.lane(request).turn.lock().await;
        let reports = self.clone();
        unblock(move || make(&reports, request)).await
    }

    /// As [`Reports::make`], for one that reads the whole event log.
    pub async fn make_from_log<T: Send + 'static>(
        &self,
        make: impl FnOnce(&Gate) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let _turn = self.history.turn.lock().await;
        let gate = self.gate;
        unblock(move || make(gate)).await
    }

    /// The world with every job that the scheduler had allocated at the request, or else with a
    /// note that says why some may be missing.
    pub fn world_with_jobs(&self, request: Request) -> Result<(World, Option<String>)> {
        let asker = if request.is_roots {
            Asker::RootsReport
        } else {
            Asker::UsersReport
        };
        let note = self.queue.catch_up(asker, request.asked_at);
        Ok((self.gate.world()?, note))
    }

    /// Requests that were waiting when a status was begun share it.
    pub fn status(&self, request: Request) -> Result<Arc<Status>> {
        let mut last = host::lock(&self.lane(request).last_status);
        if let Some((began, status)) = last.take()
            && began >= request.asked_at
        {
            *last = Some((began, status.clone()));
            return Ok(status);
        }
        let began = host::since_boot();
        let (mut world, note) = self.world_with_jobs(request)?;
        let max_age = if request.is_roots {
            Duration::ZERO
        } else {
            USERS_NVML_MAX_AGE
        };
        let how = Gathering {
            daemon_running: true,
            nvml: Question {
                max_age,
                ..Question::FRESH
            },
            is_thorough: false,
        };
        let mut status = Status::gather(self.gate, &mut world, &how);
        status.notes.extend(note);
        if !self.gate.knows_gpus(&world.inventory) {
            // MIG has been repartitioned, which nothing announces.
            let _ = self.refresh.try_send(());
        }
        let status = Arc::new(status);
        *last = Some((began, status.clone()));
        Ok(status)
    }
}
