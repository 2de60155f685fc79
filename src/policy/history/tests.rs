use std::collections::BTreeMap;
use std::time::Duration;

use jiff::tz::TimeZone;
use jiff::{SignedDuration, Timestamp};
use proptest::prelude::*;

use super::boots::Boots;
use super::counter::Counter;
use super::period::Period;
use super::sampler::{Sample, Sampler};
use super::stays::Stays;
use super::sums::{Sum, Sums};
use super::*;
use crate::error::Result;
use crate::policy::decision::{Command, WhichGrants, decide};
use crate::policy::event::{Event, What};
use crate::policy::fixtures::{self, ALICE, BOB, account, request, seeded, slurm_job};
use crate::policy::lending::{Extension, Request, Wanted};
use crate::policy::occupancy::Occupancy;
use crate::policy::records::JobKey;
use crate::policy::world::World;

const MINUTE: Duration = Duration::from_secs(60);
const CENTRAL_EUROPE: &str = "CET-1CEST,M3.5.0,M10.5.0/3";

/// The fixtures' host at noon, with the log that its decisions write.
struct Host {
    world: World,
    log: Vec<Event>,
    sampler: Sampler,
    /// By index. Without it, the daemon is down.
    loads: Option<[Option<u32>; 4]>,
}

impl Host {
    fn new() -> Self {
        Self {
            world: fixtures::world(""),
            log: Vec::new(),
            sampler: Sampler::default(),
            loads: None,
        }
    }

    fn run(&mut self, command: Command) -> Result<()> {
        let decision = decide(&self.world, command)?;
        self.world = decision.world;
        self.log.extend(decision.events);
        Ok(())
    }

    fn grant(&mut self, uid: u32, gpus: &str, minutes: u32) {
        let request = Request {
            length: MINUTE * minutes,
            force: true,
            ..request(uid, gpus)
        };
        self.run(Command::Grant(request)).unwrap();
    }

    fn revoke(&mut self, id: u64, by: u32) -> Result<()> {
        self.run(Command::Revoke {
            grants: WhichGrants::Ids([id].into()),
            by: account(by),
            reason: String::new(),
            reclaim: false,
        })
    }

    fn start(&mut self, id: &str, uid: u32, gpus: &str) {
        let job = slurm_job(&self.world, id, uid, gpus).unwrap();
        self.run(Command::StartJob(job)).unwrap();
    }

    fn end(&mut self, id: &str) {
        self.run(Command::EndJob(JobKey::new("slurm", id))).unwrap();
    }

    fn wait(&mut self, minutes: u32) {
        for _ in 0..minutes {
            if let Some(loads) = self.loads {
                self.run(Command::Expire).unwrap();
                self.sample(loads);
            }
            self.world.now.since_boot += MINUTE;
            self.world.now.utc += MINUTE;
        }
    }

    fn sample(&mut self, loads: [Option<u32>; 4]) {
        let now = &self.world.now;
        let sample = Sample::of(&self.world, |unit| loads[unit.gpu.0]);
        if let Some(what) = self.sampler.event_for(&sample, now.since_boot) {
            self.log.push(Event::new(what, now));
            self.sampler.note_logged(sample, now.since_boot);
        }
    }

    fn cut_power(&mut self, minutes: u32) {
        let now = &mut self.world.now;
        now.boot_id += "+";
        now.since_boot = Duration::ZERO;
        now.utc += MINUTE * minutes;
        self.world.jobs.clear();
        self.sampler = Sampler::default();
    }

    fn replay(&self, sink: &mut impl Sink) {
        let now = &self.world.now;
        let mut boots = Boots::new(now);
        self.log.iter().for_each(|event| boots.note(event.moment()));
        let mut tracker = Tracker::default();
        for event in &self.log {
            tracker.apply(event, boots.start(&event.boot_id), sink);
        }
        tracker.finish(now, boots.start(&now.boot_id), sink);
    }

    fn period(&self, since: &str, zone: &str) -> Period {
        let zone = TimeZone::posix(zone).unwrap();
        Period::parse(since, None, &self.world.now.utc.to_zoned_datetime(zone)).unwrap()
    }

    fn sums(&self, period: Period) -> Sums {
        let mut sums = Sums::new(period, 7);
        self.replay(&mut sums);
        sums
    }

    /// Busy, idle and unknown.
    fn minutes_of(&self, uid: u32) -> [f64; 3] {
        let sums = self.sums(self.period("30d", "UTC0"));
        let sum = sums.by_user.get(&account(uid)).copied().unwrap_or_default();
        [sum.busy, sum.idle, sum.unknown].map(|hours| (hours * 60_000.0).round() / 1000.0)
    }

    fn history(&self) -> Vec<String> {
        let period = self.period("30d", "UTC0");
        let mut stays = Stays::new(&period, &self.world.inventory, None, None);
        self.replay(&mut stays);
        let clock = |time| Timestamp::from_millisecond(time).unwrap().strftime("%R");
        let mut lines = Vec::new();
        for (entry, gpus) in stays.into_entries().unwrap() {
            let units = self.world.inventory.resolve_all(&gpus);
            lines.push(format!(
                "{}-{} {} on {}: {:?}",
                clock(entry.from),
                clock(entry.to),
                entry.holder.user,
                crate::text::list(units),
                entry.ending
            ));
        }
        lines
    }
}

#[test]
fn an_afternoon_that_was_worked_out_by_hand() {
    let mut host = Host::new();
    host.loads = Some([Some(90), Some(0), None, None]);
    host.grant(ALICE, "0,1", 240);
    host.wait(60);
    // 13:00. A job takes one of her GPUs, and another whose load cannot be read.
    host.start("1", BOB, "1,2");
    host.wait(30);
    host.end("1");
    host.wait(30);
    // 14:00. They share GPU 0, and he has one of the two slices of GPU 3.
    host.grant(BOB, "0", 60);
    host.start("2", BOB, "MIG-aaaa");
    host.wait(80);
    host.end("2");
    host.revoke(1, ALICE).unwrap();
    host.wait(40);

    // GPU 0: 120 alone, half of 60, and 20 alone. GPU 1: 200, less the job's 30.
    assert_eq!(host.minutes_of(ALICE), [170.0, 170.0, 0.0]);
    // Half of 60 on GPU 0, and 30 on GPU 1. Unknown are 30 on GPU 2, and half of 80 on GPU 3.
    assert_eq!(host.minutes_of(BOB), [30.0, 30.0, 70.0]);
    assert_eq!(
        host.history(),
        [
            "12:00-13:00 alice on 1: Some(Suspended)",
            "12:00-15:20 alice on 0: Some(Released)",
            "13:00-13:30 bob on 1, 2: Some(Finished)",
            "13:30-15:20 alice on 1: Some(Released)",
            "14:00-15:00 bob on 0: Some(Expired)",
            "14:00-15:20 bob on 3/1.0: Some(Finished)",
        ]
    );
}

#[test]
fn with_the_daemon_dead_a_grant_ends_on_time_and_its_load_is_unknown() {
    let mut host = Host::new();
    host.loads = Some([Some(50); 4]);
    host.grant(ALICE, "0", 60);
    host.wait(11);
    let loads = host.loads.take();
    host.wait(600);
    // The sample of the tenth minute lasts for seven.
    assert_eq!(host.minutes_of(ALICE), [17.0, 0.0, 43.0]);
    host.loads = loads;
    host.wait(5);
    assert_eq!(host.history(), ["12:00-13:00 alice on 0: Some(Expired)"]);
}

#[test]
fn a_power_cut_ends_everything_at_the_last_sign_of_life_and_a_grant_comes_back() {
    let mut host = Host::new();
    host.loads = Some([Some(50); 4]);
    host.grant(ALICE, "0", 180);
    host.start("1", BOB, "1");
    host.wait(33);
    host.cut_power(87);
    host.wait(30);
    assert_eq!(
        host.history(),
        [
            "12:00-12:30 alice on 0: Some(HostDown)",
            "12:00-12:30 bob on 1: Some(HostDown)",
            "14:00-14:30 alice on 0: None",
        ]
    );
}

#[test]
fn a_clock_that_was_years_out_changes_no_length_and_misplaces_nothing() {
    let mut host = Host::new();
    let error = SignedDuration::from_hours(24 * 3000);
    host.world.now.utc -= error;
    host.start("1", BOB, "1");
    host.wait(20);
    host.world.now.utc += error;
    host.wait(20);
    host.end("1");
    assert_eq!(host.history(), ["12:00-12:40 bob on 1: Some(Finished)"]);
}

#[test]
fn days_are_local_and_as_long_as_daylight_saving_makes_them() {
    for (start, hours) in [
        ("2031-03-28T23:00:00Z", 23.0),
        ("2031-10-24T22:00:00Z", 25.0),
    ] {
        let mut host = Host::new();
        host.world.now.utc = start.parse().unwrap();
        host.start("1", BOB, "1");
        host.wait(60 * (hours as u32 + 30));
        let since = host.log[0].time.to_string();
        let sums = host.sums(host.period(&since, CENTRAL_EUROPE));
        let days: Vec<f64> = sums.by_day.iter().map(|(_, sum)| sum.held()).collect();
        assert_eq!(days, [24.0, hours, 6.0]);
    }
}

#[test]
fn a_reserved_grant_and_its_placeholder_count_once_and_end_together() {
    let mut host = Host::new();
    host.start("9", 0, "0,1");
    host.wait(1);
    let request = Request {
        wanted: Wanted::HeldBy(JobKey::new("slurm", "9")),
        ..request(ALICE, "0")
    };
    host.run(Command::Grant(request)).unwrap();
    host.wait(30);
    host.end("9");
    host.wait(60);
    assert_eq!(
        host.history(),
        ["12:01-12:31 alice on 0, 1: Some(PlaceholderEnded)"]
    );
    assert_eq!(host.minutes_of(ALICE), [0.0, 0.0, 60.0]);
    assert_eq!(host.minutes_of(0), [0.0; 3]);
}

#[test]
fn the_counter_has_only_this_boot_and_never_falls_within_it() {
    let mut host = Host::new();
    let seconds = |host: &Host| {
        let mut counter = Counter::default();
        host.log.iter().for_each(|event| counter.apply(event));
        counter.seconds_by_user(&host.world.now)
    };
    host.start("1", BOB, "0,1");
    host.wait(10);
    let running = seconds(&host)["bob"];
    host.end("1");
    assert_eq!((running, seconds(&host)["bob"]), (1180, 1200));
    host.cut_power(5);
    assert_eq!(seconds(&host), BTreeMap::new());
}

#[test]
fn a_period_is_written_in_several_ways_and_a_bad_one_says_how() {
    let zone = TimeZone::posix(CENTRAL_EUROPE).unwrap();
    let now = Host::new().world.now.utc.to_zoned_datetime(zone);
    let parse = |since, until| {
        let period = Period::parse(since, until, &now).map_err(|error| error.to_string())?;
        Ok::<_, String>(
            [period.since, period.until].map(|time| time.strftime("%m-%d %R").to_string()),
        )
    };
    for (since, until, expected) in [
        ("90m", None, ["03-04 10:30", "03-04 12:00"]),
        ("1d", Some("2031-06"), ["03-03 12:00", "03-04 12:00"]),
        ("22:00", None, ["03-03 21:00", "03-04 12:00"]),
        ("22:00", Some("06:00"), ["03-03 21:00", "03-04 05:00"]),
        ("2031-02", Some("2031-03"), ["01-31 23:00", "02-28 23:00"]),
        ("2031-03", Some("2031-04"), ["02-28 23:00", "03-04 12:00"]),
        (
            " 2031-03-02 17:00",
            Some("1d"),
            ["03-02 16:00", "03-03 12:00"],
        ),
    ] {
        assert_eq!(parse(since, until), Ok(expected.map(String::from)));
    }
    for (since, until, said) in [
        ("2031-02-30", None, "--since: there is no time"),
        ("2031-13", None, "write it like"),
        ("25:00", None, "write it like"),
        ("yesterday", None, "write it like"),
        ("", None, "write it like"),
        ("1d", Some("soon"), "--until"),
        ("2031-04", None, "is empty"),
        ("2031-03-02", Some("2031-03-01"), "before --until"),
        ("1990-01", None, "longer than"),
    ] {
        let error = parse(since, until).unwrap_err();
        assert!(error.contains(said), "{error}");
    }
}

#[derive(Clone, Debug)]
enum Act {
    Grant(u32, &'static str, u32),
    Extend(u64, u32),
    Revoke(u64),
    Start(u8, u32, &'static str),
    End(u8),
    Wait(u32),
    SwitchDaemon,
    StepClock(i64),
    Reboot(u32),
    Renumber,
}

fn act() -> impl Strategy<Value = Act> {
    let user = || prop::sample::select(vec![ALICE, BOB]);
    let gpus = || prop::sample::select(vec!["0", "1", "0,1", "2", "MIG-aaaa", "MIG-bbbb", "all"]);
    prop_oneof![
        3 => (user(), gpus(), 1..40u32).prop_map(|(uid, gpus, length)| Act::Grant(uid, gpus, length)),
        1 => (1..6u64, 1..20u32).prop_map(|(id, length)| Act::Extend(id, length)),
        1 => (1..6u64).prop_map(Act::Revoke),
        3 => (0..3u8, user(), gpus()).prop_map(|(id, uid, gpus)| Act::Start(id, uid, gpus)),
        2 => (0..3u8).prop_map(Act::End),
        6 => (1..15u32).prop_map(Act::Wait),
        1 => Just(Act::SwitchDaemon),
        1 => (-2000..2000i64).prop_map(Act::StepClock),
        1 => (0..30u32).prop_map(Act::Reboot),
        1 => Just(Act::Renumber),
    ]
}

/// Adds one minute of what the records give each user, with no look at the log.
fn count_minute(world: &World, minutes: &mut BTreeMap<(u32, String), f64>) {
    let occupancy = Occupancy::of(world);
    let units_of = |ids| world.inventory.resolve_all(ids);
    let mut seats = Vec::new();
    for job in &world.jobs {
        seats.extend(
            units_of(&job.gpus)
                .into_iter()
                .map(|unit| (job.user.uid, unit)),
        );
    }
    for grant in world.live_grants() {
        let mut units = units_of(&grant.gpus);
        units.retain(|&unit| occupancy.suspended_by(grant, unit).is_none());
        seats.extend(units.into_iter().map(|unit| (grant.user.uid, unit)));
    }
    let size = |is_slice| if is_slice { 0.5 } else { 1.0 };
    for (uid, unit) in &seats {
        let neighbours = seats.iter().filter(|(_, other)| other.gpu == unit.gpu);
        let claimed: f64 = neighbours
            .map(|(_, other)| size(other.slice.is_some()))
            .sum();
        let gpu = world.inventory.id(*unit).gpu;
        *minutes.entry((*uid, gpu)).or_default() += size(unit.slice.is_some()) / claimed.max(1.0);
    }
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn the_sums_are_what_the_records_gave_minute_by_minute(acts in prop::collection::vec(act(), 1..30)) {
        let mut host = Host::new();
        let mut expected = BTreeMap::new();
        // Such a grant goes by the wall clock, so a step changes how long it truly lasts.
        let mut has_grant_of_earlier_boot = false;
        let mut is_set_back = false;
        for act in acts {
            match act {
                Act::Grant(uid, gpus, minutes) => host.grant(uid, gpus, minutes),
                Act::Extend(id, minutes) => {
                    let extension = Extension::By(MINUTE * minutes);
                    let _ = host.run(Command::Extend { id, extension, by: account(0), is_admin: true });
                }
                Act::Revoke(id) => _ = host.revoke(id, 0),
                Act::Start(id, uid, gpus) => host.start(&id.to_string(), uid, gpus),
                Act::End(id) => host.end(&id.to_string()),
                Act::Wait(minutes) => {
                    for _ in 0..minutes {
                        count_minute(&host.world, &mut expected);
                        host.wait(1);
                    }
                }
                Act::SwitchDaemon => host.loads = host.loads.xor(Some([Some(0), Some(9), None, Some(9)])),
                Act::StepClock(_) if has_grant_of_earlier_boot => {}
                Act::StepClock(minutes) => {
                    host.world.now.utc += SignedDuration::from_mins(minutes);
                    is_set_back |= minutes < 0;
                }
                Act::Reboot(minutes) => {
                    // A grant that ran out unnoticed comes back at a reboot if the clock was set
                    // back meanwhile, and no event says so.
                    if is_set_back {
                        host.run(Command::Expire).unwrap();
                    }
                    // So that the log knows until when the host was up.
                    host.log.push(Event::new(What::Reload, &host.world.now));
                    has_grant_of_earlier_boot |= !host.world.grants.is_empty();
                    host.cut_power(minutes);
                }
                Act::Renumber => host.world.inventory.gpus.swap(0, 2),
            }
        }
        let sums = host.sums(Period {
            since: "2031-01-01T00:00:00Z".parse().unwrap(),
            until: "2031-06-01T00:00:00Z".parse().unwrap(),
            zone: TimeZone::UTC,
        });
        let is_close = |sum: Sum, minutes: f64| (sum.held() * 60.0 - minutes).abs() < 1e-6;
        let expected_where = |is_wanted: &dyn Fn(&(u32, String)) -> bool| -> f64 {
            expected.iter().filter(|(key, _)| is_wanted(key)).map(|(_, minutes)| minutes).sum()
        };
        for (user, &sum) in &sums.by_user {
            prop_assert!(is_close(sum, expected_where(&|key| key.0 == user.uid)), "{sum:?} {expected:?}");
        }
        for (gpu, &sum) in &sums.by_gpu {
            prop_assert!(is_close(sum, expected_where(&|key| key.1 == *gpu)), "{sum:?} {expected:?}");
        }
        let total = expected_where(&|_| true);
        prop_assert!(is_close(sums.total, total));
        let mut days = Sum::default();
        sums.by_day.iter().for_each(|(_, sum)| days += *sum);
        prop_assert!(is_close(days, total));
    }
}
