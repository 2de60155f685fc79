//! Giving each event to the site's `[notify] command`, one at a time and in order.

use std::sync::mpsc::{self, SyncSender};
use std::time::Duration;

use crate::error::{Cannot, Result};
use crate::gate::Gate;
use crate::host::command::Program;
use crate::host::journal::OrWarn;
use crate::policy::event::Event;

const TIMEOUT: Duration = Duration::from_secs(20);
const MOST_QUEUED: usize = 1000;
/// systemd makes it up for each call, unless the site has made an account of this name.
const USER: &str = "gpu-gate-notify";

pub struct Notifier {
    gate: &'static Gate,
    queue: SyncSender<(Vec<String>, Event)>,
}

impl Notifier {
    pub fn start(gate: &'static Gate) -> Self {
        let (queue, queued) = mpsc::sync_channel::<(Vec<String>, Event)>(MOST_QUEUED);
        super::spawn("notify", move || {
            for (command, event) in queued {
                run(&command, &event)
                    .map_err(|error| error.context("[notify] command"))
                    .or_warn();
            }
        });
        Self { gate, queue }
    }

    /// Never waits.
    pub fn send(&self, events: Vec<Event>) {
        let settings = self.gate.settings().or_warn().unwrap_or_default();
        if settings.notify_command.is_empty() {
            return;
        }
        let mut dropped = 0;
        for event in events {
            let command = settings.notify_command.clone();
            if self.queue.try_send((command, event)).is_err() {
                dropped += 1;
            }
        }
        if dropped > 0 {
            tracing::warn!("the [notify] command is too slow, and misses {dropped} events");
        }
    }
}

fn run(command: &[String], event: &Event) -> Result<()> {
    let mut notice = serde_json::to_value(event).cannot(|| "encode the event")?;
    notice["host"] = crate::host::name().into();
    notice["text"] = crate::report::describe_event(event).into();
    let line = crate::text::json(&notice).cannot(|| "encode the event")? + "\n";
    // systemd would take a `$` for the start of a variable.
    let words = command.iter().map(|word| word.replace('$', "$$"));
    Program::new("systemd-run")
        .args(["--wait", "--pipe", "--quiet", "--collect"])
        .args([
            "--property=DynamicUser=yes",
            &format!("--property=User={USER}"),
        ])
        .args([
            "--property=DevicePolicy=closed",
            "--property=TimeoutStopSec=1",
        ])
        .args([
            &format!("--property=RuntimeMaxSec={}", TIMEOUT.as_secs()),
            "--",
        ])
        .args(words)
        .timeout(TIMEOUT * 2)
        .input(line.as_bytes())?
        .run()
        .map(drop)
}
