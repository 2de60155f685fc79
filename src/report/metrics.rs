//! The status in Prometheus's text format. Names and labels are a public interface.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::{self, Display};

use serde::Serialize;

use super::status::{GpuStatus, State, Status};
use crate::text::printable;

type Labels = Vec<(&'static str, String)>;

#[derive(Serialize)]
pub struct Family {
    name: String,
    help: &'static str,
    r#type: &'static str,
    samples: Vec<Sample>,
}

#[derive(Serialize)]
struct Sample {
    labels: BTreeMap<&'static str, String>,
    value: i128,
}

fn family<V: Into<i128>>(
    name: &str,
    help: &'static str,
    samples: impl IntoIterator<Item = (Labels, V)>,
) -> Family {
    let is_counter = name.ends_with("_total");
    let mut family = Family {
        name: format!("gpu_gate_{name}"),
        help,
        r#type: if is_counter { "counter" } else { "gauge" },
        samples: Vec::new(),
    };
    for (labels, value) in samples {
        family.samples.push(Sample {
            labels: labels.into_iter().collect(),
            value: value.into(),
        });
    }
    family
}

impl Display for Family {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let name = &self.name;
        writeln!(f, "# HELP {name} {}", self.help)?;
        writeln!(f, "# TYPE {name} {}", self.r#type)?;
        for sample in &self.samples {
            writeln!(f, "{name}{} {}", show_labels(&sample.labels), sample.value)?;
        }
        Ok(())
    }
}

/// `{a="1",b="2"}`, or nothing if there are none.
fn show_labels(labels: &BTreeMap<&'static str, String>) -> String {
    if labels.is_empty() {
        return String::new();
    }
    let pairs: Vec<String> = labels
        .iter()
        .map(|(name, value)| format!("{name}=\"{}\"", escape_label(value)))
        .collect();
    format!("{{{}}}", pairs.join(","))
}

/// Prometheus has escapes only for `\`, `"` and a line break. Any other character that a terminal
/// would obey is replaced by its [`printable`] form.
fn escape_label(value: &str) -> String {
    let lines: Vec<String> = value
        .split('\n')
        .map(|line| printable(line).replace('\\', r"\\").replace('"', "\\\""))
        .collect();
    lines.join(r"\n")
}

pub fn families(status: &Status, gpu_seconds: BTreeMap<String, u64>) -> Vec<Family> {
    let is_enforcing = status.state == State::Enforcing;
    let whole_gpus = status.gpus.iter().filter(|gpu| gpu.gpu.slice.is_none());
    let waits = status.waiters.iter().map(|waiter| waiter.seconds_waited);
    vec![
        family(
            "enforcing",
            "Whether the kernel refuses GPUs.",
            unlabelled(is_enforcing),
        ),
        family("state", "The state that the gate is in.", states(status)),
        family(
            "daemon_up",
            "Whether the daemon answers.",
            unlabelled(status.daemon_running),
        ),
        family(
            "gpus",
            "Whole GPUs that the driver shows.",
            unlabelled(whole_gpus.count() as u64),
        ),
        family(
            "jobs",
            "Jobs with a record.",
            unlabelled(status.jobs.len() as u64),
        ),
        family(
            "grants",
            "Grants that have not ended.",
            unlabelled(status.grants.len() as u64),
        ),
        family(
            "grant_end_timestamp_seconds",
            "When each grant ends.",
            grant_ends(status),
        ),
        family(
            "gpu_holder",
            "The jobs and grants that hold each GPU; 0 while a grant is suspended.",
            holders(status),
        ),
        family(
            "gpu_idle",
            "Whether a GPU is held but idle.",
            for_each_gpu(status, |gpu| gpu.idle),
        ),
        family(
            "gpu_used_without_right",
            "Whether a process uses a GPU that it could not open now.",
            for_each_gpu(status, |gpu| gpu.used_without_right),
        ),
        family(
            "gpu_open_without_right",
            "Whether a process has a GPU open that it could not open now, in use or not.",
            for_each_gpu(status, |gpu| gpu.open_without_right),
        ),
        family(
            "gpu_unreachable",
            "Whether the driver lists a GPU that does not answer.",
            for_each_gpu(status, |gpu| gpu.unreachable),
        ),
        family(
            "gpu_drained",
            "Whether an admin has drained a GPU.",
            for_each_gpu(status, |gpu| gpu.drained.is_some()),
        ),
        family(
            "gpu_idle_seconds",
            "For how long a borrowed GPU has had no load.",
            idle_times(status),
        ),
        family(
            "gpu_user_without_right",
            "Each user whose process uses a GPU that it could not open now.",
            users_without_right(status),
        ),
        family(
            "gpu_seconds_total",
            "For how long each user has held GPUs since the boot, summed over GPUs.",
            gpu_seconds
                .into_iter()
                .map(|(user, seconds)| (vec![("user", user)], seconds)),
        ),
        family(
            "waiters",
            "Requests on the waiting list.",
            unlabelled(status.waiters.len() as u64),
        ),
        family(
            "longest_wait_seconds",
            "For how long the oldest of them has waited.",
            unlabelled(waits.max().unwrap_or(0)),
        ),
        family(
            "denials_total",
            "Opens by callers with no GPU that were refused, or in audit mode would have been.",
            status.denials_total.map(|total| (Labels::new(), total)),
        ),
        family(
            "holder_denials_total",
            "The same for callers with a right to another GPU. CUDA and NVML try every GPU.",
            status
                .holder_denials_total
                .map(|total| (Labels::new(), total)),
        ),
    ]
}

fn unlabelled<V>(value: V) -> [(Labels, V); 1] {
    [(Labels::new(), value)]
}

fn gpu_labels(gpu: &GpuStatus) -> Labels {
    vec![
        ("gpu", gpu.gpu.label()),
        ("uuid", gpu.gpu.uuid.clone().unwrap_or_default()),
    ]
}

fn for_each_gpu(status: &Status, value: fn(&GpuStatus) -> bool) -> Vec<(Labels, bool)> {
    status
        .gpus
        .iter()
        .map(|gpu| (gpu_labels(gpu), value(gpu)))
        .collect()
}

fn idle_times(status: &Status) -> Vec<(Labels, u64)> {
    let gpus = status.gpus.iter();
    gpus.filter_map(|gpu| Some((gpu_labels(gpu), gpu.idle_seconds?)))
        .collect()
}

fn users_without_right(status: &Status) -> BTreeSet<(Labels, bool)> {
    let mut samples = BTreeSet::new();
    for gpu in &status.gpus {
        let processes = gpu.processes.iter().flatten();
        for process in processes.filter(|process| !process.has_right && !process.open_only) {
            let mut labels = gpu_labels(gpu);
            labels.push(("user", process.user.clone()));
            samples.insert((labels, true));
        }
    }
    samples
}

fn states(status: &Status) -> Vec<(Labels, bool)> {
    let mut samples = Vec::new();
    for (state, name) in [
        (State::Enforcing, "enforcing"),
        (State::Audit, "audit"),
        (State::Paused, "paused"),
        (State::Detached, "detached"),
        (State::NotSetUp, "not_set_up"),
    ] {
        samples.push((vec![("state", name.to_owned())], state == status.state));
    }
    samples
}

fn grant_ends(status: &Status) -> Vec<(Labels, i64)> {
    let mut samples = Vec::new();
    for grant in &status.grants {
        let labels = vec![("id", grant.id.to_string()), ("user", grant.user.clone())];
        samples.push((labels, grant.until.as_second()));
    }
    samples
}

fn holders(status: &Status) -> Vec<(Labels, bool)> {
    let mut samples = Vec::new();
    for gpu in &status.gpus {
        for holder in &gpu.holders {
            let kind = holder.scheduler.as_ref().unwrap_or(&holder.kind);
            let mut labels = gpu_labels(gpu);
            labels.push(("kind", kind.clone()));
            labels.push(("id", holder.id.clone()));
            labels.push(("user", holder.user.clone()));
            samples.push((labels, !holder.suspended));
        }
    }
    samples
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_cannot_end_its_label_or_its_line() {
        let text = family(
            "x",
            "Help.",
            [(vec![("user", "LAB\\a\"} 1\nforged".to_owned())], 1)],
        )
        .to_string();
        assert_eq!(
            text.lines().last().unwrap(),
            r#"gpu_gate_x{user="LAB\\a\"} 1\nforged"} 1"#
        );
    }

    #[test]
    fn a_label_carries_nothing_that_a_terminal_would_obey() {
        assert_eq!(
            escape_label("\x1b[2J\r\u{9b}\u{202e}é"),
            r"\\u{1b}[2J\\r\\u{9b}\\u{202e}é"
        );
    }
}
