//! The reconciler: writes the difference between the wanted rules and the kernel's maps.

use std::collections::BTreeMap;
use std::time::Duration;

use aya::maps::{Array, HashMap, LpmTrie, Map, MapData, MapError};
use aya::{Ebpf, Pod};

use super::Filter;
use super::layout::{PATH_KEY_BYTES, Prefix, Rule, Settings, path_prefix, trie_key, uid_key};
use crate::error::{Cannot, Error, Result};
use crate::policy::cgroup::Pattern;
use crate::policy::rights::Right;
use crate::policy::rules::{CgroupRule, MAX_CGROUP_RULES, MAX_UID_ENTRIES, Rules};

pub struct Maps {
    settings: Array<MapData, Settings>,
    cgroups: LpmTrie<MapData, [u8; PATH_KEY_BYTES], Rule>,
    devices: HashMap<MapData, [u32; 2], u32>,
    uids: LpmTrie<MapData, [u8; 8], u64>,
    subuids: LpmTrie<MapData, [u8; 4], u32>,
}

/// What the maps hold, or should.
#[derive(Clone, PartialEq, Eq)]
pub struct Contents {
    /// It is never 0 once the maps have been written.
    first_regular_uid: u32,
    cgroups: BTreeMap<Prefix<PATH_KEY_BYTES>, Rule>,
    devices: BTreeMap<[u32; 2], u32>,
    uids: BTreeMap<Prefix<8>, u64>,
    subuids: BTreeMap<Prefix<4>, u32>,
}

impl Contents {
    /// Whether the maps are as they were loaded, with nothing written yet.
    pub fn is_blank(&self) -> bool {
        self.first_regular_uid == 0
    }
}

fn nanoseconds(deadline: Duration) -> u64 {
    deadline.as_nanos().try_into().unwrap_or(u64::MAX)
}

impl From<&Rules> for Contents {
    fn from(rules: &Rules) -> Self {
        Self {
            first_regular_uid: rules.system_users.first_regular_uid,
            cgroups: rules
                .cgroups
                .iter()
                .map(|(key, rule)| (path_prefix(key), rule.into()))
                .collect(),
            devices: rules
                .devices
                .iter()
                .map(|(device, right)| ([device.major, device.minor], right.0))
                .collect(),
            uids: rules
                .uids
                .iter()
                .map(|(&(uid, right), entry)| (uid_key(uid, right), nanoseconds(entry.deadline)))
                .collect(),
            subuids: rules
                .subuids
                .iter()
                .map(|(block, owner)| ((block.bits, block.first.to_be_bytes()), *owner))
                .collect(),
        }
    }
}

/// One step of a write. The kernel reads the maps all the while.
#[derive(Clone, Copy)]
enum Stage {
    BeginAudit,
    RemoveDevices,
    AddCgroups,
    RemoveSubuids,
    AddSubuids,
    AddUids,
    SetDefaults,
    RemoveUids,
    RemoveCgroups,
    AddDevices,
    EndAudit,
}

/// In this order, each open gets its old verdict or its new one after every stage.
const STAGES: [Stage; 11] = [
    // Whatever is being opened to everyone is opened before any rule that it replaces goes.
    Stage::BeginAudit,
    Stage::RemoveDevices,
    // New cgroup rules cover their processes before the user entries beneath them change.
    Stage::AddCgroups,
    Stage::RemoveSubuids,
    Stage::AddSubuids,
    // A system user who is to keep a GPU has an entry before system users lose their exemption.
    Stage::AddUids,
    Stage::SetDefaults,
    Stage::RemoveUids,
    // Old cgroup rules cover their processes until the user entries are right.
    Stage::RemoveCgroups,
    // Whatever is being gated is gated only once the rules for it are in place.
    Stage::AddDevices,
    Stage::EndAudit,
];

type Outcome<T = ()> = std::result::Result<T, MapError>;

/// What hashes and tries have in common.
trait BpfMap<K: Ord, V: PartialEq> {
    fn entries(&self) -> impl Iterator<Item = Outcome<(K, V)>>;
    fn put(&mut self, key: &K, value: &V) -> Outcome;
    fn delete(&mut self, key: &K) -> Outcome;

    // A hook without the lock may delete an entry at any time, so a missing one is no error.
    fn read(&self) -> Outcome<BTreeMap<K, V>> {
        self.entries().filter(|entry| !is_gone(entry)).collect()
    }

    fn remove_stale(&mut self, present: &BTreeMap<K, V>, wanted: &BTreeMap<K, V>) -> Outcome {
        let stale = present.keys().filter(|key| !wanted.contains_key(key));
        stale
            .map(|key| self.delete(key))
            .filter(|deleted| !is_gone(deleted))
            .collect()
    }

    /// Longer prefixes go in first and come out last, so that no shorter one decides in their
    /// place. Stale entries stay, unless there is no `room` for them beside the new ones.
    fn put_changed(
        &mut self,
        present: &BTreeMap<K, V>,
        wanted: &BTreeMap<K, V>,
        room: usize,
    ) -> Outcome {
        let changed: Vec<_> = wanted
            .iter()
            .rev()
            .filter(|(key, value)| present.get(key) != Some(value))
            .collect();
        if present.len() + changed.len() >= room {
            self.remove_stale(present, wanted)?;
        }
        changed
            .into_iter()
            .try_for_each(|(key, value)| self.put(key, value))
    }
}

fn is_gone<T>(outcome: &Outcome<T>) -> bool {
    match outcome {
        Err(MapError::KeyNotFound) => true,
        Err(MapError::SyscallError(error)) => error.io_error.kind() == std::io::ErrorKind::NotFound,
        _ => false,
    }
}

impl<V: Pod + PartialEq> BpfMap<[u32; 2], V> for HashMap<MapData, [u32; 2], V> {
    fn entries(&self) -> impl Iterator<Item = Outcome<([u32; 2], V)>> {
        self.iter()
    }

    fn put(&mut self, key: &[u32; 2], value: &V) -> Outcome {
        self.insert(key, value, 0)
    }

    fn delete(&mut self, key: &[u32; 2]) -> Outcome {
        self.remove(key)
    }
}

impl<const N: usize, V: Pod + PartialEq> BpfMap<Prefix<N>, V> for LpmTrie<MapData, [u8; N], V> {
    fn entries(&self) -> impl Iterator<Item = Outcome<(Prefix<N>, V)>> {
        self.iter()
            .map(|entry| entry.map(|(key, value)| ((key.prefix_len(), key.data()), value)))
    }

    fn put(&mut self, key: &Prefix<N>, value: &V) -> Outcome {
        self.insert(&trie_key(key), value, 0)
    }

    fn delete(&mut self, key: &Prefix<N>) -> Outcome {
        self.remove(&trie_key(key))
    }
}

pub(super) fn open<T: TryFrom<Map, Error = MapError>>(filter: &Filter, name: &str) -> Result<T> {
    let path = filter.pin(name);
    MapData::from_pin(&path)
        .and_then(Map::from_map_data)
        .and_then(T::try_from)
        .cannot(|| format!("open {}", path.display()))
}

fn take<T: TryFrom<Map, Error = MapError>>(object: &mut Ebpf, name: &str) -> Result<T> {
    let Some(map) = object.take_map(name) else {
        return Err(Error::failed(format!("the filter has no map {name}")));
    };
    T::try_from(map).cannot(|| format!("open the map {name}"))
}

impl Maps {
    pub(super) fn open(filter: &Filter) -> Result<Self> {
        Ok(Self {
            settings: open(filter, "settings")?,
            cgroups: open(filter, "cgroups")?,
            devices: open(filter, "devices")?,
            uids: open(filter, "uids")?,
            subuids: open(filter, "subuids")?,
        })
    }

    pub(super) fn take_from(object: &mut Ebpf) -> Result<Self> {
        Ok(Self {
            settings: take(object, "settings")?,
            cgroups: take(object, "cgroups")?,
            devices: take(object, "devices")?,
            uids: take(object, "uids")?,
            subuids: take(object, "subuids")?,
        })
    }

    pub fn read(&self) -> Result<Contents> {
        self.read_all().cannot(|| "read the filter's maps")
    }

    fn read_all(&self) -> Outcome<Contents> {
        Ok(Contents {
            first_regular_uid: self.settings.get(&0, 0)?.first_regular_uid,
            cgroups: self.cgroups.read()?,
            devices: self.devices.read()?,
            uids: self.uids.read()?,
            subuids: self.subuids.read()?,
        })
    }

    /// Leaves alone what is right already, so that it never flickers.
    pub fn write(&mut self, present: &Contents, rules: &Rules) -> Result<()> {
        self.write_in_stages(present, rules, || ())
    }

    /// As [`Maps::write`], and calls `between` after each stage.
    pub fn write_in_stages(
        &mut self,
        present: &Contents,
        rules: &Rules,
        mut between: impl FnMut(),
    ) -> Result<()> {
        rules.check_cgroup_count()?;
        let wanted = Contents::from(rules);
        for stage in STAGES {
            self.write_stage(stage, present, &wanted, rules)
                .cannot(|| "write the filter's maps")?;
            between();
        }
        Ok(())
    }

    fn write_stage(
        &mut self,
        stage: Stage,
        present: &Contents,
        wanted: &Contents,
        rules: &Rules,
    ) -> Outcome {
        let audit = u32::from(rules.audit);
        match stage {
            Stage::BeginAudit => self.change_settings(rules.cgroups.values(), |old| Settings {
                audit: old.audit | audit,
                ..old
            }),
            Stage::RemoveDevices => self.devices.remove_stale(&present.devices, &wanted.devices),
            Stage::AddCgroups => {
                self.cgroups
                    .put_changed(&present.cgroups, &wanted.cgroups, MAX_CGROUP_RULES)
            }
            Stage::RemoveSubuids => self.subuids.remove_stale(&present.subuids, &wanted.subuids),
            Stage::AddSubuids => {
                self.subuids
                    .put_changed(&present.subuids, &wanted.subuids, usize::MAX)
            }
            Stage::AddUids => self
                .uids
                .put_changed(&present.uids, &wanted.uids, MAX_UID_ENTRIES),
            Stage::SetDefaults => self.set_defaults(rules),
            Stage::RemoveUids => self.uids.remove_stale(&present.uids, &wanted.uids),
            Stage::RemoveCgroups => self.cgroups.remove_stale(&present.cgroups, &wanted.cgroups),
            Stage::AddDevices => {
                self.devices
                    .put_changed(&present.devices, &wanted.devices, usize::MAX)
            }
            Stage::EndAudit => self.change_settings([].iter(), |old| Settings { audit, ..old }),
        }
    }

    fn set_defaults(&mut self, rules: &Rules) -> Outcome {
        self.change_settings([].iter(), |old| Settings {
            first_regular_uid: rules.system_users.first_regular_uid,
            allows_greeters: rules.system_users.has_greeters.into(),
            caps_major: rules.caps_major.unwrap_or(0),
            ..old
        })
    }

    /// Writes only what decides where no rule applies: the mode, who is a system user, and what is
    /// gated.
    pub fn write_defaults(&mut self, present: &Contents, rules: &Rules) -> Result<()> {
        let wanted = Contents::from(rules);
        for stage in [Stage::SetDefaults, Stage::EndAudit, Stage::AddDevices] {
            self.write_stage(stage, present, &wanted, rules)
                .cannot(|| "write the filter's settings")?;
        }
        Ok(())
    }

    /// Gives one uid one right until `deadline`, outside the records. The next write takes it away.
    pub fn allow_until(&mut self, uid: u32, right: Right, deadline: Duration) -> Result<()> {
        self.uids
            .put(&uid_key(uid, right), &nanoseconds(deadline))
            .cannot(|| "write the filter's maps")
    }

    /// Also makes the filter read deep enough for `rules`. The depth never shrinks, because a hook
    /// without the lock may have added a rule that the holder has not seen.
    fn change_settings<'a>(
        &mut self,
        rules: impl Iterator<Item = &'a CgroupRule>,
        change: impl FnOnce(Settings) -> Settings,
    ) -> Outcome {
        let present = self.settings.get(&0, 0)?;
        let depth = rules
            .map(|rule| rule.pattern.depth() as u32)
            .fold(present.depth, u32::max);
        let wanted = Settings {
            depth,
            ..change(present)
        };
        if wanted == present {
            Ok(())
        } else {
            self.settings.set(0, wanted, 0)
        }
    }

    /// Writes these rules and touches no other.
    pub fn insert_job_rules(&mut self, rules: &[CgroupRule]) -> Result<()> {
        let describe = || "write the job's rule";
        self.change_settings(rules.iter(), |settings| settings)
            .cannot(describe)?;
        for rule in rules {
            self.cgroups
                .put(&path_prefix(&rule.pattern.key()), &rule.into())
                .cannot(describe)?;
        }
        Ok(())
    }

    pub fn remove_job_rules(&mut self, patterns: &[Pattern]) -> Result<()> {
        for pattern in patterns {
            let deleted = self.cgroups.delete(&path_prefix(&pattern.key()));
            if !is_gone(&deleted) {
                deleted.cannot(|| "remove the job's rule")?;
            }
        }
        Ok(())
    }
}
