//! The wanted contents of the kernel's maps, as a function of the world.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use super::cgroup::Pattern;
use super::config::Mode;
use super::inventory::{Device, GpuUnit, Inventory};
use super::occupancy::Occupancy;
use super::records::{Account, Job, JobKey};
use super::rights::Right;
use super::system_users::{NOBODY, SystemUsers};
use super::world::World;
use crate::error::{Error, Kind, Result};

mod containers;

/// The sizes of the maps in `ebpf/filter.c`.
pub const MAX_CGROUP_RULES: usize = 32_768;
pub const MAX_UID_ENTRIES: usize = 131_072;

/// For `docker run --gpus`, NVIDIA's hook looks for the GPUs as [`NOBODY`], in one of these cgroups
/// of root's. The containers themselves are elsewhere.
const CONTAINER_RUNTIMES: [&str; 3] = [
    "system.slice/containerd.service",
    "system.slice/docker.service",
    "system.slice/snap.docker.dockerd.service",
];

/// Where a rule comes from. The kernel does not need it; people do.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Source {
    Job(JobKey),
    /// A scheduler's tree, outside any job with a rule.
    Tree(String),
    /// A tree left to its scheduler.
    LeftTo(String),
    /// The `[[access]]` rule at this line of the config.
    Access(usize),
    Grant(u64),
    /// A job whose GPUs its owner's logins share.
    SharedJob(JobKey),
    /// NVIDIA's container hook, in one of [`CONTAINER_RUNTIMES`].
    ContainerHook,
    /// The Docker container with this id.
    Container(String),
    /// A container that was not started through the proxy.
    UnknownContainer,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Effect {
    /// The rule's rights decide alone.
    Decides,
    /// It lets `exempt_uid` in, and leaves everyone else to their own rights.
    OnlyExempts,
    /// Every process has what this uid has, as far as the rule's rights go.
    AsOwner(u32),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct CgroupRule {
    pub pattern: Pattern,
    pub rights: BTreeSet<Right>,
    /// If set, root and this uid may open everything. For a bound rule that holds only where the
    /// cgroup has been replaced.
    pub exempt_uid: Option<u32>,
    pub bound_to: Option<u64>,
    pub effect: Effect,
    pub source: Source,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct UidEntry {
    /// Since boot.
    pub deadline: Duration,
    pub source: Source,
}

/// The uids that share their first `bits` bits with `first`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct UidBlock {
    pub bits: u32,
    pub first: u32,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Rules {
    pub audit: bool,
    pub system_users: SystemUsers,
    pub caps_major: Option<u32>,
    /// DRM and capability nodes, each with the right to its whole GPU.
    pub devices: BTreeMap<Device, Right>,
    /// By the key of their pattern.
    pub cgroups: BTreeMap<Vec<u8>, CgroupRule>,
    pub uids: BTreeMap<(u32, Right), UidEntry>,
    /// Subordinate uids, each with its owner.
    pub subuids: BTreeMap<UidBlock, u32>,
    /// The size of the larger of those two, before what does not fit was left out.
    user_entries_wanted: usize,
}

/// The limit itself is too many, since older kernels cannot replace an entry of a full trie.
fn check_count(count: usize, limit: usize, what: &str) -> Result<()> {
    if count < limit {
        return Ok(());
    }
    Err(Error::new(
        Kind::LimitExceeded,
        format!("the filter holds fewer than {limit} {what}, and this needs {count}"),
    )
    .fix("end some jobs or grants, or narrow an [[access]] rule"))
}

impl Rules {
    pub fn of(world: &World) -> Self {
        let mut rules = Self {
            audit: world.config.mode == Mode::Audit,
            system_users: world.system_users(),
            caps_major: world.inventory.caps_major,
            ..Self::default()
        };
        for gpu in &world.inventory.gpus {
            let nodes = gpu
                .drm
                .iter()
                .chain(gpu.slices.iter().flat_map(|slice| &slice.caps));
            rules
                .devices
                .extend(nodes.map(|&node| (node, Right::whole(gpu.device))));
        }
        for &node in world
            .inventory
            .unidentified
            .iter()
            .flat_map(|(_, nodes)| nodes)
            .chain(&world.inventory.unused_partitions)
        {
            rules.devices.insert(node, Right::NOBODYS);
        }
        rules.add_cgroups(world);
        if world.follows_containers() {
            rules.add_containers(world);
        }
        for runtime in CONTAINER_RUNTIMES {
            rules.allow_container_hook_in(runtime);
        }
        rules.add_users(world);
        rules.fit_users(world, MAX_UID_ENTRIES - 1);
        rules
    }

    /// Refuses what the maps could not hold whole, before a config or a grant is stored.
    pub fn check_size(&self) -> Result<()> {
        self.check_cgroup_count()?;
        check_count(self.user_entries_wanted, MAX_UID_ENTRIES, "user entries")
    }

    /// No cgroup rule can be left out, since one may be all that refuses its callers.
    pub fn check_cgroup_count(&self) -> Result<()> {
        check_count(self.cgroups.len(), MAX_CGROUP_RULES, "cgroup rules")
    }

    fn add_cgroups(&mut self, world: &World) {
        let inventory = &world.inventory;
        for access in &world.config.access {
            for pattern in access
                .cgroups
                .iter()
                .filter(|pattern| tree_around(world, pattern).is_none())
            {
                let rule = CgroupRule::new(pattern, Source::Access(access.line));
                let rule = self.cgroups.entry(pattern.key()).or_insert(rule);
                rule.rights
                    .extend(rights(&world.access_units(access), inventory));
            }
        }
        for (name, tree) in &world.resolved.trees {
            let Some(pattern) = &tree.cgroup else {
                continue;
            };
            let mut rule = CgroupRule::new(pattern, Source::Tree(name.clone()));
            rule.exempt_uid = Some(tree.exempt_uid);
            if let Some(managed) = &tree.enforced_by_scheduler {
                rule.rights = rights(&inventory.resolve_all(managed), inventory);
                rule.source = Source::LeftTo(name.clone());
            }
            self.cgroups.insert(pattern.key(), rule);
        }
        let jobs = world
            .jobs
            .iter()
            .flat_map(|job| CgroupRule::of_job(job, world));
        self.cgroups
            .extend(jobs.map(|rule| (rule.pattern.key(), rule)));
    }

    /// Any other rule that covers this cgroup is left to decide there.
    pub fn allow_container_hook_in(&mut self, cgroup: &str) {
        if let Ok(pattern) = Pattern::parse(cgroup)
            && self.cgroup_rule(cgroup).is_none()
        {
            let mut rule = CgroupRule::new(&pattern, Source::ContainerHook);
            rule.exempt_uid = Some(NOBODY);
            rule.effect = Effect::OnlyExempts;
            self.cgroups.insert(pattern.key(), rule);
        }
    }

    fn add_users(&mut self, world: &World) {
        let inventory = &world.inventory;
        let mut holders = BTreeSet::new();
        for access in &world.config.access {
            let rights = rights(&world.access_units(access), inventory);
            let entry = UidEntry {
                deadline: Duration::MAX,
                source: Source::Access(access.line),
            };
            for user in world.access_accounts(access) {
                self.allow(user, &rights, &entry);
                holders.insert(user);
            }
        }
        let occupancy = Occupancy::of(world);
        for grant in world
            .live_grants()
            .filter(|grant| !world.is_orphaned(grant))
        {
            let mut units = inventory.resolve_all(&grant.gpus);
            units.retain(|&unit| occupancy.suspended_by(grant, unit).is_none());
            let entry = UidEntry {
                deadline: world
                    .now
                    .since_boot
                    .saturating_add(grant.end.left(&world.now)),
                source: Source::Grant(grant.id),
            };
            self.allow(&grant.user, &rights(&units, inventory), &entry);
            holders.insert(&grant.user);
        }
        if world.config.share_job_gpus {
            for job in &world.jobs {
                let entry = UidEntry {
                    deadline: Duration::MAX,
                    source: Source::SharedJob(job.key.clone()),
                };
                self.allow(
                    &job.user,
                    &rights(&inventory.resolve_all(&job.gpus), inventory),
                    &entry,
                );
                holders.insert(&job.user);
            }
        }
        for (range, owner) in world.subuids_of(holders) {
            for block in UidBlock::covering(&range) {
                self.subuids.insert(block, owner);
            }
        }
    }

    /// Of two entries for one user and right, the one that lasts longer stays.
    fn allow(&mut self, user: &Account, rights: &BTreeSet<Right>, entry: &UidEntry) {
        for &right in rights {
            let present = self
                .uids
                .entry((user.uid, right))
                .or_insert_with(|| entry.clone());
            if present.deadline < entry.deadline {
                *present = entry.clone();
            }
        }
    }

    /// What fitted when it was stored can outgrow the maps, as when the driver shows more GPUs. The
    /// gate must go on, so the highest uids go without, and those with a grant last.
    fn fit_users(&mut self, world: &World, room: usize) {
        self.user_entries_wanted = self.uids.len().max(self.subuids.len());
        if self.uids.len() > room {
            let grantees: BTreeSet<u32> = world.live_grants().map(|grant| grant.user.uid).collect();
            let mut entries: Vec<_> = std::mem::take(&mut self.uids).into_iter().collect();
            entries.sort_by_key(|((uid, _), _)| !grantees.contains(uid));
            self.uids = entries.into_iter().take(room).collect();
        }
        // The widest blocks go first, so that none stands in for a narrower one of another owner.
        while self.subuids.len() > room {
            self.subuids.pop_first();
        }
    }
}

fn rights(units: &[GpuUnit], inventory: &Inventory) -> BTreeSet<Right> {
    units
        .iter()
        .flat_map(|&unit| Right::of(unit, inventory))
        .collect()
}

/// The name of the scheduler in whose tree `pattern` lies.
pub fn tree_around<'a>(world: &'a World, pattern: &Pattern) -> Option<&'a str> {
    let mut trees = world.resolved.trees.iter();
    trees
        .find(|(_, tree)| {
            tree.cgroup
                .as_ref()
                .is_some_and(|top| top.contains(pattern))
        })
        .map(|(name, _)| name.as_str())
}

impl CgroupRule {
    fn new(pattern: &Pattern, source: Source) -> Self {
        Self {
            pattern: pattern.clone(),
            rights: BTreeSet::new(),
            exempt_uid: None,
            bound_to: None,
            effect: Effect::Decides,
            source,
        }
    }

    /// One for each of the job's paths, or none where its scheduler does the enforcing.
    pub fn of_job(job: &Job, world: &World) -> Vec<Self> {
        let tree = world.resolved.trees.get(&job.key.scheduler);
        if tree.is_some_and(|tree| tree.enforced_by_scheduler.is_some()) {
            return Vec::new();
        }
        let inventory = &world.inventory;
        let units = job.units(inventory);
        let exempts = job.cgroup_id.is_some() || job.exempts_root;
        let rule = |pattern| Self {
            rights: rights(&units, inventory),
            exempt_uid: exempts.then(|| tree.map_or(0, |tree| tree.exempt_uid)),
            bound_to: job.cgroup_id,
            ..Self::new(pattern, Source::Job(job.key.clone()))
        };
        job.cgroups.iter().map(rule).collect()
    }
}

impl UidBlock {
    /// The fewest aligned blocks that make up `range`.
    fn covering(range: &std::ops::RangeInclusive<u32>) -> Vec<Self> {
        let (mut first, end) = (u64::from(*range.start()), u64::from(*range.end()) + 1);
        let mut blocks = Vec::new();
        while first < end {
            let spare = first.trailing_zeros().min((end - first).ilog2());
            blocks.push(Self {
                bits: 32 - spare,
                first: first as u32,
            });
            first += 1 << spare;
        }
        blocks
    }

    /// The block of this size that holds `uid`.
    pub fn around(uid: u32, bits: u32) -> Self {
        Self {
            bits,
            first: uid & u32::MAX.checked_shl(32 - bits).unwrap_or(0),
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::policy::fixtures::{self, ALICE, BOB, seeded};

    #[test]
    fn where_user_entries_do_not_fit_a_grant_outlasts_the_rules_of_lower_uids() {
        let mut world = fixtures::world("[[access]]\nusers = 'alice'\ngpus = 'all'");
        fixtures::lend(&mut world, BOB, "0");
        let whole = Rules::of(&world);
        let count = |rules: &Rules, user| rules.uids.keys().filter(|(uid, _)| *uid == user).count();
        let room = count(&whole, BOB) + 1;
        const { assert!(ALICE < BOB) };
        assert!(room > 1 && whole.uids.len() > room && whole.subuids.len() > room);

        let mut fitted = whole.clone();
        fitted.fit_users(&world, room);
        assert_eq!(
            [
                count(&fitted, ALICE),
                count(&fitted, BOB),
                fitted.subuids.len()
            ],
            [1, room - 1, room]
        );
        assert_eq!(fitted.user_entries_wanted, whole.user_entries_wanted);
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn blocks_cover_a_range_of_uids_and_nothing_else(
            first: u32,
            count in 0..200_000u32,
            near in -3..3i64,
        ) {
            let range = first..=first.saturating_add(count);
            let blocks = UidBlock::covering(&range);
            for edge in [*range.start(), *range.end(), first.saturating_add(count / 2)] {
                let uid = (i64::from(edge) + near).clamp(0, u32::MAX.into()) as u32;
                let holds_uid = |block: &UidBlock| *block == UidBlock::around(uid, block.bits);
                prop_assert_eq!(blocks.iter().any(holds_uid), range.contains(&uid));
            }
        }
    }
}
