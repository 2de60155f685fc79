//! Tables for a terminal. Cells are made printable here, so callers may pass anyone's text.

use anstyle::{AnsiColor, Style};
use unicode_width::{UnicodeWidthChar, UnicodeWidthStr};

use crate::text::printable;

pub const PLAIN: Style = Style::new();
pub const BOLD: Style = Style::new().bold();
pub const DIM: Style = Style::new().dimmed();
pub const GOOD: Style = AnsiColor::Green.on_default();
pub const DOUBTFUL: Style = AnsiColor::Yellow.on_default();
pub const BAD: Style = AnsiColor::Red.on_default().bold();

const GAP: usize = 2;

/// That of the terminal, and 80 columns where there is none.
pub fn width() -> usize {
    rustix::termios::tcgetwinsize(std::io::stdout())
        .ok()
        .map(|size| size.ws_col.into())
        .filter(|&width| width >= 40)
        .unwrap_or(80)
}

pub fn paint(style: Style, text: impl std::fmt::Display) -> String {
    format!("{style}{text}{style:#}")
}

/// Breaks a paragraph between words, and indents all lines but the first.
pub fn wrap(text: &str, indent: usize) -> String {
    let mut lines = vec![String::new()];
    for word in text.split(' ') {
        match lines.last_mut() {
            Some(line) if line.is_empty() => line.push_str(word),
            Some(line) if indent + line.width() + 1 + word.width() <= width() => {
                line.extend([" ", word])
            }
            _ => lines.push(word.to_owned()),
        }
    }
    lines.join(&format!("\n{:indent$}", ""))
}

fn fit(text: &str, width: usize) -> String {
    let mut shown = text.to_owned();
    if text.width() > width {
        let mut used = 0;
        shown = text
            .chars()
            .take_while(|c| {
                used += c.width().unwrap_or(0);
                used < width
            })
            .chain(['…'])
            .collect();
    }
    format!(
        "{shown}{:padding$}",
        "",
        padding = width.saturating_sub(shown.width())
    )
}

pub struct Table<const N: usize> {
    rows: Vec<[(Style, String); N]>,
}

impl<const N: usize> Table<N> {
    pub fn new(headings: [&str; N]) -> Self {
        Self {
            rows: vec![headings.map(|heading| (BOLD, heading.to_owned()))],
        }
    }

    pub fn row(&mut self, cells: [String; N]) {
        self.styled_row(cells.map(|cell| (PLAIN, cell)));
    }

    pub fn styled_row(&mut self, cells: [(Style, String); N]) {
        self.rows
            .push(cells.map(|(style, text)| (style, printable(&text))));
    }

    /// Cuts the widest columns until it fits.
    pub fn render(&self, width: usize) -> String {
        let mut widths: [usize; N] = std::array::from_fn(|column| {
            self.rows
                .iter()
                .map(|row| row[column].1.width().min(width))
                .max()
                .unwrap_or(0)
        });
        while widths.iter().sum::<usize>() + GAP * (N - 1) > width {
            let Some(widest) = widths.iter_mut().max().filter(|widest| **widest > 1) else {
                break;
            };
            *widest -= 1;
        }
        let line = |row: &[(Style, String); N]| {
            let used = row
                .iter()
                .rposition(|(_, text)| !text.is_empty())
                .map_or(0, |last| last + 1);
            let cell = |(column, (style, text)): (usize, &(Style, String))| {
                let text = fit(text, widths[column]);
                paint(
                    *style,
                    if column + 1 == used {
                        text.trim_end()
                    } else {
                        &text
                    },
                )
            };
            row.iter()
                .take(used)
                .enumerate()
                .map(cell)
                .collect::<Vec<_>>()
                .join(&" ".repeat(GAP))
        };
        self.rows.iter().map(line).collect::<Vec<_>>().join("\n")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_table_fits_its_width_and_shows_escapes_as_text() {
        let mut table = Table::new(["ID", "REASON"]);
        table.row(["1".to_owned(), "\x1b[2J漢字漢字漢字漢字".to_owned()]);
        let rendered = table.render(20);
        assert_eq!(
            anstream::adapter::strip_str(&rendered).to_string(),
            "ID  REASON\n1   \\u{1b}[2J漢字漢…"
        );
    }
}
