//! What `--borrow` and `--docker` add to the config. From then on it is the admin's own, so neither
//! a later setup nor an undo takes it out.

use std::path::Path;

use crate::error::Result;
use crate::store::CONFIG;
use crate::wiring::{Action, Change, Text, diff};

pub fn appended(text: &str, addition: &str) -> String {
    let gap = match text {
        "" => "",
        _ if text.ends_with('\n') => "\n",
        _ => "\n\n",
    };
    format!("{text}{gap}{addition}")
}

/// The change that appends `additions` to the config, if there are any.
pub fn change(additions: &[String]) -> Result<Option<Change>> {
    if additions.is_empty() {
        return Ok(None);
    }
    let addition = additions.join("\n");
    let path = Path::new(CONFIG);
    let old = Text::read(path)?.map(|file| file.text).unwrap_or_default();
    Ok(Some(Change::Action(Action {
        shown: diff(path, &old, &appended(&old, &addition)),
        is_done: false,
        writes: vec![path.to_owned()],
        run: Box::new(move || Text::rewrite(Path::new(CONFIG), |old| appended(old, &addition))),
        undo: Vec::new(),
    })))
}
