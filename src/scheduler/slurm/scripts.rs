//! What a `Prolog`, `Epilog` or `TaskProlog` line comes to run, as far as reading can tell.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use super::conf::matching;
use super::site::short_name;
use crate::host::{self, command::Program};
use crate::scheduler::{Hook, hook_at};

/// A dispatcher, its helper, its directory, and a script in that.
const MAX_DEPTH: usize = 4;
const MAX_FILES: usize = 512;
const MAX_SCRIPT_BYTES: u64 = 1 << 20;

/// What gives a line's value its meaning.
pub struct Scripts<'a> {
    pub conf_directory: &'a Path,
    pub node_name: &'a str,
}

impl Scripts<'_> {
    /// The path or pattern that slurmd takes a value for.
    pub fn expand(&self, value: &str) -> PathBuf {
        self.conf_directory.join(
            value
                .replace("%h", short_name(&host::name()))
                .replace("%n", self.node_name),
        )
    }

    /// The files that a value names, and those that they name in turn.
    fn reached_from(&self, value: &str) -> BTreeSet<PathBuf> {
        let mut reached = BTreeSet::new();
        let mut next = matching(&self.expand(value));
        for _ in 0..MAX_DEPTH {
            next.retain(|path| reached.len() < MAX_FILES && reached.insert(path.clone()));
            next = next.iter().flat_map(|path| named_by(path)).collect();
        }
        reached
    }

    /// Whether a value names `file`, itself or through its scripts.
    pub fn reaches(&self, value: &str, file: &Path) -> bool {
        self.reached_from(value).contains(file)
    }

    /// Whether a value runs `hook`: itself, through a link, from a script, or from a script's
    /// `*.d`.
    pub fn runs(&self, value: &str, hook: &Hook) -> bool {
        self.reached_from(value)
            .iter()
            .any(|path| hook_at(path).is_some_and(|found| found.name == hook.name))
    }

    /// A script of a value's that seems to start something as the job's owner.
    pub fn that_switches_user(&self, value: &str) -> Option<PathBuf> {
        const WAYS: [&str; 8] = [
            "su",
            "sudo",
            "runuser",
            "setpriv",
            "chpst",
            "setuid",
            "systemd-run",
            "nvidia-cuda-mps-control",
        ];
        let is_a_way = |word: &str| WAYS.contains(&word.rsplit(['/', '.']).next().unwrap_or(word));
        self.reached_from(value)
            .into_iter()
            .find(|path| words_of(path).iter().any(|word| is_a_way(word)))
    }
}

/// The text of a file that starts with `#!`.
fn read_script(path: &Path) -> Option<String> {
    if !path.is_file() {
        return None;
    }
    let mut bytes = Vec::new();
    let file = File::open(path).ok()?;
    file.take(MAX_SCRIPT_BYTES).read_to_end(&mut bytes).ok()?;
    if !bytes.starts_with(b"#!") {
        return None;
    }
    Some(String::from_utf8_lossy(&bytes).into_owned())
}

/// The words of a script, without its comments. Any other file has none.
fn words_of(path: &Path) -> Vec<String> {
    let Some(text) = read_script(path) else {
        return Vec::new();
    };
    let code = text
        .lines()
        .filter(|line| !line.trim_start().starts_with('#'));
    let words = code
        .flat_map(|line| line.split(|c: char| c.is_whitespace() || "\"'`();|&<>={},".contains(c)));
    words
        .filter(|word| !word.is_empty())
        .map(str::to_owned)
        .collect()
}

/// The programs and the `*.d` directories' files that a script names.
fn named_by(script: &Path) -> Vec<PathBuf> {
    let words = words_of(script);
    let has_word = |wanted: &str| {
        words
            .iter()
            .any(|word| word.rsplit('/').next() == Some(wanted))
    };
    let uses_run_parts = has_word("run-parts") && !has_word("--regex");
    let mut named = Vec::new();
    for word in &words {
        let directory_end = match word.find(".d/") {
            Some(at) => Some(at + ".d".len()),
            None if word.ends_with(".d") => Some(word.len()),
            None => None,
        };
        if let Some(end) = directory_end {
            // What stands before it may be a variable, as in `$(dirname "$0")/prolog.d`.
            let directory = Path::new(&word[..end]);
            let beside = script.with_file_name(directory.file_name().unwrap_or_default());
            let directory = if directory.is_absolute() && directory.is_dir() {
                directory
            } else {
                &beside
            };
            named.extend(match word[end..].trim_start_matches('/') {
                "" if uses_run_parts => run_by_run_parts(directory),
                files if files.is_empty() || files.contains('$') => matching(&directory.join("*")),
                files => matching(&directory.join(files)),
            });
        } else if word.starts_with('/')
            && !["/dev/", "/proc/", "/sys/"]
                .iter()
                .any(|top| word.starts_with(top))
        {
            named.push(word.into());
        }
    }
    named
}

/// The files that run-parts would run. It skips some names, such as those with a dot on Debian.
/// Each distribution has its own rule.
fn run_by_run_parts(directory: &Path) -> Vec<PathBuf> {
    let listed = Program::new("run-parts")
        .args(["--test"])
        .args([directory])
        .finish();
    listed
        .map(|listed| listed.stdout.lines().map(PathBuf::from).collect())
        .unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::os::unix::fs::{PermissionsExt, symlink};

    use super::super::hooks::{EPILOG, PROLOG};
    use super::*;

    /// Links `name` in `top/prolog.d` to a program that has our Prolog's name.
    fn link_prolog(top: &Path, name: &str) {
        let program = top.join(PROLOG.name);
        fs::write(&program, "").unwrap();
        fs::set_permissions(&program, fs::Permissions::from_mode(0o755)).unwrap();
        fs::create_dir(top.join("prolog.d")).unwrap();
        symlink(program, top.join("prolog.d").join(name)).unwrap();
    }

    #[test]
    fn a_link_that_the_dispatcher_skips_does_not_count() {
        for (body, name, is_run) in [
            ("run-parts prolog.d", "10-gate.rpmsave", false),
            ("run-parts --regex=. prolog.d", "10-gate.sh", true),
            ("for f in prolog.d/*.sh; do $f; done", "10-gate", false),
            ("for f in prolog.d/*.sh; do $f; done", "10-gate.sh", true),
            ("prolog.d/20-other", "10-gate", false),
            ("for f in $(ls); do prolog.d/$f; done", "10-gate", true),
        ] {
            let directory = tempfile::tempdir().unwrap();
            link_prolog(directory.path(), name);
            fs::write(directory.path().join("p"), format!("#!/bin/sh\n{body}\n")).unwrap();
            let scripts = Scripts {
                conf_directory: directory.path(),
                node_name: "n",
            };
            assert_eq!(scripts.runs("p", &PROLOG), is_run, "{name} under: {body}");
        }
    }

    #[test]
    fn our_hook_is_found_behind_a_dispatcher_a_relative_path_or_a_nodes_name() {
        let directory = tempfile::tempdir().unwrap();
        let top = directory.path();
        link_prolog(top, "10-gate");
        let scripts = Scripts {
            conf_directory: top,
            node_name: "n7",
        };
        for (body, is_found) in [
            (
                format!("/usr/bin/run-parts {}/prolog.d", top.display()),
                true,
            ),
            (
                "for f in \"$(dirname \"$0\")\"/prolog.d/*; do \"$f\"; done".to_owned(),
                true,
            ),
            (format!("{} || exit", PROLOG.path()), true),
            (format!("# {}\nrun-parts epilog.d", PROLOG.path()), false),
        ] {
            fs::write(top.join("start-n7.sh"), format!("#!/bin/sh\n{body}\n")).unwrap();
            assert_eq!(scripts.runs("start-%n.sh", &PROLOG), is_found, "{body}");
            assert!(!scripts.runs("start-%n.sh", &EPILOG));
        }
        assert!(scripts.runs("prolog.d/*", &PROLOG));
    }

    #[test]
    fn a_script_that_starts_something_as_the_jobs_owner_is_noticed() {
        let directory = tempfile::tempdir().unwrap();
        let scripts = Scripts {
            conf_directory: directory.path(),
            node_name: "n",
        };
        for (body, switches) in [
            ("/usr/sbin/runuser -u $SLURM_JOB_USER x", true),
            ("mkdir /tmp/$SLURM_JOB_USER", false),
        ] {
            fs::write(directory.path().join("p"), format!("#!/bin/sh\n{body}\n")).unwrap();
            assert_eq!(
                scripts.that_switches_user("p").is_some(),
                switches,
                "{body}"
            );
        }
    }
}
