//! A site's jobs before setup, in audit mode, enforcing, paused and after undo.

use gpu_gate_node::{ALL, NONE, Node, opened, quote};

use super::Site;
use super::host::AT_SITE;
use crate::support::{SLURM_CONF, SNAPSHOT, assert_has, cuda_uses, installed_only, lines_to_add};

/// One line for each task. `/opt/site/report` may add to what must not change.
const TASK: &str = r#"echo "task $SLURM_PROCID of $SLURM_STEP_GPUS, $SITE $(sh /opt/site/report 2>/dev/null)|$(gpu-probe --summary)|visible=$CUDA_VISIBLE_DEVICES""#;

/// What a job's owner would notice.
#[derive(Debug, PartialEq)]
struct Task {
    identity: String,
    /// The minors that CUDA would compute on.
    uses: Vec<u32>,
}

/// Runs each job. With `is_confined`, it must open no GPU that its tasks do not use.
#[track_caller]
fn run_jobs(node: &Node, site: &Site, is_confined: bool) -> Vec<Vec<Task>> {
    let commands = site
        .jobs
        .iter()
        .map(|options| format!("srun -Q {options} bash -c {} | sort; echo --", quote(TASK)));
    let script = format!(
        "{AT_SITE}; set -o pipefail; gpu-probe; echo --; {}",
        commands.collect::<Vec<_>>().join("\n")
    );
    let printed = node.user("alice").run(&script) + "\n";
    let mut outputs = printed.split_terminator("--\n");
    assert_eq!(
        opened(outputs.next().unwrap()),
        if is_confined { &NONE[..] } else { &ALL },
        "in the login"
    );

    let mut jobs = Vec::new();
    for output in outputs {
        let reports: Vec<String> = output.lines().map(|line| line.replace('|', "\n")).collect();
        let task = |report: &String| Task {
            identity: report.lines().next().unwrap().to_owned(),
            uses: cuda_uses(report),
        };
        let tasks: Vec<Task> = reports.iter().map(task).collect();
        assert!(!tasks.is_empty(), "a job printed nothing in:\n{printed}");
        if is_confined {
            for minor in reports.iter().flat_map(|report| opened(report)) {
                assert!(
                    tasks.iter().any(|task| task.uses.contains(&minor)),
                    "a job opened {minor} in:\n{printed}"
                );
            }
        }
        jobs.push(tasks);
    }
    assert_eq!(jobs.len(), site.jobs.len());
    jobs
}

fn add_the_lines_that_setup_asks_for(node: &Node) {
    let lines = lines_to_add(&node.try_run("gpu-gate setup --dry-run").refusal());
    node.run(&format!(
        "{AT_SITE}; echo '{lines}' >>{SLURM_CONF}; scontrol reconfigure"
    ));
    node.wait_until("gpu-gate setup --dry-run");
}

fn assert_reserves_one_gpu_or_refuses(node: &Node, site: &Site) {
    let request = "gpu-gate grant alice --count 1 --for 1h --reserve --json";
    if site.is_exclusive {
        return assert_has(
            &node.try_run(request).refusal(),
            &[
                "would keep other users off all 8 GPUs",
                "reserve all of its GPUs",
            ],
        );
    }
    let grant = node.json(request);
    assert_eq!(grant["gpus"].as_array().unwrap().len(), 1, "{grant}");
    assert_eq!(
        opened(&node.run("setpriv --reuid=alice gpu-probe")).len(),
        1
    );
    node.run(&format!("gpu-gate revoke {}", grant["id"]));
    node.wait_until(&format!("{AT_SITE}; [[ ! $(squeue -h -u root) ]]"));
}

pub fn assert_jobs_run_as_before(site: Site) {
    let node = installed_only();
    let Some(_hosted) = site.host_on(&node) else {
        return;
    };
    let bob_runs = format!("{AT_SITE}; [[ $(squeue -h -u bob -o %T) == RUNNING ]]");
    if !site.is_exclusive {
        node.user("bob").run(&format!(
            "{AT_SITE}; sbatch --gres=gpu:1 -o /dev/null --wrap 'sleep infinity'"
        ));
        node.wait_until(&format!("{bob_runs} && pgrep -u bob -x sleep"));
    }
    let before = run_jobs(&node, &site, false);
    assert!(
        !before[0][0].uses.is_empty(),
        "the site's first job has no GPU: {before:?}"
    );
    if site.admin_adds_hooks {
        add_the_lines_that_setup_asks_for(&node);
    }
    let files = node.run(SNAPSHOT);

    let plan = node.run("gpu-gate setup --audit --yes");
    assert!(!plan.contains("No scheduler"), "{plan}");
    assert_eq!(run_jobs(&node, &site, false), before, "in audit mode");

    node.run("gpu-gate setup --yes");
    assert_eq!(run_jobs(&node, &site, true), before, "enforcing");
    let task_prologs = node.run(&format!(
        "{AT_SITE}; scontrol show config | grep -c '^TaskProlog.*gpu-gate' || true"
    ));
    assert_eq!(
        task_prologs == "0",
        site.constrains_devices,
        "our TaskProlog is wired where it is needed"
    );
    node.run("gpu-gate check --job");
    assert_reserves_one_gpu_or_refuses(&node, &site);

    node.run("gpu-gate pause");
    assert_eq!(run_jobs(&node, &site, false), before, "paused");

    node.run("gpu-gate resume; gpu-gate setup --undo --yes");
    assert_eq!(run_jobs(&node, &site, false), before, "after undo");
    assert_eq!(node.run(SNAPSHOT), files);
    assert_eq!(node.try_run(&bob_runs).success(), !site.is_exclusive);
}

pub fn assert_refused_and_untouched(site: Site, cause_and_fix: &[&str]) {
    let node = installed_only();
    let Some(_hosted) = site.host_on(&node) else {
        return;
    };
    crate::support::assert_setup_stops(&node, cause_and_fix);
    for options in site.jobs {
        assert_eq!(
            opened(
                &node
                    .user("alice")
                    .run(&format!("{AT_SITE}; srun {options} gpu-probe"))
            )
            .len(),
            ALL.len()
        );
    }
}
