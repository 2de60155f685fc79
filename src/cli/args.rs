//! The commands and their flags. The man pages and completions are made from this too.

use std::ffi::OsString;
use std::path::PathBuf;

use clap::{ArgGroup, Args, Parser, Subcommand};

use crate::report::history;
use crate::report::usage::{self, By};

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
  gpu-gate setup --undo       take it all out again")]
    Setup(Setup),

    /// Stop refusing until `resume` or the next boot; needs no daemon
    #[command(after_help = "Example:\n  gpu-gate pause --reason 'driver test'")]
    Pause {
        /// Why, for the journal
        #[arg(
            long,
            value_name = "TEXT",
            default_value = "",
            hide_default_value = true
        )]
        reason: String,
    },

    /// Refuse again after `pause`; needs no daemon
    Resume,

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
    #[command(
        after_help = "Examples:\n  sudo gpu-gate check --job\n  gpu-gate check --config new.toml"
    )]
    Check {
        /// Validate only this file; needs no rights
        #[arg(long, value_name = "FILE", conflicts_with = "job")]
        config: Option<PathBuf>,
        /// Also run a real one-GPU job through each scheduler
        #[arg(long)]
        job: bool,
        #[command(flatten)]
        format: Format,
    },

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
    /// Have the daemon read the config
    #[command(hide = true)]
    Reload,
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

#[derive(Subcommand)]
pub enum DockerCommand {
    /// Serve the listening socket on standard input
    Listen {
        /// Take only the clients that the first listener leaves waiting
        #[arg(long)]
        spare: bool,
    },
    /// Serve the connection on standard input
    Connection,
    /// Put the proxy's socket in the place of Docker's
    TakeSocket,
    /// Put Docker's socket back
    GiveSocketBack,
}

#[derive(Args)]
pub struct Setup {
    /// Do not ask
    #[arg(short, long)]
    pub yes: bool,
    /// Show the changes and make none
    #[arg(short = 'n', long)]
    pub dry_run: bool,
    /// Refuse nothing, and record who would be refused
    #[arg(long, conflicts_with = "undo")]
    pub audit: bool,
    /// Let everyone borrow GPUs, by adding a rule to the config
    #[arg(long, conflicts_with = "undo")]
    pub borrow: bool,
    /// Give each Docker container the GPUs of whoever starts it
    #[arg(long, conflicts_with = "undo")]
    pub docker: bool,
    /// Take out everything that setup put in
    #[arg(long)]
    pub undo: bool,
}

#[derive(Args)]
pub struct Status {
    /// Redraw every two seconds
    #[arg(short, long)]
    pub watch: bool,
    /// Also list each GPU's node, PCI address and UUID, and every process
    #[arg(long)]
    pub wide: bool,
    #[command(flatten)]
    pub format: Format,
}

#[derive(Args)]
pub struct History {
    /// Only these GPUs, as `gpu-gate status` numbers them today: 0,2 or 0-3
    #[arg(long, value_name = "LIST", allow_hyphen_values = true)]
    pub gpu_ids: Option<String>,
    /// Only this user
    #[arg(long)]
    pub user: Option<String>,
    /// From then: 12h, 22:00, 2031-03-04 or "2031-03-04 17:00"
    #[arg(long, value_name = "TIME", default_value = history::DEFAULT_SINCE, allow_hyphen_values = true)]
    pub since: String,
    /// Until then, instead of now; a date means the start of that day
    #[arg(long, value_name = "TIME", allow_hyphen_values = true)]
    pub until: Option<String>,
    #[command(flatten)]
    pub format: Format,
}

#[derive(Args)]
pub struct Usage {
    /// From then: 7d, 2031-03, 2031-03-04 or "2031-03-04 17:00"
    #[arg(long, value_name = "TIME", default_value = usage::DEFAULT_SINCE, allow_hyphen_values = true)]
    pub since: String,
    /// Until then, instead of now; a date or a month means its start
    #[arg(long, value_name = "TIME", allow_hyphen_values = true)]
    pub until: Option<String>,
    /// What to sum by
    #[arg(long, default_value = "user", ignore_case = true)]
    pub by: By,
    /// Print CSV
    #[arg(long, conflicts_with = "json")]
    pub csv: bool,
    /// Write a web page with charts to this file
    #[arg(long, value_name = "FILE", conflicts_with_all = ["json", "csv", "by"])]
    pub html: Option<PathBuf>,
    #[command(flatten)]
    pub format: Format,
}

#[derive(Args)]
pub struct Wish {
    /// How many GPUs; by default 1
    #[arg(short = 'n', long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    pub count: Option<u32>,
    /// These very GPUs, as `gpu-gate status` numbers them: 0,2 or 0-3
    #[arg(long, value_name = "LIST", conflicts_with_all = ["count", "partition", "account"], allow_hyphen_values = true)]
    pub gpu_ids: Option<String>,
    #[arg(long, hide = true, value_parser = refuse_gpus)]
    gpus: Option<String>,
    /// For this long: 90m, 3h or 2d; by default 2h to borrow, and the host's limit to run
    #[arg(long = "for", value_name = "DURATION", allow_hyphen_values = true)]
    pub length: Option<String>,
    /// Why; every user of this host can read it
    #[arg(
        long,
        value_name = "TEXT",
        default_value = "",
        hide_default_value = true
    )]
    pub reason: String,
    /// Fail if the GPUs cannot be had at once
    #[arg(long)]
    pub no_wait: bool,
    /// Give up after waiting this long
    #[arg(
        long,
        value_name = "DURATION",
        conflicts_with = "no_wait",
        allow_hyphen_values = true
    )]
    pub wait: Option<String>,
    /// Under Slurm, the partition
    #[arg(long, value_name = "NAME")]
    pub partition: Option<String>,
    /// Under Slurm, the account to charge
    #[arg(long, value_name = "NAME")]
    pub account: Option<String>,
}

/// In other tools `--gpus 2` is a count, and in `grant` it is GPU 2.
fn refuse_gpus(_: &str) -> Result<String, &'static str> {
    Err("say --count for how many GPUs, or --gpu-ids for which")
}

#[derive(Args)]
pub struct Borrow {
    #[command(flatten)]
    pub wish: Wish,
    #[command(flatten)]
    pub format: Format,
}

#[derive(Args)]
pub struct Run {
    #[command(flatten)]
    pub wish: Wish,
    /// The command and its arguments
    #[arg(required = true, trailing_var_arg = true)]
    pub command: Vec<OsString>,
}

#[derive(Args)]
#[command(group(ArgGroup::new("which").required(true)))]
#[command(group(ArgGroup::new("term").required(true)))]
pub struct Grant {
    /// A name that `getent passwd` knows, or @GROUP for all of a group's members
    pub user: String,
    /// Indexes as in `gpu-gate status` (0,2 or 0-3), GPU-<uuid>, MIG-<uuid>, /dev/nvidia3, a PCI
    /// address, or all
    #[arg(
        long,
        visible_alias = "gpu-ids",
        value_name = "LIST",
        group = "which",
        allow_hyphen_values = true
    )]
    pub gpus: Option<String>,
    /// Any this many free GPUs
    #[arg(long, value_name = "N", group = "which")]
    #[arg(value_parser = clap::value_parser!(u32).range(1..))]
    pub count: Option<u32>,
    /// For this long: 45s, 90m, 1h30m, 2d or 2-00:00:00
    #[arg(
        long = "for",
        value_name = "DURATION",
        group = "term",
        allow_hyphen_values = true
    )]
    pub length: Option<String>,
    /// Until then: 17:00, "2031-03-04 17:00" or 2031-03-04T16:00:00Z
    #[arg(long, value_name = "TIME", group = "term")]
    pub until: Option<String>,
    /// Why; every user of this host can read it
    #[arg(
        long,
        value_name = "TEXT",
        default_value = "",
        hide_default_value = true
    )]
    pub reason: String,
    /// Share GPUs that a job or another grant holds
    #[arg(long, conflicts_with = "count")]
    pub force: bool,
    /// Hold the GPUs in Slurm with a placeholder job, so that no job can take them
    #[arg(long, conflicts_with = "gpus")]
    pub reserve: bool,
    #[command(flatten)]
    pub format: Format,
}

#[derive(Args)]
#[command(group(ArgGroup::new("term").required(true)))]
pub struct Extend {
    /// As `gpu-gate grants` shows it
    pub id: u64,
    /// By this long
    #[arg(
        long,
        value_name = "DURATION",
        group = "term",
        allow_hyphen_values = true
    )]
    pub by: Option<String>,
    /// Until then
    #[arg(long, value_name = "TIME", group = "term")]
    pub until: Option<String>,
    #[command(flatten)]
    pub format: Format,
}

#[derive(Args)]
#[command(group(ArgGroup::new("which").required(true)))]
pub struct Revoke {
    /// As `gpu-gate grants` shows them
    #[arg(group = "which", value_name = "ID")]
    pub ids: Vec<u64>,
    /// All of this user's grants
    #[arg(long, group = "which")]
    pub user: Option<String>,
    /// Also end the user's processes that still hold the GPUs
    #[arg(long)]
    pub reclaim: bool,
    /// Why, for the journal
    #[arg(
        long,
        value_name = "TEXT",
        default_value = "",
        hide_default_value = true
    )]
    pub reason: String,
}

#[derive(Subcommand)]
pub enum JobCommand {
    /// Give a cgroup exactly these GPUs, and print its CUDA_VISIBLE_DEVICES
    #[command(after_help = "\
Example:
  gpu-gate job start --scheduler local --id 7 --user alice \\
      --cgroup system.slice/job-7.service --gpus 0,1")]
    Start {
        /// A name of your choice
        #[arg(long, value_name = "NAME")]
        scheduler: String,
        /// The job's id; starting it again replaces its rule
        #[arg(long)]
        id: String,
        /// The job's owner
        #[arg(long)]
        user: String,
        /// The job's own cgroup, which need not exist yet
        #[arg(long, value_name = "PATH")]
        cgroup: String,
        /// As for `grant`, or none
        #[arg(long, value_name = "LIST")]
        gpus: String,
    },
    /// Remove a job's rule
    End {
        /// As given to `job start`
        #[arg(long, value_name = "NAME")]
        scheduler: String,
        /// As given to `job start`
        #[arg(long)]
        id: String,
    },
}
