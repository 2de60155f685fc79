//! The flags of the commands that set up and check a host, and of those that other programs run.

use std::path::PathBuf;

use clap::{Args, Subcommand};

use super::Format;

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
    /// Prepare the image in this directory, so that nodes which boot from it are gated
    #[arg(long, value_name = "DIR", conflicts_with_all = ["borrow", "docker"])]
    pub root: Option<PathBuf>,
    #[command(flatten)]
    pub format: Format,
}

#[derive(Args)]
pub struct Pause {
    /// Resume by itself after this long: 90s, 30m or 2h
    #[arg(long = "for", value_name = "DURATION", allow_hyphen_values = true)]
    pub length: Option<String>,
    /// Why, for the journal
    #[arg(
        long,
        value_name = "TEXT",
        default_value = "",
        hide_default_value = true
    )]
    pub reason: String,
}

#[derive(Args)]
pub struct Check {
    /// Validate only this file; needs no rights
    #[arg(long, value_name = "FILE", conflicts_with = "job")]
    pub config: Option<PathBuf>,
    /// With --config, also see that this host has its users, groups and GPUs; needs root
    #[arg(long, requires = "config")]
    pub host: bool,
    /// Also run a real one-GPU job through each scheduler
    #[arg(long)]
    pub job: bool,
    #[command(flatten)]
    pub format: Format,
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
