//! What `usage` costs on a long event log.

use gpu_gate_node::Node;

use super::scale::report_at_most;
use super::{USED, counting_node, numbers};
use crate::month::{EVENTS, empty_log};

const USAGE: &str = "gpu-gate usage --since 2020-01 --until 2020-02 --json";

/// Jobs of 25 users on 8 GPUs in January 2020, with an event every two seconds.
const WRITE_JOBS: &str = r#"BEGIN {
    for (n = 0; n < events; n++) {
        job = n % 2 ? (n - 15) / 2 : n / 2; at = 2 * n
        printf "{\"format\":1,\"time\":\"2020-01-%02dT%02d:%02d:%02dZ\",\"boot_id\":\"earlier\",\"since_boot\":{\"secs\":%d,\"nanos\":0},\"event\":%s,\"job\":{\"scheduler\":\"slurm\",\"id\":\"%d\",\"title\":\"Slurm\",\"user\":{\"uid\":%d,\"name\":\"user%d\"},\"gpus\":[{\"gpu\":\"GPU-7c1e52a4-90d3-4b6f-8a17-3e5c0d9b2f6%d\",\"label\":\"0\"}],\"started\":{\"secs\":0,\"nanos\":0}}}\n",
            1 + at / 86400, at / 3600 % 24, at / 60 % 60, at % 60, at,
            n % 2 ? "\"job_end\",\"cause\":\"ended\"" : "\"job_start\"", job, 2000 + job % 25, job % 25, job % 8
    }
}"#;

/// The instructions of one run, and the KiB at the peak of another.
fn measure(node: &Node, events: u32) -> (Vec<f64>, f64) {
    node.put("/tmp/jobs.awk", WRITE_JOBS);
    numbers(
        node,
        &format!("awk -v events={events} -f /tmp/jobs.awk >{EVENTS}/2020-01.jsonl"),
    );
    let measured = format!(
        "import json, resource, subprocess
report = json.loads(subprocess.check_output('{USAGE}'.split()))
assert abs(report['total']['hours_held'] * 3600 / ({events} / 2 * 30) - 1) < 0.01, report
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
    );
    node.put("/tmp/measured.py", measured);
    let peak = numbers(node, "python3 /tmp/measured.py")[0];
    let count =
        format!("{USED}; used; before=$now; {USAGE} >/dev/null; used; echo $((now - before))");
    (numbers(node, &count), peak)
}

#[test]
#[ignore = "a benchmark: make bench"]
fn counted_usage_over_a_million_events() {
    let node = counting_node();
    let _log = empty_log(&node);
    let _down = crate::support::stop_daemon(&node);
    let [(few, _), (many, peak)] = [100_000, 1_000_000].map(|events| measure(&node, events));
    println!("bench: usage over a million events: {peak} KiB at its peak");
    report_at_most(12.0, "usage over a million events / 100,000", &many, &few);
    assert!(peak * 1024.0 <= 50e6);
}
