//! What a login shows about its account. Directories often list neither their users nor a group's
//! members, so a login may be the first that we hear of one.

use std::collections::BTreeMap;

use super::records::{Account, ResolvedConfig};
use super::system_users::is_person_among_greeters;

#[derive(Clone, Debug)]
pub struct Login {
    pub user: Account,
    /// Accounts that had this uid, and have rights that must not pass to its new owner.
    pub predecessors: Vec<Account>,
    pub is_among_subuids: bool,
    /// The config's groups that the user has joined or left, each with its gid and whether they are
    /// in it.
    pub memberships: BTreeMap<String, (u32, bool)>,
    /// The config's users that NSS did not know before.
    pub found_users: BTreeMap<String, Account>,
}

impl Login {
    /// Whether recording it would change anything. Most logins do not, and so take no lock.
    pub fn is_news(&self, resolved: &ResolvedConfig) -> bool {
        let has_rights = |account: &Account| {
            !resolved.orphans.contains(account)
                || resolved.users.values().any(|named| named == account)
        };
        resolved.orphans.contains(&self.user)
            || self.predecessors.iter().any(has_rights)
            || (self.is_among_subuids && !resolved.among_subuids.contains(&self.user))
            || (is_person_among_greeters(&self.user)
                && !resolved.among_greeters.contains(&self.user))
            || !self.memberships.is_empty()
            || !self.found_users.is_empty()
    }

    pub fn record(self, resolved: &mut ResolvedConfig) {
        resolved.orphans.remove(&self.user);
        resolved
            .users
            .retain(|_, account| !self.predecessors.contains(account));
        resolved.orphans.extend(self.predecessors);
        resolved.users.extend(self.found_users);
        if self.is_among_subuids {
            resolved.among_subuids.insert(self.user.clone());
        }
        if is_person_among_greeters(&self.user) {
            resolved.among_greeters.insert(self.user.clone());
        }
        for (group, (gid, is_member)) in self.memberships {
            resolved.group_ids.insert(group.clone(), gid);
            let members = resolved.groups.entry(group).or_default();
            members.retain(|member| member.uid != self.user.uid);
            if is_member {
                members.insert(self.user.clone());
            }
        }
    }
}
