//! What `setup` and `setup --undo` show before they ask.

use std::fmt::Write;

use crate::error::Error;
use crate::policy::config::Mode;

#[derive(Default)]
pub struct Preview {
    /// Each is a line that says what is done, and perhaps a diff or commands below it. There are
    /// none if there is nothing to do.
    pub steps: Vec<String>,
    /// Who would be refused, and the rule that would spare each.
    pub affected: Vec<String>,
    /// What the admin should know, though nothing stops the setup.
    pub notes: Vec<String>,
}

impl Preview {
    /// Empty steps are left out.
    pub fn new(steps: Vec<String>, notes: Vec<String>) -> Self {
        let mut titled = Vec::new();
        for step in steps.iter().filter(|step| !step.is_empty()) {
            let step = step.trim_end_matches('\n');
            titled.push(match title_of_diff(step) {
                Some(title) => format!("{title}:\n{step}"),
                None => step.to_owned(),
            });
        }
        Self {
            steps: titled,
            affected: Vec::new(),
            notes,
        }
    }

    /// Diffs and commands are not indented, so that they can be copied.
    pub fn numbered(&self, heading: &str) -> String {
        let mut shown = format!("{heading}\n\n");
        for (number, step) in (1..).zip(&self.steps) {
            let _ = writeln!(shown, "{number}. {step}");
        }
        shown
    }
}

/// What the filter does in a mode.
pub fn effect_of(mode: Mode) -> &'static str {
    match mode {
        Mode::Audit => "in audit mode, refusing nothing",
        Mode::Enforce => "refusing GPUs to all but jobs and grants",
    }
}

/// A warning of `check`'s, as a sentence or two. A rule to paste stays on lines of its own.
pub fn as_note(warning: &Error) -> String {
    match &warning.fix {
        Some(fix) => format!("{}; {fix}", warning.message),
        None => warning.message.clone(),
    }
}

/// What a step does, if it is nothing but a diff.
fn title_of_diff(step: &str) -> Option<String> {
    let mut lines = step.lines();
    let old = lines.next()?.strip_prefix("--- ")?;
    let new = lines.next()?.strip_prefix("+++ ")?;
    Some(match (old, new) {
        ("/dev/null", path) => format!("create {path}"),
        (path, "/dev/null") => format!("remove {path}"),
        (path, _) => format!("edit {path}"),
    })
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    use super::*;
    use crate::wiring::diff;

    #[test]
    fn each_step_has_a_number_and_says_what_it_does() {
        let steps = vec![
            diff(Path::new("/a"), "1\n", "2\n"),
            String::new(),
            diff(Path::new("/b"), "", "1\n"),
            "run it\n".to_owned(),
        ];
        let shown = Preview::new(steps, Vec::new()).numbered("Setup will:");
        assert!(shown.starts_with("Setup will:\n\n1. edit /a:\n--- /a\n"));
        assert!(shown.contains("\n+2\n2. create /b:\n"), "{shown}");
        assert!(shown.ends_with("\n+1\n3. run it\n"), "{shown}");
    }
}
