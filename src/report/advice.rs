//! What to tell someone who has no GPU: the same words at login, in `why` and in `denials`.

use std::collections::BTreeSet;

use super::{gpus_of, term_of};
use crate::policy::cgroup::path_key;
use crate::policy::config::Mode;
use crate::policy::inventory::GpuUnit;
use crate::policy::records::Job;
use crate::policy::verdict::Opener;
use crate::policy::world::World;
use crate::text::{self, list, printable};

/// Starts another line of the login notice, below the text that follows `gpu-gate: `.
const NEXT_LINE: &str = "\n          ";

/// A rule to paste into the config, for one user. No `gpus` means all of them.
pub fn user_rule(user: &str, gpus: &BTreeSet<usize>) -> String {
    access_rule("users", user, gpus)
}

/// A rule to paste into the config, for every uid in a cgroup. No `gpus` means all of them.
/// `policy::services` says for which services it is safe to suggest.
pub fn cgroup_rule(cgroup: &str, gpus: &BTreeSet<usize>) -> String {
    access_rule("cgroups", cgroup, gpus)
}

fn access_rule(key: &str, name: &str, gpus: &BTreeSet<usize>) -> String {
    let gpus = if gpus.is_empty() {
        "all".to_owned()
    } else {
        list(gpus).replace(' ', "")
    };
    // A JSON string is a TOML string too.
    let name = serde_json::Value::from(printable(name));
    format!("    [[access]]\n    {key} = [{name}]\n    gpus = \"{gpus}\"")
}

/// What a user can do to get a GPU, or more GPUs if they have one. Only an admin may make a grant,
/// so this names no command for that.
pub fn ways_to_a_gpu(uid: u32, has_a_gpu: bool, world: &World) -> Vec<String> {
    let wanted = if has_a_gpu { "more" } else { "one" };
    let mut ways = Vec::new();
    if world.borrow_rules_of(uid).next().is_some() {
        ways.push(format!(
            "run a program on {wanted}: gpu-gate run -- COMMAND"
        ));
        ways.push(format!(
            "borrow {wanted} for all your programs: gpu-gate borrow"
        ));
    } else if world.resolved.trees.is_empty() {
        ways.push(format!("ask an admin to grant you {wanted}"));
    }
    for tree in world.resolved.trees.values() {
        ways.push(format!(
            "ask {} for {wanted}: {}",
            tree.title, tree.queue_command
        ));
    }
    ways
}

/// Names the jobs that may open every GPU until they end.
pub fn unconfined_jobs(world: &World) -> Option<String> {
    let jobs: Vec<&Job> = world
        .jobs
        .iter()
        .filter(|job| job.is_unconfined())
        .collect();
    let stay = match jobs.len() {
        0 => return None,
        1 => "stays",
        _ => "stay",
    };
    Some(format!(
        "{} began while the gate was not enforcing, with host-wide numbers in \
         CUDA_VISIBLE_DEVICES, and so {stay} unconfined until the end",
        list(jobs)
    ))
}

/// Names the running jobs whose numbers mean other GPUs once the gate stops enforcing.
pub fn disturbed_jobs(world: &World) -> Option<String> {
    let jobs: Vec<&Job> = world
        .jobs
        .iter()
        .filter(|job| job.is_disturbed_by_lifting(&world.inventory))
        .collect();
    if jobs.is_empty() {
        return None;
    }
    Some(format!(
        "While every GPU is open, the numbers in CUDA_VISIBLE_DEVICES mean other GPUs for {}. \
         Programs that already use their GPUs go on; those that start now may use someone else's.",
        list(jobs)
    ))
}

/// The few lines that a terminal login sees. Empty for system users, and in audit mode.
///
/// Every login waits for this, so it does not work out the filter's rules. `world` need hold no
/// rules or grants but this user's.
pub fn login_notice(opener: &Opener, world: &World) -> String {
    if world.system_users().contains(opener.uid) || world.config.mode == Mode::Audit {
        return String::new();
    }
    if let Some(job) = job_around(&opener.cgroup, world) {
        return format!(
            "gpu-gate: this login is part of job {}, and has its GPUs: {}.",
            printable(&job.key.id),
            text::gpu_list(world.inventory.resolve_all(&job.gpus))
        );
    }
    let mut lines = gpus_of_login(opener.uid, world);
    let has_a_gpu = !lines.is_empty();
    let ways = ways_to_a_gpu(opener.uid, has_a_gpu, world).join(&format!("{NEXT_LINE}or "));
    if has_a_gpu {
        lines.push(format!("You can {ways}"));
    } else {
        lines.push("A login has no GPU on this host. You can".to_owned());
        lines.push(ways);
    }
    lines.push("See also `gpu-gate status` and `gpu-gate why`.".to_owned());
    lines.extend(world.config.login_message.lines().map(printable));
    format!("gpu-gate: {}", lines.join(NEXT_LINE))
}

/// The job whose rule the filter applies to `cgroup`: that with the longest pattern, and of two
/// with the same pattern, the later. A job has no rule where its scheduler does the enforcing.
fn job_around<'a>(cgroup: &str, world: &'a World) -> Option<&'a Job> {
    let path = path_key(cgroup);
    let mut found = None;
    let mut longest = 0;
    for job in &world.jobs {
        let tree = world.resolved.trees.get(&job.key.scheduler);
        if tree.is_some_and(|tree| tree.enforced_by_scheduler.is_some()) {
            continue;
        }
        for pattern in &job.cgroups {
            let key = pattern.key();
            if key.len() >= longest && path.starts_with(&key) {
                longest = key.len();
                found = Some(job);
            }
        }
    }
    found
}

/// A sentence for each thing that gives GPUs to this user's logins.
fn gpus_of_login(uid: u32, world: &World) -> Vec<String> {
    let mut lines = Vec::new();
    for grant in world.grants_to(uid) {
        lines.push(format!(
            "You have {} {}.",
            gpus_of(grant, world),
            term_of(grant, world)
        ));
    }
    for rule in &world.config.access {
        if !world.access_includes(rule, uid) {
            continue;
        }
        let units = world.access_units(rule);
        if !units.is_empty() {
            lines.push(format!("You may always use {}.", text::gpus(units)));
        }
    }
    if world.config.share_job_gpus
        && let Some(line) = shared_gpus(uid, world)
    {
        lines.push(line);
    }
    lines
}

/// One sentence for all of a user's jobs, since there may be hundreds.
fn shared_gpus(uid: u32, world: &World) -> Option<String> {
    let mut units: BTreeSet<GpuUnit> = BTreeSet::new();
    let mut jobs = Vec::new();
    for job in &world.jobs {
        if job.user.uid == uid && !job.gpus.is_empty() {
            units.extend(world.inventory.resolve_all(&job.gpus));
            jobs.push(job);
        }
    }
    if units.is_empty() {
        return None;
    }
    let term = match jobs[..] {
        [job] => format!("your job {} runs", printable(&job.key.id)),
        _ => "your jobs run".to_owned(),
    };
    Some(format!("You have {} while {term}.", text::gpus(units)))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::policy::config::Config;
    use crate::policy::fixtures::*;

    fn notice_in(cgroup: &str, uid: u32, world: &World) -> String {
        let opener = Opener {
            uid,
            cgroup: cgroup.to_owned(),
            ..Opener::default()
        };
        login_notice(&opener, world)
    }

    fn notice(uid: u32, world: &World) -> String {
        notice_in("/user.slice/session-1.scope", uid, world)
    }

    #[test]
    fn the_notice_names_the_queue_and_any_grant_and_spares_root() {
        let mut world = world("");
        lend(&mut world, BOB, "1");
        let alices = notice(ALICE, &world);
        assert!(alices.contains("no GPU") && alices.contains("for one: srun --gres=gpu:1"));
        assert!(alices.lines().all(|line| line.len() <= 80), "{alices}");
        let bobs = notice(BOB, &world);
        assert!(bobs.contains("You have GPU 1 until 2031-03-0"));
        assert!(!bobs.contains("for one"), "{bobs}");
        assert_eq!(notice(0, &world), "");
    }

    #[test]
    fn with_no_scheduler_the_notice_names_an_admin_and_no_command_of_theirs() {
        let mut world = world("");
        world.resolved.trees.clear();
        let notice = notice(ALICE, &world);
        assert!(notice.contains("ask an admin") && !notice.contains("gpu-gate grant"));
    }

    #[test]
    fn the_owner_of_a_job_is_told_of_its_gpus_only_if_logins_share_them() {
        let mut world = world("[logins]\nshare_job_gpus = true");
        start(&mut world, "7", ALICE, "2");
        start(&mut world, "8", BOB, "none");
        assert!(notice(ALICE, &world).contains("You have GPU 2 while your job 7 runs."));
        assert!(!notice(ALICE, &world).contains("no GPU"));
        assert!(notice(BOB, &world).contains("no GPU"));
        start(&mut world, "9", ALICE, "0");
        assert!(notice(ALICE, &world).contains("You have GPUs 0, 2 while your jobs run."));
        world.config.share_job_gpus = false;
        assert!(notice(ALICE, &world).contains("no GPU"));
    }

    #[test]
    fn a_login_is_part_of_the_job_whose_rule_the_filter_applies() {
        let mut world = world("");
        start(&mut world, "1", ALICE, "0");
        let cgroup = start(&mut world, "12", ALICE, "2,1");
        assert!(notice_in(&cgroup, ALICE, &world).ends_with("job 12, and has its GPUs: 1, 2."));

        start(&mut world, "13", ALICE, "3");
        world.jobs[2].cgroups = world.jobs[1].cgroups.clone();
        assert!(notice_in(&cgroup, ALICE, &world).contains("job 13,"));

        let slurm = world.resolved.trees.get_mut("slurm").unwrap();
        slurm.enforced_by_scheduler = Some(Vec::new());
        assert!(!notice_in(&cgroup, ALICE, &world).contains("part of job"));
    }

    #[test]
    fn a_suggested_rule_is_a_valid_config() {
        let parse = |text: String| Config::parse(&text).unwrap().access.remove(0);
        assert_eq!(
            parse(user_rule("LAB\\a\"b", &[0, 2].into())).users,
            ["LAB\\a\"b"]
        );
        assert_eq!(
            parse(cgroup_rule(r"system.slice/a\x2db.service", &[].into())).cgroups[0].as_str(),
            r"system.slice/a\x2db.service"
        );
    }
}
