//! Whose rights a subordinate uid has. Rootless containers run under these.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::RangeInclusive;

use super::records::Account;

/// A line of `/etc/subuid`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Subuids {
    /// A name or a uid.
    pub owner: String,
    pub range: RangeInclusive<u32>,
}

/// A stretch of uids, and everyone whose lines cover it.
struct Stretch<T> {
    range: RangeInclusive<u32>,
    owners: Vec<T>,
}

/// Cuts the lines at each other's ends. root can take any uid anyway, so its lines do not count.
fn stretches<'a, T: Clone + Ord>(
    lines: &'a [Subuids],
    identify: impl Fn(&'a str) -> T,
) -> Vec<Stretch<T>> {
    let mut edges: BTreeMap<u64, Vec<(T, i32)>> = BTreeMap::new();
    for line in lines
        .iter()
        .filter(|line| line.owner != "root" && line.owner != "0")
    {
        let owner = identify(&line.owner);
        edges
            .entry(u64::from(*line.range.start()))
            .or_default()
            .push((owner.clone(), 1));
        edges
            .entry(u64::from(*line.range.end()) + 1)
            .or_default()
            .push((owner, -1));
    }
    let mut stretches = Vec::new();
    let mut covering: BTreeMap<T, i32> = BTreeMap::new();
    let mut first = 0;
    for (edge, changes) in edges {
        if !covering.is_empty() {
            // Two owners are enough to show that a stretch is shared.
            let owners = covering.keys().take(2).cloned().collect();
            stretches.push(Stretch {
                range: first as u32..=(edge - 1) as u32,
                owners,
            });
        }
        for (owner, change) in changes {
            let count = covering.entry(owner.clone()).or_default();
            *count += change;
            if *count == 0 {
                covering.remove(&owner);
            }
        }
        first = edge;
    }
    stretches
}

/// The ranges that have the rights of one of `users`, each with that user's uid. Uids that two
/// people can take have nobody's rights, and the uid of a real account has only its own.
pub fn ranges_of<'a>(
    users: impl IntoIterator<Item = &'a Account>,
    lines: &[Subuids],
    real_uids: &BTreeSet<u32>,
) -> Vec<(RangeInclusive<u32>, u32)> {
    let mut uid_of = BTreeMap::new();
    for user in users {
        uid_of.extend([
            (user.uid.to_string(), user.uid),
            (user.name.clone(), user.uid),
        ]);
    }
    if uid_of.is_empty() {
        return Vec::new();
    }
    let mut ranges = Vec::new();
    for Stretch { range, owners } in stretches(lines, |owner| uid_of.get(owner).copied()) {
        let [Some(owner)] = owners[..] else { continue };
        let mut first = u64::from(*range.start());
        let holes = real_uids.range(range.clone()).map(|&uid| u64::from(uid));
        for hole in holes.chain([u64::from(*range.end()) + 1]) {
            if first < hole {
                ranges.push((first as u32..=(hole - 1) as u32, owner));
            }
            first = hole + 1;
        }
    }
    ranges
}

/// Pairs of different owners who share uids, each with the first stretch that they share.
/// `identify` gives one name for all the ways in which lines name an owner.
pub fn overlaps(
    lines: &[Subuids],
    identify: impl Fn(&str) -> String,
) -> BTreeMap<[String; 2], RangeInclusive<u32>> {
    let mut overlaps = BTreeMap::new();
    for Stretch { range, owners } in stretches(lines, identify) {
        if let Ok(pair) = <[String; 2]>::try_from(owners) {
            overlaps.entry(pair).or_insert(range);
        }
    }
    overlaps
}

/// The line that lets someone else take the uid of `account`.
pub fn line_covering<'a>(account: &Account, lines: &'a [Subuids]) -> Option<&'a Subuids> {
    let own = [account.name.as_str(), &account.uid.to_string(), "root", "0"].map(str::to_owned);
    lines
        .iter()
        .find(|line| line.range.contains(&account.uid) && !own.contains(&line.owner))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::policy::fixtures::{ALICE, BOB, account, seeded};

    fn line(owner: &str, range: RangeInclusive<u32>) -> Subuids {
        Subuids {
            owner: owner.to_owned(),
            range,
        }
    }

    #[test]
    fn an_overlap_is_named_unless_both_lines_are_one_persons_or_one_is_roots() {
        let lines = [
            line("alice", 10..=19),
            line("1000", 10..=19),
            line("root", 0..=99),
            line("bob", 15..=29),
        ];
        let found = overlaps(&lines, |owner| owner.replace("1000", "alice"));
        assert_eq!(
            found,
            [(["alice".to_owned(), "bob".to_owned()], 15..=19)].into()
        );
    }

    #[test]
    fn a_range_may_end_at_the_last_uid() {
        let lines = [line("alice", u32::MAX - 2..=u32::MAX)];
        let ranges = ranges_of([&account(ALICE)], &lines, &[u32::MAX - 1].into());
        assert_eq!(
            ranges,
            [
                (u32::MAX - 2..=u32::MAX - 2, ALICE),
                (u32::MAX..=u32::MAX, ALICE)
            ]
        );
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn a_uid_has_a_users_rights_only_if_nobody_else_can_take_it(
            lines in prop::collection::vec((0..4usize, 0..30u32, 0..10u32), 0..6),
            real in prop::collection::btree_set(0..40u32, 0..4),
        ) {
            let owners = [("alice", Some(ALICE)), ("1000", Some(ALICE)), ("bob", Some(BOB)), ("carol", None)];
            let written: Vec<_> = lines.iter().map(|&(who, first, more)| line(owners[who].0, first..=first + more)).collect();
            let ranges = ranges_of(&[account(ALICE), account(BOB)], &written, &real);
            for uid in 0..40 {
                let covering = lines.iter().filter(|(_, first, more)| (*first..=first + more).contains(&uid));
                let takers: BTreeSet<_> = covering.map(|(who, ..)| owners[*who].1).collect();
                let expected = if takers.len() == 1 && !real.contains(&uid) { *takers.first().unwrap() } else { None };
                let found = ranges.iter().find(|(range, _)| range.contains(&uid)).map(|(_, owner)| *owner);
                prop_assert_eq!(found, expected, "uid {}", uid);
            }
        }
    }
}
