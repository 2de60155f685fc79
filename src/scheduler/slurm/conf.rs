//! slurm.conf and cgroup.conf, with the files that they include and the place of each setting.

use std::collections::BTreeSet;
use std::ops::Range;
use std::path::{Path, PathBuf};

use crate::error::{Error, Result};

const MAX_NESTING: usize = 16;

/// One logical line: `Key=value`, and perhaps more pairs after it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Line {
    /// Keys are in lower case.
    pub pairs: Vec<(String, String)>,
    pub file: PathBuf,
    /// The physical lines, counted from 0.
    pub span: Range<usize>,
}

impl Line {
    pub fn get(&self, key: &str) -> Option<&str> {
        self.pairs
            .iter()
            .rev()
            .find(|(name, _)| name.eq_ignore_ascii_case(key))
            .map(|(_, value)| value.as_str())
    }

    pub fn place(&self) -> String {
        format!("{}:{}", self.file.display(), self.span.start + 1)
    }
}

#[derive(Debug, Default)]
pub struct Conf {
    lines: Vec<Line>,
}

pub type Reader<'a> = &'a dyn Fn(&Path) -> Result<String>;

impl Conf {
    pub fn read(path: &Path, reader: Reader) -> Result<Self> {
        let mut conf = Self::default();
        conf.include(path, path.parent().unwrap_or(path), reader, 0)?;
        Ok(conf)
    }

    fn include(&mut self, path: &Path, base: &Path, reader: Reader, nesting: usize) -> Result<()> {
        if nesting > MAX_NESTING {
            return Err(Error::failed(format!("{} includes itself", path.display())));
        }
        for (text, span) in logical_lines(&reader(path)?) {
            match text
                .split_once(char::is_whitespace)
                .filter(|(word, _)| word.eq_ignore_ascii_case("include"))
            {
                Some((_, name)) => {
                    let cluster = self.get("ClusterName").unwrap_or_default().to_lowercase();
                    let included = base.join(name.trim().replace("%c", &cluster));
                    for path in matching(&included) {
                        self.include(&path, base, reader, nesting + 1)?;
                    }
                }
                None => self.lines.push(Line {
                    pairs: pairs(&text),
                    file: path.to_owned(),
                    span,
                }),
            }
        }
        Ok(())
    }

    /// The files that hold at least one setting.
    pub fn files(&self) -> BTreeSet<&Path> {
        self.lines.iter().map(|line| &*line.file).collect()
    }

    pub fn lines_with(&self, key: &str) -> impl Iterator<Item = &Line> {
        self.lines
            .iter()
            .filter(move |line| line.get(key).is_some())
    }

    /// The last value of a key, which is the one that counts.
    pub fn get(&self, key: &str) -> Option<&str> {
        self.lines.iter().rev().find_map(|line| line.get(key))
    }

    /// The value on each line that has the key.
    pub fn values<'a>(&'a self, key: &'a str) -> impl Iterator<Item = &'a str> {
        self.lines.iter().filter_map(move |line| line.get(key))
    }

    pub fn is_on(&self, key: &str) -> bool {
        self.get(key).is_some_and(|value| {
            ["yes", "true", "up", "1"].contains(&value.to_lowercase().as_str())
        })
    }

    /// Whether a list like `PrologFlags=Alloc,X11` holds one of `words`.
    pub fn lists(&self, key: &str, words: &[&str]) -> bool {
        let mut items = self.get(key).unwrap_or_default().split(',');
        items.any(|item| {
            words
                .iter()
                .any(|word| item.trim().eq_ignore_ascii_case(word))
        })
    }

    /// Whether a list of plugins holds `cgroup`, with or without its `task/` or like.
    pub fn uses_cgroup(&self, key: &str) -> Option<bool> {
        Some(self.get(key)?.split(',').any(|plugin| {
            plugin
                .rsplit('/')
                .next()
                .is_some_and(|name| name.eq_ignore_ascii_case("cgroup"))
        }))
    }
}

/// The files that match a pattern. A path with no wildcard is returned as it is.
pub fn matching(pattern: &Path) -> Vec<PathBuf> {
    match pattern
        .to_str()
        .filter(|text| text.contains(['*', '?', '[']))
    {
        Some(text) => glob::glob(text).into_iter().flatten().flatten().collect(),
        None => vec![pattern.to_owned()],
    }
}

/// A file's lines without comments and with continued lines joined, each with its physical lines.
pub fn logical_lines(text: &str) -> Vec<(String, Range<usize>)> {
    let mut lines = Vec::new();
    let mut joined = String::new();
    let mut first = 0;
    for (number, line) in text.trim_start_matches('\u{feff}').lines().enumerate() {
        let comment = line
            .match_indices('#')
            .map(|(at, _)| at)
            .find(|&at| !line[..at].ends_with('\\'));
        let line = line[..comment.unwrap_or(line.len())]
            .trim_end()
            .replace("\\#", "#");
        joined.push_str(line.strip_suffix('\\').unwrap_or(&line));
        if !line.ends_with('\\') {
            if !joined.trim().is_empty() {
                lines.push((joined.trim().to_owned(), first..number + 1));
            }
            joined.clear();
            first = number + 1;
        }
    }
    lines
}

/// The `Key=value` pairs of a line, with the keys in lower case.
pub fn pairs(mut text: &str) -> Vec<(String, String)> {
    let mut pairs = Vec::new();
    while let Some((key, rest)) = text.split_once('=') {
        let rest = rest.trim_start();
        let (value, rest) = match rest.strip_prefix('"') {
            Some(quoted) => quoted.split_once('"').unwrap_or((quoted, "")),
            None => rest.split_once(char::is_whitespace).unwrap_or((rest, "")),
        };
        pairs.push((key.trim().to_lowercase(), value.to_owned()));
        text = rest;
    }
    pairs
}

#[cfg(test)]
pub mod tests {
    use super::*;

    pub fn conf(main: &str, site: &str) -> Conf {
        let reader = |path: &Path| {
            Ok(if path.ends_with("site.conf") {
                site
            } else {
                main
            }
            .to_owned())
        };
        Conf::read(Path::new("/etc/slurm/slurm.conf"), &reader).unwrap()
    }

    #[test]
    fn settings_are_found_however_they_are_written() {
        let conf = conf(
            "#Prolog=/old\r\ntaskprolog = \"/opt/a b\" # ours\r\nINCLUDE site.conf\r\n",
            "\nEpilog=\\\n/opt/e\nTaskPlugin=cgroup,affinity",
        );
        assert_eq!(
            (conf.get("Prolog"), conf.get("TaskProlog")),
            (None, Some("/opt/a b"))
        );
        let epilog = conf.lines_with("Epilog").next().unwrap();
        assert_eq!(
            (epilog.get("epilog"), epilog.place(), epilog.span.len()),
            (Some("/opt/e"), "/etc/slurm/site.conf:2".into(), 2)
        );
        assert_eq!(
            (
                conf.uses_cgroup("TaskPlugin"),
                conf.uses_cgroup("ProctrackType")
            ),
            (Some(true), None)
        );
    }

    #[test]
    fn a_file_that_includes_itself_is_refused() {
        assert!(Conf::read(Path::new("/a"), &|_| Ok("include /a".to_owned())).is_err());
    }
}
