//! The lines that make Slurm run our hooks beside a site's own.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use super::conf::{Conf, Line};
use super::hooks::{ALL, PROLOG, TASK_PROLOG, key_of};
use super::scripts::Scripts;
use super::version::Version;
use crate::error::{Error, Result};
use crate::scheduler::Hook;
use crate::wiring::{Block, Change};

/// Holds the scripts that run our hook and then the site's, where Slurm takes only one line.
pub const CHAIN_DIRECTORY: &str = "/etc/gpu-gate/slurm";

/// A slurm.conf as one slurmd reads it.
pub struct HookLines<'a> {
    pub conf: &'a Conf,
    pub version: Version,
    pub scripts: &'a Scripts<'a>,
}

impl<'a> HookLines<'a> {
    /// Whether another line for this hook would add to those before it, and not replace them.
    fn adds_up(&self, hook: &Hook) -> bool {
        hook.name != TASK_PROLOG.name && self.version.takes_several_prologs()
    }

    /// The lines with the hook's key that Slurm acts on, each with its value.
    pub fn in_effect(&self, hook: &Hook) -> Vec<(&'a Line, &'a str)> {
        let key = key_of(hook);
        let mut lines: Vec<_> = self
            .conf
            .lines_with(key)
            .filter_map(|line| Some((line, line.get(key)?)))
            .collect();
        if self.adds_up(hook) {
            return lines;
        }
        // Only the last line counts.
        lines.split_off(lines.len().saturating_sub(1))
    }

    /// The line that makes Slurm run `hook`, if there is one.
    pub fn that_runs(&self, hook: &Hook) -> Option<&'a Line> {
        self.in_effect(hook)
            .into_iter()
            .find(|(_, value)| self.scripts.runs(value, hook))
            .map(|(line, _)| line)
    }

    /// The site's script that a line of ours would replace.
    fn in_the_way_of(&self, hook: &Hook) -> Option<&'a str> {
        if self.adds_up(hook) {
            None
        } else {
            self.conf
                .get(key_of(hook))
                .filter(|value| !value.is_empty())
        }
    }

    /// A script of setup's in `directory` that Slurm does not need: `wanted` does not include it,
    /// and no line runs it.
    pub fn leftover_script(&self, directory: &Path, wanted: &[Change]) -> Option<PathBuf> {
        for hook in &ALL {
            let script = directory.join(key_of(hook).to_lowercase());
            let is_wanted = wanted.iter().any(|change| change.path() == Some(&script));
            let lines = self.in_effect(hook);
            let is_run = lines
                .iter()
                .any(|(_, value)| self.scripts.reaches(value, &script));
            if script.exists() && !is_wanted && !is_run {
                return Some(script);
            }
        }
        None
    }

    /// What an admin must do by hand to add a hook.
    pub fn step_to_add(&self, hook: &Hook) -> String {
        match self.in_the_way_of(hook) {
            Some(own) => format!(
                "    (call {} from {own}, and pass on its output and its failure)",
                hook.path()
            ),
            None => format!("    {}={}", key_of(hook), hook.path()),
        }
    }

    /// The changes that add `missing` to the file `main`, and comment `spare` out.
    pub fn edits(
        &self,
        main: &Path,
        missing: &[&Hook],
        spare: Option<&Line>,
    ) -> Result<Vec<Change>> {
        let mut changes = Vec::new();
        let mut blocks: BTreeMap<PathBuf, Block> = BTreeMap::new();
        if let Some(line) = spare {
            disable(line, &mut blocks)?;
        }
        for hook in missing {
            let key = key_of(hook);
            let mut program = hook.path();
            if let Some(own) = self.in_the_way_of(hook) {
                for line in self.conf.lines_with(key) {
                    disable(line, &mut blocks)?;
                }
                program = format!("{CHAIN_DIRECTORY}/{}", key.to_lowercase());
                changes.push(Change::file(
                    &program,
                    chain(hook, &self.scripts.expand(own).to_string_lossy()),
                    0o755,
                ));
            }
            let block = blocks.entry(main.to_owned()).or_default();
            block.lines.push(format!("{key}={program}"));
            // What the site's Prolog starts for a job must find the job's rule in place.
            block.at_top |=
                hook.name == PROLOG.name && self.adds_up(hook) && !self.in_effect(hook).is_empty();
        }
        changes.extend(
            blocks
                .into_iter()
                .map(|(path, block)| Change::Edit { path, block }),
        );
        Ok(changes)
    }
}

fn disable(line: &Line, blocks: &mut BTreeMap<PathBuf, Block>) -> Result<()> {
    if line.pairs.len() > 1 {
        return Err(Error::failed(format!(
            "{} has several settings, and setup must comment one of them out",
            line.place()
        ))
        .fix("put each on a line of its own"));
    }
    blocks
        .entry(line.file.clone())
        .or_default()
        .disabled
        .extend(line.span.clone());
    Ok(())
}

/// A script that runs our hook and then the site's, and fails if either does.
fn chain(hook: &Hook, own: &str) -> String {
    let own_quoted = format!("'{}'", own.replace('\'', r"'\''"));
    let run_own = if own.contains(['*', '?', '[']) && hook.name != TASK_PROLOG.name {
        // Slurm runs a pattern's files in reverse order, stops at a failure, and fails on no match.
        format!(
            "IFS=\npattern={own_quoted}\n\
             set --\nfor script in $pattern; do set -- \"$script\" \"$@\"; done\n\
             for script; do \"$script\" || exit; done"
        )
    } else {
        format!("exec {own_quoted}")
    };
    let key = key_of(hook);
    let path = hook.path();
    format!(
        "#!/bin/sh\n# Written by gpu-gate setup, because Slurm takes only one {key} line.\n\
         {path} || exit\n{run_own}\n"
    )
}

#[cfg(test)]
mod tests {
    use super::super::conf::tests::conf;

    use super::*;

    /// Each changed file with the lines that it gets, or for a script its last line.
    fn wired(main: &str, site: &str, version: Version) -> Vec<String> {
        let scripts = Scripts {
            conf_directory: Path::new("/etc/slurm"),
            node_name: "n7",
        };
        let lines = HookLines {
            conf: &conf(main, site),
            version,
            scripts: &scripts,
        };
        let changes = lines
            .edits(Path::new("/etc/slurm/slurm.conf"), &ALL.each_ref(), None)
            .unwrap();
        let show = |change| match change {
            Change::Edit { path, block } => {
                let place = if block.at_top { "first: " } else { "" };
                format!(
                    "{} {:?} {place}{}",
                    path.display(),
                    block.disabled,
                    block.lines.join(" ")
                )
            }
            Change::File { content, .. } => String::from_utf8(content)
                .unwrap()
                .lines()
                .last()
                .unwrap()
                .to_owned(),
            _ => panic!("Slurm's wiring is only files"),
        };
        changes
            .into_iter()
            .map(show)
            .map(|line| line.replace("/usr/libexec/gpu-gate/slurm-", ""))
            .collect()
    }

    #[test]
    fn our_prolog_goes_before_a_sites_where_slurm_runs_both() {
        assert_eq!(
            wired("Prolog=/opt/p", "", Version(24, 11, 0)),
            ["/etc/slurm/slurm.conf {} first: Prolog=prolog Epilog=epilog TaskProlog=task-prolog"]
        );
    }

    #[test]
    fn a_script_runs_both_where_slurm_takes_one_line() {
        assert_eq!(
            wired(
                "#Prolog=/old\ninclude site.conf",
                "\nProlog=/opt/it's",
                Version(22, 5, 0)
            ),
            [
                r"exec '/opt/it'\''s'",
                "/etc/slurm/site.conf {1} ",
                "/etc/slurm/slurm.conf {} Prolog=/etc/gpu-gate/slurm/prolog Epilog=epilog \
                 TaskProlog=task-prolog"
            ]
        );
    }

    #[test]
    fn that_script_names_the_sites_as_slurmd_would_find_it() {
        assert_eq!(
            wired("Epilog=end-%n.sh", "", Version(23, 11, 0))[0],
            "exec '/etc/slurm/end-n7.sh'"
        );
    }

    #[test]
    fn a_script_is_a_leftover_once_it_is_neither_wanted_nor_run() {
        let directory = tempfile::tempdir().unwrap();
        let script = directory.path().join("prolog");
        let scripts = Scripts {
            conf_directory: Path::new("/etc/slurm"),
            node_name: "n7",
        };
        let leftover = |text: &str, wanted: &[Change]| {
            let lines = HookLines {
                conf: &conf(text, ""),
                version: Version(22, 5, 0),
                scripts: &scripts,
            };
            lines.leftover_script(directory.path(), wanted)
        };
        assert_eq!(leftover("", &[]), None);
        std::fs::write(&script, "").unwrap();
        assert_eq!(leftover("", &[]).as_ref(), Some(&script));
        assert_eq!(leftover("", &[Change::file(&script, "", 0o755)]), None);
        assert_eq!(leftover(&format!("Prolog={}", script.display()), &[]), None);
    }
}
