//! A job's GPUs and its scope.

use super::{NAME, TITLE};
use crate::error::{Error, Kind, Result};
use crate::host::{self, systemd};
use crate::policy::allocation::pick;
use crate::policy::cgroup::Pattern;
use crate::policy::inventory::GpuUnit;
use crate::policy::records::{Account, Job, JobKey};
use crate::policy::visible::Numbering;
use crate::policy::world::World;

const SLICE: &str = "system.slice";

/// Escapes as systemd does, since an array job's id holds brackets.
fn scope(id: &str) -> String {
    let escape = |byte: u8| match byte {
        b'.' | b'-' | b'0'..=b'9' | b'a'..=b'z' | b'A'..=b'Z' => char::from(byte).to_string(),
        _ => format!("\\x{byte:02x}"),
    };
    format!(
        "gpu-gate-pbs-{}.scope",
        id.bytes().map(escape).collect::<String>()
    )
}

/// The record of a job that keeps `held` and gets up to `count` GPUs in all.
pub fn record(
    id: &str,
    user: Account,
    held: Vec<GpuUnit>,
    count: usize,
    world: &World,
) -> Result<Job> {
    let key = JobKey::new(NAME, id);
    Ok(Job {
        cgroups: vec![Pattern::parse(&format!("{SLICE}/{}", scope(id)))?],
        gpus: pick(&key, held, count, world)
            .into_iter()
            .map(|unit| world.inventory.id(unit))
            .collect(),
        ..Job::new(key, TITLE, user, host::since_boot())
    })
}

/// The record of a new job, which gets all of its GPUs or does not start.
pub fn allocate(id: &str, user: Account, count: usize, world: &World) -> Result<Job> {
    let mut job = record(id, user, Vec::new(), count, world)?;
    let units = world.inventory.resolve_all(&job.gpus);
    job.numbering = Numbering::supplied(&units, world.config.naming(), world.is_open_to_all());
    if job.gpus.len() < count {
        return Err(Error::new(
            Kind::GpuBusy,
            format!("{job} needs {count} GPUs, and {} are free", job.gpus.len()),
        )
        .fix("see `gpu-gate status`, and the node's resources_available.ngpus"));
    }
    Ok(job)
}

/// Moves a process into the job's scope. That exists only while it holds a process.
pub fn join(job: &Job, pid: u32) -> Result<()> {
    systemd::join_scope(&scope(&job.key.id), SLICE, &job.to_string(), pid)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_two_ids_share_a_scope() {
        assert_eq!(
            scope("5[1].gpu-01"),
            r"gpu-gate-pbs-5\x5b1\x5d.gpu-01.scope"
        );
        assert_eq!(scope(r"\x5b/"), r"gpu-gate-pbs-\x5cx5b\x2f.scope");
    }
}
