//! Whether the kernel really refuses a GPU to someone with no right, and opens one for someone
//! with.

use std::time::Duration;

use super::Finding;
use super::probe::Probe;
use crate::error::{Error, Result};
use crate::filter::Filter;
use crate::gate::Gate;
use crate::host;
use crate::host::command::Program;
use crate::host::process::Process;
use crate::policy::allocation::allocatable;
use crate::policy::rights::Right;
use crate::policy::rules::Rules;
use crate::policy::system_users::NOBODY;
use crate::policy::world::World;
use crate::report::status::State;
use crate::setup::assets::BINARY;
use crate::text::count;

/// No account has this uid, so a right for it gives nobody anything.
const UNUSED_UID: u32 = u32::MAX - 2;
/// Without persistence mode, starting eight GPUs can take half a minute.
const PROBE_TIMEOUT: Duration = Duration::from_secs(120);
const LOCK_TIMEOUT: Duration = Duration::from_secs(30);

fn probe_as(uid: u32) -> Result<Probe> {
    let printed = Program::new(BINARY)
        .args(["probe"])
        .user(uid, NOBODY)
        .timeout(PROBE_TIMEOUT)
        .run();
    Probe::parse(&printed.map_err(|error| error.fix("install gpu-gate again"))?)
}

pub fn check(gate: &Gate, world: &World, state: State) -> Vec<Finding> {
    let probe = match probe_as(NOBODY) {
        Ok(probe) => probe,
        Err(error) => return vec![Finding::failed("open", error)],
    };
    let wrongly = probe
        .opened
        .iter()
        .filter(|gpu| !probe.allowed.contains(gpu))
        .count();
    if wrongly > 0 {
        let message = format!("an unprivileged user opened {}", count(wrongly, "GPU"));
        let fault = Error::failed(message).fix("see the filter's line above");
        return vec![if state == State::Audit {
            Finding::warning("open", fault)
        } else {
            Finding::failed("open", fault)
        }];
    }
    if probe.refused.is_empty() {
        let fix = "load the driver, and run `nvidia-smi` once so that its nodes exist";
        return vec![Finding::warning(
            "open",
            Error::failed("no GPU could be tried").fix(fix),
        )];
    }
    let refused = format!(
        "an unprivileged user was refused {}",
        count(probe.refused.len(), "GPU")
    );
    let mut findings = vec![Finding::ok("open", refused)];
    // In a job, or under a cgroup rule, a user's own rights do not count.
    let own_cgroup = Process::read(std::process::id())
        .map(|own| own.cgroup)
        .unwrap_or_default();
    if state == State::Enforcing && Rules::of(world).cgroup_rule(&own_cgroup).is_none() {
        findings.push(Finding::of("open", allowed_open(gate, world)));
    }
    findings
}

/// The right is written straight to the maps. It ends by itself, and leaves no record.
fn allowed_open(gate: &Gate, world: &World) -> Result<String> {
    let mut maps = Filter::of_host()?.maps()?;
    let inventory = &world.inventory;
    let rights: Vec<Right> = allocatable(world)
        .flat_map(|unit| Right::of(unit, inventory))
        .collect();
    // Any transaction takes the right away, so a refusal counts only if it is seen three times.
    let mut refused = 0;
    for _ in 0..3 {
        let lock = gate.store.lock(LOCK_TIMEOUT)?;
        for &right in &rights {
            maps.allow_until(UNUSED_UID, right, host::since_boot() + PROBE_TIMEOUT)?;
        }
        drop(lock);
        refused = probe_as(UNUSED_UID)?.refused.len();
        if refused == 0 {
            return Ok("a user with a right was let through".to_owned());
        }
    }
    let message = format!("a user with a right was refused {}", count(refused, "GPU"));
    Err(Error::failed(message).fix(
        "another device filter refuses it: run `systemctl restart gpu-gate`, and see \
         `bpftool cgroup tree`",
    ))
}
