//! From the arguments of a D-Bus call that changes something to the gate's own. All of it may
//! block.

use std::time::Duration;

use super::queue::{Asker, Reviewer};
use crate::bus::wire::Options;
use crate::error::{Error, Kind, Result};
use crate::gate::{CleanupReport, Gate, Granted};
use crate::host::{self, users};
use crate::policy::decision::WhichGrants;
use crate::policy::lending::{Request, Wanted};
use crate::policy::records::Account;
use crate::policy::select::GpuList;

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
        let request = Request {
            user: users::require(user)?,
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

    /// The options say which grants: one `id`, or all of a `user`.
    pub fn revoke_as_told(&self, options: &Options) -> Result<CleanupReport> {
        let name = options.text("user")?;
        match options.count("id")? {
            Some(id) if name.is_empty() => return self.revoke(WhichGrants::Id(id as u64), options),
            None if !name.is_empty() => {}
            _ => return Err(Error::invalid("give either an id or a user")),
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
