//! NVML's last answer, and when it is worth asking again.
//!
//! Without persistence mode NVML starts every idle GPU, which can take half a minute and holds up
//! the driver for everyone. So a slow NVML is given rests.

use std::collections::BTreeSet;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{Answer, PERSISTENCE_ADVICE, Question, Reading};
use crate::error::{Error, Kind, Result};
use crate::policy::inventory::Device;

const SLOW: Duration = Question::FRESH.patience;
const FIRST_REST_AFTER_FAILURE: Duration = Duration::from_secs(60);
const MOST_DOUBLINGS: u32 = 5;
/// No older answer stands in for one that is late.
const OLDEST_STAND_IN: Duration = Duration::from_secs(600);

/// All times are since boot.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Record {
    /// Set while a child runs, and left if it is killed.
    pub running: Option<Asking>,
    last: Option<Outcome>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Asking {
    /// The GPUs and slices that the driver showed.
    pub nodes: BTreeSet<Device>,
    pub started: Duration,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
struct Outcome {
    asking: Asking,
    finished: Duration,
    /// How many times in a row NVML has been slow and then failed.
    slow_failures: u32,
    readings: Result<Vec<Reading>, String>,
}

pub fn unavailable(cause: &str) -> Error {
    Error::failed(format!("NVML is not available: {cause}"))
}

pub fn too_slow(patience: Duration) -> Error {
    let message = format!("NVML gave no answer in {} s", patience.as_secs());
    Error::new(Kind::LimitExceeded, message).fix(PERSISTENCE_ADVICE)
}

/// Whether an error of `ask` means that an answer may yet come.
pub fn is_late(error: &Error) -> bool {
    error.kind == Kind::LimitExceeded
}

impl Outcome {
    fn answer(&self) -> Result<Answer> {
        match &self.readings {
            Ok(readings) => Ok(Answer {
                asked_at: self.asking.started,
                readings: readings.clone(),
            }),
            Err(cause) => Err(unavailable(cause)),
        }
    }

    fn rest(&self) -> Duration {
        let took = self.finished.saturating_sub(self.asking.started);
        if took < SLOW {
            Duration::ZERO
        } else if self.slow_failures == 0 {
            took * 3
        } else {
            FIRST_REST_AFTER_FAILURE * 2_u32.pow((self.slow_failures - 1).min(MOST_DOUBLINGS))
        }
    }
}

impl Record {
    fn last_for(&self, call: &Asking) -> Option<&Outcome> {
        self.last
            .as_ref()
            .filter(|last| last.asking.nodes == call.nodes)
    }

    /// The last answer, if no new one is to be sought for this call.
    pub fn sufficient(&self, call: &Asking, question: Question) -> Option<Result<Answer>> {
        let last = self.last_for(call)?;
        let is_fresh = call.started <= last.asking.started.saturating_add(question.max_age);
        // A slow child that was running at the call is as good as one that would start now.
        let may_rest =
            !question.is_urgent || last.slow_failures > 0 || call.started < last.finished;
        let is_resting = !last.rest().is_zero() && call.started < last.finished + last.rest();
        (is_fresh || (may_rest && is_resting)).then(|| last.answer())
    }

    /// From when a wait for the lock counts. A child that is slow already is not waited for again,
    /// and neither is one that has given up and cannot exit.
    pub fn waiting_since(&self, call: &Asking) -> Duration {
        match (&self.running, &self.last) {
            (Some(running), _) => running.started,
            (None, Some(last)) if last.slow_failures > 0 => last.asking.started,
            _ => call.started,
        }
    }

    /// For a caller who cannot wait for the child that is running.
    pub fn stand_in(&self, call: &Asking, question: Question) -> Result<Answer> {
        match self.last_for(call) {
            Some(last)
                if !question.is_urgent
                    && last.readings.is_ok()
                    && call.started < last.finished + OLDEST_STAND_IN =>
            {
                last.answer()
            }
            Some(last) if self.running.is_none() && last.slow_failures > 0 => last.answer(),
            _ => Err(too_slow(question.patience)),
        }
    }

    pub fn finish(&mut self, readings: Result<Vec<Reading>, String>, now: Duration) {
        let Some(asking) = self.running.take() else {
            return;
        };
        let earlier = self.last.as_ref().map_or(0, |last| last.slow_failures);
        let is_slow_failure = readings.is_err() && now >= asking.started + SLOW;
        self.last = Some(Outcome {
            asking,
            finished: now,
            slow_failures: if is_slow_failure { earlier + 1 } else { 0 },
            readings,
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at(second: u64) -> Asking {
        Asking {
            nodes: BTreeSet::new(),
            started: Duration::from_secs(second),
        }
    }

    fn run(record: &mut Record, from: u64, to: u64, succeeds: bool) {
        record.running = Some(at(from));
        let readings = if succeeds {
            Ok(Vec::new())
        } else {
            Err("hung".to_owned())
        };
        record.finish(readings, Duration::from_secs(to));
    }

    /// The first second after `from` at which the question would start a child.
    fn next_start(record: &Record, from: u64, question: Question) -> u64 {
        (from..)
            .find(|&second| record.sufficient(&at(second), question).is_none())
            .unwrap()
    }

    #[test]
    fn a_quick_answer_serves_only_those_who_allow_its_age() {
        let mut record = Record::default();
        run(&mut record, 10, 11, true);
        assert_eq!(next_start(&record, 0, Question::FRESH), 11);
        let lenient = Question {
            max_age: Duration::from_secs(5),
            ..Question::FRESH
        };
        assert_eq!(next_start(&record, 0, lenient), 16);
        let other_gpus = Asking {
            nodes: [Device {
                major: 195,
                minor: 0,
            }]
            .into(),
            ..at(10)
        };
        assert!(record.sufficient(&other_gpus, lenient).is_none());
    }

    #[test]
    fn a_slow_answer_is_kept_for_three_times_as_long_unless_the_question_is_urgent() {
        let mut record = Record::default();
        run(&mut record, 10, 40, true);
        assert_eq!(next_start(&record, 0, Question::FRESH), 130);
        assert_eq!(next_start(&record, 0, Question::THOROUGH), 40);
        assert!(record.stand_in(&at(600), Question::FRESH).is_ok());
        assert!(record.stand_in(&at(600), Question::THOROUGH).is_err());
        assert!(record.stand_in(&at(700), Question::FRESH).is_err());
    }

    #[test]
    fn each_hang_doubles_the_rest_up_to_a_limit_and_an_answer_ends_that() {
        let mut record = Record::default();
        let mut rests = Vec::new();
        for _ in 0..7 {
            run(&mut record, 0, 120, false);
            rests.push((next_start(&record, 120, Question::THOROUGH) - 120) / 60);
        }
        assert_eq!(rests, [1, 2, 4, 8, 16, 32, 32]);
        // As when that child is stuck in the driver, and keeps the lock.
        assert_eq!(record.waiting_since(&at(9000)), Duration::ZERO);
        assert!(!is_late(
            &record.stand_in(&at(9000), Question::FRESH).unwrap_err()
        ));
        run(&mut record, 200, 201, true);
        run(&mut record, 300, 420, false);
        assert_eq!(next_start(&record, 420, Question::FRESH), 480);
    }
}
