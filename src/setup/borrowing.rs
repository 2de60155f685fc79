//! The rule that `setup --borrow` writes, and what setup says of borrowing.

use crate::error::{Error, Result};
use crate::policy::world::World;
use crate::store::CONFIG;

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
