//! After each step of a random history, the maps and the replayed log must agree with the records.

use proptest::prelude::*;
use proptest::sample::select;

use super::rig::*;
use crate::policy::fixtures::{ALICE, BOB, HOUR, account, seeded};
use crate::policy::lending::Extension;
use crate::store::CONFIG;

#[derive(Clone, Debug)]
enum Step {
    Grant(u32, &'static str),
    Reserve,
    Extend(u64),
    Revoke(u64),
    StartJob(u8, u32, &'static str),
    EndJob(u8),
    Reload(&'static str),
    Wait,
    RenumberGpus,
}

fn step() -> impl Strategy<Value = Step> {
    let user = select(vec![ALICE, BOB]);
    let gpus = select(vec!["0", "1", "0-2", "3", "9"]);
    let configs = vec![
        "",
        "mode = 'audit'",
        "[logins]\nshare_job_gpus = true",
        "[[access]]\nusers = 'bob'\ngpus = '1'",
    ];
    prop_oneof![
        2 => (user.clone(), gpus.clone()).prop_map(|(uid, gpus)| Step::Grant(uid, gpus)),
        1 => Just(Step::Reserve),
        1 => (1..4u64).prop_map(Step::Extend),
        2 => (1..4u64).prop_map(Step::Revoke),
        4 => (0..3u8, user, gpus).prop_map(|(id, uid, gpus)| Step::StartJob(id, uid, gpus)),
        3 => (0..3u8).prop_map(Step::EndJob),
        1 => select(configs).prop_map(Step::Reload),
        1 => Just(Step::Wait),
        1 => Just(Step::RenumberGpus),
    ]
}

/// A step that is refused must leave everything in agreement too.
fn take(step: Step, rig: &Rig) {
    match step {
        Step::Grant(uid, gpus) => drop(rig.grant(uid, gpus)),
        Step::Reserve if rig.has_placeholder() => {}
        Step::Reserve => drop(rig.reserve().unwrap()),
        Step::Extend(id) => drop(rig.gate.extend(id, Extension::By(HOUR), account(0))),
        Step::Revoke(id) => drop(rig.revoke(id, false)),
        Step::StartJob(id, uid, gpus) => drop(rig.start_job(&id.to_string(), uid, gpus)),
        Step::EndJob(id) => drop(rig.end_job(&id.to_string())),
        Step::Reload(config) => {
            rig.put(CONFIG, config);
            rig.gate.reload().unwrap();
        }
        Step::Wait => {
            rig.wait(HOUR * 2 / 3);
            rig.upkeep();
        }
        Step::RenumberGpus => {
            for gpu in &mut rig.fake.state().inventory.gpus {
                gpu.device.minor = (gpu.device.minor + 1) % 4;
            }
            // Even with no `sync`, the next job must notice.
            rig.start_job("9", BOB, "none").unwrap();
        }
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 40, ..seeded() })]

    #[test]
    fn the_maps_and_the_log_follow_the_records(history in prop::collection::vec(step(), 20)) {
        let rig = Rig::new("");
        for step in history {
            take(step, &rig);
            rig.assert_kernel_agrees();
            rig.assert_log_agrees();
        }
        // So no event was left for the daemon to add.
        prop_assert_eq!(rig.logged(), rig.fake.state().heard.clone());
    }
}
