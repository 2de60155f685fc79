//! The running slurmd: finding it, its options, and the slurm.conf that it reads.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use crate::host::{self, process, process::Process};
use crate::policy::cgroup::unit_of;

/// Leads to what slurmd has fetched from the controller.
pub const CONFIGLESS: &str = "/run/slurm/conf/slurm.conf";

/// Those of slurmd's options that matter here.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Options {
    pub conf_file: Option<String>,
    pub node_name: Option<String>,
    pub has_conf_server: bool,
    /// What a dynamic node (`-Z`) says of itself with `--conf`.
    pub dynamic_node: Option<String>,
    /// It claims one of slurm.conf's `FUTURE` nodes (`-F`).
    pub is_future_node: bool,
    /// It only prints something, and exits.
    is_query: bool,
}

impl Options {
    /// Reads them as getopt does, so `-Df FILE` and `-fFILE` are understood.
    fn parse(arguments: Vec<String>) -> Self {
        let mut options = Self::default();
        let mut words = arguments.into_iter().skip(1);
        while let Some(word) = words.next() {
            if let Some(long) = word.strip_prefix("--") {
                let (name, value) = long
                    .split_once('=')
                    .map_or((long, None), |(name, value)| (name, Some(value)));
                match name {
                    "conf" => {
                        options.dynamic_node = value.map(str::to_owned).or_else(|| words.next())
                    }
                    "conf-server" => options.has_conf_server = true,
                    "version" => options.is_query = true,
                    _ => {}
                }
            } else if let Some(letters) = word.strip_prefix('-') {
                options.take_letters(letters, &mut words);
            }
        }
        options
    }

    fn take_letters(&mut self, letters: &str, words: &mut impl Iterator<Item = String>) {
        for (at, letter) in letters.char_indices() {
            match letter {
                'C' | 'G' | 'V' | 'h' => self.is_query = true,
                'Z' => {
                    self.dynamic_node.get_or_insert_default();
                }
                'F' => {
                    self.is_future_node = true;
                    // The rest of the word is a feature's name.
                    return;
                }
                'd' | 'f' | 'L' | 'n' | 'N' => {
                    let rest = &letters[at + 1..];
                    let value = if rest.is_empty() {
                        words.next()
                    } else {
                        Some(rest.to_owned())
                    };
                    match letter {
                        'f' => self.conf_file = value,
                        'N' => self.node_name = value,
                        _ => {}
                    }
                    return;
                }
                _ => {}
            }
        }
    }
}

pub struct Slurmd {
    pub process: Process,
    pub options: Options,
}

/// Every slurmd, oldest first. slurmd runs its scripts through children of the same name, which
/// come after it.
fn all() -> Vec<Slurmd> {
    let mut found = Vec::new();
    for process in process::named(&["slurmd", "slurmd-wlm"]) {
        // A user can give the name to any program, but cannot choose root's executable or a unit.
        let is_the_program = process.executable().is_some_and(|path| {
            path.file_name()
                .is_some_and(|name| name.as_encoded_bytes().starts_with(b"slurmd"))
        });
        let is_the_systems =
            process.uid == 0 || is_in_slurmds_unit(&process) && process.parent == 1;
        let options = Options::parse(process.arguments());
        if is_the_program && is_the_systems && !options.is_query {
            found.push(Slurmd { process, options });
        }
    }
    found.sort_by_key(|slurmd| slurmd.process.id.started);
    found
}

fn is_in_slurmds_unit(process: &Process) -> bool {
    let unit = unit_of(&process.cgroup);
    unit.starts_with("slurmd") && unit.ends_with(".service")
}

/// The `-N` of each slurmd on this host.
pub fn node_names() -> BTreeSet<Option<String>> {
    all()
        .into_iter()
        .map(|slurmd| slurmd.options.node_name)
        .collect()
}

impl Slurmd {
    pub fn find() -> Option<Self> {
        all().into_iter().next()
    }

    /// Its service, unless it was started by hand or shares the service with other programs.
    pub fn own_service(&self) -> Option<&str> {
        if !is_in_slurmds_unit(&self.process) {
            return None;
        }
        Some(unit_of(&self.process.cgroup))
    }

    /// The slurm.conf that it reads, by slurmd's own order of precedence, as a path of this host's.
    pub fn conf_path(&self) -> Option<PathBuf> {
        let named = self
            .options
            .conf_file
            .clone()
            .or_else(|| self.process.variable("SLURM_CONF"));
        let path = match named {
            _ if self.options.has_conf_server => CONFIGLESS.into(),
            Some(path) => self.proc("cwd").read_link().ok()?.join(path),
            None => self
                .built_in_conf_path()
                .filter(|path| self.view_of(path).exists())
                .unwrap_or(CONFIGLESS.into()),
        };
        self.outside_its_mounts(&path)
    }

    fn proc(&self, name: &str) -> PathBuf {
        format!("/proc/{}/{name}", self.process.id.pid).into()
    }

    /// Leads to what slurmd finds at `path`.
    fn view_of(&self, path: &Path) -> PathBuf {
        self.proc("root")
            .join(path.strip_prefix("/").unwrap_or(path))
    }

    /// The default is fixed when Slurm is built, and no command prints it: `scontrol show config`
    /// gives the controller's. So it is read from the library that slurmd has loaded.
    fn built_in_conf_path(&self) -> Option<PathBuf> {
        let maps = host::read_lossy(self.proc("maps")).ok()?;
        let files = maps.lines().filter_map(|line| {
            line.find('/')
                .map(|at| line[at..].trim_end_matches(" (deleted)"))
        });
        let library = files.map(Path::new).find(|file| {
            file.file_name()
                .is_some_and(|name| name.as_encoded_bytes().starts_with(b"libslurm"))
        });
        let file = library.map_or_else(|| self.proc("exe"), |library| self.view_of(library));
        conf_path_among_strings(BufReader::new(File::open(file).ok()?))
    }

    /// slurmd's unit may mount another directory over the one that slurmd names.
    fn outside_its_mounts(&self, path: &Path) -> Option<PathBuf> {
        let identity = |path: &Path| fs::metadata(path).ok().map(|file| (file.dev(), file.ino()));
        // Through /proc, a link with a full path as its target is followed outside slurmd's mounts.
        let Some(wanted) = identity(&self.view_of(path)) else {
            return Some(path.to_owned());
        };
        if identity(path) == Some(wanted) {
            return Some(path.to_owned());
        }
        for mount in host::read_lossy(self.proc("mountinfo")).ok()?.lines().rev() {
            let [_, _, _, source, target, ..] = mount.split(' ').collect::<Vec<_>>()[..] else {
                continue;
            };
            let Ok(rest) = path.strip_prefix(target) else {
                continue;
            };
            let outside: PathBuf = Path::new(source).join(rest).components().collect();
            if identity(&outside) == Some(wanted) {
                return Some(outside);
            }
        }
        None
    }
}

fn conf_path_among_strings(binary: impl BufRead) -> Option<PathBuf> {
    let is_the_default = |string: &Vec<u8>| {
        string.starts_with(b"/")
            && string
                .strip_suffix(b"/slurm.conf")
                .is_some_and(|directory| !directory.is_empty())
            && string != CONFIGLESS.as_bytes()
    };
    let string = binary.split(0).map_while(Result::ok).find(is_the_default)?;
    String::from_utf8(string).ok().map(PathBuf::from)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(line: &str) -> Options {
        Options::parse(line.split(' ').map(str::to_owned).collect())
    }

    #[test]
    fn options_are_found_however_they_are_written() {
        for line in [
            "slurmd -f /a -N b",
            "slurmd -Dsf /a -vvNb",
            "slurmd --systemd -L /G -f/a -DN b",
        ] {
            let expected = Options {
                conf_file: Some("/a".into()),
                node_name: Some("b".into()),
                ..Options::default()
            };
            assert_eq!(parse(line), expected, "{line}");
        }
        for line in [
            "slurmd -Z --conf Gres=gpu:8",
            "slurmd --conf=Gres=gpu:8 -DZ",
        ] {
            assert_eq!(
                parse(line).dynamic_node.as_deref(),
                Some("Gres=gpu:8"),
                "{line}"
            );
        }
        for line in ["slurmd -F -f /a", "slurmd -DFgpu,N -f /a"] {
            let expected = Options {
                conf_file: Some("/a".into()),
                is_future_node: true,
                ..Options::default()
            };
            assert_eq!(parse(line), expected, "{line}");
        }
        assert!(
            parse("slurmd --conf-server=head:6817").has_conf_server && parse("slurmd -vG").is_query
        );
    }

    #[test]
    fn the_built_in_path_is_the_one_string_that_can_be_it() {
        let binary = b"%s/slurm.conf\0/slurm.conf\0/run/slurm/conf/slurm.conf\0\
                       \0/opt/slurm/etc/slurm.conf\0";
        assert_eq!(
            conf_path_among_strings(&binary[..]),
            Some("/opt/slurm/etc/slurm.conf".into())
        );
    }
}
