//! The block with which `--audit` overrides the config's mode. A later setup removes it.

use std::collections::BTreeSet;
use std::path::Path;

use crate::error::{Error, Result};
use crate::gate::config_file::ConfigFile;
use crate::policy::config::Mode;
use crate::store::{CONFIG, Store};
use crate::wiring::{Block, Change, Text, take_apart};

/// The config as it will be, and the change that makes it so.
pub fn config_change(store: &Store, audit: bool) -> Result<(ConfigFile, Option<Change>)> {
    let current = ConfigFile::of_host(store)?;
    let file = Text::read(Path::new(CONFIG))?;
    let (text, present) = take_apart(&file.map(|file| file.text).unwrap_or_default());
    if let Some(line) = present
        .lines
        .iter()
        .find(|line| !line.is_empty() && !sets_mode(line))
    {
        return Err(Error::failed(format!(
            "{CONFIG} has {line:?} inside setup's own block, where it would be lost"
        ))
        .fix("move your lines below `# END gpu-gate`"));
    }
    let own = ConfigFile::from_text(text.clone()).unwrap_or(current);
    if !audit || own.config.mode == Mode::Audit {
        return Ok((own, None));
    }

    let block = Block {
        lines: vec![
            "mode = \"audit\"  # `gpu-gate setup` without --audit starts enforcing".to_owned(),
        ],
        disabled: lines_that_set_mode(&text),
        at_top: true,
    };
    let audited = ConfigFile::from_text(block.put_into(&text))?;
    let path = CONFIG.into();
    Ok((audited, Some(Change::Edit { path, block })))
}

fn sets_mode(line: &str) -> bool {
    let key = line.split('=').next().unwrap_or_default();
    key.trim()
        .trim_matches(['"', '\''])
        .eq_ignore_ascii_case("mode")
}

/// The numbers of the lines, above the first table, that set `mode`.
fn lines_that_set_mode(text: &str) -> BTreeSet<usize> {
    let mut numbers = BTreeSet::new();
    for (number, line) in text.trim_start_matches('\u{feff}').lines().enumerate() {
        if line.trim_start().starts_with('[') {
            break;
        }
        if sets_mode(line) {
            numbers.insert(number);
        }
    }
    numbers
}
