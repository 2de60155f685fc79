//! A right stays with the person whom it was given to, whatever happens to accounts and uids.

use gpu_gate_node::{Guard, NONE, Node};

use crate::support::*;

fn add_user<'a>(node: &'a Node, name: &str, options: &str) -> Guard<'a> {
    node.change(
        &format!("useradd -m -s /bin/bash {options} {name}"),
        &delete_user(name),
    )
}

fn delete_user(name: &str) -> String {
    format!(
        "id {name} || exit 0; loginctl terminate-user {name} || true; until userdel -r {name}; do ((SECONDS < 60)); sleep 0.2; done"
    )
}

#[test]
fn raising_uid_min_makes_no_user_a_system_user() {
    let node = Node::shared();
    let _reload = node.defer("systemctl reload gpu-gate");
    let _defs = node.edit("/etc/login.defs", "s/^UID_MIN.*/UID_MIN 5000/");
    node.run("systemctl reload gpu-gate");
    assert_eq!(node.user("alice").opens(), NONE);
}

mod long {
    use gpu_gate_node::{ALL, opened};

    use super::*;

    /// The minors that a uid can open with no login.
    fn opens_as(node: &Node, uid: u32) -> Vec<u32> {
        opened(&node.run(&format!("setpriv --reuid={uid} gpu-probe")))
    }

    #[test]
    fn a_person_with_a_system_uid_is_named_with_a_way_to_gate_them_that_works() {
        let node = Node::shared();
        let _dave = add_user(&node, "dave", "-u 600");
        assert_eq!(node.user("dave").opens(), ALL);
        for command in ["gpu-gate setup --dry-run", "gpu-gate check"] {
            assert_has(
                &node.run(command),
                &[
                    "people can log in as dave (uid 600)",
                    "allow_system_users = false",
                ],
            );
        }
        let _config = configure(&node, "allow_system_users = false");
        assert_eq!(node.user("dave").opens(), NONE);
        assert!(!node.run("gpu-gate check").contains("dave"));
    }

    #[test]
    fn a_login_screen_keeps_its_gpu_until_a_person_turns_out_to_have_such_a_uid() {
        let node = Node::shared();
        let opens = |uid| opens_as(&node, uid);
        assert_eq!(
            (opens(60_578), opens(60_577)),
            (ALL.to_vec(), NONE.to_vec())
        );
        let _reload = node.defer("systemctl reload gpu-gate");
        let _dave = add_user(&node, "dave", "-u 60600");
        assert_eq!(node.user("dave").opens(), NONE);
        assert_eq!(opens(60_578), NONE);
    }

    #[test]
    fn a_new_account_with_a_deleted_ones_uid_has_none_of_its_rights() {
        let node = Node::shared();
        let _dave = add_user(&node, "dave", "-u 1500");
        let _config = configure(&node, "[[access]]\nusers = ['dave']\ngpus = '1'\n");
        let grant = node.grant("dave", "0", "1h");
        assert_eq!(node.user("dave").opens(), [2, 3]);
        node.run(&delete_user("dave"));
        let _erin = add_user(&node, "erin", "-u 1500");
        let mut erin = node.user("erin").shell();
        assert_eq!(erin.opens(), NONE);
        assert_eq!(listing(&node, "grants")[0]["orphaned"], true);
        assert_has(
            &node.run("gpu-gate grants; gpu-gate status"),
            &["dave (orphaned)", "to dave is orphaned"],
        );

        let _own = node.grant("erin", "2", "1h");
        assert_eq!(erin.opens(), [0]);
        let paused = node.pause();
        let pid = hold(&mut erin, "/dev/nvidia2");
        drop(paused);
        node.run(&format!("gpu-gate revoke {} --reclaim", grant.id));
        assert!(is_alive(&node, &pid), "her process is not dave's");
    }

    #[test]
    fn a_real_account_among_someones_subuids_has_none_of_their_gpus_and_is_not_reclaimed_with_them()
    {
        let node = Node::shared();
        assert_has(&node.run("cat /etc/subuid"), &["alice:100000:65536"]);
        let grant = node.grant("alice", "0", "1h");
        let opens = |uid| opens_as(&node, uid);
        assert_eq!(opens(123_456), [2]);
        let _frank = add_user(&node, "frank", "-u 123456");
        let mut frank = node.user("frank").shell();
        assert_eq!((frank.opens(), opens(123_457)), (vec![], vec![2]));
        assert_has(
            &node.run("gpu-gate check"),
            &[
                "warn  subuids: the uid of frank, 123456, is among",
                "of alice",
            ],
        );

        let paused = node.pause();
        let pid = hold(&mut frank, "/dev/nvidia2");
        drop(paused);
        node.run(&format!("gpu-gate revoke {} --reclaim", grant.id));
        assert!(is_alive(&node, &pid));
    }

    #[test]
    fn subuids_that_two_people_share_are_named_and_have_nobodys_gpus() {
        let node = Node::shared();
        let _shared = node.edit("/etc/subuid", "s/^bob:[0-9]*/bob:150000/; /^carol/d");
        let _grants = [node.grant("alice", "0", "1h"), node.grant("bob", "1", "1h")];
        let opens = |uid| opens_as(&node, uid);
        assert_eq!(
            [149_999, 150_000, 165_536].map(opens),
            [vec![2], vec![], vec![3]]
        );
        assert_has(
            &node.run("gpu-gate check"),
            &[
                "warn  subuids",
                "of alice and bob overlap from 150000 to 165535",
            ],
        );
    }
}
