//! The file that makes HTCondor's starters run our wrapper.
//!
//! It sets only names with the prefix `STARTER.`. Those win over the plain names in whichever file
//! a site sets them, and leave the site's values for us to read.

use std::path::Path;

use super::NAME;
use super::site::{Site, is_true};
use super::{HOOK, SITE_WRAPPER};
use crate::error::{Error, Result};
use crate::host::command::Program;
use crate::policy::config::Config;
use crate::wiring::{Block, Change};

const FILE: &str = "99-gpu-gate.conf";
const WRAPPER: &str = "USER_JOB_WRAPPER";
const HIDE: &str = "STARTER_HIDE_GPU_DEVICES";

pub fn changes(site: &Site, config: &Config, is_hybrid: bool) -> Result<Vec<Change>> {
    let is_enforced_by_scheduler = config.enforced_by_scheduler.contains(NAME);
    check_version(&site.tool("condor_version").run()?)?;
    check_cgroups(site, is_hybrid, is_enforced_by_scheduler)?;
    let directories = site.required("LOCAL_CONFIG_DIR")?;
    let path = Path::new(
        directories
            .rsplit([',', ' '])
            .find(|name| !name.is_empty())
            .unwrap_or_default(),
    )
    .join(FILE);

    let mut lines = vec![
        format!(
            "# This runs the plain {WRAPPER} next. After changing that, run `gpu-gate setup` again."
        ),
        format!("STARTER.{WRAPPER} = {}", HOOK.path()),
    ];
    if site.value(HIDE)?.is_some_and(|value| is_true(&value)) && hiding_takes_a_jobs_gpus(site)? {
        if is_enforced_by_scheduler {
            return Err(Error::failed(
                "HTCondor's own device filter would take each job's GPUs away",
            )
            .fix(
                "run condor_gpu_discovery with -properties and without -not-nested, or \
                 remove enforced_by",
            ));
        }
        lines.push(
            "# Turned off: with no nested GPU properties, HTCondor would hide a job's own \
             GPUs too."
                .to_owned(),
        );
        lines.push(format!("STARTER.{HIDE} = false"));
    }

    let plain = site.value(WRAPPER)?;
    let in_effect = site.starters_value(WRAPPER)?;
    let runs_ours = in_effect == Some(HOOK.path());
    if !runs_ours && in_effect != plain {
        return Err(Error::failed(format!(
            "HTCondor's configuration sets STARTER.{WRAPPER}, which the gate needs"
        ))
        .fix(format!(
            "set plain {WRAPPER} instead, and it runs after ours; `condor_config_val -v \
             STARTER.{WRAPPER}` says where"
        )));
    }
    let mut changes = Vec::new();
    if let Some(sites_wrapper) = plain
        && sites_wrapper != HOOK.path()
    {
        changes.push(Change::Link {
            path: SITE_WRAPPER.into(),
            target: sites_wrapper.into(),
        });
    }
    // An edit, not a file, since undo takes edits out before the starters reread their files.
    let edit = Change::Edit {
        path: path.clone(),
        block: Block {
            lines,
            ..Block::default()
        },
    };
    if !runs_ours && (edit.pending()?.is_none() || site.would_skip(FILE)?) {
        return Err(
            Error::failed(format!("HTCondor does not read {}", path.display()))
                .fix("see that LOCAL_CONFIG_DIR_EXCLUDE_REGEXP lets it through"),
        );
    }
    changes.push(edit);
    Ok(changes)
}

/// Takes `$CondorVersion: 23.9.6 2024-08-08 … $`.
fn check_version(printed: &str) -> Result<()> {
    let version = printed.split_whitespace().nth(1).unwrap_or_default();
    match version
        .split('.')
        .next()
        .and_then(|major| major.parse::<u32>().ok())
    {
        Some(23..) => Ok(()),
        Some(_) => Err(Error::failed(format!(
            "HTCondor {version} makes no cgroup in the v2 tree, so its jobs would get no GPU"
        ))
        .fix("upgrade to HTCondor 23.0 or later")),
        None => Err(Error::failed(format!(
            "cannot read HTCondor's version from {}",
            crate::text::quoted(printed)
        ))),
    }
}

fn check_cgroups(site: &Site, is_hybrid: bool, is_enforced_by_scheduler: bool) -> Result<()> {
    if site.starters_value("BASE_CGROUP")?.is_none() {
        return Err(Error::failed(
            "HTCondor's BASE_CGROUP is empty, so its jobs have no cgroup to match",
        )
        .fix("set BASE_CGROUP = htcondor, and restart HTCondor when no job runs"));
    }
    if is_hybrid && !is_enforced_by_scheduler {
        return Err(Error::failed(
            "on this hybrid cgroup host, HTCondor's jobs are in v1 trees that the filter cannot \
             see",
        )
        .fix(
            "set enforced_by = \"scheduler\" under [htcondor] in /etc/gpu-gate/config.toml;\n\
             or boot with systemd.unified_cgroup_hierarchy=1",
        ));
    }
    Ok(())
}

/// The starter spares the GPUs whose UUIDs it finds in nested ads, and finding none, hides them
/// all. This runs the site's discovery, since the startd need not be up.
fn hiding_takes_a_jobs_gpus(site: &Site) -> Result<bool> {
    if let Some(listed) = site.value("MACHINE_RESOURCE_GPUs")? {
        return Ok(listed != "0");
    }
    let Some(discovery) = site.value("MACHINE_RESOURCE_INVENTORY_GPUs")? else {
        return Ok(false);
    };
    let mut words = discovery
        .split_whitespace()
        .map(|word| word.trim_matches('"'));
    let printed = Program::new(words.next().unwrap_or_default())
        .args(words)
        .run();
    Ok(lacks_nested_uuids(&printed.map_err(|error| {
        error.fix("mend MACHINE_RESOURCE_INVENTORY_GPUs in HTCondor's configuration")
    })?))
}

fn lacks_nested_uuids(discovered: &str) -> bool {
    let mut has_gpus = false;
    for (key, value) in discovered.lines().filter_map(|line| line.split_once('=')) {
        let value = value.trim();
        if value.starts_with('[') && value.contains("DeviceUuid") {
            return false;
        }
        if key.trim() == "DetectedGPUs" && !["0", "\"\""].contains(&value) {
            has_gpus = true;
        }
    }
    has_gpus
}

pub fn leftovers(site: &Site) -> Option<Error> {
    let wrapper = site.starters_value(WRAPPER).ok()??;
    if wrapper != HOOK.path() {
        return None;
    }
    let message = format!("HTCondor still runs {wrapper}, and starts no job without it");
    let fix =
        format!("remove the line that `condor_config_val -v -subsystem STARTER {WRAPPER}` shows");
    Some(Error::failed(message).fix(fix))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_version_from_before_cgroup_v2_is_refused() {
        assert!(
            check_version("$CondorVersion: 10.0.9 2023-09-28 $")
                .unwrap_err()
                .message
                .contains("HTCondor 10.0.9")
        );
        assert!(
            check_version("$CondorVersion: 23.0.0 2023-09-29 $").is_ok()
                && check_version("").is_err()
        );
    }

    #[test]
    fn hiding_is_safe_only_with_nested_uuids_or_no_gpus() {
        let detected = "DetectedGPUs=\"GPU-a0\"\n";
        assert!(!lacks_nested_uuids(&format!(
            "{detected}GPU_a0=[ id=\"GPU-a0\"; DeviceUuid=\"a0\"; ]"
        )));
        assert!(lacks_nested_uuids(&format!(
            "{detected}GPU_a0DeviceUuid=\"a0\""
        )));
        assert!(lacks_nested_uuids(detected));
        assert!(!lacks_nested_uuids("DetectedGPUs=0\n"));
    }
}
