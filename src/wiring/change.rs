//! One change to the host: what it looks like, making it, and undoing it.

use std::fs;
use std::io::ErrorKind;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::block::{Block, without_ours};
use crate::error::{Cannot, Result};
use crate::host::command::Program;
use crate::host::disk;

pub enum Change {
    /// Our lines in a file that is someone else's.
    Edit {
        path: PathBuf,
        block: Block,
    },
    /// A file that is ours alone.
    File {
        path: PathBuf,
        content: Vec<u8>,
        mode: u32,
    },
    Link {
        path: PathBuf,
        target: PathBuf,
    },
    Action(Action),
}

/// A change that another program makes.
pub struct Action {
    /// What the plan shows. `check` shows its first line.
    pub shown: String,
    pub is_done: bool,
    /// Files that it will make or replace, so that a dry run can see whether it may.
    pub writes: Vec<PathBuf>,
    pub run: Box<dyn Fn() -> Result<()>>,
    /// The steps that undo it, in the order in which they are run.
    pub undo: Vec<Undo>,
}

/// A step of `setup --undo`, as it is stored. Each may be run twice, or before its change was made.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Undo {
    /// Takes our block out, and removes the file if nothing else is in it.
    Unedit(PathBuf),
    Remove(PathBuf),
    /// Drops the lines that hold this word.
    DropLines(PathBuf, String),
    /// A program and its arguments. Its failure is reported and does not stop the rest.
    Run(Vec<String>),
}

/// A file's bytes as text, one character each, so that any encoding is written back unchanged.
/// Valid UTF-8 is taken as such.
pub struct Text {
    pub text: String,
    is_utf8: bool,
}

impl Text {
    pub fn read(path: &Path) -> Result<Option<Self>> {
        let bytes = match fs::read(path) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
            other => other.cannot(|| format!("read {}", path.display()))?,
        };
        Ok(Some(match String::from_utf8(bytes) {
            Ok(text) => Self {
                text,
                is_utf8: true,
            },
            Err(error) => Self {
                text: error
                    .as_bytes()
                    .iter()
                    .map(|&byte| char::from(byte))
                    .collect(),
                is_utf8: false,
            },
        }))
    }

    /// Changes a file through any link to it, keeping its owner and mode.
    pub fn rewrite(path: &Path, change: impl FnOnce(&str) -> String) -> Result<()> {
        let old = Self::read(path)?.unwrap_or(Self {
            text: String::new(),
            is_utf8: true,
        });
        let new = change(&old.text);
        if new == old.text {
            return Ok(());
        }
        let target = fs::canonicalize(path).unwrap_or_else(|_| path.to_owned());
        if new.is_empty() && !path.is_symlink() {
            return remove_with_our_directories(&target);
        }
        let bytes = if old.is_utf8 {
            new.into_bytes()
        } else {
            new.chars().map(|c| c as u8).collect()
        };
        let mode = fs::metadata(&target).map_or(0o644, |file| file.permissions().mode());
        disk::replace(&target, &bytes, mode)
    }
}

fn text_of(path: &Path) -> Result<String> {
    Ok(Text::read(path)?.map(|file| file.text).unwrap_or_default())
}

pub fn diff(path: &Path, old: &str, new: &str) -> String {
    let name = |text: &str| {
        if text.is_empty() {
            "/dev/null".to_owned()
        } else {
            path.display().to_string()
        }
    };
    similar::TextDiff::from_lines(old, new)
        .unified_diff()
        .context_radius(2)
        .header(&name(old), &name(new))
        .to_string()
}

/// Removes a file, and then the empty directories above it, up to one named `gpu-gate`.
fn remove_with_our_directories(path: &Path) -> Result<()> {
    disk::remove(path)?;
    for directory in path.ancestors().skip(1) {
        let is_ours = directory.iter().any(|name| name == "gpu-gate");
        if !is_ours || fs::remove_dir(directory).is_err() {
            break;
        }
    }
    Ok(())
}

impl Change {
    pub fn file(path: impl Into<PathBuf>, content: impl Into<Vec<u8>>, mode: u32) -> Self {
        Self::File {
            path: path.into(),
            content: content.into(),
            mode,
        }
    }

    pub fn path(&self) -> Option<&Path> {
        match self {
            Self::Edit { path, .. } | Self::File { path, .. } | Self::Link { path, .. } => {
                Some(path)
            }
            Self::Action(_) => None,
        }
    }

    /// What making it would do, or `None` if it is in place.
    pub fn pending(&self) -> Result<Option<String>> {
        let shown = match self {
            Self::Edit { path, block } => {
                let old = text_of(path)?;
                let new = block.put_into(&old);
                if new == old {
                    return Ok(None);
                }
                diff(path, &old, &new)
            }
            Self::File { path, content, .. } => {
                if fs::read(path).is_ok_and(|old| old == *content) {
                    return Ok(None);
                }
                match str::from_utf8(content) {
                    Ok(new) if path.starts_with("/etc") => diff(path, &text_of(path)?, new),
                    _ => format!("install {}\n", path.display()),
                }
            }
            Self::Link { path, target } => {
                if fs::read_link(path).is_ok_and(|old| old == *target) {
                    return Ok(None);
                }
                format!("link {} to {}\n", path.display(), target.display())
            }
            Self::Action(action) if action.is_done => return Ok(None),
            Self::Action(action) => format!("{}\n", action.shown.trim_end()),
        };
        Ok(Some(shown))
    }

    pub fn make(&self) -> Result<()> {
        match self {
            Self::Edit { path, block } => Text::rewrite(path, |old| block.put_into(old)),
            Self::File {
                path,
                content,
                mode,
            } => disk::replace(path, content, *mode),
            Self::Link { path, target } => {
                if let Some(directory) = path.parent() {
                    disk::make_directory(directory)?;
                }
                disk::remove(path)?;
                symlink(target, path).cannot(|| format!("link {}", path.display()))
            }
            Self::Action(action) => (action.run)(),
        }
    }

    pub fn undo(&self) -> Vec<Undo> {
        match self {
            Self::Edit { path, .. } => vec![Undo::Unedit(path.clone())],
            Self::File { path, .. } | Self::Link { path, .. } => vec![Undo::Remove(path.clone())],
            Self::Action(action) => action.undo.clone(),
        }
    }
}

impl Undo {
    fn rewritten(&self, old: &str) -> String {
        match self {
            Self::DropLines(_, word) => old
                .split_inclusive('\n')
                .filter(|line| !line.contains(word.as_str()))
                .collect(),
            _ => without_ours(old),
        }
    }

    pub fn path(&self) -> Option<&Path> {
        match self {
            Self::Unedit(path) | Self::Remove(path) | Self::DropLines(path, _) => Some(path),
            Self::Run(_) => None,
        }
    }

    /// What running it would do. This is empty if there is nothing left to do.
    pub fn shown(&self) -> Result<String> {
        Ok(match self {
            Self::Unedit(path) | Self::DropLines(path, _) => {
                let old = text_of(path)?;
                diff(path, &old, &self.rewritten(&old))
            }
            Self::Remove(path) if path.symlink_metadata().is_ok() => {
                format!("remove {}\n", path.display())
            }
            Self::Remove(_) => String::new(),
            Self::Run(words) => format!("run {}\n", words.join(" ")),
        })
    }

    pub fn run(&self) -> Result<()> {
        match self {
            Self::Unedit(path) | Self::DropLines(path, _) => {
                Text::rewrite(path, |old| self.rewritten(old))
            }
            Self::Remove(path) => remove_with_our_directories(path),
            Self::Run(words) => match words.split_first() {
                Some((program, arguments)) => Program::new(program)
                    .env("DEBIAN_FRONTEND", "noninteractive")
                    .args(arguments)
                    .run()
                    .map(drop),
                None => Ok(()),
            },
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_edit_keeps_a_files_bytes_mode_and_link() {
        let directory = tempfile::tempdir().unwrap();
        let file = directory.path().join("file");
        let link = directory.path().join("link");
        symlink(&file, &link).unwrap();
        let change = Change::Edit {
            path: link.clone(),
            block: Block {
                lines: vec!["A=1".into()],
                ..Block::default()
            },
        };
        for bytes in [&b"# caf\xe9\r\n"[..], b""] {
            disk::replace(&file, bytes, 0o640).unwrap();
            assert!(change.pending().unwrap().unwrap().contains("\n+A=1\n"));
            change.make().unwrap();
            assert!(change.pending().unwrap().is_none());
            change.undo()[0].run().unwrap();
            assert_eq!(fs::read(&file).unwrap(), bytes);
            assert!(
                link.is_symlink()
                    && fs::metadata(&file).unwrap().permissions().mode() & 0o777 == 0o640
            );
        }
    }
}
