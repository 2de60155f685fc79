//! The lines that make Slurm run our hooks beside a site's own.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use super::conf::{Conf, Line, matching};
use super::hooks::{ALL, KEYS};
use super::site::{Site, read_file, short_name};
use super::{NAME, gres};
use crate::error::{Error, Result};
use crate::host::{self, cgroups};
use crate::policy::config::Config;
use crate::policy::inventory::Inventory;
use crate::scheduler::Hook;
use crate::setup::{Block, Change, without_ours};

const CHAIN_DIRECTORY: &str = "/etc/gpu-gate/slurm";

/// From 24.05 a Prolog or Epilog line adds to those before it. Otherwise it replaces them.
fn adds_up(key: &str, version: (u32, u32)) -> bool {
    key != "TaskProlog" && version >= (24, 5)
}

/// The lines for `key` that Slurm acts on.
fn in_effect<'a>(conf: &'a Conf, key: &str, version: (u32, u32)) -> Vec<&'a Line> {
    let mut lines: Vec<&Line> = conf.lines_with(key).collect();
    lines.split_off(if adds_up(key, version) { 0 } else { lines.len().saturating_sub(1) })
}

/// Whether a line runs `hook`: itself, through a link, or from a script that names it.
fn runs(line: &Line, key: &str, hook: &Hook) -> bool {
    let is_or_names_it = |path: &PathBuf| {
        let is_it =
            path.ends_with(hook.name) || std::fs::read_link(path).is_ok_and(|target| target.ends_with(hook.name));
        is_it
            || read_file(path).is_ok_and(|text| {
                text.starts_with("#!")
                    && text.lines().any(|line| !line.trim_start().starts_with('#') && line.contains(&hook.path()))
            })
    };
    matching(Path::new(line.get(key).unwrap_or_default())).iter().any(is_or_names_it)
}

pub fn changes(site: &Site, config: &Config, inventory: &Inventory) -> Result<Vec<Change>> {
    let conf = Conf::read(&site.conf_path, &|path| Ok(without_ours(&read_file(path)?)))?;
    check_cgroups(&conf, config)?;
    if gres::ask(site)?.is_empty() && !inventory.gpus.is_empty() {
        return Err(Error::failed("Slurm hands out none of this host's GPUs, so no job would get one")
            .fix("list them in gres.conf with File= or AutoDetect, and in the node's Gres= in slurm.conf"));
    }
    let version = site.version()?;
    let mut missing = KEYS.into_iter().zip(&ALL).collect::<Vec<_>>();
    missing.retain(|(key, hook)| !in_effect(&conf, key, version).iter().any(|line| runs(line, key, hook)));
    if !site.is_alone(&conf) {
        // Lines that we added while this host was alone still count.
        let current = site.conf()?;
        let mut needed = missing.clone();
        needed.retain(|(key, hook)| !in_effect(&current, key, version).iter().any(|line| runs(line, key, hook)));
        if !needed.is_empty() {
            return Err(ask_admin(site, &current, &needed, version));
        }
    }
    let names = |value: &str| {
        value
            .replace("%h", short_name(&host::name()))
            .replace("%n", &if value.contains("%n") { site.node_name() } else { String::new() })
    };
    edits(&site.conf_path, &conf, &missing, version, &names)
}

fn check_cgroups(conf: &Conf, config: &Config) -> Result<()> {
    // The tracker's default is cgroup; the other two have none.
    let tracked = conf.uses_cgroup("ProctrackType").unwrap_or(true);
    if !tracked && ["TaskPlugin", "JobAcctGatherType"].iter().all(|key| conf.uses_cgroup(key) != Some(true)) {
        let place = conf.lines_with("ProctrackType").last().map(Line::place).unwrap_or_default();
        return Err(Error::failed("Slurm uses no cgroup plugin, so its jobs have no cgroup to match")
            .fix(format!("change {place} to ProctrackType=proctrack/cgroup, and restart Slurm when no job runs")));
    }
    if cgroups::is_hybrid() && !config.left_to_scheduler.contains(NAME) {
        return Err(Error::failed("on this hybrid cgroup host, Slurm's jobs are in v1 trees that the filter cannot see").fix(
            "set ConstrainDevices=yes in cgroup.conf, and enforced_by = \"scheduler\" under [slurm] in /etc/gpu-gate/config.toml;\n\
             or boot with systemd.unified_cgroup_hierarchy=1",
        ));
    }
    Ok(())
}

fn ask_admin(site: &Site, conf: &Conf, missing: &[(&str, &Hook)], version: (u32, u32)) -> Error {
    let step = |(key, hook): &(&str, &Hook)| match conf.get(key).filter(|_| !adds_up(key, version)) {
        Some(own) => format!("    (call {} from {own}, and pass on its output and its failure)", hook.path()),
        None => format!("    {key}={}", hook.path()),
    };
    let source = if site.is_configless() { "comes from the controller" } else { "is shared with other hosts" };
    Error::failed(format!(
        "Slurm does not run our hooks yet, and its configuration {source}, so setup will not edit it"
    ))
    .fix(format!(
        "install the gpu-gate package on every compute node first, since a missing Prolog drains a node;\n\
         then add to slurm.conf everywhere:\n{}\nthen run `scontrol reconfigure`, and `gpu-gate setup` again",
        missing.iter().map(step).collect::<Vec<_>>().join("\n")
    ))
}

fn edits(
    main: &Path,
    conf: &Conf,
    missing: &[(&str, &Hook)],
    version: (u32, u32),
    names: &dyn Fn(&str) -> String,
) -> Result<Vec<Change>> {
    let mut scripts = Vec::new();
    let mut blocks: BTreeMap<PathBuf, Block> = BTreeMap::new();
    for (key, hook) in missing {
        let mut program = hook.path();
        if let Some(own) = conf.get(key).filter(|_| !adds_up(key, version)) {
            for line in conf.lines_with(key) {
                if line.pairs.len() > 1 {
                    return Err(Error::failed(format!("{} sets more than {key}", line.place()))
                        .fix(format!("put {key} on a line of its own")));
                }
                blocks.entry(line.file.clone()).or_default().disabled.extend(line.span.clone());
            }
            program = format!("{CHAIN_DIRECTORY}/{}", key.to_lowercase());
            scripts.push(Change::file(&program, chain(key, hook, &names(own)), 0o755));
        }
        blocks.entry(main.to_owned()).or_default().lines.push(format!("{key}={program}"));
    }
    scripts.extend(blocks.into_iter().map(|(path, block)| Change::Edit { path, block }));
    Ok(scripts)
}

/// A script that runs our hook and then the site's, and fails if either does.
fn chain(key: &str, hook: &Hook, own: &str) -> String {
    let own_quoted = format!("'{}'", own.replace('\'', r"'\''"));
    let run_own = if own.contains(['*', '?', '[']) && key != "TaskProlog" {
        // Slurm runs a pattern's files in reverse order, stops at a failure, and fails on no match.
        format!(
            "IFS=\npattern={own_quoted}\nset --\nfor script in $pattern; do set -- \"$script\" \"$@\"; done\nfor script; do \"$script\" || exit; done"
        )
    } else {
        format!("exec {own_quoted}")
    };
    format!(
        "#!/bin/sh\n# Written by gpu-gate setup, because Slurm takes only one {key} line.\n{} || exit\n{run_own}\n",
        hook.path()
    )
}

pub fn leftovers(site: &Site) -> Option<Error> {
    let conf = site.conf().ok()?;
    let line =
        KEYS.into_iter().zip(&ALL).find_map(|(key, hook)| conf.lines_with(key).find(|line| runs(line, key, hook)))?;
    Some(
        Error::failed(format!(
            "{} still runs a gpu-gate hook, and Slurm drains a node whose hook is missing",
            line.place()
        ))
        .fix("take our hooks out of slurm.conf on every host, and run `scontrol reconfigure`"),
    )
}

#[cfg(test)]
mod tests {
    use super::super::conf::tests::conf;
    use super::*;

    /// Each changed file with the lines that it gets, or for a script its last line.
    fn wired(main: &str, site: &str, version: (u32, u32)) -> Vec<String> {
        let all: Vec<_> = KEYS.into_iter().zip(&ALL).collect();
        let changes =
            edits(Path::new("/etc/slurm/slurm.conf"), &conf(main, site), &all, version, &str::to_owned).unwrap();
        let show = |change| match change {
            Change::Edit { path, block } => {
                format!("{} {:?} {}", path.display(), block.disabled, block.lines.join(" "))
            }
            Change::File { content, .. } => String::from_utf8(content).unwrap().lines().last().unwrap().to_owned(),
            _ => panic!("Slurm's wiring is only files"),
        };
        changes.into_iter().map(show).map(|line| line.replace("/usr/libexec/gpu-gate/slurm-", "")).collect()
    }

    #[test]
    fn a_sites_prolog_gets_a_second_line_where_slurm_runs_both() {
        assert_eq!(
            wired("Prolog=/opt/p", "", (24, 11)),
            ["/etc/slurm/slurm.conf {} Prolog=prolog Epilog=epilog TaskProlog=task-prolog"]
        );
    }

    #[test]
    fn a_script_runs_both_where_slurm_takes_one_line() {
        assert_eq!(
            wired("#Prolog=/old\ninclude site.conf", "\nProlog=/opt/it's", (22, 5)),
            [
                r"exec '/opt/it'\''s'",
                "/etc/slurm/site.conf {1} ",
                "/etc/slurm/slurm.conf {} Prolog=/etc/gpu-gate/slurm/prolog Epilog=epilog TaskProlog=task-prolog"
            ]
        );
    }

    #[test]
    fn slurm_with_no_cgroup_plugin_is_refused_with_the_line_to_change() {
        let refusal = check_cgroups(&conf("\nProctrackType=proctrack/linuxproc", ""), &Config::default()).unwrap_err();
        assert!(refusal.to_string().contains("slurm.conf:2 to ProctrackType=proctrack/cgroup"), "{refusal}");
    }
}
