//! Finding what would make `setup` fail, before it changes anything.

use std::path::Path;

use super::UNITS;
use crate::error::{Cannot, Error, Result};
use crate::filter::{Filter, support};
use crate::host::disk;
use crate::host::systemd;
use crate::store;
use crate::wiring::Change;

/// The first systemd that knows `CAP_BPF`. An older one silently leaves the daemon without it.
const OLDEST_SYSTEMD: u32 = 246;

pub fn check_host() -> Result<()> {
    support::check()?;
    let filter = Filter::of_host()?;
    if !filter.is_loaded() {
        support::try_loading()?;
    }
    if !filter.is_attached() {
        support::check_room_at_root()?;
    }
    let version = systemd::property("Version", None)
        .map_err(|error| error.fix("run setup on a host that systemd has booted"))?;
    check_systemd(&version)?;
    for unit in UNITS {
        if systemd::property("LoadState", Some(unit))? == "masked" {
            return Err(Error::failed(format!("{unit} is masked"))
                .fix(format!("run `systemctl unmask {unit}`")));
        }
    }
    let bus = zbus::block_on(systemd::bus().build());
    bus.map(drop)
        .cannot(|| "reach the system bus")
        .map_err(|error| error.fix("see `systemctl status dbus`"))
}

/// Takes `257.5-2`, `245.4-4ubuntu3` or `v255`.
fn check_systemd(version: &str) -> Result<()> {
    let number = version
        .split(|c: char| !c.is_ascii_digit())
        .find_map(|digits| digits.parse::<u32>().ok());
    match number {
        Some(number) if number < OLDEST_SYSTEMD => Err(Error::failed(format!(
            "systemd {number} cannot give the daemon the right to use BPF"
        ))
        .fix(format!(
            "use a distribution with systemd {OLDEST_SYSTEMD} or later"
        ))),
        _ => Ok(()),
    }
}

pub fn check_store() -> Result<()> {
    for directory in [store::STATE, store::RUNTIME] {
        disk::check_replaceable(&Path::new(directory).join("*"))?;
    }
    Ok(())
}

pub fn check_changes<'a>(changes: impl Iterator<Item = &'a Change>) -> Result<()> {
    for change in changes {
        if let Some(path) = change.path() {
            disk::check_replaceable(path)?;
        }
        if let Change::Action(action) = change {
            for path in &action.writes {
                disk::check_replaceable(path)?;
            }
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_systemd_that_knows_cap_bpf_is_taken() {
        assert_eq!(
            ["245.4-4ubuntu3", "239 (239-78.el8)", "246", "v257.5-2"]
                .map(|version| check_systemd(version).is_ok()),
            [false, false, true, true]
        );
    }
}
