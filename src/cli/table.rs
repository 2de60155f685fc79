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

/// The spaces between two columns.
const GAP: usize = 2;

pub type Cell = (Style, String);

/// The width of the terminal. It is 80 where there is none, or one too narrow for a table.
pub fn width() -> usize {
    match rustix::termios::tcgetwinsize(std::io::stdout()) {
        Ok(size) if size.ws_col >= 40 => size.ws_col.into(),
        _ => 80,
    }
}

pub fn paint(style: Style, text: impl std::fmt::Display) -> String {
    format!("{style}{text}{style:#}")
}

/// Breaks a paragraph between words, and indents all lines but the first.
pub fn wrap(text: &str, indent: usize) -> String {
    let width = width();
    let mut lines = vec![String::new()];
    for word in text.split(' ') {
        match lines.last_mut() {
            Some(line) if line.is_empty() => line.push_str(word),
            Some(line) if indent + line.width() + 1 + word.width() <= width => {
                line.extend([" ", word])
            }
            _ => lines.push(word.to_owned()),
        }
    }
    lines.join(&format!("\n{:indent$}", ""))
}

/// Cuts or pads `text` to exactly `width` columns.
fn fit(text: &str, width: usize) -> String {
    let shown = cut(text, width);
    let padding = width.saturating_sub(shown.width());
    format!("{shown}{:padding$}", "")
}

/// At most `width` columns, ending in `…` if something was dropped.
fn cut(text: &str, width: usize) -> String {
    if text.width() <= width {
        return text.to_owned();
    }
    let mut shown = String::new();
    let mut used = 0;
    for c in text.chars() {
        used += c.width().unwrap_or(0);
        if used >= width {
            break;
        }
        shown.push(c);
    }
    shown + "…"
}

/// One line, with no spaces at its end.
fn render_row(row: &[Cell], widths: &[usize]) -> String {
    let Some(last) = row.iter().rposition(|(_, text)| !text.is_empty()) else {
        return String::new();
    };
    let mut cells = Vec::new();
    for (column, (style, text)) in row[..=last].iter().enumerate() {
        let text = fit(text, widths[column]);
        if column == last {
            cells.push(paint(*style, text.trim_end()));
        } else {
            cells.push(paint(*style, text));
        }
    }
    cells.join(&" ".repeat(GAP))
}

pub struct Table<const N: usize> {
    rows: Vec<[Cell; N]>,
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

    pub fn styled_row(&mut self, cells: [Cell; N]) {
        self.rows
            .push(cells.map(|(style, text)| (style, printable(&text))));
    }

    /// The table in at most `width` columns.
    pub fn render(&self, width: usize) -> String {
        let widths = self.column_widths(width);
        let lines: Vec<String> = self
            .rows
            .iter()
            .map(|row| render_row(row, &widths))
            .collect();
        lines.join("\n")
    }

    /// Narrows the widest columns until all fit in `width`.
    fn column_widths(&self, width: usize) -> [usize; N] {
        let mut widths = [0; N];
        for row in &self.rows {
            for (column, (_, text)) in row.iter().enumerate() {
                widths[column] = widths[column].max(text.width().min(width));
            }
        }
        while widths.iter().sum::<usize>() + GAP * (N - 1) > width {
            match widths.iter_mut().max() {
                Some(widest) if *widest > 1 => *widest -= 1,
                _ => break,
            }
        }
        widths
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
