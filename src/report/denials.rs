//! Refused opens, counted by the hour. No flood can make this grow past its limits.

use std::collections::{BTreeMap, BTreeSet};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::advice::access_rule;
use crate::filter::Denial;
use crate::policy::cgroup::{is_service, unit_of, unit_path};
use crate::policy::rules::{Rules, Source};
use crate::policy::verdict::{Opener, Reason};
use crate::policy::world::World;
use crate::store::Stored;

pub const STORED: Stored<Tally> = Stored::at("/var/lib/gpu-gate/denials.json");

const KEPT_SECONDS: i64 = 30 * 86_400;
const MAX_ROWS: usize = 4000;
/// Beyond this, a user's further programs count as one.
const ROWS_PER_USER_AND_HOUR: usize = 24;
/// Keeps one user with many subordinate uids from pushing the older rows out at once.
const ROWS_PER_HOUR: usize = 200;
const OTHERS: &str = "(others)";

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
struct Row {
    uid: u32,
    /// The path of its unit, or empty for a login.
    place: String,
    program: String,
    audit: bool,
    count: u64,
    gpus: BTreeSet<usize>,
    last: Timestamp,
}

/// Oldest first.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Tally {
    rows: Vec<Row>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Summary {
    pub user: String,
    pub uid: u32,
    /// A systemd unit, or `login`.
    pub unit: String,
    pub program: String,
    pub refused: u64,
    /// Opens that went through in audit mode.
    pub audited: u64,
    pub gpus: BTreeSet<usize>,
    pub last: Timestamp,
    /// For a service, the `[[access]]` rule that would let it in.
    pub rule: Option<String>,
}

impl Tally {
    /// Returns whether it is worth a line in the journal: the first of its row in this minute.
    pub fn add(&mut self, denial: &Denial, gpu: Option<usize>, now: Timestamp) -> bool {
        let is_login = denial.cgroup.starts_with("/user.slice/");
        let (mut place, mut program) = (
            if is_login {
                String::new()
            } else {
                unit_path(&denial.cgroup)
            },
            denial.program.as_str(),
        );
        let hour = |time: Timestamp| time.as_second().div_euclid(3600);
        let start = self
            .rows
            .iter()
            .rposition(|row| hour(row.last) != hour(now))
            .map_or(0, |at| at + 1);
        let own = || {
            self.rows
                .iter()
                .enumerate()
                .skip(start)
                .filter(|(_, row)| row.uid == denial.uid && row.audit == denial.audit)
        };
        let find = |place: &str, program: &str| {
            own()
                .find(|(_, row)| row.place == place && row.program == program)
                .map(|(at, _)| at)
        };
        if find(&place, program).is_none() && own().count() >= ROWS_PER_USER_AND_HOUR {
            (place, program) = (String::new(), OTHERS);
        }
        let Some(at) = find(&place, program) else {
            if self.rows.len() - start >= ROWS_PER_HOUR {
                return false;
            }
            let (uid, audit) = (denial.uid, denial.audit);
            self.rows.push(Row {
                uid,
                place,
                program: program.to_owned(),
                audit,
                count: 1,
                gpus: gpu.into_iter().collect(),
                last: now,
            });
            let expired = self
                .rows
                .iter()
                .take_while(|row| now.as_second() - row.last.as_second() > KEPT_SECONDS)
                .count();
            self.rows
                .drain(..expired.max(self.rows.len().saturating_sub(MAX_ROWS)));
            return true;
        };
        let row = &mut self.rows[at];
        row.count += 1;
        row.gpus.extend(gpu);
        std::mem::replace(&mut row.last, now).as_second() / 60 != now.as_second() / 60
    }

    /// Those of the last `period`. This asks NSS for names.
    pub fn summaries(&self, period: std::time::Duration, world: &World) -> Vec<Summary> {
        let since = world.now.utc.checked_sub(period).unwrap_or(Timestamp::MIN);
        self.summarize(since, world, |uid| crate::host::users::by_uid(uid).name)
    }

    /// By user, unit and program, the most frequent first.
    fn summarize(
        &self,
        since: Timestamp,
        world: &World,
        name_of: impl Fn(u32) -> String,
    ) -> Vec<Summary> {
        let rules = Rules::of(world);
        let has_its_rule = |uid, place: &String, gpus: &BTreeSet<usize>| {
            let opener = Opener {
                uid,
                cgroup: place.clone(),
                ..Opener::default()
            };
            let is_allowed = |unit| {
                let verdict =
                    rules.decide_unit(&opener, unit, &world.inventory, world.now.since_boot);
                verdict.allowed && matches!(verdict.reason, Reason::Rule(Source::Access(_)))
            };
            let allowed = world
                .inventory
                .whole_gpus()
                .filter(|&unit| is_allowed(unit))
                .map(|unit| unit.gpu.0)
                .collect();
            !gpus.is_empty() && gpus.is_subset(&allowed)
        };
        let mut groups: BTreeMap<_, Vec<&Row>> = BTreeMap::new();
        for row in self.rows.iter().filter(|row| row.last >= since) {
            groups
                .entry((row.uid, &row.place, &row.program))
                .or_default()
                .push(row);
        }
        let summary = |((uid, place, program), rows): ((u32, &String, &String), Vec<&Row>)| {
            let count = |audit| {
                rows.iter()
                    .filter(|row| row.audit == audit)
                    .map(|row| row.count)
                    .sum()
            };
            let gpus = rows.iter().flat_map(|row| &row.gpus).copied().collect();
            Summary {
                user: name_of(uid),
                uid,
                unit: if place.is_empty() {
                    "login"
                } else {
                    unit_of(place)
                }
                .to_owned(),
                program: program.clone(),
                refused: count(false),
                audited: count(true),
                last: super::whole_seconds(rows.iter().map(|row| row.last).max().unwrap_or(since)),
                rule: (is_service(place) && !has_its_rule(uid, place, &gpus))
                    .then(|| access_rule("", place, &gpus)),
                gpus,
            }
        };
        let mut summaries: Vec<Summary> = groups.into_iter().map(summary).collect();
        summaries.sort_by_key(|summary| std::cmp::Reverse(summary.refused + summary.audited));
        summaries
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::policy::fixtures::world;
    use crate::policy::inventory::MODESET;

    fn denial(cgroup: &str, program: &str) -> Denial {
        Denial {
            uid: 1000,
            pid: 1,
            device: MODESET,
            audit: false,
            program: program.to_owned(),
            cgroup: cgroup.to_owned(),
        }
    }

    fn at(second: i64) -> Timestamp {
        Timestamp::from_second(second).unwrap()
    }

    #[test]
    fn denials_add_up_and_only_a_service_gets_a_rule() {
        let mut tally = Tally::default();
        for (second, gpu) in [(0, 0), (1, 2), (7200, 2)] {
            tally.add(
                &denial("/system.slice/ollama.service/sub", "ollama"),
                Some(gpu),
                at(second),
            );
        }
        tally.add(
            &denial("/user.slice/user-1000.slice/session-4.scope", "python"),
            None,
            at(7201),
        );
        let all = tally.summarize(at(0), &world(""), |uid| uid.to_string());
        assert_eq!(
            (
                all[0].unit.as_str(),
                all[0].refused,
                all[1].unit.as_str(),
                &all[1].rule
            ),
            ("ollama.service", 3, "login", &None)
        );
        assert!(
            all[0]
                .rule
                .as_ref()
                .unwrap()
                .contains("[\"system.slice/ollama.service\"]\n    gpus = \"0,2\"")
        );
        assert_eq!(
            tally.summarize(at(3600), &world(""), |uid| uid.to_string())[0].refused,
            1
        );
    }

    #[test]
    fn a_flood_of_names_makes_few_rows_and_few_log_lines() {
        let mut tally = Tally::default();
        let logged = (0..10_000)
            .filter(|n| tally.add(&denial("/user.slice/x", &n.to_string()), None, at(0)))
            .count();
        assert_eq!(
            (logged, tally.rows.len()),
            (ROWS_PER_USER_AND_HOUR + 1, ROWS_PER_USER_AND_HOUR + 1)
        );
        assert_eq!(tally.rows.iter().map(|row| row.count).sum::<u64>(), 10_000);
    }
}
