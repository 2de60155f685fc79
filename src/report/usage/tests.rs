use super::*;
use crate::policy::fixtures;
use crate::policy::history::{Load, Share, Sink};

const HOUR: i64 = 3_600_000;

/// One day on which each of these people held GPU 0 for an hour, and the first one's load is known.
fn usage_of(names: &[&str]) -> Usage {
    let inventory = fixtures::inventory();
    let period = Period {
        since: Timestamp::UNIX_EPOCH,
        until: Timestamp::UNIX_EPOCH + fixtures::HOUR * 24,
        zone: TimeZone::UTC,
    };
    let mut sums = Sums::new(period, charts::STEPS);
    for (at, name) in (0..).zip(names) {
        sums.share(Share {
            user: &Account {
                uid: at as u32,
                name: name.to_string(),
            },
            gpu: inventory.gpus[0].uuid.as_ref().unwrap(),
            from: at * HOUR,
            to: (at + 1) * HOUR,
            fraction: 1.0,
            load: if at == 0 { Load::Busy } else { Load::Unknown },
        });
    }
    Usage {
        host: "<gpu01>".to_owned(),
        inventory,
        sums,
    }
}

#[test]
fn a_name_stays_text_in_a_spreadsheet_and_unsampled_hours_are_no_zero() {
    let usage = usage_of(&["=1+1", "@a,\"b\";c", "-2", "d\n=e"]);
    let csv = usage.report(By::User).unwrap().csv().unwrap();
    assert_eq!(
        csv.lines().skip(1).collect::<Vec<_>>(),
        [
            r#""'-2",1,"unknown","unknown",1"#,
            r#""'=1+1",1,1,0,0"#,
            r#""'@a,""b"";c",1,"unknown","unknown",1"#,
            r#""d\n=e",1,"unknown","unknown",1"#,
        ]
    );
}

#[test]
fn a_name_stays_text_in_the_page_which_refers_to_no_other_file() {
    let page = page(&usage_of(&["<script>", "\" onclick='x'", "a&amp;b"]));
    for escaped in [
        "&lt;script&gt;",
        "&quot; onclick",
        "a&amp;amp;b",
        "&lt;gpu01",
    ] {
        assert!(page.contains(escaped), "{escaped}");
    }
    for markup in ["<script", "\" onclick", "<gpu01", "src=", "href=", "url("] {
        assert!(!page.contains(markup), "{markup}");
    }
}

#[test]
fn someone_in_two_groups_counts_under_both() {
    let groups_of = |user: &Account| {
        let groups = ["lab", "class"].into_iter().take(user.uid as usize);
        Ok(groups.map(String::from).collect())
    };
    let rows = usage_of(&["a", "b", "c"]).by_group(groups_of).unwrap();
    let held = rows.iter().map(|(name, sum)| (name.as_str(), sum.held()));
    assert_eq!(
        held.collect::<Vec<_>>(),
        [("lab", 2.0), (NO_GROUP, 1.0), ("class", 1.0)]
    );
}

#[test]
fn a_gpu_goes_by_todays_number_and_a_missing_one_by_its_name() {
    let mut usage = usage_of(&["a"]);
    let held = |usage: &Usage| {
        let rows = usage.by_gpu().into_iter();
        let used = rows.filter(|(_, sum)| sum.held() > 0.0);
        used.map(|(name, _)| name).collect::<Vec<_>>()
    };
    usage.inventory.gpus.swap(0, 2);
    assert_eq!(held(&usage), ["2"]);
    let removed = usage.inventory.gpus.remove(2);
    assert_eq!(held(&usage), [removed.uuid.unwrap()]);
}

#[test]
fn the_time_before_the_log_began_is_named_and_has_no_rows() {
    let mut usage = usage_of(&[]);
    usage.sums.event(0);
    assert_eq!(usage.report(By::Day).unwrap().log_begins, None);
    usage.sums.first_event = Some(48 * HOUR);
    let report = usage.report(By::Day).unwrap();
    assert!(report.log_begins.is_some() && report.rows.is_empty());
    assert!(page(&usage).contains("The log begins at 1970-01-0"));
}
