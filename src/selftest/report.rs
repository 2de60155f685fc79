//! What the self-test found. Its JSON form is a public interface.

use std::time::Duration;

use serde::Serialize;

use crate::host;
use crate::policy::inventory::Inventory;
use crate::report::GpuView;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Outcome {
    Passed,
    Failed,
    Skipped,
}

#[derive(Debug, Serialize)]
pub struct Step {
    pub step: String,
    pub outcome: Outcome,
    pub message: String,
    /// For the steps that are timed.
    pub milliseconds: Option<u128>,
}

pub struct Steps<'a> {
    done: Vec<Step>,
    listener: &'a dyn Fn(&Step),
}

impl<'a> Steps<'a> {
    pub fn new(listener: &'a dyn Fn(&Step)) -> Self {
        Self {
            done: Vec::new(),
            listener,
        }
    }

    pub fn add(&mut self, step: &str, outcome: Outcome, message: String, took: Option<Duration>) {
        let step = Step {
            step: step.to_owned(),
            outcome,
            message,
            milliseconds: took.map(|took| took.as_millis()),
        };
        (self.listener)(&step);
        self.done.push(step);
    }

    /// Adds a step that passed or failed, with what there is to say of either.
    pub fn judge(&mut self, step: &str, result: Result<String, String>, took: Option<Duration>) {
        match result {
            Ok(message) => self.add(step, Outcome::Passed, message, took),
            Err(message) => self.add(step, Outcome::Failed, message, took),
        }
    }

    pub fn fail(&mut self, step: &str, reason: impl ToString) {
        self.add(step, Outcome::Failed, reason.to_string(), None);
    }

    pub fn skip(&mut self, step: &str, reason: impl ToString) {
        self.add(step, Outcome::Skipped, reason.to_string(), None);
    }

    fn count(&self, outcome: Outcome) -> usize {
        self.done
            .iter()
            .filter(|step| step.outcome == outcome)
            .count()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Verdict {
    /// The filter refused, granted and expired a GPU, and no step failed.
    Confirmed,
    Failed,
    /// No step failed, but the filter was not tried.
    FilterNotTested,
    NothingTested,
}

#[derive(Debug, Serialize)]
pub struct Report {
    pub verdict: Verdict,
    pub passed: usize,
    pub failed: usize,
    pub skipped: usize,
    pub gpu_gate_version: &'static str,
    pub kernel_version: String,
    pub architecture: &'static str,
    pub driver_version: Option<String>,
    pub gpus: Vec<Gpu>,
    pub steps: Vec<Step>,
}

#[derive(Debug, Serialize)]
pub struct Gpu {
    #[serde(flatten)]
    pub gpu: GpuView,
    pub model: String,
}

/// The last step of the filter's trial that every host can take.
const EXPIRY: &str = "expired/open";

impl Report {
    pub fn new(inventory: &Inventory, steps: Steps) -> Self {
        let passed = steps.count(Outcome::Passed);
        let failed = steps.count(Outcome::Failed);
        let verdict = if failed > 0 {
            Verdict::Failed
        } else if steps
            .done
            .iter()
            .any(|step| step.step == EXPIRY && step.outcome == Outcome::Passed)
        {
            Verdict::Confirmed
        } else if passed > 0 {
            Verdict::FilterNotTested
        } else {
            Verdict::NothingTested
        };
        let gpus = inventory.units().map(|unit| Gpu {
            gpu: GpuView::of(unit, inventory),
            model: inventory.gpu(unit).model.clone(),
        });
        let driver = host::read_lossy("/sys/module/nvidia/version").ok();
        Self {
            verdict,
            passed,
            failed,
            skipped: steps.count(Outcome::Skipped),
            gpu_gate_version: env!("CARGO_PKG_VERSION"),
            kernel_version: host::kernel_release(),
            architecture: std::env::consts::ARCH,
            driver_version: driver.map(|version| version.trim().to_owned()),
            gpus: gpus.collect(),
            steps: steps.done,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::Outcome::{Failed, Passed, Skipped};
    use super::*;

    #[test]
    fn the_gate_is_confirmed_only_if_the_filter_was_tried_to_the_end_and_nothing_failed() {
        let verdict = |outcomes: &[(&str, Outcome)]| {
            let mut steps = Steps::new(&|_| ());
            for (step, outcome) in outcomes {
                steps.add(step, *outcome, String::new(), None);
            }
            Report::new(&Inventory::default(), steps).verdict
        };
        assert_eq!(verdict(&[("discovery", Skipped)]), Verdict::NothingTested);
        assert_eq!(
            verdict(&[("discovery", Passed), (EXPIRY, Skipped)]),
            Verdict::FilterNotTested
        );
        assert_eq!(
            verdict(&[("nvml", Skipped), (EXPIRY, Passed)]),
            Verdict::Confirmed
        );
        assert_eq!(
            verdict(&[("nvml", Failed), (EXPIRY, Passed)]),
            Verdict::Failed
        );
    }
}
