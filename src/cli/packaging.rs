//! The files of a package, with the manual and the shell completions.

use std::path::Path;

use clap::CommandFactory;
use clap_complete::Shell;

use super::args::Cli;
use crate::error::{Cannot, Result};
use crate::host::disk;
use crate::setup::assets;
use crate::wiring::Change;

const PAGES: [(&str, &str); 2] = [
    (
        "man5/gpu-gate.toml.5",
        include_str!("../../docs/man/gpu-gate.toml.5"),
    ),
    (
        "man8/pam_gpu_gate.8",
        include_str!("../../docs/man/pam_gpu_gate.8"),
    ),
];

const COMPLETIONS: [(Shell, &str); 3] = [
    (Shell::Bash, "bash-completion/completions/gpu-gate"),
    (Shell::Zsh, "zsh/vendor-completions/_gpu-gate"),
    (Shell::Fish, "fish/vendor_completions.d/gpu-gate.fish"),
];

pub fn install_files(root: &Path) -> Result<()> {
    let root = std::path::absolute(root).cannot(|| format!("find {}", root.display()))?;
    let share = root.join("usr/share");
    let mut changes = assets::under(&root)?;
    for (name, text) in PAGES {
        changes.push(Change::file(share.join("man").join(name), text, 0o644));
    }
    for (shell, name) in COMPLETIONS {
        changes.push(Change::file(share.join(name), completions(shell), 0o644));
    }
    for change in &changes {
        change.make()?;
    }
    let pages = share.join("man/man1");
    disk::make_directory(&pages)?;
    clap_mangen::generate_to(Cli::command(), &pages)
        .cannot(|| format!("write the manual to {}", pages.display()))
}

fn completions(shell: Shell) -> Vec<u8> {
    // The generator would offer the hidden commands too, so it gets a copy without them.
    let all = Cli::command();
    let visible = all
        .get_subcommands()
        .filter(|command| !command.is_hide_set());
    let mut command = clap::Command::new("gpu-gate").subcommands(visible.cloned());
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut command, "gpu-gate", &mut script);
    script
}
