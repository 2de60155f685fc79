//! What the filter adds to a permission check. `docs/development/performance.md` has the method.

use std::ffi::CString;
use std::time::Instant;

use rustix::fs::{Access, access};

use super::scratch::Scratch;
use crate::policy::cgroup::Pattern;
use crate::policy::fixtures::{self, ALICE};
use crate::policy::records::Job;
use crate::policy::rules::Rules;

const ROUNDS: usize = 21;
const CHECKS: u32 = 100_000;
const NODE: &str = "BENCH_NODE";

/// The child: nanoseconds for one `access(2)`, which runs the filter and needs no driver.
#[test]
#[ignore = "a child of the benchmark"]
fn time_checks() {
    let Ok(node) = std::env::var(NODE).map(|node| CString::new(node).unwrap()) else {
        return;
    };
    let start = Instant::now();
    for _ in 0..CHECKS {
        access(&node, Access::READ_OK).unwrap();
    }
    println!(
        "\nns={}",
        start.elapsed().as_secs_f64() * 1e9 / f64::from(CHECKS)
    );
}

/// A scratch cgroup with the rules of this many jobs, each three levels deep as Slurm's are.
fn with_jobs(count: usize) -> Scratch {
    let scratch = Scratch::below("", &format!("bench{count:05}")).unwrap();
    let mut world = fixtures::world("");
    fixtures::start(&mut world, "0", ALICE, "0");
    let template = world.jobs.remove(0);
    for id in 100_000..100_000 + count {
        let cgroup = format!("{}/gpu01_slurmstepd.scope/job_{id}", scratch.cgroup);
        world.jobs.push(Job {
            cgroups: vec![Pattern::parse(&cgroup).unwrap()],
            ..template.clone()
        });
    }
    scratch.write(&Rules::of(&world));
    if count > 0 {
        scratch.filter.attach().unwrap();
    }
    scratch
}

fn time_in(scratch: &Scratch) -> f64 {
    let mut child = scratch.enter("gpu01_slurmstepd.scope/job_100000/step_0/user/task_0/seventh");
    child
        .arg(std::env::current_exe().unwrap())
        .args(["--ignored", "--nocapture", "time_checks"]);
    let printed = child
        .env(NODE, scratch.node(fixtures::inventory().gpus[0].device))
        .output()
        .unwrap()
        .stdout;
    String::from_utf8(printed)
        .unwrap()
        .lines()
        .find_map(|line| line.strip_prefix("ns=")?.parse().ok())
        .expect("a timing")
}

#[test]
#[ignore = "needs root: make bench"]
fn a_jobs_permission_check() {
    let setups = [0, 1, 10_000].map(with_jobs);
    // In turns, so that a drift in the machine's speed touches all three alike.
    let rounds: Vec<[f64; 3]> = (0..ROUNDS)
        .map(|_| setups.each_ref().map(time_in))
        .collect();
    for (what, ours, beside) in [
        ("a job's GPU, seven deep / no filter", 1, 0),
        ("among 10,000 jobs / 1 job", 2, 1),
    ] {
        let [low, median, high] = quartiles(rounds.iter().map(|round| round[ours] / round[beside]));
        let [_, ours, _] = quartiles(rounds.iter().map(|round| round[ours]));
        let [_, beside, _] = quartiles(rounds.iter().map(|round| round[beside]));
        println!(
            "bench: {what}: {median:.2}x (quartiles {low:.2} to {high:.2}; \
             {ours:.0} ns / {beside:.0} ns)"
        );
    }
}

fn quartiles(values: impl Iterator<Item = f64>) -> [f64; 3] {
    let mut values: Vec<f64> = values.collect();
    values.sort_by(f64::total_cmp);
    [1, 2, 3].map(|quarter| values[values.len() * quarter / 4])
}
