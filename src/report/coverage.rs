//! What the gate does not cover on this host, and what it refuses that nobody may have thought of.
//! `setup` and `check` both show these, each under the name of a line of `check`.

use std::collections::{BTreeMap, BTreeSet};

use super::advice::{cgroup_rule, user_rule};
use super::services;
use crate::error::Error;
use crate::host::{self, directory, process, users};
use crate::policy::cgroup::{is_service, unit_of, unit_path};
use crate::policy::containers::DOCKERS_CGROUPS;
use crate::policy::processes::GpuProcess;
use crate::policy::records::Account;
use crate::policy::rules::Rules;
use crate::policy::services::Services;
use crate::policy::subuids::{self, Subuids};
use crate::policy::system_users::{GREETER_UIDS, is_person_among_greeters};
use crate::policy::world::World;
use crate::scheduler::Scheduler;
use crate::store::CONFIG;
use crate::text::{self, list, printable};

/// A warning, with the name of its line in `check`.
pub type Gap = (&'static str, Error);

/// The driver's own services, and monitors. They hold every GPU, and do no work on any.
const HOUSEKEEPERS: [&str; 4] = ["nvidia-", "dcgm", "nvsm", "gpu-gate"];
/// Shells that nobody can work in.
const NO_LOGIN_SHELLS: [&str; 6] = ["nologin", "false", "true", "sync", "halt", "shutdown"];
/// The most warnings about `/etc/subuid`, so that a mistake on each line does not bury the rest.
const MAX_NAMED: usize = 20;

pub fn gaps(
    world: &World,
    schedulers: &[Box<dyn Scheduler>],
    processes: &[GpuProcess],
) -> Vec<Gap> {
    let mut gaps = Vec::new();
    if let Some(warning) = exempt_people(world) {
        gaps.push(("accounts", warning));
    }
    if let Some(warning) = people_among_greeters(world) {
        gaps.push(("accounts", warning));
    }
    for warning in shared_subuids(world) {
        gaps.push(("subuids", warning));
    }
    if let Some(warning) = exempt_services(world, processes) {
        gaps.push(("services", warning));
    }
    if let Some(warning) = docker_group(world, schedulers) {
        gaps.push(("docker", warning));
    }
    if let Some(warning) = docker_jobs(world, schedulers) {
        gaps.push(("docker", warning));
    }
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
    let with_password = names_with_a_password(&shadow);
    let limit = world.system_users().first_regular_uid;
    let mut people = Vec::new();
    // A directory may not list its users, so each uid is asked for. There are at most 999, but each
    // question reads all of /etc/passwd.
    let has_directory = has_directory();
    for uid in (1..limit).filter(|uid| has_directory || local.contains(uid)) {
        let Some((shell, home)) = users::shell_and_home(uid) else {
            continue;
        };
        if NO_LOGIN_SHELLS.iter().any(|name| shell.ends_with(name)) {
            continue;
        }
        let account = users::by_uid(uid);
        let is_a_person = home.starts_with("/home")
            || !local.contains(&uid)
            || logged_in.contains(&uid)
            || with_password.contains(account.name.as_str())
            || home.join(".ssh/authorized_keys").exists();
        if is_a_person {
            people.push(format!("{account} (uid {uid})"));
        }
    }
    if people.is_empty() {
        return None;
    }
    let message = format!(
        "uids below {limit} get every GPU, and people can log in as {}",
        list(people)
    );
    Some(Error::failed(message).fix(format!(
        "to gate them, set allow_system_users = false in {CONFIG}, with a rule for each service \
         that needs a GPU:\n{}",
        user_rule("nvidia-persistenced", &BTreeSet::new())
    )))
}

/// People in a directory who have a login screen's uid, and have not logged in since the setup.
fn people_among_greeters(world: &World) -> Option<Error> {
    if !world.system_users().has_greeters || !has_directory() {
        return None;
    }
    let known = GREETER_UIDS.filter(|&uid| users::shell_and_home(uid).is_some());
    let people: Vec<Account> = known
        .map(users::by_uid)
        .filter(is_person_among_greeters)
        .collect();
    if people.is_empty() {
        return None;
    }
    let message = format!(
        "the uids of {} are reserved for login screens, and get every GPU until one of these \
         people logs in",
        list(people)
    );
    Some(Error::failed(message).fix("`su - USER -c true` counts as a login"))
}

fn has_directory() -> bool {
    directory::has_remote_users(&host::read_lossy("/etc/nsswitch.conf").unwrap_or_default())
}

/// A usable hash in `/etc/shadow` starts with `$`.
fn names_with_a_password(shadow: &str) -> BTreeSet<&str> {
    let mut names = BTreeSet::new();
    for line in shadow.lines() {
        if let Some((name, hash)) = line.split_once(':')
            && hash.starts_with('$')
        {
            names.insert(name);
        }
    }
    names
}

fn shared_subuids(world: &World) -> Vec<Error> {
    let mut accounts = users::local();
    accounts.extend(world.resolved.among_subuids.iter().cloned());
    let messages = subuid_faults(&world.subuids, &accounts, |uid| users::by_uid(uid).name);
    messages
        .into_iter()
        .map(|message| Error::failed(message).fix("change the lines in /etc/subuid"))
        .collect()
}

/// `ask_nss` gives the name of a uid that is not among `accounts`.
fn subuid_faults(
    lines: &[Subuids],
    accounts: &[Account],
    ask_nss: impl Fn(u32) -> String,
) -> Vec<String> {
    let mut faults = Vec::new();
    // Names matter only if some lines overlap, and NSS may read all of /etc/passwd for each one.
    if !subuids::overlaps(lines, str::to_owned).is_empty() {
        let names = owner_names(lines, accounts, ask_nss);
        for ([one, other], range) in subuids::overlaps(lines, |owner| names[owner].clone()) {
            faults.push(printable(&format!(
                "the subordinate uids of {one} and {other} overlap from {} to {}, so containers \
                 under those get no GPU",
                range.start(),
                range.end()
            )));
        }
    }
    for (account, line) in subuids::lines_covering(accounts, lines) {
        faults.push(format!(
            "the uid of {account}, {}, is among the subordinate uids of {}, who can so use \
             {account}'s GPUs",
            account.uid,
            printable(&line.owner)
        ));
    }
    faults.truncate(MAX_NAMED);
    faults
}

/// The name of each line's owner, which the line may give as a uid.
fn owner_names<'a>(
    lines: &'a [Subuids],
    accounts: &[Account],
    ask_nss: impl Fn(u32) -> String,
) -> BTreeMap<&'a str, String> {
    let mut by_uid = BTreeMap::new();
    for account in accounts {
        by_uid
            .entry(account.uid)
            .or_insert_with(|| account.name.clone());
    }
    let mut names = BTreeMap::new();
    for line in lines {
        let name = match line.owner.parse() {
            Ok(uid) => by_uid.entry(uid).or_insert_with(|| ask_nss(uid)).clone(),
            Err(_) => line.owner.clone(),
        };
        names.insert(line.owner.as_str(), name);
    }
    names
}

/// The GPUs that the processes of one uid use in one system service.
#[derive(Default)]
struct Usage {
    used: BTreeSet<usize>,
    /// Those that they have open and could not open again.
    refused: BTreeSet<usize>,
}

impl Usage {
    fn add(&mut self, holder: &GpuProcess) {
        self.used.extend(holder.used.iter().map(|unit| unit.gpu.0));
        let mut refused: BTreeSet<_> = holder.misused().collect();
        if refused.is_empty() {
            refused = holder.offences();
        }
        self.refused.extend(refused.iter().map(|unit| unit.gpu.0));
    }
}

/// By the path of the service's unit, and the uid.
type BusyServices = BTreeMap<(String, u32), Usage>;

fn busy_services(processes: &[GpuProcess]) -> BusyServices {
    let mut busy = BusyServices::new();
    for holder in processes
        .iter()
        .filter(|holder| is_service(&holder.process.cgroup))
    {
        let key = (unit_path(&holder.process.cgroup), holder.process.user.uid);
        busy.entry(key).or_default().add(holder);
    }
    busy
}

fn ask_systemd(busy: &BusyServices) -> Services {
    services::ask(busy.keys().map(|(path, _)| path.as_str()))
}

fn is_housekeeper(path: &str) -> bool {
    HOUSEKEEPERS
        .iter()
        .any(|start| unit_of(path).starts_with(start))
}

/// Services that hold a GPU only because they run as root or a system user.
fn exempt_services(world: &World, processes: &[GpuProcess]) -> Option<Error> {
    let rules = Rules::of(world);
    let mut exempt = busy_services(processes);
    exempt.retain(|(path, uid), _| {
        world.system_users().contains(*uid)
            && !is_housekeeper(path)
            && rules.cgroup_rule(path).is_none()
    });
    exempt_warning(&exempt, &ask_systemd(&exempt))
}

fn exempt_warning(exempt: &BusyServices, services: &Services) -> Option<Error> {
    if exempt.is_empty() {
        return None;
    }
    let units: BTreeSet<&str> = exempt.keys().map(|(path, _)| unit_of(path)).collect();
    let warning = Error::failed(format!(
        "these services have a GPU open, and may open every GPU since they run as root or a \
         system user: {}",
        printable(&list(units))
    ));
    for ((path, uid), usage) in exempt {
        if let Some(cgroup) = services.cgroup_for_rule(*uid, path) {
            return Some(warning.fix(format!(
                "to keep one to some GPUs, add a rule like this to {CONFIG}:\n{}",
                cgroup_rule(&cgroup, &usage.used)
            )));
        }
    }
    Some(warning.fix(format!(
        "a rule for its cgroup in {CONFIG} keeps one to some GPUs, but gives those to every uid \
         in it; add none for a service that people log in through"
    )))
}

/// Services that hold a GPU which they could not open again. `setup` shows these in its own way.
pub fn refused_services(processes: &[GpuProcess]) -> Vec<Gap> {
    let mut refused = busy_services(processes);
    refused.retain(|_, usage| !usage.refused.is_empty());
    refused_warnings(&refused, &ask_systemd(&refused))
}

fn refused_warnings(refused: &BusyServices, services: &Services) -> Vec<Gap> {
    let mut gaps = Vec::new();
    for ((path, uid), usage) in refused {
        let Some(cgroup) = services.cgroup_for_rule(*uid, path) else {
            continue;
        };
        let message = format!(
            "{} has {} open, and will be refused when it restarts",
            printable(unit_of(&cgroup)),
            text::gpus(&usage.refused)
        );
        let rule = cgroup_rule(&cgroup, &usage.refused);
        let fix = format!("to let it in, add this to {CONFIG}:\n{rule}");
        gaps.push(("services", Error::failed(message).fix(fix)));
    }
    gaps
}

fn docker_group(world: &World, schedulers: &[Box<dyn Scheduler>]) -> Option<Error> {
    let (_, members) = users::group("docker").ok()??;
    if members.is_empty() {
        return None;
    }
    let mut message = format!(
        "members of the docker group can get round the gate: {}",
        printable(&list(members))
    );
    if world.config.follow_caller {
        let fix = "the proxy stops habit, not intent; rootless podman stops both";
        return Some(Error::failed(message).fix(fix));
    }
    if !schedulers.is_empty() {
        message += ". A container that a job starts is outside the job: it has every GPU as \
                    root, and none of the job's with --user";
    }
    Some(
        Error::failed(message).fix(
            "give them rootless podman instead; `gpu-gate setup --docker` stops only accidents",
        ),
    )
}

fn docker_jobs(world: &World, schedulers: &[Box<dyn Scheduler>]) -> Option<Error> {
    let scheduler = schedulers
        .iter()
        .find(|scheduler| scheduler.runs_docker_jobs())?;
    // Under the proxy too, such a job has what the config gives it.
    let rules = Rules::of(&World {
        containers: Default::default(),
        ..world.clone()
    });
    let rule = rules.cgroup_rule("system.slice/docker-0.scope");
    if rule.is_some_and(|rule| !rule.rights.is_empty()) {
        return None;
    }
    let title = scheduler.title();
    let message = format!(
        "{title}'s Docker and container universes run outside their slots, so those jobs get no GPU"
    );
    Some(Error::failed(message).fix(format!(
        "add this to {CONFIG}; {title} still gives each container only its own GPUs:\n{}",
        cgroup_rule(DOCKERS_CGROUPS, &BTreeSet::new())
    )))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn busy(users: &[(&str, u32)]) -> BusyServices {
        let mut busy = BusyServices::new();
        for (unit, uid) in users {
            let usage = Usage {
                used: [1].into(),
                refused: [1].into(),
            };
            busy.insert((format!("system.slice/{unit}"), *uid), usage);
        }
        busy
    }

    #[test]
    fn no_warning_suggests_a_rule_for_a_service_that_runs_other_peoples_sessions() {
        let services = Services::one("ollama.service", 900);
        let both = busy(&[("dropbear.service", 0), ("ollama.service", 900)]);
        let warning = exempt_warning(&both, &services).unwrap();
        assert!(
            warning
                .message
                .ends_with("dropbear.service, ollama.service")
        );
        assert!(
            warning
                .fix
                .unwrap()
                .contains("[\"system.slice/ollama.service\"]")
        );
        let warning = exempt_warning(&busy(&[("dropbear.service", 0)]), &services).unwrap();
        assert!(!warning.to_string().contains("cgroups = "));

        let both = busy(&[("dropbear.service", 1000), ("ollama.service", 900)]);
        let gaps = refused_warnings(&both, &services);
        assert_eq!(gaps.len(), 1);
        assert!(
            gaps[0]
                .1
                .message
                .starts_with("ollama.service has GPU 1 open")
        );
    }

    #[test]
    fn ten_thousand_local_users_cost_no_call_to_nss() {
        let mut accounts = Vec::new();
        let mut lines = Vec::new();
        for uid in 1000..11_000 {
            accounts.push(Account {
                uid,
                name: format!("user{uid}"),
            });
            lines.push(Subuids {
                owner: uid.to_string(),
                range: uid * 100..=uid * 100 + 99,
            });
        }
        assert!(subuid_faults(&lines, &[], |_| unreachable!()).is_empty());
        lines[1].range = 100_050..=100_199;
        let faults = subuid_faults(&lines, &accounts, |_| unreachable!());
        assert_eq!(faults.len(), 1);
        assert!(faults[0].contains("of user1000 and user1001 overlap from 100050 to 100099"));
    }

    #[test]
    fn a_locked_account_has_no_password() {
        let shadow = "dave:$y$j9T$x:1::\nlocked:!$y$j9T$x:1::\ndaemon:*:1::\n";
        assert_eq!(names_with_a_password(shadow), ["dave"].into());
    }
}
