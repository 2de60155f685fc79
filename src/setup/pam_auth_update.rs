//! Predicting whether Debian's `pam-auth-update` will rewrite the `common-*` stacks.
//!
//! It has no dry run. It compares each stack with its record of what it last wrote, and leaves
//! them all alone if one has a line that the record lacks. Removed lines and changed options do
//! not count.

use std::path::Path;

use crate::host::read_lossy;

pub const END_OF_BLOCKS: &str = "# end of pam-auth-update config";
const PRIMARY_BLOCK: &str = "# here are the per-package modules (the \"Primary\" block)";
const FALLBACK: &str = "# here's the fallback if no module succeeds";
const ADDITIONAL_BLOCK: &str = "# and here are more per-package modules (the \"Additional\" block)";
const STACKS: [&str; 5] = [
    "auth",
    "account",
    "password",
    "session",
    "session-noninteractive",
];

/// `stacks` is `/etc/pam.d`, and `records` is `/var/lib/pam`.
pub fn will_update(stacks: &Path, records: &Path) -> bool {
    STACKS.iter().all(|name| {
        let stack = read_lossy(stacks.join(format!("common-{name}")));
        match (stack, read_lossy(records.join(name))) {
            (Ok(stack), Ok(record)) => matches_record(&stack, &record),
            _ => false,
        }
    })
}

fn matches_record(stack: &str, record: &str) -> bool {
    let Some(lines) = managed_lines(stack) else {
        return false;
    };
    let mut recorded = record.lines().filter(|line| !line.starts_with("Module: "));
    for line in lines {
        // The record's lines lack the first word, such as `session`.
        let Some((kind, rest)) = line.split_once(char::is_whitespace) else {
            return false;
        };
        let wanted = control_and_module(rest.trim_start());
        if !STACKS.contains(&kind) || !recorded.any(|line| control_and_module(line) == wanted) {
            return false;
        }
    }
    true
}

/// The lines of the two blocks that pam-auth-update writes, or `None` if a marker is missing.
fn managed_lines(stack: &str) -> Option<Vec<&str>> {
    let (_, rest) = stack.split_once(PRIMARY_BLOCK)?;
    let (primary, rest) = rest.split_once(FALLBACK)?;
    let (_, rest) = rest.split_once(ADDITIONAL_BLOCK)?;
    let additional = rest.split(END_OF_BLOCKS).next()?;
    let lines = primary.lines().skip(1).chain(additional.lines().skip(1));
    Some(lines.collect())
}

/// Splits `[success=1 default=ignore] pam_unix.so nullok`, and drops the options and the length
/// of the jump, which the record may give as `end`.
fn control_and_module(line: &str) -> (String, Option<&str>) {
    let end_of_control = if line.starts_with('[') {
        line.find(']').map(|bracket| bracket + 1)
    } else {
        line.find(char::is_whitespace)
    };
    let (control, rest) = line.split_at(end_of_control.unwrap_or(line.len()));
    let control = control.replace("=end", "=").replace(char::is_numeric, "");
    (control, rest.split_whitespace().next())
}

#[cfg(test)]
pub mod tests {
    use super::*;
    use crate::host::disk;

    const RECORD: &str = "Module: unix\n[success=end default=ignore]\tpam_unix.so nullok\n\
                          Module: systemd\noptional\tpam_systemd.so\n";

    fn generated(kind: &str) -> String {
        format!(
            "{PRIMARY_BLOCK}\n{kind}\t[success=1 default=ignore]\tpam_unix.so nullok\n\
             {FALLBACK}\n{kind}\trequisite\tpam_deny.so\n\
             {ADDITIONAL_BLOCK}\n{kind}\toptional\tpam_systemd.so \n{END_OF_BLOCKS}\n"
        )
    }

    /// Writes stacks and records as pam-auth-update leaves them.
    pub fn generate(stacks: &Path, records: &Path) {
        for name in STACKS {
            let stack = generated(name.trim_end_matches("-noninteractive"));
            let path = stacks.join(format!("common-{name}"));
            disk::replace(&path, stack.as_bytes(), 0o644).unwrap();
            disk::replace(&records.join(name), RECORD.as_bytes(), 0o644).unwrap();
        }
    }

    #[test]
    fn only_a_line_that_the_record_lacks_counts_as_a_local_edit() {
        let systemd = "session\toptional\tpam_systemd.so \n";
        for (old, new, is_still_managed) in [
            ("nullok", "debug", true),
            (systemd, "", true),
            ("requisite\tpam_deny.so", "required pam_own.so", true),
            (systemd, "#session\toptional\tpam_systemd.so\n", false),
            (systemd, "session\toptional\tpam_own.so\n", false),
            (systemd, "\n", false),
            ("optional", "required", false),
            (FALLBACK, "#", false),
        ] {
            let stack = generated("session").replace(old, new);
            assert_eq!(matches_record(&stack, RECORD), is_still_managed, "{stack}");
        }
    }
}
