//! Which of our hooks this site needs, and what its admin should know.

use std::path::Path;

use super::conf::{Conf, Line};
use super::edits::{CHAIN_DIRECTORY, HookLines};
use super::gres::{self, Listing};
use super::hooks::{EPILOG, PROLOG, TASK_PROLOG, key_of};
use super::node::Node;
use super::scripts::Scripts;
use super::site::{Site, only_node, read_file};
use super::version::Version;
use super::{PROLOG_AT_ALLOCATION, containers, reload, requirements};
use crate::error::{Error, Result};
use crate::policy::config::Config;
use crate::policy::inventory::Inventory;
use crate::policy::visible::Naming;
use crate::scheduler::{Hook, Wiring};
use crate::wiring::without_ours;

/// Why this node needs the TaskProlog, if it does.
#[derive(Clone, Copy, PartialEq, Eq)]
enum TaskProlog {
    NotNeeded,
    ToRenumber,
    ForUuids,
}

pub fn plan(site: &Site, config: &Config, inventory: &Inventory) -> Result<Wiring> {
    requirements::check_slurmd(site)?;
    let (node_name, version) = site.name_and_version()?;
    let current = site.conf()?;
    requirements::check_conf(site, &current, &node_name, version, config)?;
    let listing = Listing::ask(site, &node_name)?;
    let positions = listing.positions()?;
    if positions.is_empty() && !inventory.gpus.is_empty() {
        return Err(Error::failed(
            "Slurm hands out none of this host's GPUs, so no job would get one",
        )
        .fix(
            "list them in gres.conf with File= or AutoDetect, and in the node's Gres= in \
             slurm.conf",
        ));
    }
    let mut units = Vec::new();
    for position in &positions {
        units.extend(position.units(inventory)?);
    }

    let has_detected_slices =
        gres::is_autodetected(site, &node_name)? && units.iter().all(|unit| unit.slice.is_some());
    let is_always_zero = positions.len() == 1 && config.naming() != Naming::Uuids;
    let task_prolog = if !listing.sets_numbers || has_detected_slices || is_always_zero {
        TaskProlog::NotNeeded
    } else {
        task_prolog_for_several_gpus(site, &current, config)?
    };
    let mut wiring = wire(site, &current, &node_name, version, task_prolog, config)?;
    if site.slurmd.is_none() {
        let path = site.conf_path.display();
        wiring.advice.push(format!(
            "slurmd is not running, so {path} is taken for its file. \
             Run `gpu-gate check` once it runs."
        ));
    }
    if node_as_read(site).is_some_and(|node| node.differs_from(&listing, &positions)) {
        let unread = "Slurm's files list other GPUs than slurmd has read, and jobs get those that \
                      it has read";
        wiring
            .warnings
            .push(Error::failed(unread).fix("restart slurmd"));
    }
    Ok(wiring)
}

/// An image does not show which GPUs its nodes have, so this plans for several.
pub fn plan_for_image(site: &Site, config: &Config) -> Result<Wiring> {
    let version = site.installed_version()?;
    let current = site.conf()?;
    requirements::check_image(&current, version, config)?;
    let task_prolog = task_prolog_for_several_gpus(site, &current, config)?;
    let node_name = only_node(&current);
    wire(site, &current, node_name, version, task_prolog, config)
}

fn task_prolog_for_several_gpus(site: &Site, conf: &Conf, config: &Config) -> Result<TaskProlog> {
    Ok(if config.naming() == Naming::Uuids {
        TaskProlog::ForUuids
    } else if site.constrains_devices(conf)? {
        TaskProlog::NotNeeded
    } else {
        TaskProlog::ToRenumber
    })
}

fn wire(
    site: &Site,
    current: &Conf,
    node_name: &str,
    version: Version,
    task_prolog: TaskProlog,
    config: &Config,
) -> Result<Wiring> {
    // slurm.conf as it would be without our lines.
    let own = Conf::read(&site.conf_path, &|path| Ok(without_ours(&read_file(path)?)))?;
    let hidden_by = containers::hiding_setting(site, current, node_name)?;
    if task_prolog != TaskProlog::NotNeeded
        && let Some(hidden_by) = &hidden_by
    {
        return Err(task_prolog_would_fail(
            site,
            current,
            hidden_by,
            task_prolog,
        ));
    }

    let scripts = Scripts {
        conf_directory: site.conf_path.parent().unwrap_or(Path::new("/")),
        node_name,
    };
    let lines = |conf| HookLines {
        conf,
        version,
        scripts: &scripts,
    };
    let current = lines(current);
    let own = lines(&own);
    // Where setup adds a hook, it has slurmd read its files anyway.
    let is_wired = config.slurm.wired_by_site || current.that_runs(&PROLOG).is_some();
    if is_wired
        && current.that_runs(&TASK_PROLOG).is_none()
        && has_unread_filter(site, current.conf)?
    {
        return Err(Error::failed(
            "cgroup.conf sets ConstrainDevices=yes, but has changed since slurmd read it",
        )
        .fix("restart slurmd"));
    }
    let mut wiring = if config.slurm.wired_by_site {
        site_wiring(site, &own, task_prolog, hidden_by.as_deref())?
    } else {
        hook_changes(site, &current, &own, task_prolog, hidden_by.as_deref())?
    };
    if task_prolog == TaskProlog::ToRenumber {
        wiring.advice.push(format!(
            "Consider {}. Slurm then needs no TaskProlog of ours, and the numbers in \
             CUDA_VISIBLE_DEVICES stay right when the gate is set up, paused or resumed.",
            how_to_constrain(site, current.conf)
        ));
    }
    add_notes_on_helpers(&mut wiring, &own, config);
    Ok(wiring)
}

/// What the running slurmd has read, if the gate has asked it before.
fn node_as_read(site: &Site) -> Option<Node> {
    Node::last_known()?;
    Node::current(Some(&site.conf_path)).ok()
}

/// Whether Slurm's own filter is on in the files, and perhaps not yet in the slurmd that runs.
fn has_unread_filter(site: &Site, conf: &Conf) -> Result<bool> {
    if site.slurmd.is_none() || !site.constrains_devices(conf)? {
        return Ok(false);
    }
    match Node::cached() {
        Some(node) => Ok(!node.constrains_devices),
        None => Ok(site.is_newer_than_slurmd("cgroup.conf", &site.status()?)),
    }
}

fn needed_hooks(need: TaskProlog) -> Vec<&'static Hook> {
    match need {
        TaskProlog::NotNeeded => vec![&PROLOG, &EPILOG],
        TaskProlog::ToRenumber | TaskProlog::ForUuids => vec![&PROLOG, &EPILOG, &TASK_PROLOG],
    }
}

/// The wiring under `wired_by_site`: nothing is edited, and there are only warnings.
fn site_wiring(
    site: &Site,
    own: &HookLines,
    need: TaskProlog,
    hidden_by: Option<&str>,
) -> Result<Wiring> {
    let needed = crate::text::list(needed_hooks(need).into_iter().map(key_of));
    let unverified = format!(
        "wired_by_site is set, so nothing shows that Slurm runs the hooks of ours that it needs \
         ({needed})"
    );
    let mut warnings = vec![Error::failed(unverified).fix("run `gpu-gate check --job`")];
    if need == TaskProlog::NotNeeded
        && let Some(line) = own.that_runs(&TASK_PROLOG)
    {
        let spare = spare_task_prolog(site, line, hidden_by, false);
        if hidden_by.is_some() {
            return Err(spare);
        }
        warnings.push(spare);
    }
    Ok(Wiring {
        warnings,
        ..Wiring::default()
    })
}

/// `current` is slurm.conf as it is, and `own` is the same without what setup has put in.
fn hook_changes(
    site: &Site,
    current: &HookLines,
    own: &HookLines,
    need: TaskProlog,
    hidden_by: Option<&str>,
) -> Result<Wiring> {
    let mut wanted = needed_hooks(need);
    let absent: Vec<&Hook> = wanted
        .iter()
        .copied()
        .filter(|hook| current.that_runs(hook).is_none())
        .collect();
    let is_single_host = site.is_single_host(current.conf);
    if !is_single_host && !absent.is_empty() {
        return Err(ask_admin(site, current, &absent));
    }

    let mut wiring = Wiring::default();
    let mut to_disable = None;
    if need == TaskProlog::NotNeeded
        && let Some(line) = current.that_runs(&TASK_PROLOG)
    {
        let admins_line = own.that_runs(&TASK_PROLOG);
        let is_only_ours =
            |line: &Line| line.get(key_of(&TASK_PROLOG)) == Some(&TASK_PROLOG.path());
        let can_take_out = is_single_host && admins_line.is_none_or(is_only_ours);
        let spare = spare_task_prolog(site, line, hidden_by, can_take_out);
        if can_take_out {
            to_disable = admins_line;
        } else if hidden_by.is_some() {
            return Err(spare);
        } else {
            // If it is in our block from when this host was alone, it must stay there.
            wanted.push(&TASK_PROLOG);
        }
        match hidden_by {
            Some(_) => wiring.fault = Some(spare),
            None if can_take_out && absent.is_empty() => wiring.spare = Some(spare),
            None => wiring.warnings.push(spare),
        }
    }
    wanted.retain(|hook| own.that_runs(hook).is_none());
    wiring.changes = own.edits(&site.conf_path, &wanted, to_disable)?;
    // Every hook runs, so slurm.conf is not at fault, even if setup would tidy it too.
    if absent.is_empty()
        && wiring.spare.is_none()
        && let Some(script) = own.leftover_script(Path::new(CHAIN_DIRECTORY), &wiring.changes)
    {
        let message = format!(
            "{} is left from an earlier configuration of Slurm",
            script.display()
        );
        let fix = "run `gpu-gate setup`; if the file is still there afterwards, delete it";
        wiring.spare = Some(Error::failed(message).fix(fix));
    }
    Ok(wiring)
}

fn spare_task_prolog(
    site: &Site,
    line: &Line,
    hidden_by: Option<&str>,
    can_take_out: bool,
) -> Error {
    let harm = match hidden_by {
        Some(hidden_by) => format!(", and which fails every job in a container of {hidden_by}"),
        None => ", so it can go".to_owned(),
    };
    let fix = if can_take_out {
        "run `gpu-gate setup`, which takes it out".to_owned()
    } else {
        format!(
            "once no node needs it, take our TaskProlog out on every host, and {}",
            reload::by_hand(site)
        )
    };
    Error::failed(format!(
        "{} runs our TaskProlog, which this node does not need{harm}",
        line.place()
    ))
    .fix(fix)
}

fn how_to_constrain(site: &Site, conf: &Conf) -> String {
    let plugin = if conf.uses_cgroup("TaskPlugin") == Some(true) {
        ""
    } else {
        " and task/cgroup in TaskPlugin"
    };
    let file = if site.is_configless() {
        "the controller's cgroup.conf".to_owned()
    } else {
        let path = site.conf_path.with_file_name("cgroup.conf");
        path.display().to_string()
    };
    format!("ConstrainDevices=yes in {file}{plugin}")
}

fn task_prolog_would_fail(site: &Site, conf: &Conf, hidden_by: &str, need: TaskProlog) -> Error {
    let (purpose, fix) = match need {
        TaskProlog::ForUuids => (
            "to name its GPUs by UUID",
            "remove visible_devices = \"uuid\" from /etc/gpu-gate/config.toml".to_owned(),
        ),
        _ => (
            "to correct CUDA_VISIBLE_DEVICES",
            format!("set {}, and restart Slurm", how_to_constrain(site, conf)),
        ),
    };
    Error::failed(format!(
        "a job here needs our TaskProlog {purpose}, but {hidden_by} hides it from jobs in \
         containers, and Slurm fails those"
    ))
    .fix(format!("{fix}; then run `gpu-gate setup` again"))
}

fn ask_admin(site: &Site, lines: &HookLines, absent: &[&Hook]) -> Error {
    let source = if site.is_configless() {
        "comes from the controller"
    } else if site.is_future_node() {
        "is that of a future node (slurmd -F)"
    } else {
        "is shared with other hosts"
    };
    let steps: Vec<String> = absent.iter().map(|hook| lines.step_to_add(hook)).collect();
    let reread = reload::by_hand(site);
    Error::failed(format!(
        "Slurm does not run our hooks yet, and its configuration {source}, so setup will not \
         edit it"
    ))
    .fix(format!(
        "install the gpu-gate package on every compute node first, since a missing Prolog \
         drains a node;\nthen add to slurm.conf everywhere, above any Prolog of yours:\n\
         {}\nthen {reread};\nthen run `gpu-gate setup` again;\n\
         if your scripts call the hooks already, set wired_by_site = true under [slurm] in \
         /etc/gpu-gate/config.toml",
        steps.join("\n")
    ))
}

/// What a site's Prolog starts as the job's owner, such as an MPS server, runs outside the job.
fn add_notes_on_helpers(wiring: &mut Wiring, own: &HookLines, config: &Config) {
    if config.share_job_gpus {
        if !own.conf.lists("PrologFlags", &PROLOG_AT_ALLOCATION) {
            let advice = "With PrologFlags=Alloc in slurm.conf, share_job_gpus would follow a new \
                          salloc at once. Without it, that takes a few seconds.";
            wiring.advice.push(advice.to_owned());
        }
        return;
    }
    if own.conf.lists("PrologFlags", &["RunInJob"]) {
        return;
    }
    const FIX: &str = "set share_job_gpus = true under [logins] in /etc/gpu-gate/config.toml";
    let prologs = own.in_effect(&PROLOG);
    let cause = match prologs
        .iter()
        .find_map(|(_, value)| own.scripts.that_switches_user(value))
    {
        Some(script) => format!(
            "what the Prolog's {} starts as a job's owner",
            script.display()
        ),
        None if own.conf.lists("GresTypes", &["mps"]) => {
            "an MPS server that the Prolog starts".to_owned()
        }
        None => {
            if prologs.iter().any(|(_, value)| *value != PROLOG.path()) {
                wiring.advice.push(format!(
                    "If your Prolog starts a program as a job's owner that needs the job's GPUs, \
                     {FIX}."
                ));
            }
            return;
        }
    };
    wiring.warnings.push(
        Error::failed(format!("{cause} runs outside the job, and gets no GPU"))
            .fix(format!("if it needs one, {FIX}")),
    );
}
