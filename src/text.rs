//! Text for people: making it safe to show, listing things, and guessing what a typo meant.

use std::collections::BTreeSet;
use std::fmt::Display;

use serde::Serialize;

/// Whether a character could move a cursor, start a line or reorder text on a terminal or in a log.
fn needs_escape(c: char) -> bool {
    let reorders_text = matches!(
        c,
        '\u{200e}' | '\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}'
    );
    c.is_control() || reorders_text
}

/// Escapes whatever could move a cursor, start a line or reorder text on a terminal or in a log.
pub fn printable(text: &str) -> String {
    let mut shown = String::with_capacity(text.len());
    for c in text.chars() {
        if needs_escape(c) {
            shown.extend(c.escape_default());
        } else {
            shown.push(c);
        }
    }
    shown
}

/// JSON on one line that is safe to print: it escapes every character that [`printable`] does.
pub fn json(value: &impl Serialize) -> serde_json::Result<String> {
    Ok(escape_json(&serde_json::to_string(value)?))
}

/// Like [`json`], but indented.
pub fn json_pretty(value: &impl Serialize) -> serde_json::Result<String> {
    Ok(escape_json(&serde_json::to_string_pretty(value)?))
}

/// serde_json escapes only the characters below U+0020. So a line break in its output is layout,
/// and any other character that needs an escape is inside a string.
fn escape_json(json: &str) -> String {
    let mut escaped = String::with_capacity(json.len());
    for c in json.chars() {
        if c != '\n' && needs_escape(c) {
            escaped += &format!("\\u{:04x}", u32::from(c));
        } else {
            escaped.push(c);
        }
    }
    escaped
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
    let mut near = Vec::new();
    for candidate in candidates {
        let distance = strsim::damerau_levenshtein(&typed, &candidate.to_lowercase());
        if distance <= (candidate.len() / 3).max(1) {
            near.push((distance, candidate));
        }
    }
    near.into_iter().min().map(|(_, candidate)| candidate)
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

/// `no GPU`, `GPU 2`, or `GPUs 0, 2`, in numeric order.
pub fn gpus<T: Display>(labels: impl IntoIterator<Item = T>) -> String {
    match &in_gpu_order(labels)[..] {
        [] => "no GPU".to_owned(),
        [one] => format!("GPU {one}"),
        several => format!("GPUs {}", list(several)),
    }
}

/// `0, 2`, or `none`, in numeric order.
pub fn gpu_list<T: Display>(labels: impl IntoIterator<Item = T>) -> String {
    list(in_gpu_order(labels))
}

/// Labels with a number come first. UUIDs and PCI addresses follow, in the order given.
fn in_gpu_order<T: Display>(labels: impl IntoIterator<Item = T>) -> Vec<String> {
    let mut labels: Vec<String> = labels.into_iter().map(|label| label.to_string()).collect();
    labels.sort_by_cached_key(|label| numbers_in(label).unwrap_or_else(|| vec![u64::MAX]));
    labels
}

/// The numbers in a label like `2`, `3/1.0` or `2 (suspended)`.
fn numbers_in(label: &str) -> Option<Vec<u64>> {
    let name = label.split(' ').next()?;
    name.split(['/', '.'])
        .map(|part| part.parse().ok())
        .collect()
}

/// `0-3,6`: the short form, for a narrow column.
pub fn ranges(numbers: &BTreeSet<usize>) -> String {
    let mut runs: Vec<(usize, usize)> = Vec::new();
    for &number in numbers {
        match runs.last_mut() {
            Some((_, last)) if *last + 1 == number => *last = number,
            _ => runs.push((number, number)),
        }
    }
    let mut parts = Vec::new();
    for (first, last) in runs {
        if first == last {
            parts.push(first.to_string());
        } else {
            parts.push(format!("{first}-{last}"));
        }
    }
    parts.join(",")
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

    #[test]
    fn gpus_are_listed_in_numeric_order() {
        assert_eq!(gpus([2, 3, 0, 1]), "GPUs 0, 1, 2, 3");
        assert_eq!(
            gpu_list([
                "GPU-7c1e",
                "10",
                "3/10.0",
                "0000:01:00.0",
                "3/2.0",
                "3",
                "2 (suspended)"
            ]),
            "2 (suspended), 3, 3/2.0, 3/10.0, 10, GPU-7c1e, 0000:01:00.0"
        );
        assert_eq!(ranges(&[0, 1, 2, 4, 9, 10].into()), "0-2,4,9-10");
    }

    #[test]
    fn json_keeps_its_value_and_holds_nothing_that_a_terminal_would_obey() {
        let every_character: String = (char::MIN..=char::MAX)
            .filter(|&c| needs_escape(c))
            .collect();
        let text = format!("é\\{every_character}\\");
        let value = serde_json::json!({ text.clone(): [text] });
        for printed in [json(&value).unwrap(), json_pretty(&value).unwrap()] {
            assert!(printed.split('\n').all(|line| printable(line) == line));
            assert_eq!(printed.parse::<serde_json::Value>().unwrap(), value);
        }
        assert!(!json(&value).unwrap().contains('\n'));
        assert_eq!(json(&"\u{9b}\u{202e}").unwrap(), r#""\u009b\u202e""#);
    }
}
