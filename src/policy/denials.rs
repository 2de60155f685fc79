//! Refused opens, counted by the hour. No flood can make the tally grow past its limits.

use std::collections::{BTreeMap, BTreeSet};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::cgroup::{unit_of, unit_path};
use super::inventory::{Device, Inventory};

const KEPT_SECONDS: i64 = 30 * 86_400;
const MAX_ROWS: usize = 4000;
/// Beyond this, a user's further programs share one row, whose program is [`OTHERS`].
const ROWS_PER_USER_AND_HOUR: usize = 24;
/// Keeps one user with many subordinate uids from pushing the older rows out at once.
const ROWS_PER_HOUR: usize = 200;
const OTHERS: &str = "(others)";

/// How each container engine starts the name of a container's cgroup, and what people call it.
const ENGINES: [(&str, &str); 7] = [
    ("docker-", "Docker"),
    ("libpod-", "Podman"),
    ("cri-containerd-", "containerd"),
    ("nerdctl-", "containerd"),
    ("crio-", "CRI-O"),
    ("lxc.payload.", "LXC"),
    ("machine-", "machined"),
];

/// One open that the filter refused, or in audit mode would have.
#[derive(Clone, Copy, Debug)]
pub struct RefusedOpen<'a> {
    pub uid: u32,
    pub cgroup: &'a str,
    /// The name of its Docker container.
    pub container: Option<&'a str>,
    pub program: &'a str,
    pub device: Device,
    pub audit: bool,
}

/// What the opens in one row have in common.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
struct Key {
    uid: u32,
    /// See [`place_of`].
    place: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    container: Option<String>,
    program: String,
    audit: bool,
}

/// The opens of one hour that have the same key.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
struct Row {
    #[serde(flatten)]
    key: Key,
    count: u64,
    /// The indexes that the GPUs had then. They shift when a GPU is lost, so they are read only
    /// from a row with no `gpu_names`, which an older release wrote.
    gpus: BTreeSet<usize>,
    /// The UUID or PCI address of each GPU.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    gpu_names: BTreeSet<String>,
    last: Timestamp,
}

impl Row {
    fn new(key: Key, now: Timestamp) -> Self {
        Self {
            key,
            count: 0,
            gpus: BTreeSet::new(),
            gpu_names: BTreeSet::new(),
            last: now,
        }
    }

    fn has_only_indexes(&self) -> bool {
        self.gpu_names.is_empty() && !self.gpus.is_empty()
    }

    fn count_open(&mut self, device: Device, inventory: &Inventory, now: Timestamp) {
        self.count += 1;
        self.last = now;
        if let Some(unit) = inventory.owner_of(device) {
            self.gpus.insert(unit.gpu.0);
            self.gpu_names.insert(inventory.gpu(unit).name());
        }
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Tally {
    /// Oldest first.
    rows: Vec<Row>,
}

/// The opens of one user and program in one place, over several hours.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Total {
    pub uid: u32,
    /// The path of a unit, a pattern like `docker-*` for containers, or empty for a login.
    pub place: String,
    pub container: Option<String>,
    pub program: String,
    pub refused: u64,
    pub audited: u64,
    /// The indexes that the GPUs have now.
    pub gpus: BTreeSet<usize>,
    /// The names of the GPUs that the driver no longer shows.
    pub missing_gpus: BTreeSet<String>,
    pub last: Timestamp,
}

impl Total {
    fn new(row: &Row) -> Self {
        Self {
            uid: row.key.uid,
            place: place_of(&row.key.place),
            container: row.key.container.clone(),
            program: row.key.program.clone(),
            refused: 0,
            audited: 0,
            gpus: BTreeSet::new(),
            missing_gpus: BTreeSet::new(),
            last: row.last,
        }
    }

    fn add(&mut self, row: &Row, inventory: &Inventory) {
        if row.key.audit {
            self.audited += row.count;
        } else {
            self.refused += row.count;
        }
        self.last = self.last.max(row.last);
        if row.has_only_indexes() {
            self.gpus.extend(&row.gpus);
        }
        for name in &row.gpu_names {
            match inventory.index_of(name) {
                Some(index) => self.gpus.insert(index.0),
                None => self.missing_gpus.insert(name.clone()),
            };
        }
    }
}

impl Tally {
    /// Counts an open. Returns whether it is worth a line in the journal, which the first of its
    /// row in each minute is.
    pub fn add(&mut self, open: RefusedOpen, inventory: &Inventory, now: Timestamp) -> bool {
        let this_hour = self.rows_in_hour_of(now);
        let key = key_for(open, this_hour);
        let is_full = this_hour.len() >= ROWS_PER_HOUR;

        // A name added to a row that has only indexes would hide those indexes.
        let row = this_hour
            .iter_mut()
            .find(|row| row.key == key && !row.has_only_indexes());
        if let Some(row) = row {
            let is_first_in_minute = minute_of(row.last) != minute_of(now);
            row.count_open(open.device, inventory, now);
            return is_first_in_minute;
        }
        if is_full {
            return false;
        }
        let mut row = Row::new(key, now);
        row.count_open(open.device, inventory, now);
        self.rows.push(row);
        self.drop_old_rows(now);
        true
    }

    fn rows_in_hour_of(&mut self, now: Timestamp) -> &mut [Row] {
        let mut start = self.rows.len();
        while start > 0 && hour_of(self.rows[start - 1].last) == hour_of(now) {
            start -= 1;
        }
        &mut self.rows[start..]
    }

    fn drop_old_rows(&mut self, now: Timestamp) {
        let expired = self
            .rows
            .iter()
            .take_while(|row| now.as_second() - row.last.as_second() > KEPT_SECONDS)
            .count();
        let excess = self.rows.len().saturating_sub(MAX_ROWS);
        self.rows.drain(..expired.max(excess));
    }

    /// Sums up the rows by user, place and program. The most frequent come first.
    pub fn totals(&self, since: Timestamp, inventory: &Inventory) -> Vec<Total> {
        let mut totals = BTreeMap::new();
        for row in self.rows.iter().filter(|row| row.last >= since) {
            // An older release stored a place for each container, so `place_of` is applied again.
            let group = (
                row.key.uid,
                place_of(&row.key.place),
                &row.key.program,
                &row.key.container,
            );
            let total = totals.entry(group).or_insert_with(|| Total::new(row));
            total.add(row, inventory);
        }
        let mut totals: Vec<Total> = totals.into_values().collect();
        totals.sort_by_key(|total| std::cmp::Reverse(total.refused + total.audited));
        totals
    }
}

/// The key that an open is counted under: its own, unless its user has too many rows already.
fn key_for(open: RefusedOpen, this_hour: &[Row]) -> Key {
    let key = Key {
        uid: open.uid,
        place: place_of(open.cgroup),
        container: open.container.map(str::to_owned),
        program: open.program.to_owned(),
        audit: open.audit,
    };
    let has_a_row = this_hour.iter().any(|row| row.key == key);
    let rows_of_user = this_hour
        .iter()
        .filter(|row| row.key.uid == key.uid && row.key.audit == key.audit)
        .count();
    if has_a_row || rows_of_user < ROWS_PER_USER_AND_HOUR {
        return key;
    }
    Key {
        place: String::new(),
        container: None,
        program: OTHERS.to_owned(),
        ..key
    }
}

fn hour_of(time: Timestamp) -> i64 {
    time.as_second().div_euclid(3600)
}

fn minute_of(time: Timestamp) -> i64 {
    time.as_second().div_euclid(60)
}

/// The path of a cgroup's unit, a pattern like `docker-*` for a container, or empty for a login.
fn place_of(cgroup: &str) -> String {
    if cgroup.starts_with("/user.slice/") {
        return String::new();
    }
    match engine_entry(cgroup) {
        Some((prefix, _)) => format!("{prefix}*"),
        None => unit_path(cgroup),
    }
}

/// The engine whose containers run in `place`, if any.
pub fn container_engine(place: &str) -> Option<&'static str> {
    engine_entry(place).map(|(_, engine)| engine)
}

fn engine_entry(cgroup: &str) -> Option<(&'static str, &'static str)> {
    let unit = unit_of(cgroup);
    // docker-registry.service is not a container.
    if unit.ends_with(".service") {
        return None;
    }
    ENGINES
        .into_iter()
        .find(|(prefix, _)| unit.starts_with(prefix))
}

#[cfg(test)]
pub mod tests {
    use super::*;
    use crate::policy::fixtures::{ALICE, inventory};
    use crate::policy::inventory::MODESET;

    pub fn at(second: i64) -> Timestamp {
        Timestamp::from_second(second).unwrap()
    }

    /// Counts an open of alice's, of the GPU with this index or else of a node that is no GPU's.
    pub fn add(
        tally: &mut Tally,
        cgroup: &str,
        program: &str,
        gpu: Option<usize>,
        second: i64,
    ) -> bool {
        let inventory = inventory();
        let device = gpu.map_or(MODESET, |index| inventory.gpus[index].device);
        let open = RefusedOpen {
            uid: ALICE,
            cgroup,
            container: None,
            program,
            device,
            audit: false,
        };
        tally.add(open, &inventory, at(second))
    }

    #[test]
    fn a_flood_of_names_makes_few_rows_and_few_log_lines() {
        let mut tally = Tally::default();
        let logged = (0..10_000)
            .filter(|n| add(&mut tally, "/user.slice/x", &n.to_string(), None, 0))
            .count();
        assert_eq!(logged, ROWS_PER_USER_AND_HOUR + 1);
        assert_eq!(tally.rows.len(), ROWS_PER_USER_AND_HOUR + 1);
        assert_eq!(tally.rows.iter().map(|row| row.count).sum::<u64>(), 10_000);
    }

    #[test]
    fn a_row_is_logged_once_a_minute_and_dropped_after_thirty_days() {
        let mut tally = Tally::default();
        let logged = [0, 59, 60].map(|second| add(&mut tally, "/user.slice/x", "a", None, second));
        assert_eq!(logged, [true, false, true]);
        add(&mut tally, "/user.slice/x", "a", None, KEPT_SECONDS + 61);
        assert_eq!(tally.rows.len(), 1);
    }

    #[test]
    fn the_containers_of_one_engine_share_a_row() {
        let mut tally = Tally::default();
        for id in 0..50 {
            for cgroup in [
                format!("/system.slice/docker-{id}.scope"),
                format!("/machine.slice/libpod-{id}.scope/container"),
                format!("/kubepods.slice/kubepods-pod{id}.slice/cri-containerd-{id}.scope"),
                "/system.slice/docker-registry.service".to_owned(),
            ] {
                add(&mut tally, &cgroup, "python", Some(0), 0);
            }
        }
        let places: Vec<&str> = tally.rows.iter().map(|row| &*row.key.place).collect();
        assert_eq!(
            places,
            [
                "docker-*",
                "libpod-*",
                "cri-containerd-*",
                "system.slice/docker-registry.service"
            ]
        );
    }

    #[test]
    fn a_total_follows_its_gpus_when_one_is_lost() {
        let mut tally = Tally::default();
        for gpu in [0, 2] {
            add(&mut tally, "/user.slice/x", "python", Some(gpu), 0);
        }
        let mut inventory = inventory();
        let lost = inventory.gpus.remove(0);
        let total = tally.totals(at(0), &inventory).remove(0);
        assert_eq!(total.gpus, [1].into());
        assert_eq!(total.missing_gpus, [lost.name()].into());
    }

    #[test]
    fn rows_of_an_older_release_keep_their_indexes_and_join_the_new_ones() {
        let rows = [("docker-*", 1), ("system.slice/docker-ab.scope", 3)].map(|(place, gpu)| {
            serde_json::json!({
                "uid": ALICE, "place": place, "program": "python", "audit": false,
                "count": 1, "gpus": [gpu], "last": at(0),
            })
        });
        let mut tally: Tally = serde_json::from_value(serde_json::json!({ "rows": rows })).unwrap();
        add(
            &mut tally,
            "/system.slice/docker-cd.scope",
            "python",
            Some(2),
            1,
        );
        let totals = tally.totals(at(0), &inventory());
        assert_eq!((totals.len(), totals[0].refused), (1, 3));
        assert_eq!(totals[0].gpus, [1, 2, 3].into());
    }
}
