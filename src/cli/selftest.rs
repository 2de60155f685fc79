//! `selftest`.

use super::args::Format;
use super::table::{BAD, DOUBTFUL, GOOD, paint, wrap};
use super::{print_json, print_line};
use crate::error::{Cannot, Error, Result};
use crate::selftest::report::{Outcome, Report, Step, Verdict};
use crate::selftest::{self, tools::Look};
use crate::text::printable;

/// Where a step's message starts.
const INDENT: usize = 29;

pub fn run(format: Format) -> Result<()> {
    let report = if format.json {
        let report = selftest::run(&|_| ());
        print_json(&report)?;
        report
    } else {
        let report = selftest::run(&show_step);
        print_line(format!("\n{}", summary(&report)));
        report
    };
    if report.verdict == Verdict::Failed {
        return Err(Error::failed("the self-test failed")
            .fix("to report it, attach what `gpu-gate selftest --json` prints"));
    }
    Ok(())
}

pub fn look(question: &str) -> Result<()> {
    let look: Look = serde_json::from_str(question).cannot(|| "read the question")?;
    print_json(&look.here()?)
}

fn show_step(step: &Step) {
    let mark = match step.outcome {
        Outcome::Passed => paint(GOOD, "passed "),
        Outcome::Failed => paint(BAD, "FAILED "),
        Outcome::Skipped => paint(DOUBTFUL, "skipped"),
    };
    let lines: Vec<String> = step
        .message
        .lines()
        .map(|line| printable(line.trim()))
        .collect();
    let mut message = lines.join("; ");
    if let Some(milliseconds) = step.milliseconds {
        message += &format!(" ({milliseconds} ms)");
    }
    print_line(format!(
        "{mark}  {:<18}  {}",
        step.step,
        wrap(&message, INDENT)
    ));
}

fn summary(report: &Report) -> String {
    let verdict = match report.verdict {
        Verdict::Confirmed => "The filter refuses, grants and expires this machine's GPUs.",
        Verdict::Failed => "Do not rely on the gate here until the failure is understood.",
        Verdict::FilterNotTested => "The filter was not tested.",
        Verdict::NothingTested => "Nothing was tested.",
    };
    let driver = report.driver_version.as_deref().unwrap_or("unknown");
    format!(
        "{} passed, {} failed and {} skipped, on Linux {} with driver {}.\n{verdict}",
        report.passed,
        report.failed,
        report.skipped,
        printable(&report.kernel_version),
        printable(driver)
    )
}
