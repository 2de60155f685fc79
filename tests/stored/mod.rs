//! What a release stored must open whole in every later one. `tests/stored/` has files that each
//! format's release wrote; never edit them.

use std::path::Path;

use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::policy::event::Event;
use crate::policy::records::{Grants, Job, ResolvedConfig};
use crate::report::denials::Tally;
use crate::setup::ledger::Ledger;

/// Whether `read` has all that `stored` has. It may have gained fields.
fn is_kept(stored: &Value, read: &Value) -> bool {
    match (stored, read) {
        (Value::Object(fields), _) => fields
            .iter()
            .all(|(key, value)| key == "format" || is_kept(value, &read[key])),
        (Value::Array(stored), Value::Array(read)) => {
            stored.len() == read.len() && stored.iter().zip(read).all(|(a, b)| is_kept(a, b))
        }
        _ => stored == read,
    }
}

#[track_caller]
fn assert_opens_whole<T: Serialize + DeserializeOwned>(name: &str) {
    let path = Path::new(env!("CARGO_MANIFEST_DIR"))
        .join("tests/stored")
        .join(name);
    let read = serde_json::to_value(
        crate::store::decode::<T>(&std::fs::read(&path).unwrap())
            .into_valid()
            .unwrap(),
    )
    .unwrap();
    assert!(
        is_kept(
            &serde_json::from_slice(&std::fs::read(path).unwrap()).unwrap(),
            &read
        ),
        "{read}"
    );
}

#[test]
fn format_1_opens_whole() {
    assert_opens_whole::<Grants>("1/grants.json");
    assert_opens_whole::<ResolvedConfig>("1/standing.json");
    assert_opens_whole::<Ledger>("1/setup.json");
    assert_opens_whole::<Tally>("1/denials.json");
    assert_opens_whole::<Job>("1/job.json");
}

#[test]
fn events_of_format_1_open_whole() {
    for line in include_str!("1/events.jsonl").lines() {
        let event: Event = serde_json::from_str(line).unwrap();
        let read = serde_json::to_value(event).unwrap();
        assert!(
            is_kept(&serde_json::from_str(line).unwrap(), &read),
            "{read}"
        );
    }
}
