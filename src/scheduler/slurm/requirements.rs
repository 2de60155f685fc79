//! Sites that cannot be served. Each refusal names the cause, and a fix that works on that version.

use super::NAME;
use super::conf::{Conf, Line};
use super::node;
use super::site::{Site, lines_for, only_node};
use super::slurmd;
use super::version::Version;
use crate::error::{Error, Result};
use crate::host::cgroups;
use crate::policy::config::Config;
use crate::text::list;

const LEAVE_JOBS_TO_SLURM: &str = "ConstrainDevices=yes in cgroup.conf, and enforced_by = \
     \"scheduler\" under [slurm] in /etc/gpu-gate/config.toml";

/// What can be said before Slurm is asked anything.
pub fn check_slurmd(site: &Site) -> Result<()> {
    let names = slurmd::node_names();
    if names.len() > 1 {
        let names = list(
            names
                .iter()
                .map(|name| name.as_deref().unwrap_or("one with no -N")),
        );
        return Err(Error::failed(format!(
            "several slurmds run on this host ({names}), and the gate can follow only one"
        ))
        .fix("make this host one node in slurm.conf"));
    }
    match &site.slurmd {
        Some(slurmd) if slurmd.process.uid != 0 => Err(Error::failed(
            "slurmd does not run as root, so its Prolog could not give a job its GPUs",
        )
        .fix("remove SlurmdUser from slurm.conf and User= from slurmd's unit, and restart slurmd")),
        _ => Ok(()),
    }
}

pub fn check_conf(
    site: &Site,
    conf: &Conf,
    node_name: &str,
    version: Version,
    config: &Config,
) -> Result<()> {
    let is_hybrid = cgroups::is_hybrid();
    check_version(version, is_hybrid)?;
    check_plugins(conf)?;
    if is_hybrid && !config.enforced_by_scheduler.contains(NAME) {
        let other_way = if version.knows_cgroup_v2() {
            "boot with systemd.unified_cgroup_hierarchy=1"
        } else {
            "upgrade to Slurm 22.05 or later, and then boot with systemd.unified_cgroup_hierarchy=1"
        };
        return Err(Error::failed(
            "on this hybrid cgroup host, Slurm's jobs are in v1 trees that the filter cannot see",
        )
        .fix(format!("set {LEAVE_JOBS_TO_SLURM};\nor {other_way}")));
    }
    if !is_hybrid && site.slurmd.is_some() && node::scope(node_name)?.is_none() {
        return Err(node::no_scope());
    }
    let described = site
        .slurmd
        .as_ref()
        .and_then(|slurmd| slurmd.options.dynamic_node.as_deref());
    check_consumable(conf, node_name, described.unwrap_or_default())
}

/// What can be said of an image, whose cgroup layout and node name come with the boot.
pub fn check_image(conf: &Conf, version: Version, config: &Config) -> Result<()> {
    let may_be_hybrid = config.enforced_by_scheduler.contains(NAME);
    check_version(version, may_be_hybrid)?;
    check_plugins(conf)?;
    check_consumable(conf, only_node(conf), "")
}

fn check_version(version: Version, is_hybrid: bool) -> Result<()> {
    if !version.tells_the_prolog_its_gpus() {
        return Err(Error::failed(format!(
            "Slurm {version} does not tell its Prolog which GPUs a job has"
        ))
        .fix("upgrade to Slurm 22.05 or later"));
    }
    if !version.knows_cgroup_v2() && !is_hybrid {
        return Err(Error::failed(format!(
            "Slurm {version} cannot use this host's cgroup v2 tree, so its jobs have no cgroup \
             to match"
        ))
        .fix(format!(
            "upgrade to Slurm 22.05 or later;\n\
             or boot with systemd.unified_cgroup_hierarchy=0, and only then set \
             ProctrackType=proctrack/cgroup and TaskPlugin=task/cgroup in slurm.conf, \
             {LEAVE_JOBS_TO_SLURM}"
        )));
    }
    Ok(())
}

fn check_plugins(conf: &Conf) -> Result<()> {
    // The tracker's default is cgroup; the other two have none.
    let tracked = conf.uses_cgroup("ProctrackType").unwrap_or(true);
    if !tracked
        && ["TaskPlugin", "JobAcctGatherType"]
            .iter()
            .all(|key| conf.uses_cgroup(key) != Some(true))
    {
        let place = conf
            .lines_with("ProctrackType")
            .last()
            .map(Line::place)
            .unwrap_or_default();
        return Err(Error::failed(
            "Slurm uses no cgroup plugin, so its jobs have no cgroup to match",
        )
        .fix(format!(
            "change {place} to ProctrackType=proctrack/cgroup, and restart Slurm when no job runs"
        )));
    }
    Ok(())
}

/// `described` is what a dynamic node's `--conf` says.
fn check_consumable(conf: &Conf, node_name: &str, described: &str) -> Result<()> {
    let is_not_consumed = |gres: &str| {
        gres.to_lowercase()
            .split([',', ' ', '='])
            .any(|item| item.starts_with("gpu:") && item.contains("no_consume"))
    };
    let mut lines = lines_for(conf, "Gres", node_name);
    let place = match lines.find(|line| line.get("Gres").is_some_and(is_not_consumed)) {
        Some(line) => line.place(),
        None if is_not_consumed(described) => "slurmd's --conf".to_owned(),
        None => return Ok(()),
    };
    Err(Error::failed(format!(
        "{place} has no_consume, so Slurm does not keep track of which GPUs a job has"
    ))
    .fix("remove no_consume; to let jobs share a GPU, use Slurm's shards"))
}

#[cfg(test)]
mod tests {
    use super::super::conf::tests::conf;
    use super::*;

    #[test]
    fn slurm_with_no_cgroup_plugin_is_refused_with_the_line_to_change() {
        let refusal = check_plugins(&conf("\nProctrackType=proctrack/linuxproc", "")).unwrap_err();
        assert!(
            refusal
                .to_string()
                .contains("slurm.conf:2 to ProctrackType=proctrack/cgroup"),
            "{refusal}"
        );
    }

    #[test]
    fn an_old_slurm_is_told_what_works_on_its_version() {
        let fix = |version, is_hybrid| {
            check_version(version, is_hybrid)
                .err()
                .and_then(|refusal| refusal.fix)
        };
        for too_old in [Version(19, 5, 5), Version(20, 11, 9), Version(21, 8, 4)] {
            assert_eq!(
                [fix(too_old, true).unwrap(), fix(too_old, false).unwrap()],
                ["upgrade to Slurm 22.05 or later"; 2]
            );
        }
        assert!(
            fix(Version(21, 8, 5), false)
                .unwrap()
                .contains("unified_cgroup_hierarchy=0, and only then")
        );
        assert_eq!(
            (fix(Version(21, 8, 5), true), fix(Version(22, 5, 0), false)),
            (None, None)
        );
    }

    #[test]
    fn no_consume_is_refused_only_for_this_nodes_gpus() {
        let conf = conf(
            "NodeName=a Gres=bandwidth:no_consume:4,gpu:2\n\
             NodeName=b[1-2] Gres=gpu:t4:NO_CONSUME:8",
            "",
        );
        assert_eq!(check_consumable(&conf, "a", ""), Ok(()));
        assert!(
            check_consumable(&conf, "b2", "")
                .unwrap_err()
                .message
                .contains("slurm.conf:2 has no_consume")
        );
        assert!(check_consumable(&conf, "c", "CPUs=2 Gres=gpu:no_consume:1").is_err());
    }
}
