//! The flags of `status`, `history` and `usage`.

use std::path::PathBuf;

use clap::Args;

use super::Format;
use crate::report::history;
use crate::report::usage::{self, By};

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
