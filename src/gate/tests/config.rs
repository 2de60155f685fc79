//! Reloads, a stored config that has become unreadable, and what logins show.

use std::fs;

use super::machine::Fault;
use super::rig::*;
use crate::host::directory::Group;
use crate::policy::decision::Command;
use crate::policy::fixtures::{ALICE, BOB, account};
use crate::store::CONFIG;

const SYSTEM_USER: u32 = 999;
const STRICT: &str = "allow_system_users = false\n[[access]]\nusers = 'bob'\ngpus = '1'\n";

#[test]
fn a_reload_puts_a_good_file_in_force_and_leaves_the_rules_alone_for_a_bad_one() {
    let rig = Rig::new("");
    rig.put(CONFIG, STRICT);
    rig.gate.reload().unwrap();
    for bad in ["mdoe = 'audit'", "[[access]]\nusers = 'alice'\ngpus = '9'"] {
        rig.put(CONFIG, bad);
        assert!(rig.gate.reload().unwrap_err().message.contains("line 1"));
        assert!(
            rig.gate
                .start()
                .unwrap()
                .unwrap()
                .message
                .starts_with("the last good config stays")
        );
        assert_eq!([rig.opens(BOB), rig.opens(SYSTEM_USER)], [vec![1], vec![]]);
    }
    assert_eq!(rig.heard(), ["reload"]);
}

/// As after a downgrade: the file and the stored copy have a key that this version does not know.
fn with_a_later_versions_config() -> Rig {
    let rig = Rig::new(STRICT);
    let mut stored = rig.gate.store.resolved_config().load().unwrap();
    stored.config.insert_str(0, "later_key = 1\n");
    rig.gate.store.resolved_config().save(&stored).unwrap();
    rig.put(CONFIG, &stored.config);
    rig
}

#[test]
fn a_stored_config_that_cannot_be_parsed_never_becomes_the_defaults() {
    let mut rig = with_a_later_versions_config();
    let before = rig.fake.state().maps.clone();
    let warning = rig.gate.start().unwrap().unwrap().to_string();
    assert!(
        warning.contains("later_key") && !warning.contains("stays in force"),
        "{warning}"
    );
    assert!(rig.gate.transact(Command::Sync).is_err() && rig.grant(ALICE, "0").is_err());
    assert!(rig.gate.refresh().is_err() && rig.gate.upkeep().is_err());
    assert_eq!(rig.fake.state().maps, before);

    rig.reboot();
    rig.gate.start().unwrap();
    assert_eq!(
        [rig.opens(SYSTEM_USER), rig.opens(ALICE), rig.opens(0)],
        [&NONE[..], &NONE, &ALL]
    );

    rig.put(CONFIG, STRICT);
    rig.gate.reload().unwrap();
    assert_eq!(rig.opens(BOB), [1]);
}

#[test]
fn jobs_go_on_while_the_stored_config_cannot_be_parsed() {
    let rig = with_a_later_versions_config();
    rig.start_job("1", ALICE, "2").unwrap();
    assert_eq!(rig.opens_in(ALICE, &job_cgroup("1")), [2]);
    assert!(rig.end_job("1"));
    assert_eq!(rig.opens_in(ALICE, &job_cgroup("1")), NONE);
}

#[test]
fn a_lost_record_and_a_bad_file_do_not_add_up_to_the_defaults() {
    let rig = Rig::new(STRICT);
    fs::remove_file(rig.gate.store.resolved_config().path()).unwrap();
    rig.put(CONFIG, "[[oops");
    assert!(rig.gate.transact(Command::Sync).is_err());
    assert_eq!(rig.opens(SYSTEM_USER), NONE);
}

fn set_lab(rig: &Rig, gid: u32, members: &[&str]) {
    let members = members.iter().map(ToString::to_string).collect();
    rig.fake
        .state()
        .groups
        .insert("lab".to_owned(), Group { gid, members });
}

#[test]
fn a_login_shows_who_has_joined_or_left_a_group_and_otherwise_reads_no_record() {
    let rig = Rig::new("[[access]]\ngroups = 'lab'\ngpus = '1'");
    set_lab(&rig, 50, &["alice"]);
    assert_eq!(rig.opens(ALICE), NONE);
    rig.gate.note_login("alice").unwrap();
    rig.gate.refresh().unwrap();
    assert_eq!(rig.opens(ALICE), [1]);

    rig.gate.note_login("alice").unwrap();
    fs::write(rig.gate.store.summary::<()>().path(), "").unwrap();
    rig.set_fault(Fault::None);
    rig.gate.note_login("alice").unwrap();
    assert_eq!(
        rig.gate
            .world_of_login(&account(ALICE), LOGIN)
            .unwrap()
            .config
            .access
            .len(),
        1
    );
    assert_eq!(
        rig.gate
            .world_of_login(&account(BOB), LOGIN)
            .unwrap()
            .config
            .access
            .len(),
        0
    );
    let is_costly =
        |name: &String| name == "maps" || name == "the driver" || name.ends_with("/jobs");
    assert!(
        !rig.fake
            .state()
            .accesses
            .iter()
            .any(|(_, name)| is_costly(name))
    );

    set_lab(&rig, 50, &[]);
    rig.gate.note_login("alice").unwrap();
    assert_eq!(rig.opens(ALICE), NONE);
}

#[test]
fn a_gid_that_has_passed_to_another_group_gives_its_members_nothing() {
    let rig = Rig::new("[[access]]\ngroups = 'lab'\ngpus = '1'");
    set_lab(&rig, 50, &[]);
    rig.gate.refresh().unwrap();
    set_lab(&rig, 51, &[]);
    let other = Group {
        gid: 50,
        members: vec!["bob".to_owned()],
    };
    rig.fake.state().groups.insert("other".to_owned(), other);
    rig.gate.note_login("bob").unwrap();
    assert_eq!(rig.opens(BOB), NONE);
}

#[test]
fn a_new_owner_of_a_uid_has_none_of_the_old_ones_rights_from_their_first_login() {
    let rig = Rig::new(STRICT);
    rig.grant(BOB, "0").unwrap();
    assert_eq!(rig.opens(BOB), [0, 1]);
    rig.fake.state().users[2].account.name = "erin".to_owned();
    rig.gate.note_login("erin").unwrap();
    assert_eq!(rig.opens(BOB), NONE);
}
