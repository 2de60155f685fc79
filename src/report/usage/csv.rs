//! The sums for a spreadsheet.

use super::UsageReport;
use crate::error::{Cannot, Result};
use crate::text::printable;

/// A spreadsheet takes a cell that starts with one of these for a formula, even if it is quoted.
const FORMULA_STARTS: [char; 8] = ['=', '+', '-', '@', '＝', '＋', '－', '＠'];

fn as_text(name: &str) -> String {
    let name = printable(name);
    if name.trim_start().starts_with(FORMULA_STARTS) {
        format!("'{name}")
    } else {
        name
    }
}

impl UsageReport {
    pub fn csv(&self) -> Result<String> {
        // Quoted, since many spreadsheets also split at a semicolon.
        let mut writer = csv::WriterBuilder::new()
            .quote_style(csv::QuoteStyle::NonNumeric)
            .from_writer(Vec::new());
        let mut records = vec![
            [
                self.by.name(),
                "hours_held",
                "hours_busy",
                "hours_idle",
                "hours_unknown",
            ]
            .map(String::from),
        ];
        let number = |hours: Option<f64>| hours.map_or("unknown".into(), |hours| hours.to_string());
        for row in &self.rows {
            records.push([
                as_text(&row.name),
                row.hours.hours_held.to_string(),
                number(row.hours.hours_busy),
                number(row.hours.hours_idle),
                row.hours.hours_unknown.to_string(),
            ]);
        }
        for record in records {
            writer.write_record(record).cannot(|| "write CSV")?;
        }
        let bytes = writer.into_inner().cannot(|| "write CSV")?;
        String::from_utf8(bytes).cannot(|| "write CSV")
    }
}
