//! `status` and `why`.

use std::io::IsTerminal;
use std::time::Duration;

use super::args::{self, Format};
use super::table::{BAD, BOLD, DIM, DOUBTFUL, GOOD, PLAIN, Table, paint, width, wrap};
use super::{print_json, print_line, try_print_line};
use crate::bus::client;
use crate::error::{Cannot, Result};
use crate::gate;
use crate::host::{process::Process, users};
use crate::policy::time::show_duration;
use crate::report::status::{GpuStatus, HolderView, State, Status};
use crate::report::why::Why;
use crate::text::{self, printable};

const REDRAW_EVERY: Duration = Duration::from_secs(2);

pub fn status(args: &args::Status) -> Result<()> {
    loop {
        let status = client::status();
        let shown = match (args.format.json, args.watch) {
            (true, false) => return print_json(&status),
            (true, true) => serde_json::to_string(&status).cannot(|| "print JSON")?,
            (false, _) => render(&status, args.wide),
        };
        if args.watch && !args.format.json && std::io::stdout().is_terminal() {
            // Clearing the screen is no colour, so it goes past the stream that may strip those.
            let _ = std::io::Write::write_all(&mut std::io::stdout(), b"\x1b[H\x1b[2J");
        }
        if !try_print_line(shown) || !args.watch {
            return Ok(());
        }
        std::thread::sleep(REDRAW_EVERY);
    }
}

fn state_style(state: State) -> anstyle::Style {
    match state {
        State::Enforcing => GOOD,
        State::Audit | State::NotSetUp => DOUBTFUL,
        State::Paused | State::Detached => BAD,
    }
}

fn render(status: &Status, wide: bool) -> String {
    let mut parts = vec![format!(
        "{}: {}",
        paint(BOLD, printable(&status.host)),
        paint(state_style(status.state), status.state.describe())
    )];
    if !status.gpus.is_empty() {
        let mut table = Table::new([
            "GPU",
            "MODEL",
            "HOLDER",
            "LEFT",
            "LOAD",
            "MEMORY",
            "PROCESSES",
        ]);
        status
            .gpus
            .iter()
            .for_each(|gpu| add_rows(&mut table, gpu, status));
        parts.push(table.render(width()));
    }
    if wide || status.gpus.iter().any(|gpu| gpu.gpu.slice.is_some()) {
        let mut names = Table::new(["GPU", "NODE", "PCI", "UUID"]);
        for gpu in status
            .gpus
            .iter()
            .map(|gpu| &gpu.gpu)
            .filter(|gpu| wide || gpu.slice.is_some())
        {
            let [node, pci, uuid] = [&gpu.node, &gpu.pci, &gpu.uuid]
                .map(|name| name.clone().unwrap_or_else(|| "-".to_owned()));
            names.row([gpu.label(), node, pci, uuid]);
        }
        parts.push(format!("\n{}", names.render(usize::MAX)));
    }
    if wide
        && status
            .gpus
            .iter()
            .flat_map(|gpu| &gpu.processes)
            .any(|processes| !processes.is_empty())
    {
        parts.push(format!(
            "\n{}",
            super::lending::process_table(status, |_| true).render(width())
        ));
    }
    let trespass = status
        .gpus
        .iter()
        .any(|gpu| gpu.used_without_right)
        .then(|| "! marks a process with no right to its GPU: see `gpu-gate reclaim`".to_owned());
    parts.extend(
        trespass
            .iter()
            .chain(&status.notes)
            .map(|note| paint(DOUBTFUL, wrap(&printable(note), 2))),
    );
    parts.join("\n")
}

fn add_rows(table: &mut Table<7>, gpu: &GpuStatus, status: &Status) {
    let holder = |holder: &HolderView| {
        let style = if holder.suspended { DIM } else { PLAIN };
        let left = holder.seconds_left.map_or("-".to_owned(), |left| {
            show_duration(Duration::from_secs(left))
        });
        [
            (
                style,
                format!("{} {} {}", holder.user, holder.kind, holder.id),
            ),
            (
                style,
                if holder.suspended {
                    "waits".to_owned()
                } else {
                    left
                },
            ),
        ]
    };
    let is_part_held = status.gpus.iter().any(|other| {
        other.gpu.index == gpu.gpu.index
            && other.gpu.slice.is_some() != gpu.gpu.slice.is_some()
            && !other.holders.is_empty()
    });
    let unheld = match (is_part_held, gpu.gpu.slice) {
        (false, _) => (GOOD, "free"),
        (true, None) => (DIM, "see its slices"),
        (true, Some(_)) => (DIM, "with its GPU"),
    };
    let mut holders = gpu.holders.iter().map(holder);
    let [first, left] = holders
        .next()
        .unwrap_or([(unheld.0, unheld.1.to_owned()), (PLAIN, "-".to_owned())]);
    let gibibytes = |bytes: u64| bytes as f64 / f64::from(1 << 30);
    let memory = gpu
        .memory_used_bytes
        .zip(gpu.memory_total_bytes)
        .map(|(used, total)| format!("{:.1}/{:.0}G", gibibytes(used), gibibytes(total)));
    let load = if gpu.idle {
        (DOUBTFUL, "idle".to_owned())
    } else {
        (
            PLAIN,
            gpu.load_percent
                .map_or("-".to_owned(), |load| format!("{load}%")),
        )
    };
    let mut processes: Vec<_> = gpu.processes.iter().flatten().collect();
    processes.sort_by_key(|process| process.has_right);
    let processes = processes.iter().map(|process| {
        let is_holders = gpu.holders.iter().any(|holder| holder.user == process.user);
        let owner = if is_holders {
            String::new()
        } else {
            format!("{}:", process.user)
        };
        format!(
            "{}{owner}{}",
            if process.has_right { "" } else { "!" },
            process.program
        )
    });
    table.styled_row([
        (PLAIN, gpu.gpu.label()),
        (
            PLAIN,
            if gpu.gpu.slice.is_some() {
                "MIG slice"
            } else {
                gpu.model.trim_start_matches("NVIDIA ")
            }
            .to_owned(),
        ),
        first,
        left,
        load,
        (PLAIN, memory.unwrap_or_else(|| "-".to_owned())),
        (
            if gpu.used_without_right { BAD } else { PLAIN },
            if gpu.processes.is_some() {
                processes.collect::<Vec<_>>().join(" ")
            } else {
                "?".to_owned()
            },
        ),
    ]);
    for [other, left] in holders {
        let blank = || (PLAIN, String::new());
        table.styled_row([blank(), blank(), other, left, blank(), blank(), blank()]);
    }
}

pub fn why(pid: Option<u32>, format: Format) -> Result<()> {
    let process = Process::read(pid.unwrap_or_else(std::process::id))?;
    let world = gate::look();
    let why = Why::of(
        &process,
        &users::by_uid(process.uid),
        State::of(&world),
        &world,
    );
    if format.json {
        return print_json(&why);
    }
    let subject = if pid.is_some() {
        format!("Process {} ({})", why.pid, why.program)
    } else {
        "This process".to_owned()
    };
    let open = text::gpus(
        why.gpus
            .iter()
            .filter(|answer| answer.opens)
            .map(|answer| answer.gpu.label()),
    );
    print_line(paint(
        BOLD,
        printable(&format!("{subject} of {} may open {open}.", why.user)),
    ));
    print_line(printable(&format!("Its cgroup is {}.", why.cgroup)));
    if why.state != State::Enforcing {
        print_line(paint(
            state_style(why.state),
            format!("The gate is {}.", why.state.describe()),
        ));
        print_line("If it were enforcing:");
    }
    if why.gpus.is_empty() {
        print_line("No GPU was found; is the driver loaded?");
    }
    let mut seen = Vec::new();
    for answer in &why.gpus {
        let key = (answer.allowed, &answer.explanation);
        if !seen.contains(&key) {
            seen.push(key);
            let gpus = text::gpus(
                why.gpus
                    .iter()
                    .filter(|other| (other.allowed, &other.explanation) == key)
                    .map(|other| other.gpu.label()),
            );
            let verdict = if answer.allowed {
                paint(GOOD, "allowed")
            } else {
                paint(BAD, "refused")
            };
            print_line(format!(
                "  {verdict}  {}",
                wrap(&format!("{gpus}: {}", answer.explanation), 11)
            ));
        }
    }
    if !why.advice.is_empty() {
        print_line("What to do:");
        why.advice.iter().for_each(|advice| {
            print_line(format!(
                "  - {}",
                if advice.contains('\n') {
                    advice.clone()
                } else {
                    wrap(advice, 4)
                }
            ))
        });
    }
    Ok(())
}
