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
    let (share, mut changes) = (root.join("usr/share"), assets::under(&root)?);
    changes
        .extend(PAGES.map(|(name, text)| Change::file(share.join("man").join(name), text, 0o644)));
    // The generators would offer the hidden commands too.
    let all = Cli::command();
    let visible = all
        .get_subcommands()
        .filter(|command| !command.is_hide_set())
        .cloned()
        .collect::<Vec<_>>();
    for (shell, name) in COMPLETIONS {
        let mut script = Vec::new();
        clap_complete::generate(
            shell,
            &mut clap::Command::new("gpu-gate").subcommands(visible.clone()),
            "gpu-gate",
            &mut script,
        );
        changes.push(Change::file(share.join(name), script, 0o644));
    }
    changes.iter().try_for_each(Change::make)?;
    let pages = share.join("man/man1");
    disk::make_directory(&pages)?;
    clap_mangen::generate_to(Cli::command(), &pages)
        .cannot(|| format!("write the manual to {}", pages.display()))
}
