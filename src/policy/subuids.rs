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

impl Subuids {
    /// root can take any uid anyway, so its lines do not count.
    fn is_roots(&self) -> bool {
        self.owner == "root" || self.owner == "0"
    }

    fn is_owned_by(&self, account: &Account) -> bool {
        self.owner == account.name || self.owner == account.uid.to_string()
    }
}

/// A stretch of uids, and the first two of the owners whose lines cover it.
struct Stretch<T> {
    range: RangeInclusive<u32>,
    owners: Vec<T>,
}

/// Cuts the lines at each other's ends, so that the same owners cover all of each stretch.
fn stretches<'a, T: Clone + Ord>(
    lines: &'a [Subuids],
    identify: impl Fn(&'a str) -> T,
) -> Vec<Stretch<T>> {
    // At each uid where a line starts or has ended, +1 or -1 for the line's owner.
    let mut edges: BTreeMap<u64, Vec<(T, i32)>> = BTreeMap::new();
    for line in lines.iter().filter(|line| !line.is_roots()) {
        let owner = identify(&line.owner);
        let start = u64::from(*line.range.start());
        let past_end = u64::from(*line.range.end()) + 1;
        edges.entry(start).or_default().push((owner.clone(), 1));
        edges.entry(past_end).or_default().push((owner, -1));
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
        uid_of.insert(user.uid.to_string(), user.uid);
        uid_of.insert(user.name.clone(), user.uid);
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
    lines.iter().find(|line| {
        line.range.contains(&account.uid) && !line.is_roots() && !line.is_owned_by(account)
    })
}

/// [`line_covering`] for many accounts, in one sweep over the uids. The result is in uid order.
pub fn lines_covering<'a, 'l>(
    accounts: impl IntoIterator<Item = &'a Account>,
    lines: &'l [Subuids],
) -> Vec<(&'a Account, &'l Subuids)> {
    // Each holds a uid and a line's position in the file.
    let mut starts = BTreeSet::new();
    let mut ends = BTreeSet::new();
    for (position, line) in lines.iter().enumerate() {
        if !line.is_roots() {
            starts.insert((*line.range.start(), position));
            ends.insert((*line.range.end(), position));
        }
    }
    let mut starts = starts.into_iter().peekable();
    let mut ends = ends.into_iter().peekable();
    let mut covering = BTreeSet::new();
    let mut found = Vec::new();
    for account in BTreeSet::from_iter(accounts) {
        while let Some((_, position)) = starts.next_if(|(start, _)| *start <= account.uid) {
            covering.insert(position);
        }
        while let Some((_, position)) = ends.next_if(|(end, _)| *end < account.uid) {
            covering.remove(&position);
        }
        let mut candidates = covering.iter().map(|&position| &lines[position]);
        if let Some(line) = candidates.find(|line| !line.is_owned_by(account)) {
            found.push((account, line));
        }
    }
    found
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

    /// Each way to name an owner, and that owner's uid if they have any rights.
    const OWNERS: [(&str, Option<u32>); 4] = [
        ("alice", Some(ALICE)),
        ("1000", Some(ALICE)),
        ("bob", Some(BOB)),
        ("carol", None),
    ];

    /// An index into [`OWNERS`], a first uid, and how many uids follow it.
    type Drawn = (usize, u32, u32);

    fn written(lines: &[Drawn]) -> Vec<Subuids> {
        let write = |&(who, first, more): &Drawn| line(OWNERS[who].0, first..=first + more);
        lines.iter().map(write).collect()
    }

    fn only_taker(uid: u32, lines: &[Drawn]) -> Option<u32> {
        let mut takers = BTreeSet::new();
        for &(who, first, more) in lines {
            if (first..=first + more).contains(&uid) {
                takers.insert(OWNERS[who].1);
            }
        }
        if takers.len() != 1 {
            return None;
        }
        takers.pop_first()?
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn a_uid_has_a_users_rights_only_if_nobody_else_can_take_it(
            lines in prop::collection::vec((0..4usize, 0..30u32, 0..10u32), 0..6),
            real in prop::collection::btree_set(0..40u32, 0..4),
        ) {
            let ranges = ranges_of(&[account(ALICE), account(BOB)], &written(&lines), &real);
            for uid in 0..40 {
                let expected = if real.contains(&uid) { None } else { only_taker(uid, &lines) };
                let found = ranges.iter().find(|(range, _)| range.contains(&uid));
                prop_assert_eq!(found.map(|(_, owner)| *owner), expected, "uid {}", uid);
            }
        }

        #[test]
        fn the_sweep_finds_the_lines_that_a_search_for_each_account_does(
            lines in prop::collection::vec((0..4usize, 985..1015u32, 0..10u32), 0..6),
        ) {
            let mut lines = written(&lines);
            lines.insert(0, line("root", 990..=1010));
            let accounts: Vec<Account> = (980..1030).map(account).collect();
            let searched: Vec<_> = accounts
                .iter()
                .filter_map(|account| Some((account, line_covering(account, &lines)?)))
                .collect();
            prop_assert_eq!(lines_covering(&accounts, &lines), searched);
        }
    }
}
