//! One grant for all the members of a group.

use gpu_gate_node::{Guard, NONE, Node};

use crate::month::assert_fits_80_columns;
use crate::support::*;

fn class(node: &Node) -> [Guard<'_>; 3] {
    [
        node.revoke_later("alice"),
        node.revoke_later("bob"),
        node.change(
            "groupadd -U alice,bob class; groupadd nobody-in-it",
            "groupdel class; groupdel nobody-in-it",
        ),
    ]
}

#[test]
fn a_class_gets_its_gpus_at_once_and_is_extended_and_revoked_as_one() {
    let node = Node::shared();
    let _class = class(&node);
    let mut shells = ["alice", "bob", "carol"].map(|user| node.user(user).shell());
    for (group, said) in [
        ("@clas", "there is no group"),
        ("@", "there is no group"),
        ("@nobody-in-it", "lists no members"),
    ] {
        let grant = format!("gpu-gate grant {group} --count 2 --for 2h");
        assert_has(&node.try_run(&grant).refusal(), &[said]);
    }
    assert!(listing(&node, "grants").is_empty());

    assert_has(
        &node.run("gpu-gate grant @class --count 2 --for 2h"),
        &["@class may use GPUs 6, 7", "alice, bob"],
    );
    let opens = shells.each_mut().map(|shell| shell.opens());
    assert_eq!(opens, [&[4, 5][..], &[4, 5], &NONE]);
    let id = listing(&node, "grants")[0]["id"].clone();
    node.run(&format!("gpu-gate extend {id} --by 1h"));
    let grants = listing(&node, "grants");
    assert_eq!(grants.len(), 2);
    for (grant, (user, uid)) in grants.iter().zip([("alice", 1001), ("bob", 1002)]) {
        assert!(grant["user"] == user && grant["uid"] == uid && grant["group"] == "class");
        assert!(grant["seconds_left"].as_u64() > Some(2 * 3600));
    }
    for shown in ["grants", "status"].map(|name| node.run(&format!("gpu-gate {name}"))) {
        assert_has(&shown, &["@class"]);
        assert_fits_80_columns(&shown);
    }

    let other = node.grant("carol", "0", "1h");
    let wrong = format!("gpu-gate revoke {id} 999999");
    assert_has(&node.try_run(&wrong).refusal(), &["999999"]);
    assert_eq!(listing(&node, "grants").len(), 3);
    node.run(&format!("gpu-gate revoke {id} {}", other.id));
    assert_eq!(shells.each_mut().map(|shell| shell.opens()), [NONE; 3]);
}

#[test]
fn a_class_has_one_placeholder_which_lasts_until_its_last_member_leaves() {
    let node = Node::shared();
    let _class = class(&node);
    let (mut alice, mut bob) = (node.user("alice").shell(), node.user("bob").shell());
    node.run("gpu-gate grant @class --count 2 --for 2h --reserve");
    assert_eq!([alice.opens(), bob.opens()], [[0, 1]; 2]);
    let id = listing(&node, "grants")[0]["id"].clone();
    node.run(&format!("gpu-gate extend {id} --by 1h"));
    assert_has(&node.run("squeue -h -o %l"), &["3:0"]);

    alice.run("gpu-gate release");
    node.run("systemctl restart gpu-gate");
    assert_eq!(node.user("carol").srun("--gres=gpu:1").opens(), [2]);
    assert_eq!((alice.opens(), bob.opens()), (vec![], vec![0, 1]));
    node.run(&format!("gpu-gate revoke {id}"));
    node.wait_until("[[ -z $(squeue -h) ]]");
    assert_eq!(bob.opens(), NONE);
}
