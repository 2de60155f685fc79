//! What to tell someone who has no GPU: the same words at login, in `why` and in `denials`.

use std::collections::BTreeSet;

use crate::gate::grants::{gpus_of, term_of};
use crate::policy::config::Mode;
use crate::policy::records::Job;
use crate::policy::rules::{Rules, Source};
use crate::policy::verdict::Opener;
use crate::policy::world::World;
use crate::text::{self, list, printable};

/// A rule to paste into the config: for the service at `cgroup`, or if that is empty, for `user`.
pub fn access_rule(user: &str, cgroup: &str, gpus: &BTreeSet<usize>) -> String {
    let (key, name) = if cgroup.is_empty() {
        ("users", user)
    } else {
        ("cgroups", cgroup)
    };
    let gpus = if gpus.is_empty() {
        "all".to_owned()
    } else {
        list(gpus).replace(' ', "")
    };
    // A JSON string is a TOML string too.
    let name = serde_json::Value::from(printable(name));
    format!("    [[access]]\n    {key} = [{name}]\n    gpus = \"{gpus}\"")
}

pub fn ways_to_a_gpu(world: &World) -> Vec<String> {
    let queues: Vec<String> = world
        .resolved
        .trees
        .values()
        .map(|tree| format!("ask {} for one: {}", tree.title, tree.queue_command))
        .collect();
    if queues.is_empty() {
        vec!["ask an admin to lend you one with `gpu-gate grant`".to_owned()]
    } else {
        queues
    }
}

/// Names the jobs that the gate leaves every GPU to.
pub fn unconfined_jobs(world: &World) -> Option<String> {
    let jobs: Vec<&Job> = world
        .jobs
        .iter()
        .filter(|job| job.is_unconfined())
        .collect();
    (!jobs.is_empty()).then(|| {
        format!(
            "{} began while the gate was not enforcing, with host-wide numbers in CUDA_VISIBLE_DEVICES, and so {} \
             unconfined until the end",
            list(&jobs),
            if jobs.len() == 1 { "stays" } else { "stay" }
        )
    })
}

/// Names the running jobs whose numbers mean other GPUs once the gate is lifted.
pub fn disturbed_jobs(world: &World) -> Option<String> {
    let jobs: Vec<&Job> = world
        .jobs
        .iter()
        .filter(|job| job.is_disturbed_by_lifting(&world.inventory))
        .collect();
    (!jobs.is_empty()).then(|| {
        format!(
            "While every GPU is open, the numbers in CUDA_VISIBLE_DEVICES mean other GPUs for {}. Programs that \
             already use their GPUs go on; those that start now may use someone else's.",
            list(jobs)
        )
    })
}

/// The few lines that a terminal login sees. Empty for those whom the gate does not concern.
pub fn login_notice(opener: &Opener, world: &World) -> String {
    if opener.uid < world.first_regular_uid() || world.config.mode == Mode::Audit {
        return String::new();
    }
    let rules = Rules::of(world);
    if let Some(Source::Job(key)) = rules.cgroup_rule(&opener.cgroup).map(|rule| &rule.source) {
        let gpus = world
            .job(key)
            .map(|job| world.inventory.resolve_all(&job.gpus))
            .unwrap_or_default();
        return format!(
            "gpu-gate: this login is part of job {}, and has its GPUs: {}.",
            printable(&key.id),
            list(gpus)
        );
    }
    let mut lines = Vec::new();
    for grant in world.grants_to(opener.uid) {
        lines.push(format!(
            "You have {} {}.",
            gpus_of(grant, world),
            term_of(grant, world)
        ));
    }
    for rule in world.config.access.iter().filter(|rule| {
        world
            .access_accounts(rule)
            .iter()
            .any(|user| user.uid == opener.uid)
    }) {
        lines.push(format!(
            "You may always use {}.",
            text::gpus(world.access_units(rule))
        ));
    }
    let start = if lines.is_empty() {
        "A login has no GPU on this host. You can\n         "
    } else {
        "You can also"
    };
    lines.push(format!(
        "{start} {}",
        ways_to_a_gpu(world).join("\n          or ")
    ));
    lines.push("See also `gpu-gate status` and `gpu-gate why`.".to_owned());
    format!("gpu-gate: {}", lines.join("\n          "))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::policy::config::Config;
    use crate::policy::fixtures::*;

    #[test]
    fn the_notice_names_the_queue_and_any_grant_and_spares_root() {
        let mut world = world("");
        let notice = |uid, world: &World| {
            login_notice(
                &Opener {
                    uid,
                    ..Opener::default()
                },
                world,
            )
        };
        lend(&mut world, BOB, "1");
        assert!(
            notice(ALICE, &world).contains("no GPU")
                && notice(ALICE, &world).contains("srun --gres=gpu:1")
        );
        assert!(notice(BOB, &world).contains("You have GPU 1 until 2031-03-0"));
        assert!(
            notice(ALICE, &world).lines().all(|line| line.len() <= 80),
            "{}",
            notice(ALICE, &world)
        );
        assert_eq!(notice(0, &world), "");
    }

    #[test]
    fn a_suggested_rule_is_a_valid_config() {
        let parse = |text: String| Config::parse(&text).unwrap().access.remove(0);
        assert_eq!(
            parse(access_rule("LAB\\a\"b", "", &[0, 2].into())).users,
            ["LAB\\a\"b"]
        );
        assert_eq!(
            parse(access_rule("", r"system.slice/a\x2db.service", &[].into())).cgroups[0].as_str(),
            r"system.slice/a\x2db.service"
        );
    }
}
