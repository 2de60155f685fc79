//! The numbered list of steps that `setup` and `setup --undo` show before they ask.

use std::fmt::Write;

/// Each step is a line that says what is done, and perhaps a diff or commands below it. Those stay
/// as they are, so that they can be copied. Empty steps are left out.
pub fn numbered(heading: &str, steps: &[String]) -> String {
    let mut shown = format!("{heading}\n\n");
    let steps = steps.iter().filter(|step| !step.is_empty());
    for (number, step) in (1..).zip(steps) {
        let step = step.trim_end_matches('\n');
        let _ = match title_of_diff(step) {
            Some(title) => writeln!(shown, "{number}. {title}:\n{step}"),
            None => writeln!(shown, "{number}. {step}"),
        };
    }
    shown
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
        let steps = [
            diff(Path::new("/a"), "1\n", "2\n"),
            String::new(),
            diff(Path::new("/b"), "", "1\n"),
            "run it\n".to_owned(),
        ];
        let shown = numbered("Setup will:", &steps);
        assert!(shown.starts_with("Setup will:\n\n1. edit /a:\n--- /a\n"));
        assert!(shown.contains("\n+2\n2. create /b:\n"), "{shown}");
        assert!(shown.ends_with("\n+1\n3. run it\n"), "{shown}");
    }
}
