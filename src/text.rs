//! Text that people wrote: making it safe to show, and guessing what they meant.

use std::fmt::Display;

/// Escapes whatever could move a cursor, start a line or reorder text on a terminal or in a log.
pub fn printable(text: &str) -> String {
    let mut shown = String::with_capacity(text.len());
    for c in text.chars() {
        let reorders = matches!(c, '\u{200e}' | '\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
        if c.is_control() || reorders {
            shown.extend(c.escape_default());
        } else {
            shown.push(c);
        }
    }
    shown
}

/// At most `width` characters, ending in `…` if some were dropped.
pub fn shorten(text: &str, width: usize) -> String {
    if text.chars().count() <= width {
        return text.to_owned();
    }
    text.chars()
        .take(width.saturating_sub(1))
        .chain(['…'])
        .collect()
}

/// Input as an error message repeats it.
pub fn quoted(text: &str) -> String {
    format!("\"{}\"", shorten(&printable(text), 80))
}

/// The candidate that `typed` is most likely a slip for.
pub fn nearest<'a>(typed: &str, candidates: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let typed = shorten(typed, 64).to_lowercase();
    candidates
        .into_iter()
        .map(|candidate| {
            (
                strsim::damerau_levenshtein(&typed, &candidate.to_lowercase()),
                candidate,
            )
        })
        .filter(|(distance, candidate)| *distance <= (candidate.len() / 3).max(1))
        .min()
        .map(|(_, candidate)| candidate)
}

/// `a, b, c`, or `none`.
pub fn list<T: Display>(items: impl IntoIterator<Item = T>) -> String {
    let items: Vec<String> = items.into_iter().map(|item| item.to_string()).collect();
    if items.is_empty() {
        "none".to_owned()
    } else {
        items.join(", ")
    }
}

/// `1 GPU`, or `2 GPUs`.
pub fn count(number: usize, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

/// `no GPU`, `GPU 2`, or `GPUs 0, 2`.
pub fn gpus<T: Display>(names: impl IntoIterator<Item = T>) -> String {
    match &names.into_iter().collect::<Vec<_>>()[..] {
        [] => "no GPU".to_owned(),
        [one] => format!("GPU {one}"),
        several => format!("GPUs {}", list(several)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn escape_sequences_and_line_breaks_stay_text() {
        assert_eq!(
            printable("a\x1b[2J\nb\u{202e}é\\"),
            "a\\u{1b}[2J\\nb\\u{202e}é\\"
        );
    }

    #[test]
    fn gpus_are_counted_in_words() {
        assert_eq!(
            [0..0, 2..3, 0..2].map(gpus),
            ["no GPU", "GPU 2", "GPUs 0, 1"]
        );
    }

    #[test]
    fn only_a_near_miss_gets_a_suggestion() {
        assert_eq!(nearest("alcie", ["bob", "alice"]), Some("alice"));
        assert_eq!(nearest("mallory", ["bob", "alice"]), None);
    }
}
