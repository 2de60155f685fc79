//! Having our units start at boot.

use std::path::Path;

use crate::host::systemd;
use crate::wiring::{Action, Change, Undo};

pub const UNITS: [&str; 2] = ["gpu-gate-early.service", "gpu-gate.service"];

fn systemctl_on_units(verb: &str) -> Undo {
    let words = ["systemctl", verb, "--no-reload", UNITS[0], UNITS[1]];
    Undo::Run(words.map(str::to_owned).to_vec())
}

pub fn enabling() -> Change {
    Change::Action(Action {
        shown: format!("run systemctl enable {}", UNITS.join(" ")),
        is_done: UNITS.into_iter().all(systemd::is_enabled),
        writes: vec![Path::new("/etc/systemd/system/multi-user.target.wants").join(UNITS[1])],
        run: Box::new(|| systemctl_on_units("enable").run()),
        undo: vec![systemctl_on_units("disable")],
    })
}
