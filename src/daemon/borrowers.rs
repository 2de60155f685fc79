//! From a user's D-Bus call about their own GPUs to the gate's own terms. All of it may block.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use zbus::Connection;

use super::lender::Lender;
use crate::bus::wire::{Dictionary, Options};
use crate::error::{self, Error, Result};
use crate::gate::Gate;
use crate::host::process::Process;
use crate::host::{self, journal::OrWarn, users};
use crate::policy::borrow::round::Newcomer;
use crate::policy::borrow::{Kind, Requester, Waiter, slurm};
use crate::policy::decision::WhichGrants;
use crate::policy::records::Account;
use crate::policy::rules::{Rules, Source};
use crate::policy::select::GpuList;
use crate::policy::subuids::line_covering;
use crate::policy::world::World;
use crate::report::GrantView;
use crate::report::borrowing::Progress;
use crate::report::outcome::CleanupOutcome;
use crate::scheduler::slurm::node::Node;
use crate::text::{count, list};

const OPTIONS: [&str; 6] = ["count", "reason", "wait", "signal", "slurm", "job"];
/// More than any host has, and small enough to compute with.
const MAX_COUNT: usize = 1024;

pub struct Request {
    kind: Kind,
    gpus: Option<GpuList>,
    count: usize,
    length: Option<Duration>,
    reason: String,
    may_wait: bool,
    wants_signal: bool,
    is_for_slurm: bool,
    /// The caller's own Slurm job, or empty.
    job: String,
}

impl Request {
    pub fn new(kind: Kind, gpus: &[String], seconds: u64, options: Dictionary) -> Result<Self> {
        let options = Options::new(options, &OPTIONS)?;
        let count = options.count("count")?;
        let job = options.text("job")?;
        if count.is_some() && !gpus.is_empty() {
            return Err(Error::invalid("give either a list of GPUs or a count"));
        }
        if count > Some(MAX_COUNT) {
            return Err(Error::invalid(format!(
                "no host has more than {MAX_COUNT} GPUs"
            )));
        }
        if !job.is_empty() && kind == Kind::Run {
            return Err(Error::invalid("only Borrow takes a job"));
        }
        Ok(Self {
            kind,
            gpus: match gpus {
                [] => None,
                _ => Some(GpuList::parse(&gpus.join(","))?),
            },
            count: count.unwrap_or(1),
            length: (seconds > 0).then(|| Duration::from_secs(seconds)),
            reason: options.text("reason")?,
            may_wait: options.flag("wait")?,
            wants_signal: options.flag("signal")?,
            is_for_slurm: options.flag("slurm")?,
            job,
        })
    }

    /// For polkit's rules.
    pub fn details(&self) -> Vec<(&'static str, String)> {
        let kind = if self.kind == Kind::Run {
            "run"
        } else {
            "borrow"
        };
        let mut details = vec![("kind", kind.to_owned())];
        details.push(match &self.gpus {
            Some(gpus) => ("gpus", gpus.text.clone()),
            None => ("count", self.count.to_string()),
        });
        details.extend(
            self.length
                .map(|length| ("seconds", length.as_secs().to_string())),
        );
        details.push(("reason", self.reason.clone()));
        details
    }
}

pub struct Borrower {
    pub gate: &'static Gate,
    pub lender: Arc<Lender>,
    pub uid: u32,
    pub pid: u32,
}

impl Borrower {
    pub fn ask(&self, request: Request, bus: &Connection) -> Result<Progress> {
        let user = self.account()?;
        let world = self.gate.world()?;
        let process = Process::read(self.pid)?;
        check_caller(&process, &user, request.kind, &world)?;
        let units = match &request.gpus {
            Some(gpus) => gpus.resolve(&world.inventory)?,
            None => Vec::new(),
        };
        let waiter = Waiter {
            ticket: 0,
            kind: request.kind,
            user,
            requester: Requester {
                process: process.id,
                wants_signal: request.wants_signal,
            },
            count: if request.gpus.is_some() {
                units.len()
            } else {
                request.count
            },
            gpus: units.iter().map(|&unit| world.inventory.id(unit)).collect(),
            length: request.length,
            reason: request.reason,
            asked_at: host::since_boot(),
        };
        if !request.job.is_empty() {
            let granted = self.gate.borrow_from_job(waiter, request.job)?;
            return Ok(Progress::Granted {
                grant: GrantView::of(&granted.grant, &granted.world),
            });
        }

        let newcomer = Newcomer {
            waiter: waiter.clone(),
            may_wait: request.may_wait,
            is_for_slurm: request.is_for_slurm,
        };
        let world = self.lender.admit(newcomer, bus)?;
        if let Some(progress) =
            Progress::find(&world, |ticket, _| ticket == world.waiting.last_ticket)
        {
            return Ok(progress);
        }
        let Some(node) = Node::last_known() else {
            return Err(
                Error::failed("Slurm has this host's GPUs, and slurmd is not running")
                    .fix("ask an admin to start it"),
            );
        };
        Ok(Progress::ask_slurm(
            node.facts.name,
            slurm::length_for(&waiter, &world)?,
        ))
    }

    /// The caller's account. The gate also learns which of the config's groups they are in now.
    fn account(&self) -> Result<Account> {
        let user = users::by_uid(self.uid);
        match self.gate.note_login(&user.name)? {
            Some(known) if known.uid == self.uid => Ok(user),
            _ => Err(Error::new(
                error::Kind::UnknownUser,
                format!("uid {} is no account of this host", self.uid),
            )
            .fix("ask from your login, and not from inside a container")),
        }
    }

    pub fn withdraw(&self, ticket: u64, bus: &Connection) -> Result<()> {
        let list = self.gate.store.waiting_list().load()?;
        let is_own = |waiter: &Waiter| {
            waiter.ticket == ticket && (waiter.user.uid == self.uid || self.uid == 0)
        };
        if !list.waiters.iter().any(is_own) {
            return Err(Error::invalid(format!(
                "you have no waiting request with the ticket {ticket}"
            )));
        }
        self.lender.withdraw(ticket, bus)
    }

    /// With no ids, all of the caller's grants.
    pub fn release(&self, ids: Vec<u64>) -> Result<CleanupOutcome> {
        let user = users::by_uid(self.uid);
        self.gate.note_login(&user.name).or_warn();
        let mut ids = BTreeSet::from_iter(ids);
        if ids.is_empty() {
            let world = self.gate.world()?;
            ids.extend(world.grants_to(self.uid).map(|grant| grant.id));
            if ids.is_empty() {
                return Err(nothing_to_release(self.uid, &world));
            }
        }
        let report = self.gate.revoke(
            WhichGrants::Own { ids, uid: self.uid },
            user,
            String::new(),
            false,
        )?;
        self.lender.wake();
        Ok(CleanupOutcome::of(&report, self.gate))
    }
}

fn nothing_to_release(uid: u32, world: &World) -> Error {
    let error = Error::new(error::Kind::UnknownGrant, "you have no grant");
    let jobs = world.jobs.iter().filter(|job| job.user.uid == uid);
    let pids: Vec<u32> = jobs
        .filter_map(|job| Some(job.run.as_ref()?.requester.process.pid))
        .collect();
    if pids.is_empty() {
        return error;
    }
    error.fix(format!(
        "you have {}, which gives its GPUs back when its programs end: pid {}",
        count(pids.len(), "run"),
        list(pids)
    ))
}

fn check_caller(process: &Process, user: &Account, kind: Kind, world: &World) -> Result<()> {
    let refuse =
        |message: &str, fix: &str| Err(Error::new(error::Kind::NotAuthorized, message).fix(fix));
    if process.uid != user.uid {
        return refuse("the calling process has changed its user", "call again");
    }
    // Its limits would add to those of the range's owner.
    if line_covering(user, &world.subuids).is_some() {
        return refuse(
            "your uid is among another user's subordinate uids",
            "ask an admin to run `gpu-gate check`",
        );
    }
    if kind == Kind::Borrow {
        return Ok(());
    }
    // A run would take the process out from under that rule, and under a job's other limits.
    match Rules::of(world)
        .cgroup_rule(&process.cgroup)
        .map(|rule| &rule.source)
    {
        None => Ok(()),
        Some(Source::Access(_)) => refuse(
            "a rule of the config fixes the GPUs of this service",
            "run it from a login",
        ),
        Some(_) => refuse(
            "this is inside a job, which has exactly the GPUs that it was given",
            "run it from a login",
        ),
    }
}
