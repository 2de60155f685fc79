//! Nothing that a user can do passes the limits of their rule.

use gpu_gate_node::Node;

use crate::borrowing::*;
use crate::support::*;

#[test]
fn racing_calls_of_both_kinds_and_a_containers_uid_get_no_more_than_max_gpus() {
    let node = Node::shared();
    let _lab = lab(&node, "[[borrow]]\nmax_gpus = 3\n");
    let mut alice = node.user("alice").shell();
    alice.run(
        "rm -f race.log; for i in {1..5}; do
             gpu-gate borrow --no-wait >>race.log 2>&1 & gpu-gate run --no-wait sleep infinity >>race.log 2>&1 &
         done; disown -a",
    );
    node.wait_until("[[ $(grep -c 'max_gpus is 3' /home/alice/race.log) == 7 ]]");
    assert_eq!(
        listing(&node, "grants").len() + listing(&node, "jobs").len(),
        3
    );
    assert_has(&alice.run("cat race.log"), &["that lifts in"]);

    let subuid = node.run("awk -F: '$1 == \"alice\" { print $2 + 1000 }' /etc/subuid");
    node.try_run(&format!(
        "setpriv --reuid={subuid} gpu-gate borrow --no-wait"
    ))
    .refusal();
    let _account = node.change(&format!("useradd -u {subuid} inner"), "userdel inner");
    assert_has(
        &node
            .try_run("setpriv --reuid=inner gpu-gate borrow --no-wait")
            .refusal(),
        &["subordinate uids"],
    );
    assert_eq!(
        listing(&node, "grants").len() + listing(&node, "jobs").len(),
        3
    );
    node.run("gpu-gate grant alice --count 4 --for 3d");
}

#[test]
fn extending_stops_at_max_duration_and_the_hours_outlast_the_daemon() {
    let node = Node::shared();
    let _dave = node.change(
        "useradd -m -u 1777 dave",
        "gpu-gate revoke --user dave || true; userdel -rf dave",
    );
    let _lab = lab(
        &node,
        "[[borrow]]\nusers = 'alice'\nmax_duration = '1h'\n[[borrow]]\ngroups = 'dave'\nhours_per_week = 0.01\n",
    );
    let mut alice = node.user("alice").shell();
    let id = alice
        .run("gpu-gate borrow --for 20m --json")
        .parse::<serde_json::Value>()
        .unwrap()["id"]
        .clone();
    let extend = format!("gpu-gate extend {id} --by 20m");
    alice.run(&format!("{extend} && {extend}"));
    assert_has(&alice.try_run(&extend).refusal(), &["max_duration is 1h"]);
    assert_has(
        &node.user("bob").try_run("gpu-gate borrow").refusal(),
        &["no [[borrow]] rule lets bob"],
    );

    let dave = |command: &str| node.try_run(&format!("setpriv --reuid=dave gpu-gate {command}"));
    assert_has(
        &dave("borrow -n 4 --for 10s").refusal(),
        &["that is 40s of GPU time", "hours_per_week is 36s"],
    );
    dave("borrow -n 4 --for 8s").assert_success();
    node.run("systemctl kill -s KILL gpu-gate");
    node.wait_until("systemctl is-active gpu-gate && ! gpu-gate grants | grep dave");
    assert_has(
        &dave("run --for 5s true").refusal(),
        &["you have used 3", "that lifts in "],
    );
}

#[test]
fn a_sites_polkit_rule_sees_the_request_and_a_host_without_polkit_goes_by_the_config() {
    let node = Node::shared();
    let _lab = lab(&node, "[[borrow]]\n");
    let mut alice = node.user("alice").shell();
    if node.try_run("test -d /etc/polkit-1/rules.d").success() {
        let _rule = node.write(
            "/etc/polkit-1/rules.d/10-site.rules",
            &example("dbus.md", "polkit"),
        );
        node.run("systemctl restart polkit");
        assert_has(
            &alice.try_run("gpu-gate borrow -n 2").refusal(),
            &["a polkit rule of this site"],
        );
        alice.run("gpu-gate borrow -n 2 --reason 'a deadline' && gpu-gate run true");
    }
    let service = "/usr/share/dbus-1/system-services/org.freedesktop.PolicyKit1.service";
    let _gone = node.change(
        &format!("mv {service} /root/polkit; systemctl reload dbus; systemctl stop polkit"),
        &format!("mv /root/polkit {service}; systemctl reload dbus"),
    );
    assert_has(&alice.run("gpu-gate borrow -n 2"), &["you have GPUs"]);
}
