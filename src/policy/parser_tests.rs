//! No parser of text that people type may panic, whatever it is given.

use proptest::prelude::*;

use crate::error::Result;
use crate::policy::cgroup::{KEY_BYTES, Pattern, unit_path};
use crate::policy::fixtures::{inventory, seeded};
use crate::policy::inventory::PciAddress;
use crate::policy::select::GpuList;
use crate::policy::time::{parse_duration, parse_until, show_duration};
use crate::text::printable;

/// Mostly pieces of the real forms, since random characters alone are refused at once.
const TEXT: &str = concat!(
    "([0-9]{1,3}|[0-9]{19,21}|[-:,./*+ TZdhms]",
    "|GPU-|MIG-|all|/dev/nvidia|sys/fs/cgroup|2031-03-|.){0,10}"
);

/// For each parser, its refusal of `text`, or whether what it made of it is sound.
fn outcomes(text: &str) -> [Result<bool>; 6] {
    let now: jiff::Timestamp = "2031-03-03T11:00:00Z".parse().unwrap();
    let now = now.to_zoned_datetime(jiff::tz::TimeZone::UTC);
    let units = GpuList::parse(text).and_then(|list| list.resolve(&inventory()));
    let pci = PciAddress::parse(text);
    [
        parse_duration(text).map(|length| !show_duration(length).is_empty()),
        parse_until(text, &now).map(|end| end > now.timestamp()),
        units.map(|units| units.len() <= 6),
        Pattern::parse(text).map(fits_and_parses_again),
        Ok(pci.is_none_or(|pci| PciAddress::parse(&pci.to_string()) == Some(pci))),
        Ok(unit_path(text).len() <= text.len()),
    ]
}

fn fits_and_parses_again(pattern: Pattern) -> bool {
    pattern.key().len() <= KEY_BYTES && Pattern::parse(pattern.as_str()) == Ok(pattern)
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 3000, ..seeded() })]

    #[test]
    fn what_is_accepted_is_sound_and_what_is_refused_is_printable(text in TEXT) {
        for (parser, outcome) in outcomes(&text).into_iter().enumerate() {
            match outcome {
                Ok(is_sound) => prop_assert!(is_sound, "parser {}", parser),
                Err(error) => prop_assert_eq!(printable(&error.message), error.message),
            }
        }
    }
}
