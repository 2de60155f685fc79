//! The commands and their flags. The man pages and completions are made from this too.

mod borrowing;
mod host;
mod lending;
mod reports;

use std::path::PathBuf;

use clap::{Args, Parser, Subcommand};

pub use self::borrowing::{Borrow, Run, Wish};
pub use self::host::{Check, DockerCommand, JobCommand, Pause, Setup};
pub use self::lending::{Extend, Grant, Revoke};
pub use self::reports::{History, Status, Usage};

/// Keep the GPUs of a shared server for batch jobs and for users with a grant
///
/// A login gets no GPU, a Slurm, HTCondor or PBS job gets exactly the GPUs that it was allocated,
/// and an admin can grant one for a while. The kernel does the refusing.
#[derive(Parser)]
#[command(
    name = "gpu-gate",
    version,
    max_term_width = 100,
    after_help = "\
Examples:
  sudo gpu-gate selftest                        try the filter on this host's GPUs
  sudo gpu-gate setup                           show the plan, ask, and gate this host
  gpu-gate status                               see who has which GPU
  gpu-gate why                                  find out why this shell has none
  gpu-gate run -- python train.py               take one, where the admin allows that
  sudo gpu-gate grant alice --gpus 0 --for 2h   let a user have one

Exit status: 0 done, 1 refused or failed, 2 wrong usage."
)]
pub struct Cli {
    #[command(subcommand)]
    pub command: Command,
}

#[derive(Args, Clone, Copy)]
pub struct Format {
    /// Print JSON
    #[arg(long)]
    pub json: bool,
}

#[derive(Subcommand)]
pub enum Command {
    /// Wire up PAM, the schedulers found and the units, and attach the filter
    #[command(after_help = "\
Examples:
  gpu-gate setup --dry-run    see every change as a diff
  gpu-gate setup --audit      refuse nothing, and record who would be refused
  gpu-gate setup --borrow     let people take GPUs for themselves
  gpu-gate setup --yes        enforce, without asking
  gpu-gate setup --root DIR   prepare an image that nodes boot from
  gpu-gate setup --undo       take it all out again")]
    Setup(Setup),

    /// Stop refusing until `resume` or the next boot; needs no daemon
    #[command(after_help = "Example:\n  gpu-gate pause --for 30m --reason 'driver test'")]
    Pause(Pause),

    /// Refuse again after `pause`; needs no daemon
    Resume,

    /// Put the config file in force, or say why it is refused
    Reload(Format),

    /// Show each GPU: holder, time left, load, memory and processes
    #[command(after_help = "\
Examples:
  gpu-gate status --watch
  gpu-gate status --json | jq '.gpus[] | select(.idle)'")]
    Status(Status),

    /// Explain what a process may open, by which rule, and what to do
    #[command(after_help = "Examples:\n  gpu-gate why\n  gpu-gate why $(pidof ollama)")]
    Why {
        /// The process; by default this one, which has the rights of its shell
        pid: Option<u32>,
        #[command(flatten)]
        format: Format,
    },

    /// Run a command on GPUs of its own, waiting for them if need be
    #[command(after_help = "\
Examples:
  gpu-gate run -- python train.py
  gpu-gate run -n 2 --for 8h -- torchrun --nproc-per-node 2 train.py")]
    Run(Run),

    /// Take GPUs for all your programs for a while, waiting for them if need be
    #[command(
        after_help = "Examples:\n  gpu-gate borrow\n  gpu-gate borrow -n 2 --for 3h --no-wait"
    )]
    Borrow(Borrow),

    /// Give back GPUs that you have borrowed or were granted
    Release {
        /// As `gpu-gate grants` shows them; by default all of yours
        #[arg(value_name = "ID")]
        ids: Vec<u64>,
    },

    /// List who is waiting for GPUs
    Queue(Format),

    /// Let a user or a group have GPUs for a while
    #[command(after_help = "\
Examples:
  gpu-gate grant alice --gpus 0,2 --for 2h --reason 'debugging a kernel'
  gpu-gate grant alice --count 1 --until 17:00
  gpu-gate grant alice --count 2 --for 3d --reserve
  gpu-gate grant @class --count 2 --for 2h")]
    Grant(Grant),

    /// Make a grant last longer
    #[command(after_help = "Example:\n  gpu-gate extend 7 --by 1h")]
    Extend(Extend),

    /// End grants now
    #[command(
        after_help = "Examples:\n  gpu-gate revoke 7 9\n  gpu-gate revoke --user alice --reclaim"
    )]
    Revoke(Revoke),

    /// Lend some GPUs to nobody new; whoever has one may finish
    #[command(after_help = "Example:\n  gpu-gate drain 3 --reason 'ECC errors'")]
    Drain {
        /// As for `grant --gpus`
        #[arg(value_name = "LIST")]
        gpus: String,
        /// Why; every user of this host can read it
        #[arg(
            long,
            value_name = "TEXT",
            default_value = "",
            hide_default_value = true
        )]
        reason: String,
    },

    /// Lend drained GPUs again
    Undrain {
        /// As for `grant --gpus`
        #[arg(value_name = "LIST")]
        gpus: String,
    },

    /// List who had which GPUs, from when to when
    #[command(after_help = "\
Examples:
  gpu-gate history --gpu-ids 3 --since 22:00
  gpu-gate history --user alice --since 7d")]
    History(History),

    /// Sum up the GPU-hours held, and of those the hours busy
    #[command(after_help = "\
Examples:
  gpu-gate usage --by day --since 7d
  gpu-gate usage --since 2031-03 --until 2031-04 --html march.html")]
    Usage(Usage),

    /// List the grants
    Grants(Format),

    /// List the jobs and their GPUs
    Jobs(Format),

    /// Sum up refused opens by user, unit and program
    #[command(after_help = "Example:\n  gpu-gate denials --since 1d")]
    Denials {
        /// How far back to look
        #[arg(
            long,
            value_name = "DURATION",
            default_value = "30d",
            allow_hyphen_values = true
        )]
        since: String,
        #[command(flatten)]
        format: Format,
    },

    /// Print metrics for Prometheus
    #[command(after_help = "\
Example:
  gpu-gate metrics --output /var/lib/prometheus/node-exporter/gpu-gate.prom")]
    Metrics {
        /// Replace this file in one step, as node_exporter's textfile collector needs
        #[arg(long, value_name = "FILE", conflicts_with = "json")]
        output: Option<PathBuf>,
        #[command(flatten)]
        format: Format,
    },

    /// List the processes that hold a GPU with no right to it, or end them
    #[command(after_help = "Examples:\n  gpu-gate reclaim\n  gpu-gate reclaim --yes")]
    Reclaim {
        /// Send them SIGTERM and, after the grace period, SIGKILL
        #[arg(short, long)]
        yes: bool,
        #[command(flatten)]
        format: Format,
    },

    /// Test the installation, and say how to fix what is wrong
    #[command(after_help = "\
Examples:
  sudo gpu-gate check --job
  gpu-gate check --config new.toml
  sudo gpu-gate check --config new.toml --host")]
    Check(Check),

    /// Try the filter on this machine's NVIDIA GPUs; needs no setup, and changes nothing
    #[command(after_help = "\
Examples:
  sudo gpu-gate selftest
  sudo gpu-gate selftest --json >report.json
  sudo env PATH=\"$PATH\" LD_LIBRARY_PATH=\"$LD_LIBRARY_PATH\" gpu-gate selftest")]
    Selftest(Format),

    /// Tell the gate about the jobs of any other scheduler
    #[command(subcommand)]
    Job(JobCommand),

    /// Serve D-Bus
    #[command(hide = true)]
    Daemon,
    /// What the units of Docker's proxy run
    #[command(hide = true, subcommand)]
    Docker(DockerCommand),
    /// Attach the filter from stored answers alone, as early boot must
    #[command(hide = true)]
    Start,
    /// Bring the filter up to date with the driver
    #[command(hide = true)]
    Sync {
        /// Even where a sandbox seems to forbid it
        #[arg(long)]
        here: bool,
    },
    /// End a pause whose time is up
    #[command(hide = true)]
    ResumeIfDue,
    /// Print NVML's readings
    #[command(hide = true)]
    Nvml {
        /// Store them for the daemon instead
        #[arg(long)]
        store: bool,
    },
    /// Try to open each GPU
    #[command(hide = true)]
    Probe,
    /// Look for GPUs, for the self-test
    #[command(hide = true)]
    SelftestLook { question: String },
    /// Keep the self-test's cgroup until standard input ends
    #[command(hide = true)]
    SelftestKeeper { cgroup: PathBuf },
    /// Write the files of a package below a directory
    #[command(hide = true)]
    InstallFiles { root: PathBuf },
    /// Fail if a scheduler still runs one of our hooks
    #[command(hide = true)]
    CheckUnwired,
    /// After an undo, cancel the placeholder jobs as soon as the scheduler answers
    #[command(hide = true)]
    CancelPlaceholders,
}
