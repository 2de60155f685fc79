//! Telling a grant's holder, and getting the GPU back.

use gpu_gate_node::{Node, wait_for};

use crate::support::*;

mod long {
    use super::*;

    #[test]
    fn expiry_reports_a_process_unless_the_config_says_terminate() {
        let node = Node::shared();
        let _kill = node.defer("pkill -KILL -x gpu-probe || true");
        let mut alice = node.user("alice").shell();
        let _other = node.grant("alice", "1", "1h");
        let with_a_right = hold(&mut alice, "/dev/nvidia3");
        let _short = node.grant("alice", "0", "10s");
        let left = hold(&mut alice, "/dev/nvidia2");
        node.wait_until(&format!(
            "journalctl GPU_GATE_EVENT=left | grep 'pid {left} still has'"
        ));
        assert!(is_alive(&node, &left));

        let _config = configure(&node, "[grants]\non_expiry = 'terminate'\n");
        let _short = node.grant("alice", "0", "2s");
        wait_for("the process to be ended", || !is_alive(&node, &left));
        assert!(is_alive(&node, &with_a_right));
    }

    #[test]
    fn users_times_and_durations_are_taken_in_every_form() {
        let node = Node::shared();
        let _users = node.change(
            r"printf '%s:x:3000000001:100::/:/bin/sh\n' 'alice@lab.example' 'LAB\alice' alice.k Alice >/var/lib/extrausers/passwd",
            "rm /var/lib/extrausers/passwd",
        );
        let _nss = node.edit("/etc/nsswitch.conf", "/^passwd:/s/$/ extrausers/");
        node.run("systemctl restart gpu-gate");
        let _revoke = node.revoke_later("Alice");
        for (user, term, seconds) in [
            ("alice@lab.example", "--for 90m", 5400),
            (r"'LAB\alice'", "--for 1.5h", 5400),
            ("alice.k", "--for '2 days'", 172_800),
            ("Alice", "--for 2-00:00:00", 172_800),
            ("Alice", "--until $(date -d +2hours +%T)", 7200),
            ("Alice", "--until $(date -ud +2days +%FT%TZ)", 172_800),
        ] {
            let grant = node.json(&format!("gpu-gate grant {user} --count 1 {term} --json"));
            assert_eq!(grant["uid"], 3_000_000_001_u32);
            assert!(
                (seconds - 60..=seconds + 1).contains(&grant["seconds_left"].as_u64().unwrap()),
                "{grant}"
            );
        }
        assert_eq!(
            gpu_gate_node::opened(&node.run("setpriv --reuid=alice.k gpu-probe")),
            [0, 1, 4, 5, 6, 7]
        );
        node.run("gpu-gate revoke --user alice.k");
        assert!(listing(&node, "grants").is_empty());
        assert_has(
            &node
                .try_run("gpu-gate grant alcie --count 1 --for 1h")
                .refusal(),
            &["did you mean alice?"],
        );
    }

    #[test]
    fn a_grants_life_is_told_to_its_holder_and_kept_in_the_journal() {
        let node = Node::shared();
        let _revoke = node.revoke_later("alice");
        let _terminal = node.change(
            "systemd-run --unit=terminal -p User=alice script -qfc 'sleep infinity' /tmp/terminal",
            "systemctl kill -s KILL terminal; systemctl stop terminal; systemctl reset-failed; rm -f /tmp/terminal",
        );
        node.wait_until("pgrep -u alice -x sleep");
        let told = |words: &str| node.wait_until(&format!("grep '{words}' /tmp/terminal"));

        let grant =
            node.json("gpu-gate grant alice --count 2 --for 1h --reason $'a\\e[2Jb' --json");
        told("root granted you GPUs 6, 7 until");
        let job = node.change(
            "gpu-gate job start --scheduler local --id 9 --user bob --cgroup system.slice/j.scope --gpus 7",
            "gpu-gate job end --scheduler local --id 9",
        );
        told("local job 9 of bob has taken GPU 7");
        drop(job);
        told("you may use GPU 7 again");
        assert_has(&node.run("gpu-gate grants"), &["a\\u{1b}[2Jb"]);
        node.run(&format!(
            "gpu-gate extend {0} --until \"$(date -d +3hours '+%F %R')\"
             gpu-gate revoke {0} --reason $'c\\e[2Jd'",
            grant["id"]
        ));

        told("root ended your grant of GPUs 6, 7: c");

        node.run("gpu-gate grant alice --gpus 6,7 --for 8s --reason $'a\\e[2Jb'");
        told("Save your work");
        told("has expired");
        let uuids = uuids(&node);
        for event in ["grant", "extend", "revoke", "expire"] {
            let entry = journal_entry(&node, event);
            let by = if event == "expire" {
                "gpu-gate"
            } else {
                "root"
            };
            let reason = if event == "revoke" {
                "c\\u{1b}[2Jd"
            } else {
                "a\\u{1b}[2Jb"
            };
            let expected = [by, "alice", &format!("{},{}", uuids[4], uuids[5]), reason];
            assert_eq!(
                ["BY", "USER", "GPUS", "REASON"]
                    .map(|field| entry[format!("GPU_GATE_{field}")].clone()),
                expected
            );
        }
    }

    #[test]
    fn reclaim_ends_what_has_no_right_and_nothing_else() {
        let node = Node::shared();
        let _config = configure(&node, "[grants]\ngrace = '1s'\n");
        let _kill = node.defer("pkill -KILL -x gpu-probe || true");
        let (mut alice, mut bob, mut root) = (
            node.user("alice").shell(),
            node.user("bob").shell(),
            node.user("root").shell(),
        );
        let mut job = node.user("bob").srun("--gres=gpu:1").shell();
        let paused = node.pause();
        bob.run("trap '' TERM");
        let stubborn = hold(&mut bob, "/dev/nvidia2");
        let spared = [
            hold(&mut job, "/dev/nvidia2"),
            hold(&mut root, "/dev/nvidia2"),
            hold(&mut alice, "/dev/nvidia2"),
        ];
        assert_has(
            &node.try_run("gpu-gate reclaim --yes").refusal(),
            &["paused"],
        );
        drop(paused);

        let _revoke = node.revoke_later("alice");
        assert_has(
            &node.run("gpu-gate grant alice --gpus 0 --for 1h"),
            &[&format!("(pid {stubborn}) of bob still has it open")],
        );
        let listed = listing(&node, "reclaim");
        assert_eq!(
            listed
                .iter()
                .map(|process| process["pid"].to_string())
                .collect::<Vec<_>>(),
            [stubborn.as_str()]
        );
        bob.try_run("gpu-gate reclaim --yes").refusal();
        assert!(is_alive(&node, &stubborn));

        node.user("carol").run("gpu-gate reclaim --yes");
        assert!(!is_alive(&node, &stubborn) && spared.iter().all(|pid| is_alive(&node, pid)));
        let kill = journal_entry(&node, "kill");
        assert_eq!(
            ["BY", "USER", "SIGNAL"].map(|field| kill[format!("GPU_GATE_{field}")].clone()),
            ["carol", "bob", "SIGKILL"]
        );

        let revoked = node.run("gpu-gate revoke --user alice --reclaim");
        assert_has(
            &revoked,
            &[&format!("Ended gpu-probe (pid {}) of alice", spared[2])],
        );
        assert_eq!(spared.map(|pid| is_alive(&node, &pid)), [true, true, false]);
    }
}
