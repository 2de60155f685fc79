//! Our hook in the PBS server, which sends it to every MoM.

use std::collections::BTreeSet;
use std::fs;
use std::time::Duration;

use super::HOOK;
use super::site::{Site, host_of};
use crate::error::{Error, Result};
use crate::host::{self, command::Lookup};
use crate::wiring::{Action, Change, Undo};

const SCRIPT: &str = include_str!("../../../config/pbs/gpu_gate.py");
const SCRIPT_PATH: &str = "/usr/share/gpu-gate/gpu_gate.py";
const EVENTS: [&str; 5] = [
    "execjob_begin",
    "execjob_launch",
    "execjob_attach",
    "execjob_end",
    "execjob_abort",
];
const DELETE: &str = "delete hook gpu_gate";
const HOOK_DELIVERY_TIMEOUT: Duration = Duration::from_secs(120);

/// The hook named `gpu_gate`, as the server or a MoM has it.
#[derive(Debug, PartialEq, Eq)]
struct Installed {
    enabled: bool,
    events: BTreeSet<String>,
    script: String,
}

impl Installed {
    /// Takes `qmgr`'s listing, which wraps lines with a tab, or MoM's file.
    fn parse(attributes: &str, script: String) -> Self {
        let attributes = attributes.replace("\n\t", "").replace([' ', '"'], "");
        let value = |key: &str| {
            attributes
                .lines()
                .find_map(|line| line.strip_prefix(key)?.strip_prefix('='))
        };
        let events = value("event")
            .unwrap_or_default()
            .split_terminator(',')
            .map(str::to_owned)
            .collect();
        Self {
            enabled: value("enabled") != Some("false"),
            events,
            script,
        }
    }

    fn in_server(site: &Site) -> Result<Option<Self>> {
        let answer = site.qmgr("list hook gpu_gate").look_up("hook not found");
        let Lookup::Found(listing) = answer.map_err(server_is_down)? else {
            return Ok(None);
        };
        let script = site
            .qmgr("export hook gpu_gate application/x-python default")
            .run()?;
        Ok(Some(Self::parse(&listing, script)))
    }

    fn in_mom(site: &Site) -> Option<Self> {
        Self::named_in_mom("gpu_gate", site)
    }

    fn named_in_mom(name: &str, site: &Site) -> Option<Self> {
        let read =
            |extension| fs::read_to_string(site.mom_priv.join(format!("hooks/{name}.{extension}")));
        Some(Self::parse(
            &read("HK").ok()?,
            read("PY").unwrap_or_default(),
        ))
    }
}

fn server_is_down(error: Error) -> Error {
    error.fix("run this as root, with the PBS server up: see `systemctl status pbs`")
}

fn fault(hook: Option<&Installed>) -> Option<String> {
    let Some(hook) = hook else {
        return Some("is missing".to_owned());
    };
    let missing: Vec<&str> = EVENTS
        .into_iter()
        .filter(|event| !hook.events.contains(*event))
        .collect();
    if hook.script.is_empty() {
        Some("has no script".to_owned())
    } else if !missing.is_empty() {
        Some(format!("does not run at {}", missing.join(", ")))
    } else if hook.script != SCRIPT {
        Some("has another script than this version's".to_owned())
    } else if !hook.enabled {
        Some("is disabled".to_owned())
    } else {
        None
    }
}

/// The hosts of the MoMs that `pbsnodes -av` lists.
fn moms(listing: &str) -> BTreeSet<String> {
    let lists = listing
        .lines()
        .filter_map(|line| line.trim().strip_prefix("Mom = "));
    lists
        .flat_map(|list| list.split(','))
        .map(host_of)
        .collect()
}

/// The hosts that the server here sends its hooks to, or `None` if the server is elsewhere.
fn served(site: &Site) -> Result<Option<BTreeSet<String>>> {
    if !site.starts_server {
        return Ok(None);
    }
    let answer = site.tool("pbsnodes").args(["-av"]).look_up("no node list");
    match answer.map_err(server_is_down)? {
        Lookup::Found(listing) => Ok(Some(moms(&listing))),
        Lookup::NotFound => Ok(Some(BTreeSet::new())),
    }
}

/// The commands that install our hook, or correct the one that exists.
pub fn qmgr_commands(hook_exists: bool) -> Vec<String> {
    let mut commands = Vec::new();
    if !hook_exists {
        commands.push("create hook gpu_gate".to_owned());
    }
    commands.extend([
        format!("import hook gpu_gate application/x-python default {SCRIPT_PATH}"),
        format!("set hook gpu_gate event=\"{}\"", EVENTS.join(",")),
        "set hook gpu_gate enabled=true,fail_action=offline_vnodes".to_owned(),
    ]);
    commands
}

/// The commands as an admin would type them.
pub fn as_steps(commands: &[String]) -> String {
    let mut steps = Vec::new();
    for command in commands {
        steps.push(format!("    qmgr -c '{command}'"));
    }
    steps.join("\n")
}

pub fn change(site: Site) -> Result<Change> {
    if Installed::named_in_mom("pbs_cgroups", &site).is_some_and(|hook| hook.enabled) {
        let conflict = "the PBS hook pbs_cgroups is enabled, and would pick other GPUs and \
                        cgroups for a job than the gate";
        return Err(Error::failed(conflict)
            .fix("run on the server: qmgr -c 'set hook pbs_cgroups enabled=false'"));
    }
    let is_single_host =
        served(&site)?.is_some_and(|hosts| hosts.iter().all(|host| *host == site.host));
    // Only root on the server's host may ask the server about hooks.
    let hook = if is_single_host {
        Installed::in_server(&site)?
    } else {
        Installed::in_mom(&site)
    };
    let commands = qmgr_commands(hook.is_some());
    let steps = as_steps(&commands);
    let fault = fault(hook.as_ref()).map(|fault| format!("the PBS hook gpu_gate {fault}"));
    if !is_single_host && let Some(fault) = &fault {
        return Err(Error::failed(format!(
            "{fault}, and hooks are shared with other hosts, so setup will not change it"
        ))
        .fix(format!(
            "install the gpu-gate package on the server and every MoM's host first, since \
             the hook rejects jobs without it;\n\
             then run on the server:\n{steps}\n\
             then run `gpu-gate setup` again"
        )));
    }
    Ok(Change::Action(Action {
        is_done: fault.is_none(),
        writes: Vec::new(),
        shown: format!("{}\n{steps}", fault.unwrap_or_default()),
        undo: vec![Undo::Run(site.qmgr_words(DELETE))],
        run: Box::new(move || {
            commands
                .iter()
                .try_for_each(|command| site.qmgr(command).run().map(drop))
        }),
    }))
}

/// Returns once the MoM here has the hook as the server here has it.
pub fn wait_for_mom(site: &Site) -> Result<()> {
    if site.mom().is_none() || !served(site)?.is_some_and(|hosts| hosts.contains(&site.host)) {
        return Ok(());
    }
    let wanted = Installed::in_server(site)?;
    if !host::wait_until(HOOK_DELIVERY_TIMEOUT, || Installed::in_mom(site) == wanted) {
        return Err(Error::failed(
            "the PBS server did not send the hook gpu_gate to this host's MoM",
        )
        .fix("see whether `pbsnodes -a` shows this host as down"));
    }
    Ok(())
}

pub fn leftovers(site: &Site) -> Option<Error> {
    if !Installed::in_mom(site)?.enabled {
        return None;
    }
    let message = format!(
        "the PBS hook gpu_gate still runs {}, and rejects jobs without it",
        HOOK.path()
    );
    Some(Error::failed(message).fix(format!("run `qmgr -c '{DELETE}'` on the server")))
}

#[cfg(test)]
mod tests {
    use super::*;

    const LISTING: &str = "Hook gpu_gate\n    enabled = true\n    event = \
                           execjob_begin,execjob_end,execjob_launch,\n\
                           \texecjob_attach,execjob_abort\n    user = pbsadmin\n";

    fn fault_of(listing: &str, script: &str) -> String {
        fault(Some(&Installed::parse(listing, script.to_owned()))).unwrap_or_default()
    }

    #[test]
    fn each_fault_of_a_hook_is_named() {
        assert_eq!(fault_of(LISTING, SCRIPT), "");
        assert_eq!(fault_of(LISTING, ""), "has no script");
        assert_eq!(
            fault_of(&LISTING.replace("execjob_launch,", ""), SCRIPT),
            "does not run at execjob_launch"
        );
        assert_eq!(
            fault_of(
                &format!("enabled=false\nevent={}\n", EVENTS.join(",")),
                SCRIPT
            ),
            "is disabled"
        );
    }

    #[test]
    fn vnodes_of_one_host_are_one_mom() {
        let listing =
            "a[0]\n     Mom = a.example.org\n\na[1]\n     Mom = a.example.org\n\nb\n     Mom = b\n";
        assert_eq!(moms(listing), ["a".to_owned(), "b".to_owned()].into());
    }

    proptest::proptest! {
        #![proptest_config(crate::policy::fixtures::seeded())]

        #[test]
        fn no_listing_makes_the_parser_panic(
            text in r#"(event ?= ?|enabled=|false|[\n\t,"]|.){0,12}"#,
        ) {
            let hook = Installed::parse(&text, String::new());
            assert!(hook.events.is_empty() || text.contains("event"));
        }
    }
}
