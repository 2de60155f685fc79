//! Our lines in someone else's file. They are marked, so that they can be taken out exactly,
//! whatever else has been edited since.

use std::collections::BTreeSet;

const BEGIN: &str = "# BEGIN gpu-gate: `gpu-gate setup --undo` removes this block";
const END: &str = "# END gpu-gate";
/// Ends a block for which we had to end the file's last line.
const END_UNTERMINATED: &str = "# END gpu-gate (no newline before BEGIN)";
/// Goes in front of a line of the admin's that we comment out.
const DISABLED: &str = "#gpu-gate: ";
const BOM: &str = "\u{feff}";

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Block {
    /// The lines between our two markers.
    pub lines: Vec<String>,
    /// The lines to comment out, counted from 0 in the file as it is without us.
    pub disabled: BTreeSet<usize>,
    /// Whether the block goes at the top of the file, and not at its end.
    pub at_top: bool,
}

/// The byte order mark, which may be empty, and the rest.
fn split_bom(text: &str) -> (&str, &str) {
    match text.strip_prefix(BOM) {
        Some(rest) => (BOM, rest),
        None => ("", text),
    }
}

/// The file as it is without us, and the block that it has now.
pub fn take_apart(text: &str) -> (String, Block) {
    let (bom, text) = split_bom(text);
    let lines: Vec<&str> = text.split_inclusive('\n').collect();
    let mut kept: Vec<&str> = Vec::new();
    let mut block = Block::default();
    let mut rest = &lines[..];
    while let Some(&line) = rest.first() {
        let Some(end) = end_of_block(rest) else {
            if line.starts_with(DISABLED) {
                block.disabled.insert(kept.len());
            }
            kept.push(line.strip_prefix(DISABLED).unwrap_or(line));
            rest = &rest[1..];
            continue;
        };
        for line in &rest[1..end] {
            block.lines.push(line.trim_end().to_owned());
        }
        let added_a_newline = rest[end].trim_end() == END_UNTERMINATED;
        rest = &rest[end + 1..];
        // That newline must stay if the admin has since written more below our block.
        if added_a_newline
            && rest.is_empty()
            && let Some(last) = kept.last_mut()
        {
            *last = last.strip_suffix('\n').unwrap_or(last);
        }
    }
    (format!("{bom}{}", kept.concat()), block)
}

/// If `lines` start with a block of ours, the index of its END marker. A block whose END has been
/// deleted does not count, since the admin's lines could not be told from ours.
fn end_of_block(lines: &[&str]) -> Option<usize> {
    if lines.first()?.trim_end() != BEGIN {
        return None;
    }
    for (index, line) in lines.iter().enumerate().skip(1) {
        if line.starts_with(END) {
            return Some(index);
        }
        if line.trim_end() == BEGIN {
            return None;
        }
    }
    None
}

pub fn without_ours(text: &str) -> String {
    take_apart(text).0
}

impl Block {
    /// The file with this block and no other. One that is right already stays where it is.
    pub fn put_into(&self, text: &str) -> String {
        let (original, present) = take_apart(text);
        if present.lines == self.lines && present.disabled == self.disabled {
            return text.to_owned();
        }
        let (bom, original) = split_bom(&original);
        let mut body = String::new();
        for (number, line) in original.split_inclusive('\n').enumerate() {
            if self.disabled.contains(&number) {
                body.push_str(DISABLED);
            }
            body.push_str(line);
        }
        let lines = self.lines.join("\n");
        if self.lines.is_empty() {
            format!("{bom}{body}")
        } else if self.at_top {
            format!("{bom}{BEGIN}\n{lines}\n{END}\n{body}")
        } else if body.is_empty() || body.ends_with('\n') {
            format!("{bom}{body}{BEGIN}\n{lines}\n{END}\n")
        } else {
            format!("{bom}{body}\n{BEGIN}\n{lines}\n{END_UNTERMINATED}\n")
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::policy::fixtures::seeded;

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn taking_a_block_out_restores_every_byte(
            text in "\u{feff}?([a#= é]{0,5}\r?\n){0,5}[a\r]{0,2}",
            line in 0..6usize,
            at_top: bool,
        ) {
            let block = Block { lines: vec!["Prolog=/x".into()], disabled: [line].into(), at_top };
            let edited = block.put_into(&text);
            prop_assert!(split_bom(&edited).1.lines().any(|line| line == "Prolog=/x"));
            prop_assert_eq!(&block.put_into(&edited), &edited);
            prop_assert_eq!(without_ours(&edited), text);
        }
    }

    #[test]
    fn a_stray_begin_takes_none_of_the_admins_lines_along() {
        let text = format!("{BEGIN}\nA=1\n");
        let block = Block {
            lines: vec!["B=ours".into()],
            ..Block::default()
        };
        assert_eq!(without_ours(&block.put_into(&text)), text);
    }

    #[test]
    fn later_edits_are_kept() {
        let block = Block {
            lines: vec!["B=ours".into()],
            disabled: [1].into(),
            at_top: false,
        };
        let edited = block.put_into("A=1\nB=2").replace("A=1", "A=3") + "C=4\n";
        assert!(edited.contains("#gpu-gate: B=2\n"));
        assert_eq!(block.put_into(&edited), edited);
        assert_eq!(without_ours(&edited), "A=3\nB=2\nC=4\n");
    }
}
