//! Our lines in someone else's file. They are marked, so that they can be taken out exactly,
//! whatever else has been edited since.

use std::collections::BTreeSet;

const BEGIN: &str = "# BEGIN gpu-gate: `gpu-gate setup --undo` removes this block";
const END: &str = "# END gpu-gate";
/// Ends a block for which we had to end the file's last line.
const END_UNTERMINATED: &str = "# END gpu-gate (no newline before BEGIN)";
const DISABLED: &str = "#gpu-gate: ";

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Block {
    pub lines: Vec<String>,
    /// The lines to comment out, counted from 0 in the file as it is without us.
    pub disabled: BTreeSet<usize>,
    /// Otherwise it goes at the end.
    pub at_top: bool,
}

fn split_bom(text: &str) -> (&str, &str) {
    text.split_at(if text.starts_with('\u{feff}') { 3 } else { 0 })
}

/// The file as it is without us, and the block that it has now.
pub fn take_apart(text: &str) -> (String, Block) {
    let (bom, text) = split_bom(text);
    let lines: Vec<&str> = text.split_inclusive('\n').collect();
    let (mut kept, mut block, mut at) = (Vec::new(), Block::default(), 0);
    while let Some(line) = lines.get(at) {
        // A block whose end has been deleted is no longer ours to remove.
        let next_mark = || {
            1 + lines[at + 1..]
                .iter()
                .take_while(|line| !line.starts_with(END) && line.trim_end() != BEGIN)
                .count()
        };
        let length = (line.trim_end() == BEGIN).then(next_mark).filter(|length| {
            lines
                .get(at + length)
                .is_some_and(|line| line.starts_with(END))
        });
        if let Some(length) = length {
            block.lines.extend(
                lines[at + 1..at + length]
                    .iter()
                    .map(|line| line.trim_end().to_owned()),
            );
            at += length + 1;
            if at == lines.len() && lines[at - 1].trim_end() == END_UNTERMINATED {
                let last = kept.pop();
                kept.extend(last.map(|last: &str| last.strip_suffix('\n').unwrap_or(last)));
            }
        } else {
            block
                .disabled
                .extend(line.starts_with(DISABLED).then_some(kept.len()));
            kept.push(line.strip_prefix(DISABLED).unwrap_or(line));
            at += 1;
        }
    }
    (format!("{bom}{}", kept.concat()), block)
}

pub fn without_ours(text: &str) -> String {
    take_apart(text).0
}

impl Block {
    /// The file with this block and no other. One that is right already stays where it is.
    pub fn put_into(&self, text: &str) -> String {
        let (original, present) = take_apart(text);
        if (&present.lines, &present.disabled) == (&self.lines, &self.disabled) {
            return text.to_owned();
        }
        let (bom, original) = split_bom(&original);
        let mark = |(number, line)| {
            format!(
                "{}{line}",
                if self.disabled.contains(&number) {
                    DISABLED
                } else {
                    ""
                }
            )
        };
        let body: String = original
            .split_inclusive('\n')
            .enumerate()
            .map(mark)
            .collect();
        let block = |end| format!("{BEGIN}\n{}\n{end}\n", self.lines.join("\n"));
        if self.lines.is_empty() {
            format!("{bom}{body}")
        } else if self.at_top {
            format!("{bom}{}{body}", block(END))
        } else if body.is_empty() || body.ends_with('\n') {
            format!("{bom}{body}{}", block(END))
        } else {
            format!("{bom}{body}\n{}", block(END_UNTERMINATED))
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
        fn taking_a_block_out_restores_every_byte(text in "\u{feff}?([a#= é]{0,5}\r?\n){0,5}[a\r]{0,2}", line in 0..6usize, at_top: bool) {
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
