//! The filter's decision, with its reason. `ebpf/filter.c` must agree with this.

use std::time::Duration;

use super::cgroup::{KEY_BYTES, path_key};
use super::inventory::{DRM_MAJOR, Device, GpuUnit, Inventory, MODESET};
use super::rights::{MIG_CAPS, Right, is_nvidia_gpu};
use super::rules::{CgroupRule, Effect, Rules, Source, UidBlock};

/// A process, as the filter sees it.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Opener {
    /// The real uid, in the host's user namespace.
    pub uid: u32,
    pub cgroup: String,
    /// The ids of the cgroups on that path, from just below the root.
    pub cgroup_ids: Vec<u64>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Reason {
    NotGated,
    Rule(Source),
    /// root, a system uid, or a scheduler's own account in its tree.
    SystemUser,
    NoRule,
}

/// What enforcement says. In audit mode a refused open succeeds all the same.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Verdict {
    pub allowed: bool,
    pub reason: Reason,
}

impl Verdict {
    fn allow(reason: Reason) -> Self {
        Self {
            allowed: true,
            reason,
        }
    }

    fn refuse(reason: Reason) -> Self {
        Self {
            allowed: false,
            reason,
        }
    }
}

impl CgroupRule {
    /// Whether the rule is for one cgroup, and the opener is in a later one with the same path.
    fn is_replaced(&self, opener: &Opener) -> bool {
        let Some(id) = self.bound_to else {
            return false;
        };
        opener.cgroup_ids.get(self.pattern.depth() - 1) != Some(&id)
    }

    /// Where a cgroup has a rule, that rule decides alone.
    fn decide(&self, opener: &Opener, needed: [Right; 2]) -> Verdict {
        let is_replaced = self.is_replaced(opener);
        if !is_replaced && needed.iter().any(|right| self.rights.contains(right)) {
            return Verdict::allow(Reason::Rule(self.source.clone()));
        }
        // Inside the very cgroup that a rule is bound to, not even root is exempt.
        let may_exempt = is_replaced || self.bound_to.is_none();
        let is_exempt = self
            .exempt_uid
            .is_some_and(|uid| opener.uid == 0 || opener.uid == uid);
        if may_exempt && is_exempt {
            return Verdict::allow(Reason::SystemUser);
        }
        let source = match &self.source {
            Source::Job(job) if is_replaced => Source::Tree(job.scheduler.clone()),
            source => source.clone(),
        };
        Verdict::refuse(Reason::Rule(source))
    }
}

impl Rules {
    /// The rights of which one is needed, or `None` for a device that is not gated.
    pub fn needed(&self, device: Device) -> Option<[Right; 2]> {
        let whole = self.devices.get(&device).copied();
        let own = || Right::node(device);
        if is_nvidia_gpu(device) {
            Some([Right::whole(device), own()])
        } else if device.major == DRM_MAJOR {
            whole.map(|right| [right; 2])
        } else if device == MODESET
            || (Some(device.major) == self.caps_major && MIG_CAPS.contains(&device.minor))
        {
            Some([whole.unwrap_or_else(own), own()])
        } else {
            None
        }
    }

    /// The rule that decides alone for a path.
    pub fn cgroup_rule(&self, path: &str) -> Option<&CgroupRule> {
        self.longest_rule(path)
            .filter(|rule| rule.effect != Effect::OnlyExempts)
    }

    fn longest_rule(&self, path: &str) -> Option<&CgroupRule> {
        let key = path_key(path);
        (1..=key.len().min(KEY_BYTES))
            .rev()
            .find_map(|length| self.cgroups.get(&key[..length]))
    }

    /// Whose rights a subordinate uid has. The narrowest block that holds it decides.
    pub fn owner_of_subuid(&self, uid: u32) -> Option<u32> {
        (0..=32)
            .rev()
            .find_map(|bits| self.subuids.get(&UidBlock::around(uid, bits)))
            .copied()
    }

    pub fn decide(&self, opener: &Opener, device: Device, since_boot: Duration) -> Verdict {
        let Some(needed) = self.needed(device) else {
            return Verdict::allow(Reason::NotGated);
        };
        let Some(rule) = self.longest_rule(&opener.cgroup) else {
            return self.decide_by_uid(opener.uid, needed, since_boot);
        };
        match rule.effect {
            Effect::Decides => rule.decide(opener, needed),
            Effect::OnlyExempts => {
                // A runtime may keep containers below its own cgroup.
                let is_in_that_cgroup = path_key(&opener.cgroup) == rule.pattern.key();
                if is_in_that_cgroup && rule.exempt_uid == Some(opener.uid) {
                    return Verdict::allow(Reason::Rule(rule.source.clone()));
                }
                self.decide_by_uid(opener.uid, needed, since_boot)
            }
            Effect::AsOwner(owner) => {
                let verdict = self.decide_by_uid(owner, needed, since_boot);
                if verdict.allowed && needed.iter().any(|right| rule.rights.contains(right)) {
                    return verdict;
                }
                Verdict::refuse(Reason::Rule(rule.source.clone()))
            }
        }
    }

    fn decide_by_uid(&self, own_uid: u32, needed: [Right; 2], since_boot: Duration) -> Verdict {
        if self.system_users.contains(own_uid) {
            return Verdict::allow(Reason::SystemUser);
        }
        for uid in std::iter::once(own_uid).chain(self.owner_of_subuid(own_uid)) {
            for right in needed {
                if let Some(entry) = self.uids.get(&(uid, right))
                    && since_boot < entry.deadline
                {
                    return Verdict::allow(Reason::Rule(entry.source.clone()));
                }
            }
        }
        Verdict::refuse(Reason::NoRule)
    }

    /// The verdict on the node that sets `unit` apart from the others.
    pub fn decide_unit(
        &self,
        opener: &Opener,
        unit: GpuUnit,
        inventory: &Inventory,
        since_boot: Duration,
    ) -> Verdict {
        self.decide(opener, inventory.own_device(unit), since_boot)
    }
}

#[cfg(test)]
mod tests;
