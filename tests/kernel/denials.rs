//! Which refusals the filter reports, and which it only counts.

use super::scratch::Scratch;
use crate::host;
use crate::policy::fixtures::{self, ALICE, BOB};
use crate::policy::inventory::DRM_MAJOR;
use crate::policy::rules::Rules;

#[test]
#[ignore = "needs root: make test-kernel"]
fn the_refusals_of_someone_who_holds_another_gpu_are_counted_apart_and_not_reported() {
    let scratch = Scratch::below("", "denials").unwrap();
    scratch.filter.attach().unwrap();
    let mut reports = scratch.filter.denials().unwrap();
    let top = &scratch.cgroup;
    let mut world = fixtures::world(&format!(
        "[[access]]\ncgroups = '{top}/some'\ngpus = '0'\n\
         [[access]]\ncgroups = '{top}/amd'\ngpus = '2'\n\
         [[access]]\ncgroups = '{top}/none'\ngpus = 'none'"
    ));
    world.inventory.gpus[2].device.major = DRM_MAJOR;
    world.now.since_boot = host::since_boot();
    fixtures::lend(&mut world, ALICE, "0");
    scratch.write(&Rules::of(&world));
    let other = [world.inventory.gpus[1].device];

    for (cgroup, uid, is_holder) in [
        ("login", ALICE, true),
        ("login", 100_000, true),
        ("login", BOB, false),
        ("some", BOB, true),
        ("amd", BOB, true),
        ("none", ALICE, false),
    ] {
        let before = scratch.filter.denied_counts().unwrap();
        assert_eq!(scratch.may_read(cgroup, uid, false, &other), [false]);
        let after = scratch.filter.denied_counts().unwrap();
        let seen = [
            after.of_holders > before.of_holders,
            after.with_no_gpu > before.with_no_gpu,
            reports.by_ref().count() > 0,
        ];
        assert_eq!(
            seen,
            [is_holder, !is_holder, !is_holder],
            "{uid} in {cgroup}"
        );
    }
}
