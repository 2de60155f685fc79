//! The keys and values of the maps, byte for byte as `ebpf/filter.c` has them.

#![allow(unsafe_code)]

use aya::Pod;
use aya::maps::lpm_trie::Key;

use crate::policy::cgroup::KEY_BYTES;
use crate::policy::rights::{RIGHT_WORDS, Right};
use crate::policy::rules::{CgroupRule, Effect};

#[repr(C)]
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct Settings {
    pub audit: u32,
    pub first_regular_uid: u32,
    pub allows_greeters: u32,
    pub caps_major: u32,
    pub depth: u32,
}

#[repr(C)]
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Rule {
    bound_id: u64,
    bound_top: u32,
    exempts: u32,
    exempt_uid: u32,
    effect: u32,
    rights: [u64; RIGHT_WORDS],
}

// SAFETY: it is `repr(C)`, holds only integers and has no padding.
unsafe impl Pod for Settings {}
// SAFETY: likewise.
unsafe impl Pod for Rule {}

/// `struct denial`
#[repr(C)]
pub struct DenialRecord {
    pub uid: u32,
    pub pid: u32,
    pub major: u32,
    pub minor: u32,
    pub audit: u32,
    pub program: [u8; 16],
    pub cgroup_bytes: u32,
    pub cgroup: [u8; KEY_BYTES],
}

impl DenialRecord {
    pub fn from_bytes(bytes: &[u8]) -> Option<Self> {
        if bytes.len() < size_of::<Self>() {
            return None;
        }
        // SAFETY: there are enough bytes, and it holds only integers, for which any bytes are
        // valid.
        Some(unsafe { bytes.as_ptr().cast::<Self>().read_unaligned() })
    }
}

impl From<&CgroupRule> for Rule {
    fn from(rule: &CgroupRule) -> Self {
        let mut rights = [0; RIGHT_WORDS];
        for right in &rule.rights {
            if let Some(word) = rights.get_mut(right.0 as usize / 64) {
                *word |= 1 << (right.0 % 64);
            }
        }
        let (effect, uid) = match rule.effect {
            Effect::Decides => (0, rule.exempt_uid),
            Effect::OnlyExempts => (1, rule.exempt_uid),
            Effect::AsOwner(owner) => (2, Some(owner)),
        };
        Self {
            bound_id: rule.bound_to.unwrap_or(0),
            bound_top: rule.pattern.depth() as u32 - 1,
            exempts: rule.exempt_uid.is_some().into(),
            exempt_uid: uid.unwrap_or(0),
            effect,
            rights,
        }
    }
}

/// A key of a trie, in a form that can be compared: its length in bits, and its bytes.
pub type Prefix<const N: usize> = (u32, [u8; N]);

/// The count of whole names and their hash, which go before the path.
const HEAD_BYTES: usize = 4;
pub const PATH_KEY_BYTES: usize = HEAD_BYTES + KEY_BYTES;
const GOLDEN_RATIO: u64 = 0x9e37_79b9_7f4a_7c15;

/// The `struct path_key` of a pattern's key.
pub fn path_prefix(key: &[u8]) -> Prefix<PATH_KEY_BYTES> {
    let whole = &key[..key
        .iter()
        .rposition(|&byte| byte == 0)
        .map_or(0, |last| last + 1)];
    let names = whole.iter().filter(|&&byte| byte == 0).count() as u16;
    let mut bytes = [0; PATH_KEY_BYTES];
    let (head, path) = bytes.split_at_mut(HEAD_BYTES);
    path[..whole.len()].copy_from_slice(whole);
    head.copy_from_slice([names, hash_of(path)].map(u16::to_ne_bytes).as_flattened());
    path[..key.len()].copy_from_slice(key);
    ((HEAD_BYTES + key.len()) as u32 * 8, bytes)
}

fn hash_of(path: &[u8]) -> u16 {
    let sum = path
        .as_chunks()
        .0
        .iter()
        .map(|&word| u64::from_ne_bytes(word))
        .fold(0, u64::wrapping_add);
    ((sum ^ sum >> 32).wrapping_mul(GOLDEN_RATIO) >> 48) as u16
}

pub fn uid_key(uid: u32, right: Right) -> Prefix<8> {
    let words = [uid, right.0].map(u32::to_ne_bytes);
    (64, std::array::from_fn(|at| words.as_flattened()[at]))
}

pub fn trie_key<const N: usize>(&(bits, bytes): &Prefix<N>) -> Key<[u8; N]> {
    Key::new(bits, bytes)
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use super::*;
    use crate::policy::cgroup::Pattern;

    #[test]
    fn sibling_jobs_part_within_the_head_of_their_keys() {
        for scope in
            (0..8).map(|shift| format!("system.slice/{}_slurmstepd.scope", "n".repeat(shift)))
        {
            let mut sharing = BTreeMap::new();
            for id in 100_000..110_000 {
                let (_, key) =
                    path_prefix(&Pattern::parse(&format!("{scope}/job_{id}")).unwrap().key());
                *sharing.entry(key[..HEAD_BYTES].to_vec()).or_insert(0) += 1;
            }
            assert!(
                sharing.len() > 8000 && sharing.values().all(|&jobs| jobs <= 8),
                "{scope}: {}",
                sharing.len()
            );
        }
    }
}
