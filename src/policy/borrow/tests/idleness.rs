//! Borrowed GPUs that do no work.

use super::*;
use crate::policy::borrow::idle::{Activity, Inactivity, Sample};
use crate::policy::event::IdleAction;

/// Takes a sample of GPU 0 each minute, and returns what was done at which minute.
fn watch(
    lab: &mut Lab,
    activity: &mut Activity,
    minutes: u64,
    sample: impl Fn(u64) -> Option<Sample>,
) -> Vec<(u64, Inactivity, IdleAction)> {
    let mut done = Vec::new();
    for minute in 0..minutes {
        lab.wait(MINUTE);
        let samples = sample(minute)
            .map(|sample| (GpuUnit::whole(Index(0)), sample))
            .into_iter()
            .collect();
        let idle = activity.update(&samples, lab.world.now.since_boot, &lab.world);
        lab.events.clear();
        lab.play(Round {
            idle,
            ..Round::default()
        })
        .unwrap();
        for event in &lab.events {
            if let What::Idle { state, action, .. } = event {
                done.push((minute, *state, *action));
            }
        }
    }
    done
}

const IDLE: &str =
    "gpus = '0'\n[idle]\nrelease_unused_after = '10m'\nwarn_after = '20m'\nend_after = '30m'";
const QUIET: Sample = Sample {
    load_percent: 0,
    memory_used: 1,
    has_program: true,
};

#[test]
fn an_unused_gpu_is_released_after_a_warning() {
    let mut lab = Lab::new(IDLE);
    lab.borrow(ALICE, 1, 9 * HOUR).unwrap();
    let unused = |_| {
        Some(Sample {
            has_program: false,
            ..QUIET
        })
    };
    assert_eq!(
        watch(&mut lab, &mut Activity::default(), 15, unused),
        [
            (5, Inactivity::Unused, IdleAction::Warned),
            (10, Inactivity::Unused, IdleAction::Ended)
        ]
    );
    assert_eq!(lab.world.grants, []);
}

#[test]
fn idle_work_is_ended_only_while_someone_else_waits() {
    for kind in [Kind::Borrow, Kind::Run] {
        let mut lab = Lab::new(IDLE);
        let mut activity = Activity::default();
        lab.ask(wish(ALICE, kind, 1, Some(9 * HOUR)), false)
            .unwrap();
        lab.start(ALICE, 1);
        assert_eq!(
            watch(&mut lab, &mut activity, 60, |_| Some(QUIET)),
            [(20, Inactivity::Idle, IdleAction::Warned)]
        );
        assert_eq!(
            activity
                .idle_times(&lab.world)
                .into_values()
                .collect::<Vec<_>>(),
            [59 * MINUTE]
        );
        lab.start(BOB, 1);
        assert_eq!(
            watch(&mut lab, &mut activity, 3, |_| Some(QUIET)),
            [(0, Inactivity::Idle, IdleAction::Ended)]
        );
    }
}

#[test]
fn a_burst_of_load_a_growing_model_and_a_failed_reading_each_start_the_count_again() {
    let breaks = [
        Some(Sample {
            load_percent: 1,
            ..QUIET
        }),
        Some(Sample {
            memory_used: 2,
            ..QUIET
        }),
        None,
    ];
    for sample in breaks {
        let mut lab = Lab::new(IDLE);
        lab.borrow(ALICE, 1, 9 * HOUR).unwrap();
        lab.start(BOB, 1);
        let samples = |minute| {
            if minute % 19 == 0 {
                sample
            } else {
                Some(QUIET)
            }
        };
        assert_eq!(watch(&mut lab, &mut Activity::default(), 100, samples), []);
    }
}
