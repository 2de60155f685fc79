//! Asking systemd which account each service runs as. `policy::services` says why.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use crate::host::{command::Program, users};
use crate::policy::cgroup::{is_service, unit_of};
use crate::policy::services::{Services, UnitUser};

const TIMEOUT: Duration = Duration::from_secs(10);

/// Asks about the services that these cgroups are in: all in one call, and each only once.
/// A unit that systemd does not describe is left out, so no rule is suggested for it.
pub fn ask<'a>(cgroups: impl IntoIterator<Item = &'a str>) -> Services {
    let units: BTreeSet<&str> = cgroups
        .into_iter()
        .filter(|cgroup| is_service(cgroup))
        .map(unit_of)
        .collect();
    if units.is_empty() {
        return Services::default();
    }
    let shown = Program::new("systemctl")
        .args(["show", "--property=Id,User,DynamicUser", "--"])
        .args(units.iter().map(|unit| systemd_name(unit)))
        .timeout(TIMEOUT)
        .finish();
    match shown {
        Ok(shown) => parse(&shown.stdout, &units, uid_of),
        Err(_) => Services::default(),
    }
}

/// systemd puts `_` before a cgroup's name where it could clash with a file, as in `_cpu.service`.
fn systemd_name(unit: &str) -> &str {
    unit.strip_prefix('_').unwrap_or(unit)
}

fn uid_of(user: &str) -> Option<u32> {
    if let Ok(uid) = user.parse() {
        return Some(uid);
    }
    Some(users::find(user).ok()??.uid)
}

/// Reads the output of `systemctl show`, which has a paragraph for each unit.
fn parse(shown: &str, units: &BTreeSet<&str>, uid_of: impl Fn(&str) -> Option<u32>) -> Services {
    let mut by_id = BTreeMap::new();
    let mut uids = BTreeMap::new();
    for paragraph in shown.split("\n\n") {
        let mut id = "";
        let mut user = UnitUser::default();
        for line in paragraph.lines() {
            match line.split_once('=') {
                Some(("Id", name)) => id = name,
                Some(("User", name)) if !name.is_empty() => {
                    user.uid = *uids.entry(name).or_insert_with(|| uid_of(name));
                }
                Some(("DynamicUser", value)) => user.is_dynamic = value == "yes",
                _ => {}
            }
        }
        by_id.insert(id, user);
    }
    let mut services = Services::default();
    for &unit in units {
        if let Some(&user) = by_id.get(systemd_name(unit)) {
            services.0.insert(unit.to_owned(), user);
        }
    }
    services
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_unit_has_the_account_of_its_own_paragraph() {
        let shown = "User=alice\nDynamicUser=no\nId=cpu.service\n\n\
                     Id=dropbear.service\nUser=\nDynamicUser=no\n\n\
                     Id=embedder.service\nUser=embedder\nDynamicUser=yes\n";
        let units = [
            "_cpu.service",
            "dropbear.service",
            "embedder.service",
            "gone.service",
        ];
        let services = parse(shown, &units.into(), |name| {
            (name == "alice").then_some(1000)
        });
        let found: Vec<_> = services
            .0
            .iter()
            .map(|(unit, user)| (unit.as_str(), user.uid, user.is_dynamic))
            .collect();
        assert_eq!(
            found,
            [
                ("_cpu.service", Some(1000), false),
                ("dropbear.service", None, false),
                ("embedder.service", None, true),
            ]
        );
    }
}
