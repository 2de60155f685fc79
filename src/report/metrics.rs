//! The status in Prometheus's text format. Names and labels are a public interface.

use std::collections::BTreeMap;
use std::fmt::{self, Display};

use serde::Serialize;

use super::status::{GpuStatus, State, Status};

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
    Family {
        name: format!("gpu_gate_{name}"),
        help,
        r#type: if name.ends_with("_total") {
            "counter"
        } else {
            "gauge"
        },
        samples: samples
            .into_iter()
            .map(|(labels, value)| Sample {
                labels: labels.into_iter().collect(),
                value: value.into(),
            })
            .collect(),
    }
}

impl Display for Family {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self {
            name,
            help,
            r#type: kind,
            samples,
        } = self;
        writeln!(f, "# HELP {name} {help}\n# TYPE {name} {kind}")?;
        for Sample { labels, value } in samples {
            let escape = |value: &str| {
                value
                    .replace('\\', r"\\")
                    .replace('"', "\\\"")
                    .replace('\n', r"\n")
            };
            let labels: Vec<String> = labels
                .iter()
                .map(|(name, value)| format!("{name}=\"{}\"", escape(value)))
                .collect();
            let labels = if labels.is_empty() {
                String::new()
            } else {
                format!("{{{}}}", labels.join(","))
            };
            writeln!(f, "{name}{labels} {value}")?;
        }
        Ok(())
    }
}

pub fn families(status: &Status) -> Vec<Family> {
    let one = |value: u64| [(Labels::new(), value)];
    let labels = |gpu: &GpuStatus| {
        vec![
            ("gpu", gpu.gpu.label()),
            ("uuid", gpu.gpu.uuid.clone().unwrap_or_default()),
        ]
    };
    let each_gpu = |value: fn(&GpuStatus) -> bool| {
        status
            .gpus
            .iter()
            .map(move |gpu| (labels(gpu), u8::from(value(gpu))))
    };
    let states = [
        (State::Enforcing, "enforcing"),
        (State::Audit, "audit"),
        (State::Paused, "paused"),
        (State::Detached, "detached"),
        (State::NotSetUp, "not_set_up"),
    ];
    let holders = status.gpus.iter().flat_map(|gpu| {
        gpu.holders.iter().map(move |holder| {
            let kind = holder
                .scheduler
                .clone()
                .unwrap_or_else(|| holder.kind.clone());
            let who = [
                ("kind", kind),
                ("id", holder.id.clone()),
                ("user", holder.user.clone()),
            ];
            (
                labels(gpu).into_iter().chain(who).collect(),
                u8::from(!holder.suspended),
            )
        })
    });
    let ends = status.grants.iter().map(|grant| {
        (
            vec![("id", grant.id.to_string()), ("user", grant.user.clone())],
            grant.until.as_second(),
        )
    });
    vec![
        family(
            "enforcing",
            "Whether the kernel refuses GPUs.",
            one((status.state == State::Enforcing).into()),
        ),
        family(
            "state",
            "The state that the gate is in.",
            states.map(|(state, name)| {
                (
                    vec![("state", name.to_owned())],
                    u8::from(state == status.state),
                )
            }),
        ),
        family(
            "daemon_up",
            "Whether the daemon answers.",
            one(status.daemon_running.into()),
        ),
        family(
            "gpus",
            "Whole GPUs that the driver shows.",
            one(status
                .gpus
                .iter()
                .filter(|gpu| gpu.gpu.slice.is_none())
                .count() as u64),
        ),
        family("jobs", "Jobs with a record.", one(status.jobs.len() as u64)),
        family(
            "grants",
            "Grants that have not ended.",
            one(status.grants.len() as u64),
        ),
        family("grant_end_timestamp_seconds", "When each grant ends.", ends),
        family(
            "gpu_holder",
            "The jobs and grants that hold each GPU; 0 while a grant is suspended.",
            holders,
        ),
        family(
            "gpu_idle",
            "Whether a GPU is held but idle.",
            each_gpu(|gpu| gpu.idle),
        ),
        family(
            "gpu_used_without_right",
            "Whether a process has a GPU open that it could not open now.",
            each_gpu(|gpu| gpu.used_without_right),
        ),
        family(
            "denials_total",
            "Opens that were refused, or in audit mode would have been.",
            status.denials_total.into_iter().flat_map(one),
        ),
    ]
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
}
