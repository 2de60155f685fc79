//! The `[notify]` command.

use gpu_gate_node::Node;

use crate::borrowing::*;
use crate::support::*;

const SCRIPT: &str = "/usr/local/bin/tell-the-lab";

#[test]
fn the_documented_scripts_post_to_a_webhook_and_send_mail() {
    let node = Node::shared();
    node.put(
        "/tmp/receivers.py",
        include_str!("../../../guest/receivers.py"),
    );
    let _servers = node.change(
        "systemd-run -q --unit=receivers -p StandardOutput=truncate:/tmp/received python3 -u /tmp/receivers.py",
        "systemctl stop receivers",
    );
    node.wait_until("grep listening /tmp/received");
    let _script = node.defer(&format!("rm {SCRIPT}"));
    let _lab = lab(
        &node,
        &format!("[[borrow]]\n[notify]\ncommand = ['{SCRIPT}']\n"),
    );
    let install = |name: &str| {
        let script = example("notifications.md", name)
            .replace("https://chat.example.org", "http://127.0.0.1:8080");
        node.put(SCRIPT, script);
        node.run(&format!("chmod 755 {SCRIPT}"));
    };
    install("webhook");
    node.user("alice")
        .run("gpu-gate borrow --reason '\"$(id)\" @all'");
    node.wait_until("grep -F 'alice has borrowed GPU 0 until' /tmp/received");
    assert_has(
        &node.run("cat /tmp/received"),
        &["POST /hooks/", r#"\"$(id)\" "#],
    );

    install("mail");
    node.user("bob").run("gpu-gate borrow --for 6s");
    node.wait_until(
        "grep -i 'rcpt to:<bob@' /tmp/received && grep 'to bob of GPU 1 lasts' /tmp/received",
    );
}

#[test]
fn a_command_is_unprivileged_and_one_that_hangs_or_fails_holds_nothing_up() {
    const FIND_HUNG: &str = "pgrep -fx 'sleep 86400'";
    let node = Node::shared();
    let script = "#!/bin/sh\nevent=$(cat); logger -t told \"$(id -u) $1 $event\"\ncase $event in *hang*) exec sleep 86400;; esac; exit 1\n";
    let _script = node.write(SCRIPT, script);
    node.run(&format!("chmod 755 {SCRIPT}"));
    let _lab = lab(
        &node,
        &format!("[[borrow]]\n[notify]\ncommand = ['{SCRIPT}', '$HOME']\n"),
    );
    let mut alice = node.user("alice").shell();
    alice.run("gpu-gate borrow --reason hang");
    node.wait_until(FIND_HUNG);
    alice.run("gpu-gate run true");
    node.wait_until("journalctl -t told | grep job_end");
    let told = node.run("journalctl -t told -o cat | tail -1");
    let (uid, rest) = told.split_once(" $HOME ").unwrap();
    assert!(uid.parse::<u32>().unwrap() > 60_000, "{told}");
    let event: serde_json::Value = rest.parse().unwrap();
    assert_eq!(
        (&event["event"], &event["host"]),
        (&"job_end".into(), &"gpu01".into())
    );
    node.run(&format!("! {FIND_HUNG}"));
    node.run("journalctl -t gpu-gate | grep -F '[notify] command'");
}
