//! `status`: the table of GPUs, and the lists below it.

use std::collections::BTreeSet;
use std::io::IsTerminal;
use std::time::Duration;

use jiff::tz::TimeZone;

use super::args;
use super::lending::recipient;
use super::listings::{WAITER_HEADINGS, waiter_row};
use super::table::{BAD, BOLD, Cell, DIM, DOUBTFUL, GOOD, PLAIN, Table, paint, width, wrap};
use super::{print_json, try_print_line};
use crate::error::{Cannot, Result};
use crate::gate::Gate;
use crate::policy::borrow;
use crate::policy::time::{show_duration, show_time};
use crate::report::borrowing::WaiterView;
use crate::report::status::{GpuStatus, HolderView, ProcessView, RuleView, State, Status};
use crate::text::{self, printable};

const REDRAW_EVERY: Duration = Duration::from_secs(2);
/// Without `--wide`, so that the GPUs stay on the screen.
const MOST_RULES_SHOWN: usize = 10;
const MOST_WAITERS_SHOWN: usize = 10;

pub fn status(gate: &Gate, args: &args::Status) -> Result<()> {
    loop {
        let status = super::current_status(gate)?;
        if args.format.json && !args.watch {
            return print_json(&status);
        }
        let shown = if args.format.json {
            text::json(&status).cannot(|| "print JSON")?
        } else {
            render(&status, args.wide)
        };
        if args.watch && !args.format.json && std::io::stdout().is_terminal() {
            // Written directly, since `print_line` strips every escape when colours are off.
            let _ = std::io::Write::write_all(&mut std::io::stdout(), b"\x1b[H\x1b[2J");
        }
        if !try_print_line(shown) || !args.watch {
            return Ok(());
        }
        std::thread::sleep(REDRAW_EVERY);
    }
}

pub fn state_style(state: State) -> anstyle::Style {
    match state {
        State::Enforcing => GOOD,
        State::Audit | State::NotSetUp => DOUBTFUL,
        State::Paused | State::Detached => BAD,
    }
}

fn render(status: &Status, wide: bool) -> String {
    let state = match status.paused_until {
        Some(end) => format!(
            "PAUSED: every GPU is open to everyone until {}",
            show_time(end, TimeZone::system())
        ),
        None => status.state.describe().to_owned(),
    };
    let mut parts = vec![format!(
        "{}: {}",
        paint(BOLD, printable(&status.host)),
        paint(state_style(status.state), state)
    )];
    if !status.gpus.is_empty() {
        parts.push(gpu_table(&status.gpus).render(width()));
    }
    if wide || status.gpus.iter().any(is_slice) {
        let names = name_table(&status.gpus, wide);
        parts.push(format!("\n{}", names.render(usize::MAX)));
    }
    if !status.waiters.is_empty() {
        parts.push(format!("\n{}", waiting_list(&status.waiters)));
    }
    if !status.rules.is_empty() {
        parts.push(format!("\n{}", rule_list(&status.rules, wide)));
    }
    if wide && status.gpus.iter().any(has_processes) {
        parts.push(format!(
            "\n{}",
            super::reclaim::process_table(status, |_| true).render(width())
        ));
    }
    if status.gpus.iter().any(|gpu| gpu.open_without_right) {
        parts.push(note(
            "! marks a process with no right to its GPU: see `gpu-gate reclaim`",
        ));
    }
    let mut processes = status
        .gpus
        .iter()
        .flat_map(|gpu| gpu.processes.iter().flatten());
    if processes.any(|process| process.open_only) {
        parts.push(paint(
            DIM,
            "( ) marks a process that has its GPU open, but does not use it",
        ));
    }
    for text in &status.notes {
        parts.push(note(text));
    }
    parts.join("\n")
}

fn waiting_list(waiters: &[WaiterView]) -> String {
    let mut table = Table::new(WAITER_HEADINGS);
    for waiter in waiters.iter().take(MOST_WAITERS_SHOWN) {
        table.row(waiter_row(waiter));
    }
    let mut list = table.render(width());
    if waiters.len() > MOST_WAITERS_SHOWN {
        let more = waiters.len() - MOST_WAITERS_SHOWN;
        list.push_str(&format!("\nand {more} more: see `gpu-gate queue`"));
    }
    list
}

/// Who has which GPUs by a rule of the config.
fn rule_list(rules: &[RuleView], wide: bool) -> String {
    let most = if wide { rules.len() } else { MOST_RULES_SHOWN };
    let mut table = Table::new(["RULE AT LINE", "GPUS", "FOR"]);
    for rule in rules.iter().take(most) {
        let gpus: Vec<String> = rule.gpus.iter().map(|gpu| gpu.label()).collect();
        let mut subjects = rule.users.clone();
        subjects.extend(rule.groups.iter().map(|group| format!("@{group}")));
        subjects.extend(rule.cgroups.iter().cloned());
        subjects.extend(rule.containers.iter().map(|name| format!("docker:{name}")));
        table.row([rule.line.to_string(), gpus.join(","), subjects.join(" ")]);
    }
    let mut list = table.render(width());
    if rules.len() > most {
        let more = rules.len() - most;
        list.push_str(&format!("\nand {more} more: see `gpu-gate status --wide`"));
    }
    list
}

fn note(text: &str) -> String {
    paint(DOUBTFUL, wrap(&printable(text), 2))
}

fn is_slice(gpu: &GpuStatus) -> bool {
    gpu.gpu.slice.is_some()
}

fn has_processes(gpu: &GpuStatus) -> bool {
    gpu.processes.as_ref().is_some_and(|all| !all.is_empty())
}

fn cell(style: anstyle::Style, text: &str) -> Cell {
    (style, text.to_owned())
}

/// The other names of each MIG slice, and if `wide`, of each whole GPU too.
fn name_table(gpus: &[GpuStatus], wide: bool) -> Table<4> {
    let mut table = Table::new(["GPU", "NODE", "PCI", "UUID"]);
    for GpuStatus { gpu, .. } in gpus.iter().filter(|gpu| wide || is_slice(gpu)) {
        let [node, pci, uuid] = [&gpu.node, &gpu.pci, &gpu.uuid]
            .map(|name| name.clone().unwrap_or_else(|| "-".to_owned()));
        table.row([gpu.label(), node, pci, uuid]);
    }
    table
}

/// A row for each GPU and slice, and another for each holder after its first.
fn gpu_table(gpus: &[GpuStatus]) -> Table<7> {
    let mut table = Table::new([
        "GPU",
        "MODEL",
        "HOLDER",
        "LEFT",
        "LOAD",
        "MEMORY",
        "PROCESSES",
    ]);
    for gpu in gpus {
        let mut holders: Vec<&HolderView> = gpu.holders.iter().collect();
        holders
            .dedup_by(|next, first| next.group.is_some() && next.group_grant == first.group_grant);
        let [holder, left] = match holders.first() {
            Some(holder) => holder_cells(holder),
            None => [no_holder_cell(gpu, gpus), cell(PLAIN, "-")],
        };
        table.styled_row([
            (PLAIN, gpu.gpu.label()),
            model_cell(gpu),
            holder,
            left,
            load_cell(gpu),
            memory_cell(gpu),
            processes_cell(gpu),
        ]);
        for other in holders.iter().skip(1) {
            let mut row: [Cell; 7] = Default::default();
            [row[2], row[3]] = holder_cells(other);
            table.styled_row(row);
        }
    }
    table
}

fn model_cell(gpu: &GpuStatus) -> Cell {
    if is_slice(gpu) {
        return cell(PLAIN, "MIG slice");
    }
    cell(PLAIN, gpu.model.trim_start_matches("NVIDIA "))
}

/// The HOLDER and LEFT columns.
fn holder_cells(holder: &HolderView) -> [Cell; 2] {
    let is_run = holder.scheduler.as_deref() == Some(borrow::RUN);
    let kind = if is_run { borrow::RUN } else { &holder.kind };
    let id = holder
        .group_grant
        .map_or(holder.id.clone(), |id| id.to_string());
    let who = format!(
        "{} {kind} {id}",
        recipient(&holder.user, holder.group.as_deref())
    );
    if holder.suspended {
        return [(DIM, who), cell(DIM, "waits")];
    }
    let left = match holder.seconds_left {
        Some(seconds) => show_duration(Duration::from_secs(seconds)),
        None => "-".to_owned(),
    };
    [(PLAIN, who), (PLAIN, left)]
}

/// The HOLDER column of a GPU or slice that no job or grant names.
fn no_holder_cell(gpu: &GpuStatus, all: &[GpuStatus]) -> Cell {
    let overlaps_a_held_unit = all.iter().any(|other| {
        other.gpu.index == gpu.gpu.index
            && is_slice(other) != is_slice(gpu)
            && !other.holders.is_empty()
    });
    if gpu.unreachable {
        cell(BAD, "unreachable")
    } else if gpu.drained.is_some() {
        cell(DOUBTFUL, "drained")
    } else if overlaps_a_held_unit && is_slice(gpu) {
        cell(DIM, "with its GPU")
    } else if overlaps_a_held_unit {
        cell(DIM, "see its slices")
    } else if gpu.in_use {
        cell(DOUBTFUL, "in use")
    } else {
        cell(GOOD, "free")
    }
}

fn load_cell(gpu: &GpuStatus) -> Cell {
    if let Some(seconds) = gpu.idle_seconds.filter(|&seconds| seconds > 0) {
        return (
            DOUBTFUL,
            format!("idle {}", show_duration(Duration::from_secs(seconds))),
        );
    }
    if gpu.idle {
        return cell(DOUBTFUL, "idle");
    }
    match gpu.load_percent {
        Some(load) => (PLAIN, format!("{load}%")),
        None => cell(PLAIN, "-"),
    }
}

fn memory_cell(gpu: &GpuStatus) -> Cell {
    let Some((used, total)) = gpu.memory_used_bytes.zip(gpu.memory_total_bytes) else {
        return cell(PLAIN, "-");
    };
    (
        PLAIN,
        format!("{:.1}/{:.0}G", gibibytes(used), gibibytes(total)),
    )
}

fn gibibytes(bytes: u64) -> f64 {
    bytes as f64 / f64::from(1 << 30)
}

/// Those with no right come first, marked with `!`, and those that only have it open come last. The
/// owner is left out only where the HOLDER column makes it plain: the process has a right, and its
/// owner holds the GPU now.
fn processes_cell(gpu: &GpuStatus) -> Cell {
    let Some(processes) = &gpu.processes else {
        return cell(PLAIN, "?");
    };
    let holders: BTreeSet<&String> = gpu
        .holders
        .iter()
        .filter(|holder| !holder.suspended && holder.group.is_none())
        .map(|holder| &holder.user)
        .collect();
    let mut processes: Vec<&ProcessView> = processes.iter().collect();
    processes.sort_by_key(|process| (process.open_only, process.has_right));
    let mut words = Vec::new();
    for process in processes {
        let word = if !process.has_right {
            format!("!{}:{}", process.user, process.name())
        } else if holders.contains(&process.user) {
            process.name()
        } else {
            format!("{}:{}", process.user, process.name())
        };
        words.push(if process.open_only {
            format!("({word})")
        } else {
            word
        });
    }
    let style = if gpu.used_without_right { BAD } else { PLAIN };
    (style, words.join(" "))
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn gpu(load: u32, holders: &[Value], processes: &[Value]) -> GpuStatus {
        let gpu = json!({
            "index": 0, "model": "A100", "holders": holders, "load_percent": load,
            "processes": processes, "idle": false, "used_without_right": false,
        });
        serde_json::from_value(gpu).unwrap()
    }

    fn holder(user: &str, suspended: bool) -> Value {
        json!({ "kind": "grant", "id": "1", "user": user, "suspended": suspended })
    }

    fn python(user: &str, has_right: bool) -> Value {
        json!({
            "pid": 1, "uid": 1, "user": user, "program": "python",
            "has_right": has_right, "reclaimable": false,
        })
    }

    #[test]
    fn a_gpu_that_is_only_open_is_free_and_one_in_use_is_not() {
        let mut monitor = python("root", true);
        monitor["open_only"] = json!(true);
        let mut gpu = gpu(0, &[], &[monitor, python("bob", true)]);
        assert_eq!(processes_cell(&gpu).1, "bob:python (root:python)");
        assert_eq!(no_holder_cell(&gpu, &[]).1, "free");
        gpu.in_use = true;
        assert_eq!(no_holder_cell(&gpu, &[]).1, "in use");
    }

    #[test]
    fn a_gpu_that_does_not_answer_is_not_called_free() {
        let mut lost = gpu(0, &[], &[]);
        lost.unreachable = true;
        assert_eq!(no_holder_cell(&lost, &[]).1, "unreachable");
    }

    #[test]
    fn a_long_list_of_rules_is_cut_unless_it_is_asked_for() {
        let rule = |line| RuleView {
            containers: Vec::new(),
            line,
            users: vec![format!("user{line}")],
            groups: vec!["lab".to_owned()],
            cgroups: Vec::new(),
            gpus: vec![gpu(0, &[], &[]).gpu],
        };
        let rules: Vec<RuleView> = (1..=12).map(rule).collect();
        let short = rule_list(&rules, false);
        assert!(short.contains("user10 @lab") && !short.contains("user11"));
        assert!(short.contains("and 2 more"), "{short}");
        assert!(rule_list(&rules, true).contains("user12"));
    }

    #[test]
    fn a_process_with_no_right_is_shown_with_its_owner_even_if_they_are_a_holder() {
        let processes = [
            python("bob", true),
            python("alice", false),
            python("bob", false),
        ];
        let gpu = gpu(
            50,
            &[holder("bob", false), holder("alice", true)],
            &processes,
        );
        assert_eq!(processes_cell(&gpu).1, "!alice:python !bob:python python");
    }
}
