//! The rule that `setup --borrow` adds to the config. From then on it is the admin's own, so
//! neither a later setup nor an undo takes it out.

use std::path::Path;

use crate::error::{Error, Result};
use crate::policy::world::World;
use crate::store::CONFIG;
use crate::wiring::{Action, Change, Text, diff};

/// Everyone may have half of the GPUs for a day.
pub fn rule_for(gpus: usize) -> Result<String> {
    if gpus == 0 {
        return Err(
            Error::failed("no GPU was found, so --borrow cannot choose a limit").fix(format!(
                "load the driver, or write a [[borrow]] rule in {CONFIG}"
            )),
        );
    }
    Ok(format!(
        "# Who may take GPUs with `gpu-gate run` and `gpu-gate borrow`. See gpu-gate.toml(5).\n\
         [[borrow]]\ngpus = \"all\"\nmax_gpus = {}\nmax_duration = \"24h\"\n",
        (gpus / 2).max(1)
    ))
}

pub fn with_rule(text: &str, rule: &str) -> String {
    let gap = match text {
        "" => "",
        _ if text.ends_with('\n') => "\n",
        _ => "\n\n",
    };
    format!("{text}{gap}{rule}")
}

pub fn change(rule: String) -> Result<Change> {
    let path = Path::new(CONFIG);
    let old = Text::read(path)?.map(|file| file.text).unwrap_or_default();
    Ok(Change::Action(Action {
        shown: diff(path, &old, &with_rule(&old, &rule)),
        is_done: false,
        writes: vec![path.to_owned()],
        run: Box::new(move || Text::rewrite(Path::new(CONFIG), |old| with_rule(old, &rule))),
        undo: Vec::new(),
    }))
}

/// What people can do on the host from now on.
pub fn closing_words(world: &World) -> String {
    let mut ways = Vec::new();
    if !world.config.borrow.is_empty() {
        ways.push("with `gpu-gate run -- COMMAND` or `gpu-gate borrow`".to_owned());
    }
    ways.extend(
        world
            .resolved
            .trees
            .values()
            .map(|tree| format!("from {}", tree.title)),
    );
    ways.push("from you, with `gpu-gate grant`".to_owned());
    let mut words = format!("People get GPUs {}.", ways.join(", or "));
    if world.config.borrow.is_empty() {
        words += " To let them take GPUs for themselves, run `gpu-gate setup --borrow`.";
    } else {
        words += &format!(" The limits on borrowing are in {CONFIG}.");
    }
    words
}
