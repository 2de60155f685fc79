//! While the maps go from one config to another, no open gets a verdict that neither gives it.

use super::scratch::Scratch;
use crate::policy::fixtures::{self, ALICE};
use crate::policy::rules::Rules;

const SYSTEM_USER: u32 = 999;

#[test]
#[ignore = "needs root: make test-kernel"]
fn a_verdict_that_two_configs_share_holds_at_every_stage_between_them() {
    let scratch = Scratch::below("", "stages").unwrap();
    scratch.filter.attach().unwrap();
    let gpu = [fixtures::inventory().gpus[0].device];
    let rule = |place, gpus| {
        format!(
            "[[access]]\ncgroups = '{}/{place}'\ngpus = '{gpus}'\n",
            scratch.cgroup
        )
    };
    let for_alice = "[[access]]\nusers = 'alice'\ngpus = '0'".to_owned();
    for (uid, opens, one, other) in [
        (ALICE, true, "mode = 'audit'".to_owned(), rule("a/b", "0")),
        (ALICE, true, for_alice, rule("a/b", "0")),
        (
            SYSTEM_USER,
            false,
            "allow_system_users = false".to_owned(),
            rule("a/b", "none"),
        ),
        (
            SYSTEM_USER,
            true,
            String::new(),
            rule("a", "none") + &rule("a/b", "0"),
        ),
    ] {
        scratch.write(&Rules::of(&fixtures::world(&one)));
        for config in [&other, &one] {
            let check = || {
                assert_eq!(
                    scratch.may_read("a/b", uid, false, &gpu),
                    [opens],
                    "on the way to:\n{config}"
                )
            };
            let mut maps = scratch.filter.maps().unwrap();
            let present = maps.read().unwrap();
            let wanted = Rules::of(&fixtures::world(config));
            maps.write_in_stages(&present, &wanted, check).unwrap();
        }
    }
}
