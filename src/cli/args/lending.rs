//! The flags of `grant`, `extend` and `revoke`.

use clap::{ArgGroup, Args};

use super::Format;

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
    #[arg(long = "for", hide = true, value_parser = refuse_for)]
    length: Option<String>,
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
    #[arg(group = "which", value_name = "ID", value_parser = parse_id)]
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
    #[command(flatten)]
    pub format: Format,
}

/// It could mean from now, or from the grant's end.
fn refuse_for(_: &str) -> Result<String, &'static str> {
    Err("say --by for how much longer, or --until for the new end")
}

fn parse_id(text: &str) -> Result<u64, &'static str> {
    text.parse()
        .map_err(|_| "a grant's id is a number; for all of a user's grants, say --user NAME")
}
