//! From the arguments of a D-Bus call that changes something to the gate's own. All of it may
//! block.

use std::collections::BTreeSet;
use std::time::Duration;

use super::queue::{Asker, Reviewer};
use crate::bus::wire::Options;
use crate::error::{Error, Kind, Result};
use crate::gate::{CleanupReport, Gate, Granted};
use crate::host::{self, users};
use crate::policy::decision::{Command, WhichGrants};
use crate::policy::lending::{Group, Request, Wanted};
use crate::policy::records::Account;
use crate::policy::select::GpuList;
use crate::report::drains::DrainOutcome;
use crate::text::quoted;

pub const GRANT_OPTIONS: [&str; 4] = ["reason", "force", "count", "reserve"];

pub struct Admin<'a> {
    pub gate: &'a Gate,
    pub queue: &'a Reviewer,
    pub account: Account,
}

impl Admin<'_> {
    pub fn grant(
        &self,
        user: &str,
        gpus: &[String],
        seconds: u64,
        options: &Options,
    ) -> Result<Granted> {
        let count = options.count("count")?;
        let wanted = match count {
            Some(_) if !gpus.is_empty() => {
                return Err(Error::invalid("give either a list of GPUs or a count"));
            }
            Some(count) => Wanted::AnyFree(count),
            None => Wanted::These(GpuList::parse(&gpus.join(","))?),
        };
        let (user, group) = self.recipient(user)?;
        let request = Request {
            user,
            group,
            wanted,
            length: Duration::from_secs(seconds),
            by: self.account.clone(),
            reason: options.text("reason")?,
            force: options.flag("force")?,
            conditions: Vec::new(),
        };
        // If the queue does not answer, the grant goes ahead: a job wins over it anyway.
        self.queue.catch_up(Asker::Grant, host::since_boot());
        if !options.flag("reserve")? {
            return self.gate.grant(request);
        }
        let Some(count) = count else {
            return Err(
                Error::invalid("the scheduler picks the GPUs that it reserves")
                    .fix("give a count instead of a list"),
            );
        };
        let reserved = self.gate.reserve(request, count);
        if reserved.is_err() {
            // A placeholder may be left that could not be cancelled just now.
            self.queue.request();
        }
        reserved
    }

    /// A user, or `@group`.
    fn recipient(&self, name: &str) -> Result<(Account, Option<Group>)> {
        let Some(name) = name.strip_prefix('@') else {
            return Ok((users::require(name)?, None));
        };
        let mut members = self.gate.members_of(name)?.into_iter();
        let Some(first) = members.next() else {
            let message = format!("the group {} lists no members", quoted(name));
            return Err(Error::invalid(message)
                .fix("see `getent group NAME`; an [[access]] rule works for such a group too"));
        };
        let group = Group {
            name: name.to_owned(),
            other_members: members.collect(),
        };
        Ok((first, Some(group)))
    }

    pub fn drain(&self, gpus: &[String], options: &Options) -> Result<DrainOutcome> {
        // So that the record names the card, and not its slot.
        self.gate.learn_gpu_names(&self.gate.settings()?)?;
        let decision = self.gate.transact(Command::Drain {
            gpus: GpuList::parse(&gpus.join(","))?,
            by: self.account.clone(),
            reason: options.text("reason")?,
        })?;
        Ok(DrainOutcome::of(&decision))
    }

    pub fn undrain(&self, gpus: &[String]) -> Result<DrainOutcome> {
        let decision = self.gate.transact(Command::Undrain {
            gpus: GpuList::parse(&gpus.join(","))?,
            by: self.account.clone(),
        })?;
        Ok(DrainOutcome::of(&decision))
    }

    pub fn revoke(&self, grants: WhichGrants, options: &Options) -> Result<CleanupReport> {
        let report = self.gate.revoke(
            grants,
            self.account.clone(),
            options.text("reason")?,
            options.flag("reclaim")?,
        )?;
        if report
            .world
            .cleanups
            .iter()
            .any(|cleanup| cleanup.placeholder().is_some())
        {
            self.queue.request();
        }
        Ok(report)
    }

    /// The options say which grants: one `id`, several `ids`, or all of a `user`.
    pub fn revoke_as_told(&self, options: &Options) -> Result<CleanupReport> {
        let name = options.text("user")?;
        let mut ids = BTreeSet::from_iter(options.numbers("ids")?);
        ids.extend(options.count("id")?.map(|id| id as u64));
        if ids.is_empty() == name.is_empty() {
            return Err(Error::invalid("give either an id or a user"));
        }
        if !ids.is_empty() {
            return self.revoke(WhichGrants::Ids(ids), options);
        }
        // A user who has been deleted may still have grants.
        let user = users::require(&name);
        let uid = user.as_ref().ok().map(|user| user.uid);
        match (self.revoke(WhichGrants::Of { name, uid }, options), user) {
            (Err(error), Err(unknown_user)) if error.kind == Kind::UnknownGrant => {
                Err(unknown_user)
            }
            (revoked, _) => revoked,
        }
    }
}
