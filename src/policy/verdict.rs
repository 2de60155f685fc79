//! The filter's decision, with its reason. `ebpf/filter.c` must agree with this.

use std::time::Duration;

use super::cgroup::{KEY_BYTES, path_key};
use super::inventory::{DRM_MAJOR, Device, GpuUnit, Inventory, MODESET};
use super::rights::{MIG_CAPS, Right, is_nvidia_gpu};
use super::rules::{CgroupRule, Rules, Source, UidBlock};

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

    /// The longest rule that matches a path.
    pub fn cgroup_rule(&self, path: &str) -> Option<&CgroupRule> {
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
        let verdict = |allowed, reason| Verdict { allowed, reason };
        let Some(needed) = self.needed(device) else {
            return verdict(true, Reason::NotGated);
        };
        if let Some(rule) = self.cgroup_rule(&opener.cgroup) {
            let replaced = rule
                .bound_to
                .is_some_and(|id| opener.cgroup_ids.get(rule.pattern.depth() - 1) != Some(&id));
            if !replaced && needed.iter().any(|right| rule.rights.contains(right)) {
                return verdict(true, Reason::Rule(rule.source.clone()));
            }
            let exempt = rule
                .exempt_uid
                .filter(|_| replaced || rule.bound_to.is_none());
            if exempt.is_some_and(|uid| opener.uid == 0 || opener.uid == uid) {
                return verdict(true, Reason::SystemUser);
            }
            return match &rule.source {
                Source::Job(job) if replaced => {
                    verdict(false, Reason::Rule(Source::Tree(job.scheduler.clone())))
                }
                source => verdict(false, Reason::Rule(source.clone())),
            };
        }
        if opener.uid < self.first_regular_uid {
            return verdict(true, Reason::SystemUser);
        }
        let uids = std::iter::once(opener.uid).chain(self.owner_of_subuid(opener.uid));
        let mut entries = uids
            .flat_map(|uid| needed.map(|right| self.uids.get(&(uid, right))))
            .flatten();
        match entries.find(|entry| since_boot < entry.deadline) {
            Some(entry) => verdict(true, Reason::Rule(entry.source.clone())),
            None => verdict(false, Reason::NoRule),
        }
    }

    /// The verdict on the node that sets `unit` apart from the others.
    pub fn decide_unit(
        &self,
        opener: &Opener,
        unit: GpuUnit,
        inventory: &Inventory,
        since_boot: Duration,
    ) -> Verdict {
        let device = inventory
            .slice(unit)
            .map_or(inventory.gpu(unit).device, |slice| slice.caps[1]);
        self.decide(opener, device, since_boot)
    }
}

#[cfg(test)]
mod tests;
