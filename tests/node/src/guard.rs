//! Changes to the node that undo themselves, so that tests can share it.

use std::time::SystemTime;
use std::{fmt, thread};

use crate::wait::DEADLINE;
use crate::{Node, quote};

/// Each guard's script waits here, on the guest's disk, in case its test is killed.
const UNDO: &str = "/var/lib/node/undo";

#[must_use = "the change is undone when the guard is dropped"]
pub struct Guard<'a> {
    node: &'a Node,
    script: String,
}

/// A word that no other test uses, and that sorts after the earlier ones.
pub(crate) fn unique() -> impl fmt::Display {
    let now = SystemTime::UNIX_EPOCH.elapsed();
    now.expect("the clock is before 1970").as_nanos()
}

impl Node {
    /// Runs `change` as root now, and `undo` when the guard is dropped, even if `change` failed.
    #[track_caller]
    pub fn change(&self, change: &str, undo: &str) -> Guard<'_> {
        let guard = Guard {
            node: self,
            script: format!("{UNDO}/{}", unique()),
        };
        let (undo, script) = (quote(undo), &guard.script);
        self.run(&format!("printf '%s\\n' {undo} >{script}; {change}"));
        guard
    }

    /// Runs `undo` as root when the guard is dropped.
    #[track_caller]
    pub fn defer(&self, undo: &str) -> Guard<'_> {
        self.change("", undo)
    }

    /// Puts a file back as it is now, or removes it if it is absent now.
    #[track_caller]
    pub fn preserve(&self, path: &str) -> Guard<'_> {
        self.change_file(path, "")
    }

    /// Replaces or creates a file until the guard is dropped.
    #[track_caller]
    pub fn write(&self, path: &str, content: &str) -> Guard<'_> {
        let (file, content) = (quote(path), quote(content));
        let write = format!("mkdir -p \"$(dirname {file})\"; printf %s {content} >{file}");
        self.change_file(path, &write)
    }

    /// Edits a file with `sed -E` until the guard is dropped. An edit that changes nothing panics.
    #[track_caller]
    pub fn edit(&self, path: &str, sed: &str) -> Guard<'_> {
        let (file, sed) = (quote(path), quote(sed));
        let edit = format!(
            "before=$(<{file}); sed -E -i --follow-symlinks {sed} {file}; \
             [[ $before != \"$(<{file})\" ]]"
        );
        self.change_file(path, &edit)
    }

    #[track_caller]
    fn change_file(&self, path: &str, change: &str) -> Guard<'_> {
        let (file, saved) = (quote(path), format!("/var/lib/node/saved-{}", unique()));
        self.change(
            &format!("if [[ -e {file} ]]; then cp -pL {file} {saved}; fi; {change}"),
            &format!(
                "if [[ -e {saved} ]]; then cp -p {saved} {file}; rm {saved}; else rm -f {file}; fi"
            ),
        )
    }

    /// Runs the undo scripts that no guard ran, newest first.
    pub(crate) fn undo_leftovers(&self) {
        self.run(&format!(
            "[[ -d {UNDO} ]] || mkdir -p {UNDO}; shopt -s nullglob; left=({UNDO}/*)
             for ((i = ${{#left[@]}}; i--;)); do
                 bash \"${{left[i]}}\" || true; rm \"${{left[i]}}\"
             done"
        ));
    }
}

impl Drop for Guard<'_> {
    fn drop(&mut self) {
        let script = &self.script;
        let undo = format!("undo=$(<{script}); rm {script}; set -e; eval \"$undo\"");
        let undone = self.node.ssh.as_root(&undo, &[], DEADLINE);
        // A second panic would abort, and hide the first.
        if !thread::panicking() {
            undone.assert_success();
        }
    }
}
