//! From the options of a D-Bus call for the history to its report. All of it may block.

use clap::ValueEnum;

use crate::bus::wire::{Dictionary, Options};
use crate::error::{Error, Result};
use crate::gate::Gate;
use crate::report::history::{self, HistoryEntry, HistoryQuery};
use crate::report::usage::{self, By, Usage, UsageReport};

pub fn history(gate: &Gate, options: Dictionary) -> Result<Vec<HistoryEntry>> {
    let options = Options::new(options, &["since", "until", "user", "gpus"])?;
    let since = options.optional_text("since")?;
    let until = options.optional_text("until")?;
    let user = options.optional_text("user")?;
    let gpus = options.optional_text("gpus")?;
    let query = HistoryQuery {
        since: since.as_deref().unwrap_or(history::DEFAULT_SINCE),
        until: until.as_deref(),
        user: user.as_deref(),
        gpus: gpus.as_deref(),
    };
    history::history(gate, &query)
}

pub fn usage(gate: &Gate, options: Dictionary) -> Result<UsageReport> {
    let options = Options::new(options, &["since", "until", "by"])?;
    let by = match options.optional_text("by")? {
        Some(name) => By::from_str(&name, true)
            .map_err(|_| Error::invalid("the option by must be user, group, gpu or day"))?,
        None => By::User,
    };
    let since = options.optional_text("since")?;
    let since = since.as_deref().unwrap_or(usage::DEFAULT_SINCE);
    let until = options.optional_text("until")?;
    Usage::gather(gate, since, until.as_deref(), false)?.report(by)
}
