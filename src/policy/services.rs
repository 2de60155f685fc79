//! When it is safe to suggest a rule for a service's cgroup.
//!
//! Such a rule gives GPUs to every uid in the cgroup. Some services, like dropbear and RStudio
//! Server, run other people's sessions, and no list could name them all. So a process counts as a
//! service only if it runs under the account that systemd starts its unit as. A unit that starts
//! as root has no such account, since it can become anyone.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;

use super::cgroup::{is_service, unit_of, unit_path};

/// The uids that systemd hands out to units with `DynamicUser=yes`.
const DYNAMIC_UIDS: RangeInclusive<u32> = 61_184..=65_519;

/// What a unit's file says of its account.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct UnitUser {
    /// The uid of its `User=`.
    pub uid: Option<u32>,
    /// It has `DynamicUser=yes`, so its uid may differ from one start to the next.
    pub is_dynamic: bool,
}

impl UnitUser {
    fn includes(self, uid: u32) -> bool {
        if uid == 0 {
            return false;
        }
        self.uid == Some(uid) || (self.is_dynamic && DYNAMIC_UIDS.contains(&uid))
    }
}

/// The accounts of some units, by the unit's name as its cgroup spells it.
#[derive(Clone, Debug, Default)]
pub struct Services(pub BTreeMap<String, UnitUser>);

impl Services {
    /// The cgroup to suggest a rule for, or `None` if the process is to be treated as a login.
    pub fn cgroup_for_rule(&self, uid: u32, cgroup: &str) -> Option<String> {
        let user = self.0.get(unit_of(cgroup))?;
        if !is_service(cgroup) || !user.includes(uid) {
            return None;
        }
        Some(unit_path(cgroup))
    }

    #[cfg(test)]
    pub fn one(unit: &str, uid: u32) -> Self {
        let user = UnitUser {
            uid: Some(uid),
            is_dynamic: false,
        };
        Self([(unit.to_owned(), user)].into())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::policy::fixtures::{ALICE, BOB};

    fn gets_a_rule(uid: u32, unit_uid: Option<u32>, is_dynamic: bool) -> bool {
        let user = UnitUser {
            uid: unit_uid,
            is_dynamic,
        };
        let services = Services([("a.service".to_owned(), user)].into());
        services
            .cgroup_for_rule(uid, "/system.slice/a.service/sub")
            .is_some()
    }

    #[test]
    fn only_the_account_of_a_unit_gets_a_rule_for_it() {
        assert!(gets_a_rule(ALICE, Some(ALICE), false));
        assert!(!gets_a_rule(BOB, Some(ALICE), false));
        assert!(gets_a_rule(61_200, None, true));
        assert!(!gets_a_rule(BOB, None, true));
    }

    #[test]
    fn a_unit_that_starts_as_root_gets_no_rule() {
        for uid in [0, ALICE, 61_200] {
            assert!(!gets_a_rule(uid, None, false));
            assert!(!gets_a_rule(uid, Some(0), false));
        }
    }

    #[test]
    fn an_unknown_unit_and_a_users_own_manager_get_no_rule() {
        let services = Services::one("user@1000.service", ALICE);
        for cgroup in [
            "/user.slice/user-1000.slice/user@1000.service/a.service",
            "/system.slice/gone.service",
        ] {
            assert_eq!(services.cgroup_for_rule(ALICE, cgroup), None);
        }
    }
}
