//! The reconciler: writes the difference between the wanted rules and the kernel's maps.

use std::collections::BTreeMap;

use aya::Pod;
use aya::maps::{Array, HashMap, LpmTrie, Map, MapData, MapError};

use super::Filter;
use super::layout::{PATH_KEY_BYTES, Prefix, Rule, Settings, path_prefix, trie_key, uid_key};
use crate::error::{Cannot, Result};
use crate::policy::cgroup::Pattern;
use crate::policy::rules::{CgroupRule, MAX_CGROUP_RULES, MAX_UID_ENTRIES, Rules};

pub struct Maps {
    settings: Array<MapData, Settings>,
    cgroups: LpmTrie<MapData, [u8; PATH_KEY_BYTES], Rule>,
    devices: HashMap<MapData, [u32; 2], u32>,
    uids: LpmTrie<MapData, [u8; 8], u64>,
    subuids: LpmTrie<MapData, [u8; 4], u32>,
}

/// What the maps hold, or should.
pub struct Contents {
    cgroups: BTreeMap<Prefix<PATH_KEY_BYTES>, Rule>,
    devices: BTreeMap<[u32; 2], u32>,
    uids: BTreeMap<Prefix<8>, u64>,
    subuids: BTreeMap<Prefix<4>, u32>,
}

impl From<&Rules> for Contents {
    fn from(rules: &Rules) -> Self {
        let nanoseconds =
            |deadline: std::time::Duration| deadline.as_nanos().try_into().unwrap_or(u64::MAX);
        Self {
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

    /// Longer prefixes go in first and come out last, so that no shorter one decides in their place.
    /// Stale entries stay, unless there is no `room` for them beside the new ones.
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

    pub fn read(&self) -> Result<Contents> {
        let read = || {
            let (cgroups, devices) = (self.cgroups.read()?, self.devices.read()?);
            Outcome::Ok(Contents {
                cgroups,
                devices,
                uids: self.uids.read()?,
                subuids: self.subuids.read()?,
            })
        };
        read().cannot(|| "read the filter's maps")
    }

    /// Leaves alone what is right already, so that it never flickers.
    pub fn write(&mut self, present: &Contents, rules: &Rules) -> Result<()> {
        self.write_in_stages(present, rules, || ())
    }

    /// In this order each caller has its old verdict or its new one after every stage. New cgroup
    /// rules cover their callers before the entries beneath them change, and old ones until after.
    pub fn write_in_stages(
        &mut self,
        present: &Contents,
        rules: &Rules,
        mut between: impl FnMut(),
    ) -> Result<()> {
        rules.check_cgroup_count()?;
        let wanted = Contents::from(rules);
        let (audit, caps_major) = (u32::from(rules.audit), rules.caps_major.unwrap_or(0));
        let settings = |maps: &mut Self, change: &dyn Fn(Settings) -> Settings| {
            maps.change_settings(rules.cgroups.values(), change)
        };
        let stages: [&dyn Fn(&mut Self) -> Outcome; 11] = [
            &|maps| {
                settings(maps, &|old| Settings {
                    audit: old.audit | audit,
                    ..old
                })
            },
            &|maps| maps.devices.remove_stale(&present.devices, &wanted.devices),
            &|maps| {
                maps.cgroups
                    .put_changed(&present.cgroups, &wanted.cgroups, MAX_CGROUP_RULES)
            },
            &|maps| maps.subuids.remove_stale(&present.subuids, &wanted.subuids),
            &|maps| {
                maps.subuids
                    .put_changed(&present.subuids, &wanted.subuids, usize::MAX)
            },
            &|maps| {
                maps.uids
                    .put_changed(&present.uids, &wanted.uids, MAX_UID_ENTRIES)
            },
            &|maps| {
                settings(maps, &|old| Settings {
                    first_regular_uid: rules.first_regular_uid,
                    caps_major,
                    ..old
                })
            },
            &|maps| maps.uids.remove_stale(&present.uids, &wanted.uids),
            &|maps| maps.cgroups.remove_stale(&present.cgroups, &wanted.cgroups),
            &|maps| {
                maps.devices
                    .put_changed(&present.devices, &wanted.devices, usize::MAX)
            },
            &|maps| settings(maps, &|old| Settings { audit, ..old }),
        ];
        for stage in stages {
            stage(self).cannot(|| "write the filter's maps")?;
            between();
        }
        Ok(())
    }

    /// Writes only what decides where no rule applies: the mode, who is a system user, and what is gated.
    pub fn write_defaults(&mut self, present: &Contents, rules: &Rules) -> Result<()> {
        let (audit, caps_major) = (u32::from(rules.audit), rules.caps_major.unwrap_or(0));
        let settings = |old| Settings {
            audit,
            caps_major,
            first_regular_uid: rules.first_regular_uid,
            ..old
        };
        self.change_settings([].iter(), settings)
            .and_then(|()| {
                self.devices.put_changed(
                    &present.devices,
                    &Contents::from(rules).devices,
                    usize::MAX,
                )
            })
            .cannot(|| "write the filter's settings")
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
        let mut put = || {
            self.change_settings(rules.iter(), |settings| settings)?;
            rules.iter().try_for_each(|rule| {
                self.cgroups
                    .put(&path_prefix(&rule.pattern.key()), &rule.into())
            })
        };
        put().cannot(|| "write the job's rule")
    }

    pub fn remove_job_rules(&mut self, patterns: &[Pattern]) -> Result<()> {
        let deleted = patterns
            .iter()
            .map(|pattern| self.cgroups.delete(&path_prefix(&pattern.key())));
        deleted
            .filter(|deleted| !is_gone(deleted))
            .collect::<Outcome>()
            .cannot(|| "remove the job's rule")
    }
}
