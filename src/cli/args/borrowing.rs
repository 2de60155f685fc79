//! The flags of `borrow` and `run`.

use std::ffi::OsString;

use clap::Args;

use super::Format;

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
