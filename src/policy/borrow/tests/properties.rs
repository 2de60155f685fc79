//! What holds after any sequence of requests.

use proptest::prelude::*;

use super::*;
use crate::policy::fixtures::seeded;

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn no_history_shares_a_gpu_passes_a_limit_or_leaves_anyone_waiting(
        steps in prop::collection::vec((0..6, 0..3u32, 1..4usize, 1..200u32), 40)
    ) {
        let mut lab = Lab::new("max_gpus = 3\nmax_duration = '3h'\nhours_per_week = 12");
        for (step, user, count, minutes) in steps {
            let (uid, length) = (ALICE + user, minutes * MINUTE);
            let user = Account { uid, name: uid.to_string() };
            let own = lab.world.grants.iter().find(|grant| grant.user.uid == uid).map_or(0, |grant| grant.id);
            let _ = match step {
                0 => lab.ask(Waiter { user, ..wish(uid, Kind::Borrow, count, Some(length)) }, true).map(drop),
                1 => lab.ask(Waiter { user, ..wish(uid, Kind::Run, count, None) }, true).map(drop),
                2 => lab.extend(uid, own, length),
                3 => lab.release(uid, own),
                _ => pass(&mut lab, length),
            };
            let mut holders = BTreeMap::new();
            for hold in Hold::all(&lab.world) {
                prop_assert!(hold.end().left(&lab.world.now) <= 3 * HOUR);
                prop_assert!(lab.world.hours.used_by(hold.user(), &lab.world.now) <= 12 * HOUR);
                for unit in hold.units(&lab.world) {
                    prop_assert_eq!(holders.insert(unit, hold.user().uid), None);
                }
            }
            prop_assert!(holders.values().filter(|&&holder| holder == uid).count() <= 3);
        }
        for _ in 0..lab.world.waiting.waiters.len() {
            pass(&mut lab, 3 * HOUR).unwrap();
        }
        prop_assert_eq!(lab.world.waiting.waiters, []);
    }

    #[test]
    fn no_history_makes_one_gpu_cost_more_than_an_hour_an_hour(
        steps in prop::collection::vec((0..12, 1..90u32), 30)
    ) {
        let mut lab = Lab::new("gpus = '0'\nhours_per_week = 1000");
        let started = lab.world.now.since_boot;
        for (step, minutes) in steps {
            let length = minutes * MINUTE;
            let own = lab.world.grants.iter().find(|grant| grant.user.uid == ALICE).map(|grant| grant.id);
            if own.is_some() {
                lab.processes = vec![fixtures::process(ALICE, &[0])];
            }
            let _ = match step {
                0..3 => lab.ask(wish(ALICE, Kind::Borrow, 1, Some(length)), false).map(drop),
                3 => lab.ask(wish(ALICE, Kind::Run, 1, Some(length)), false).map(drop),
                4 => lab.ask(wish(BOB, Kind::Run, 1, Some(length)), true).map(drop),
                5..7 => lab.release(ALICE, own.unwrap_or(0)),
                7 => {
                    // The daemon has yet to look for what is left.
                    lab.world.now.since_boot += length;
                    lab.run(Command::Expire)
                }
                _ => pass(&mut lab, length),
            };
            let used = lab.world.hours.used_by(&account(ALICE), &lab.world.now);
            prop_assert!(used <= lab.world.now.since_boot - started);
        }
    }
}

/// Lets time pass, and ends the runs whose time is up, as systemd would.
fn pass(lab: &mut Lab, time: Duration) -> Result<()> {
    lab.wait(time);
    let over = Hold::all(&lab.world).filter(|hold| hold.end().has_passed(&lab.world.now));
    lab.play(Round {
        finished_runs: over.map(Hold::ticket).collect(),
        ..Round::default()
    })
}
