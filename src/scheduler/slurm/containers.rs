//! Settings under which a task has another file system than the host's when Slurm runs the
//! TaskProlog. Slurm fails a task whose TaskProlog it cannot find.

use std::path::Path;

use super::conf::{Conf, logical_lines, matching};
use super::site::{Site, lines_for, read_file};
use crate::error::Result;
use crate::scheduler::HOOK_DIRECTORY;

/// What the TaskProlog is, and what it reads.
const NEEDED: [&str; 5] = [
    HOOK_DIRECTORY,
    "/usr/bin/gpu-gate",
    "/etc/gpu-gate",
    "/run/gpu-gate",
    "/var/lib/gpu-gate",
];
const MAX_NESTING: usize = 16;

/// Names the setting that hides the TaskProlog from some tasks, if there is one.
pub fn hiding_setting(site: &Site, conf: &Conf, node_name: &str) -> Result<Option<String>> {
    let plugstack = site
        .conf_path
        .with_file_name(conf.get("PlugStackConfig").unwrap_or("plugstack.conf"));
    if let Some(place) = pyxis_in(&plugstack, 0)? {
        return Ok(Some(format!("pyxis ({place})")));
    }
    let plugin = conf
        .get("NamespaceType")
        .or(conf.get("JobContainerType"))
        .unwrap_or_default();
    if plugin.ends_with("tmpfs") {
        let containers = site.conf_beside("job_container.conf")?;
        let line = lines_for(&containers, "Dirs", node_name)
            .find(|line| line.get("Dirs").is_some_and(hides_us));
        return Ok(line.map(|line| format!("Dirs= ({})", line.place())));
    }
    let namespaces = site.conf_path.with_file_name("namespace.yaml");
    if plugin.ends_with("linux") && namespaces.exists() {
        let text = read_file(&namespaces)?;
        let is_hiding = |line: &str| {
            line.trim_start_matches([' ', '-'])
                .strip_prefix("dirs:")
                .is_some_and(hides_us)
        };
        return Ok(text
            .lines()
            .position(is_hiding)
            .map(|at| format!("dirs: ({}:{})", namespaces.display(), at + 1)));
    }
    Ok(None)
}

/// Whether a list of directories that each job gets empty covers one of ours.
fn hides_us(directories: &str) -> bool {
    let mut directories = directories
        .split([',', ' ', '"', '\'', '[', ']'])
        .filter(|directory| directory.starts_with('/'));
    directories.any(|directory| {
        NEEDED
            .iter()
            .any(|needed| Path::new(needed).starts_with(directory))
    })
}

/// The place of the line that loads pyxis, in a plugstack.conf or a file that it includes.
fn pyxis_in(path: &Path, nesting: usize) -> Result<Option<String>> {
    if !path.is_file() || nesting > MAX_NESTING {
        return Ok(None);
    }
    for (line, span) in logical_lines(&read_file(path)?) {
        let [kind, target, ..] = line.split_whitespace().collect::<Vec<_>>()[..] else {
            continue;
        };
        if kind.eq_ignore_ascii_case("include") {
            for included in matching(&path.with_file_name(target)) {
                if let Some(place) = pyxis_in(&included, nesting + 1)? {
                    return Ok(Some(place));
                }
            }
        } else if target.contains("pyxis") {
            return Ok(Some(format!("{}:{}", path.display(), span.start + 1)));
        }
    }
    Ok(None)
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn only_a_directory_above_our_files_hides_them() {
        assert!(
            ["/tmp,/usr/libexec", "/usr/libexec/gpu-gate/", " \"/run\""]
                .into_iter()
                .all(hides_us)
        );
        assert!(
            !["/tmp,/dev/shm,/var/tmp", "/usr/lib", "/run/user", ""]
                .into_iter()
                .any(hides_us)
        );
    }

    #[test]
    fn pyxis_is_found_in_an_included_file_and_not_in_a_comment() {
        let directory = tempfile::tempdir().unwrap();
        let main = directory.path().join("plugstack.conf");
        fs::write(
            &main,
            "#required spank_pyxis.so\r\noptional x11.so\r\ninclude *.d\r\n",
        )
        .unwrap();
        assert_eq!(pyxis_in(&main, 0), Ok(None));
        fs::write(
            directory.path().join("a.d"),
            "\nrequired /usr/local/lib/slurm/spank_pyxis.so a=b\n",
        )
        .unwrap();
        assert!(pyxis_in(&main, 0).unwrap().unwrap().ends_with("a.d:2"));
    }
}
