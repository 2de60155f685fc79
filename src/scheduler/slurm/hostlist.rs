//! Slurm's notation for lists of nodes and files: `gpu[01-03,07],big`.

use crate::error::{Error, Result};
use crate::text::quoted;

const MAX_NAMES: usize = 1 << 17;

pub fn expand(list: &str) -> Result<Vec<String>> {
    let mut depth = 0;
    let at_top_level_comma = |c| {
        depth += i32::from(c == '[') - i32::from(c == ']');
        c == ',' && depth == 0
    };
    let mut names = Vec::new();
    for item in list
        .split(at_top_level_comma)
        .filter(|item| !item.is_empty())
    {
        match expand_item(item) {
            Some(more) if names.len() + more.len() <= MAX_NAMES => names.extend(more),
            _ => {
                let list = quoted(list);
                return Err(Error::failed(format!("cannot read Slurm's list {list}")));
            }
        }
    }
    Ok(names)
}

pub fn contains(list: &str, name: &str) -> bool {
    expand(list).is_ok_and(|names| names.iter().any(|other| other == name))
}

fn expand_item(item: &str) -> Option<Vec<String>> {
    let mut names = vec![String::new()];
    let mut rest = item;
    while let Some((prefix, after)) = rest.split_once('[') {
        let (ranges, suffix) = after.split_once(']')?;
        let numbers = numbers(ranges).filter(|numbers| numbers.len() * names.len() <= MAX_NAMES)?;
        names = names
            .iter()
            .flat_map(|name| {
                numbers
                    .iter()
                    .map(move |number| format!("{name}{prefix}{number}"))
            })
            .collect();
        rest = suffix;
    }
    Some(names.into_iter().map(|name| name + rest).collect())
}

/// Expands ranges like `01-03,7`, keeping leading zeros.
pub fn numbers(ranges: &str) -> Option<Vec<String>> {
    let mut numbers = Vec::new();
    for range in ranges.split(',') {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        let width = first.len();
        let first: u32 = first.parse().ok()?;
        let last: u32 = last.parse().ok()?;
        if width > 20 || numbers.len() + last.checked_sub(first)? as usize >= MAX_NAMES {
            return None;
        }
        numbers.extend((first..=last).map(|number| format!("{number:0width$}")));
    }
    Some(numbers)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lists_expand_in_the_order_written() {
        assert_eq!(
            expand("big,gpu[03,08-10]").unwrap(),
            ["big", "gpu03", "gpu08", "gpu09", "gpu10"]
        );
        assert_eq!(
            expand("r[1-2]n[0-1]x").unwrap(),
            ["r1n0x", "r1n1x", "r2n0x", "r2n1x"]
        );
        for wrong in ["gpu[3-1]", "gpu[1", "gpu[]", "n[0-4000000000]"] {
            assert!(expand(wrong).is_err(), "{wrong}");
        }
    }
}
