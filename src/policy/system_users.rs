//! The uids that may open every GPU outside jobs and cgroup rules.

use std::ops::RangeInclusive;

use super::records::Account;
use super::subuids::Subuids;

/// An unprivileged uid, which has no right to any GPU in a login.
pub const NOBODY: u32 = 65_534;

/// systemd reserves these for login screens, which GDM runs as temporary users from version 49.
pub const GREETER_UIDS: RangeInclusive<u32> = 60_578..=60_705;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct SystemUsers {
    pub first_regular_uid: u32,
    /// Whether [`GREETER_UIDS`] count too.
    pub has_greeters: bool,
}

impl SystemUsers {
    pub const ONLY_ROOT: Self = Self {
        first_regular_uid: 1,
        has_greeters: false,
    };

    pub fn contains(self, uid: u32) -> bool {
        uid < self.first_regular_uid || (self.has_greeters && GREETER_UIDS.contains(&uid))
    }
}

/// A site may have given those uids to people before they were reserved.
pub fn is_person_among_greeters(account: &Account) -> bool {
    let is_greeter = account.name.starts_with("gdm-") || account.name.starts_with("gnome-");
    GREETER_UIDS.contains(&account.uid) && !is_greeter
}

/// Its owner could take one of those uids in a container.
pub fn covers_greeters(line: &Subuids) -> bool {
    line.range.start() <= GREETER_UIDS.end() && GREETER_UIDS.start() <= line.range.end()
}
