//! Keeping rights with the people whom they were given to, as accounts come and go.

use super::answers::Absent;
use crate::error::Result;
use crate::host::journal::OrWarn;
use crate::host::users::{self, Presence};
use crate::policy::records::{Account, ResolvedConfig};
use crate::policy::subuids::{Subuids, line_covering};
use crate::policy::world::World;

/// `None` if NSS cannot say.
fn is_gone(account: &Account, absent: Absent) -> Option<bool> {
    match users::presence(account).or_warn()? {
        Presence::Present => Some(false),
        Presence::Replaced => Some(true),
        Presence::Unknown => (absent == Absent::IsGone).then_some(true),
    }
}

/// Brings the lists of orphans, and of real accounts among subordinate uids, up to date.
pub fn review(world: &mut World, absent: Absent) {
    let standing = &mut world.resolved;
    let holders: std::collections::BTreeSet<&Account> =
        world.grants.iter().map(|grant| &grant.user).collect();
    let is_orphan =
        |user: &&Account| is_gone(user, absent).unwrap_or_else(|| standing.orphans.contains(user));
    standing.orphans = holders.iter().copied().filter(is_orphan).cloned().collect();

    let subuids = users::subuids();
    standing
        .among_subuids
        .retain(|account| is_gone(account, absent) != Some(true));
    standing.among_subuids.extend(users::local());
    standing.among_subuids.extend(
        holders
            .into_iter()
            .filter(|user| !standing.orphans.contains(user))
            .cloned(),
    );
    let lowest = subuids
        .iter()
        .map(|line| *line.range.start())
        .min()
        .unwrap_or(u32::MAX);
    standing
        .among_subuids
        .retain(|account| account.uid >= lowest && line_covering(account, &subuids).is_some());
}

/// What a login shows about its uid.
pub struct Sighting {
    user: Account,
    /// Accounts that had this uid, and have rights that must not pass to its new owner.
    predecessors: Vec<Account>,
    is_among_subuids: bool,
}

impl Sighting {
    /// `holders` are the accounts that have grants.
    pub fn of(
        user: &Account,
        holders: &[Account],
        standing: &ResolvedConfig,
        subuids: &[Subuids],
    ) -> Result<Self> {
        let mut predecessors = Vec::new();
        for other in holders.iter().chain(standing.users.values()) {
            // A directory may know one person by several names.
            if other.uid == user.uid
                && other.name != user.name
                && users::presence(other)? != Presence::Present
            {
                predecessors.push(other.clone());
            }
        }
        Ok(Self {
            user: user.clone(),
            predecessors,
            is_among_subuids: line_covering(user, subuids).is_some(),
        })
    }

    pub fn record(&self, standing: &mut ResolvedConfig) {
        standing.orphans.remove(&self.user);
        standing.orphans.extend(self.predecessors.iter().cloned());
        standing
            .users
            .retain(|_, account| !self.predecessors.contains(account));
        if self.is_among_subuids {
            standing.among_subuids.insert(self.user.clone());
        }
    }
}
