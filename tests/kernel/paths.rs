//! The longest rule decides, at every depth and up to the last byte that the filter reads.

use super::scratch::Scratch;
use crate::policy::cgroup::{KEY_BYTES, MAX_DEPTH};
use crate::policy::fixtures::{self, ALICE};
use crate::policy::rules::Rules;

/// Puts the rules in force, each for the GPU of that index.
fn write(scratch: &Scratch, rules: &[(String, usize)]) {
    let mut config = String::new();
    for (cgroup, gpu) in rules {
        config += &format!("[[access]]\ncgroups = '{cgroup}'\ngpus = '{gpu}'\n");
    }
    scratch.write(&Rules::of(&fixtures::world(&config)));
}

fn opens(scratch: &Scratch, place: &str) -> Vec<usize> {
    let gpus: Vec<_> = fixtures::inventory()
        .gpus
        .iter()
        .map(|gpu| gpu.device)
        .collect();
    let opened = scratch.may_read(place, ALICE, false, &gpus);
    (0..gpus.len()).filter(|&gpu| opened[gpu]).collect()
}

#[test]
#[ignore = "needs root: make test-kernel"]
fn a_whole_name_outranks_a_star_and_a_star_its_parent_at_every_depth() {
    let scratch = Scratch::below("", "depths").unwrap();
    scratch.filter.attach().unwrap();
    let place = "/name".repeat(MAX_DEPTH);
    assert_eq!(opens(&scratch, &place), [0; 0]);
    let mut rules = Vec::new();
    for depth in 0..MAX_DEPTH {
        let cgroup = scratch.cgroup.clone() + &"/name".repeat(depth);
        for longer in [
            format!("{}*", &cgroup[..cgroup.len() - 1]),
            format!("{cgroup}*"),
            cgroup,
        ] {
            let gpu = rules.len() % 4;
            rules.push((longer, gpu));
            write(&scratch, &rules);
            assert_eq!(opens(&scratch, &place), [gpu], "{rules:?}");
        }
    }
}

#[test]
#[ignore = "needs root: make test-kernel"]
fn a_rule_that_fills_the_key_is_matched_to_its_last_byte() {
    let scratch = Scratch::below("", "full").unwrap();
    scratch.filter.attach().unwrap();
    let parent = "p".repeat(100);
    let above = format!("{}/{parent}", scratch.cgroup);
    let name = "n".repeat(KEY_BYTES - 2 - above.len());
    let shorter = &name[1..];
    write(
        &scratch,
        &[
            (above.clone(), 0),
            (format!("{above}/{shorter}*"), 1),
            (format!("{above}/{name}"), 2),
        ],
    );
    for (last, gpu) in [
        (name.clone(), 2),
        (format!("{name}/{}", "below".repeat(50)), 2),
        (format!("{name}n"), 1),
        (name.clone() + &"n".repeat(150), 1),
        (format!("{shorter}x"), 1),
        (shorter.to_owned(), 1),
        (name[2..].to_owned(), 0),
    ] {
        assert_eq!(
            opens(&scratch, &format!("{parent}/{last}")),
            [gpu],
            "{last}"
        );
    }
}
