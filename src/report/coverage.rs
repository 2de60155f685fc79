//! What the gate does not cover on this host, and what it refuses that nobody may have thought of.
//! `setup` and `check` both show these, each under the name of a line of `check`.

use std::collections::{BTreeMap, BTreeSet};

use super::advice::access_rule;
use crate::error::Error;
use crate::gate::config_file::CONFIG;
use crate::gate::holders::{self, GpuProcess};
use crate::host::{self, process, users};
use crate::policy::cgroup::{is_service, unit_of, unit_path};
use crate::policy::records::Account;
use crate::policy::rules::Rules;
use crate::policy::subuids;
use crate::policy::world::World;
use crate::scheduler::Scheduler;
use crate::text::{self, list, printable};

pub type Gap = (&'static str, Error);

const DOCKERS_CGROUPS: &str = "system.slice/docker-*";
/// The driver's own services, and monitors. They hold every GPU, and do no work on any.
const HOUSEKEEPERS: [&str; 4] = ["nvidia-", "dcgm", "nvsm", "gpu-gate"];
/// So that a file with a systematic mistake does not bury the other lines.
const MAX_NAMED: usize = 20;

pub fn gaps(world: &World, schedulers: &[Box<dyn Scheduler>]) -> Vec<Gap> {
    let mut gaps = Vec::new();
    gaps.extend(exempt_people(world).map(|gap| ("accounts", gap)));
    gaps.extend(
        shared_subuids(world)
            .into_iter()
            .map(|gap| ("subuids", gap)),
    );
    gaps.extend(exempt_services(world).map(|gap| ("services", gap)));
    gaps.extend(
        docker_group(schedulers)
            .into_iter()
            .chain(docker_jobs(world, schedulers))
            .map(|gap| ("docker", gap)),
    );
    gaps
}

/// The accounts below the first regular uid that someone seems to log in to.
fn exempt_people(world: &World) -> Option<Error> {
    let local: BTreeSet<u32> = users::local()
        .into_iter()
        .map(|account| account.uid)
        .collect();
    let logged_in: BTreeSet<u32> = process::pids()
        .into_iter()
        .filter_map(users::login_uid)
        .collect();
    let shadow = host::read_lossy("/etc/shadow").unwrap_or_default();
    let mut people = Vec::new();
    // A directory may not list its users, so each uid is asked for.
    for uid in 1..world.first_regular_uid() {
        let Some((shell, home)) = users::shell_and_home(uid) else {
            continue;
        };
        if ["nologin", "false", "true", "sync", "halt", "shutdown"]
            .iter()
            .any(|name| shell.ends_with(name))
        {
            continue;
        }
        let account = users::by_uid(uid);
        let has_password = shadow
            .lines()
            .any(|line| line.starts_with(&format!("{}:$", account.name)));
        let is_a_persons =
            home.starts_with("/home") || !local.contains(&uid) || logged_in.contains(&uid);
        if is_a_persons || has_password || home.join(".ssh/authorized_keys").exists() {
            people.push(format!("{account} (uid {uid})"));
        }
    }
    if people.is_empty() {
        return None;
    }
    let limit = world.first_regular_uid();
    Some(Error::failed(format!("uids below {limit} get every GPU, and people can log in as {}", list(people))).fix(format!(
        "to gate them, set allow_system_users = false in {CONFIG}, with a rule for each service that needs a GPU:\n{}",
        access_rule("nvidia-persistenced", "", &BTreeSet::new())
    )))
}

fn shared_subuids(world: &World) -> Vec<Error> {
    const FIX: &str = "change the lines in /etc/subuid";
    let lines = users::subuids();
    let name_of = |owner: &str| {
        owner
            .parse()
            .map_or_else(|_| owner.to_owned(), |uid| users::by_uid(uid).name)
    };
    let mut found = Vec::new();
    for ([one, other], range) in subuids::overlaps(&lines, name_of) {
        let overlap = format!(
            "the subordinate uids of {one} and {other} overlap from {} to {}",
            range.start(),
            range.end()
        );
        found.push(
            Error::failed(printable(&format!(
                "{overlap}, so containers under those get no GPU"
            )))
            .fix(FIX),
        );
    }
    let accounts: BTreeSet<Account> = users::local()
        .into_iter()
        .chain(world.resolved.among_subuids.iter().cloned())
        .collect();
    for account in accounts {
        if let Some(line) = subuids::line_covering(&account, &lines) {
            let (uid, owner) = (account.uid, printable(&line.owner));
            let message = format!(
                "the uid of {account}, {uid}, is among the subordinate uids of {owner}, who can so use {account}'s GPUs"
            );
            found.push(Error::failed(message).fix(FIX));
        }
    }
    found.truncate(MAX_NAMED);
    found
}

/// The services with a GPU open, each with its processes that have one.
fn busy_services(world: &World) -> BTreeMap<String, Vec<GpuProcess>> {
    let mut services: BTreeMap<String, Vec<GpuProcess>> = BTreeMap::new();
    for holder in holders::all(world)
        .into_iter()
        .filter(|holder| is_service(&holder.process.cgroup))
    {
        services
            .entry(unit_path(&holder.process.cgroup))
            .or_default()
            .push(holder);
    }
    services
}

/// Services that hold a GPU only because they run as root or a system user.
fn exempt_services(world: &World) -> Option<Error> {
    let rules = Rules::of(world);
    let mut services = busy_services(world);
    services.retain(|path, holders| {
        let is_housekeeper = HOUSEKEEPERS
            .iter()
            .any(|start| unit_of(path).starts_with(start));
        let is_exempt = holders
            .iter()
            .any(|holder| holder.process.uid < world.first_regular_uid());
        is_exempt && !is_housekeeper && rules.cgroup_rule(path).is_none()
    });
    let (path, holders) = services.first_key_value()?;
    let gpus = holders
        .iter()
        .flat_map(|holder| &holder.units)
        .map(|unit| unit.gpu.0)
        .collect();
    let names = list(services.keys().map(|path| printable(unit_of(path))));
    Some(
        Error::failed(format!(
            "these services have a GPU open, and may open every GPU since they run as root or a system user: {names}"
        ))
        .fix(format!("to keep one to some GPUs, add a rule like this to {CONFIG}:\n{}", access_rule("", path, &gpus))),
    )
}

/// Services that hold a GPU which they could not open again. `setup` shows these in its own way.
pub fn refused_services(world: &World) -> Vec<Gap> {
    let mut gaps = Vec::new();
    for (path, holders) in busy_services(world) {
        let refused: BTreeSet<usize> = holders
            .iter()
            .flat_map(|holder| &holder.refused)
            .map(|unit| unit.gpu.0)
            .collect();
        if !refused.is_empty() {
            let unit = printable(unit_of(&path));
            let warning = Error::failed(format!(
                "{unit} has {} open, and will be refused when it restarts",
                text::gpus(&refused)
            ))
            .fix(format!(
                "to let it in, add this to {CONFIG}:\n{}",
                access_rule("", &path, &refused)
            ));
            gaps.push(("services", warning));
        }
    }
    gaps
}

fn docker_group(schedulers: &[Box<dyn Scheduler>]) -> Option<Error> {
    let (_, members) = users::group("docker").ok()??;
    if members.is_empty() {
        return None;
    }
    let mut message = format!(
        "members of the docker group can get round the gate: {}",
        printable(&list(members))
    );
    if !schedulers.is_empty() {
        message += ". A container that a job starts is outside the job: it has every GPU as root, and none of the job's with --user";
    }
    Some(Error::failed(message).fix(format!(
        "give them rootless podman instead; an [[access]] rule for {DOCKERS_CGROUPS} stops only accidents"
    )))
}

fn docker_jobs(world: &World, schedulers: &[Box<dyn Scheduler>]) -> Option<Error> {
    let scheduler = schedulers
        .iter()
        .find(|scheduler| scheduler.runs_docker_jobs())?;
    let rules = Rules::of(world);
    if rules
        .cgroup_rule("system.slice/docker-0.scope")
        .is_some_and(|rule| !rule.rights.is_empty())
    {
        return None;
    }
    let title = scheduler.title();
    Some(
        Error::failed(format!(
            "{title}'s Docker and container universes run outside their slots, so those jobs get no GPU"
        ))
        .fix(format!(
            "add this to {CONFIG}; {title} still gives each container only its own GPUs:\n{}",
            access_rule("", DOCKERS_CGROUPS, &BTreeSet::new())
        )),
    )
}
