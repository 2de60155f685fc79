//! The keys and values of the maps, byte for byte as `ebpf/filter.c` has them.

#![allow(unsafe_code)]

use aya::Pod;
use aya::maps::lpm_trie::Key;

use crate::policy::cgroup::KEY_BYTES;
use crate::policy::rights::{RIGHT_WORDS, Right};
use crate::policy::rules::CgroupRule;

#[repr(C)]
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct Settings {
    pub audit: u32,
    pub first_regular_uid: u32,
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
    padding: u32,
    rights: [u64; RIGHT_WORDS],
}

// SAFETY: it is `repr(C)`, holds only integers and has no padding.
unsafe impl Pod for Settings {}
// SAFETY: likewise, as its padding is a field.
unsafe impl Pod for Rule {}

impl From<&CgroupRule> for Rule {
    fn from(rule: &CgroupRule) -> Self {
        let mut rights = [0; RIGHT_WORDS];
        for right in &rule.rights {
            if let Some(word) = rights.get_mut(right.0 as usize / 64) {
                *word |= 1 << (right.0 % 64);
            }
        }
        Self {
            bound_id: rule.bound_to.unwrap_or(0),
            bound_top: rule.pattern.depth() as u32 - 1,
            exempts: rule.exempt_uid.is_some().into(),
            exempt_uid: rule.exempt_uid.unwrap_or(0),
            padding: 0,
            rights,
        }
    }
}

/// A key of a trie, in a form that can be compared: its length in bits, and its bytes.
pub type Prefix<const N: usize> = (u32, [u8; N]);

pub fn path_prefix(key: &[u8]) -> Prefix<KEY_BYTES> {
    let mut bytes = [0; KEY_BYTES];
    bytes[..key.len()].copy_from_slice(key);
    (key.len() as u32 * 8, bytes)
}

pub fn uid_key(uid: u32, right: Right) -> Prefix<8> {
    let words = [uid, right.0].map(u32::to_ne_bytes);
    (64, std::array::from_fn(|at| words.as_flattened()[at]))
}

pub fn trie_key<const N: usize>(&(bits, bytes): &Prefix<N>) -> Key<[u8; N]> {
    Key::new(bits, bytes)
}
