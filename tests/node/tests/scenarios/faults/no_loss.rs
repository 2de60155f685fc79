//! A grant that was acknowledged is kept, and one that cannot be kept is refused.

use gpu_gate_node::{NONE, Node};

use crate::support::*;

const GRANTS: &str = "/var/lib/gpu-gate/grants.json";

#[test]
fn a_damaged_file_is_set_aside_and_a_newer_one_is_left_untouched() {
    let node = Node::shared();
    let mut alice = node.user("alice").shell();
    let _restart = node.defer("rm -f /var/lib/gpu-gate/*.damaged-*; systemctl restart gpu-gate");
    let _grants = node.preserve(GRANTS);
    node.run(&format!(
        "gpu-gate grant alice --gpus 0 --for 1h; sed -i 's/\"format\": 1/\"format\": 2/' {GRANTS}"
    ));
    let newer = node.get(GRANTS);
    node.run("systemctl restart gpu-gate");
    assert_has(
        &node
            .try_run("gpu-gate grant alice --gpus 1 --for 1h")
            .refusal(),
        &["has format 2"],
    );
    assert_eq!(
        (alice.opens(), node.get(GRANTS)),
        (NONE.to_vec(), newer.clone())
    );

    node.put(GRANTS, &newer[..100]);
    node.run("systemctl restart gpu-gate");
    assert_eq!(alice.opens(), NONE);
    node.run("gpu-gate grant alice --gpus 1 --for 1h");
    assert_eq!(alice.opens(), [3]);
    assert_eq!(
        node.run(&format!("cat {GRANTS}.damaged-*")),
        String::from_utf8_lossy(&newer[..100]).trim()
    );
    assert_has(
        &node.try_run("gpu-gate check").stdout,
        &["FAIL  state: a damaged file was set aside"],
    );
}

#[test]
fn losing_the_record_of_the_config_opens_nothing_and_a_failed_read_takes_nothing_away() {
    let node = Node::shared();
    let opens =
        |user| gpu_gate_node::opened(&node.run(&format!("setpriv --reuid={user} gpu-probe")));
    assert_eq!(opens("daemon"), gpu_gate_node::ALL);
    let _grant = node.grant("alice", "0", "1h");
    let _config = configure(&node, "allow_system_users = false");
    let _damage = node.change(
        "echo '{' >/var/lib/gpu-gate/standing.json; gpu-gate sync",
        "systemctl reload gpu-gate; rm /var/lib/gpu-gate/*.damaged-*",
    );
    assert_eq!(opens("daemon"), NONE);

    let unreadable =
        format!("unshare -m sh -c 'mount --bind /proc/1/mem {GRANTS}; exec gpu-gate sync'");
    assert_has(
        &node.try_run(&unreadable).refusal(),
        &["cannot read /var/lib/gpu-gate/grants.json"],
    );
    assert_eq!(opens("alice"), [2]);
}

#[test]
fn a_writer_that_is_killed_leaves_the_old_file_and_nothing_else() {
    let node = Node::shared();
    let _old = node.change(
        "mkdir /var/tmp/out; echo old >/var/tmp/out/m",
        "rm -r /var/tmp/out",
    );
    let killed = "(ulimit -c 0 -f 0; exec gpu-gate metrics --output /var/tmp/out/m) || kill -l $?";
    assert_eq!(node.run(killed), "XFSZ");
    assert_eq!(node.run("cd /var/tmp/out; ls -A; cat m"), "m\nold");
}

mod long {
    use super::*;

    #[test]
    fn on_a_full_or_read_only_disk_a_grant_is_refused_and_taking_away_still_works() {
        let node = Node::shared();
        let _revoke = node.revoke_later("alice");
        let _config = configure(&node, "[grants]\non_expiry = 'terminate'\n");
        let mut alice = node.user("alice").shell();
        let state = "/var/lib/gpu-gate";
        let _disk = node.change(
            &format!(
                "cp -aT {state} /tmp/state; mount -t tmpfs -o size=8m,mode=755 none {state}
                 cp -aT /tmp/state {state}; rm -r /tmp/state; systemctl restart gpu-gate"
            ),
            &format!("umount -l {state}; systemctl restart gpu-gate"),
        );
        for (fault, cause, cure) in [
            (
                "cat /dev/zero >filler || true",
                "No space left",
                "rm filler",
            ),
            (
                "mount -o remount,ro $PWD",
                "Read-only",
                "mount -o remount,rw $PWD",
            ),
        ] {
            let with_daemon_stopped = |script| {
                node.run(&format!(
                    "cd {state}; systemctl stop gpu-gate; {script}; systemctl start gpu-gate"
                ))
            };
            let lasting = node.grant("alice", "0", "1h");
            let short = node.grant("alice", "1", "20s");
            let left = hold(&mut alice, "/dev/nvidia3");
            with_daemon_stopped(fault);
            assert_has(
                &node
                    .try_run("gpu-gate grant alice --gpus 5 --for 1h")
                    .refusal(),
                &[cause],
            );
            assert_has(
                &node.try_run("gpu-gate check").stdout,
                &["warn  disk", cause],
            );
            assert_eq!(node.user("bob").srun("--gres=gpu:1").opens(), [0]);
            gpu_gate_node::wait_for("the expiry to end the process", || !is_alive(&node, &left));
            assert_eq!(alice.opens(), [2]);
            assert_has(
                &node.run(&format!("gpu-gate revoke {}", lasting.id)),
                &["is revoked", "stored only in /run"],
            );
            assert_eq!(alice.opens(), NONE);

            with_daemon_stopped(cure);
            node.wait_until(&format!("! grep -q alice {GRANTS}"));
            drop(short);
        }
    }

    #[test]
    fn a_reload_that_fails_does_not_take_effect_later() {
        let node = Node::shared();
        let _grant = node.grant("alice", "0", "1h");
        let _config = configure(&node, "");
        let unreadable = node.change(
            &format!("mount --bind /proc/1/mem {GRANTS}"),
            &format!("umount {GRANTS}"),
        );
        node.put(CONFIG, "[[access]]\nusers = 'bob'\ngpus = 'all'\n");
        assert_has(
            &node.try_run("gpu-gate reload").refusal(),
            &["the running rules stay", "cannot read"],
        );
        drop(unreadable);
        node.run("gpu-gate sync");
        assert_eq!(node.user("bob").opens(), NONE);
        node.run("gpu-gate reload");
        assert_eq!(node.user("bob").opens().len(), 8);
    }

    #[test]
    fn every_acknowledged_grant_survives_a_kill_at_any_moment() {
        let node = Node::shared();
        let _revoke = node.revoke_later("alice");
        let _stop = node.change(
            ": >/tmp/acknowledged; systemd-run --unit=granting sh -c \
             'while :; do gpu-gate grant alice --gpus 0 --for 1h --force 2>/dev/null | grep -o \"^Grant [0-9]*\"; done >/tmp/acknowledged'",
            "systemctl stop granting || true",
        );
        for seed in 0..20 {
            node.run(&format!(
                "RANDOM={seed}; systemctl start gpu-gate; count=$(wc -l </tmp/acknowledged)
                 while (($(wc -l </tmp/acknowledged) == count)); do ((SECONDS < 100)); sleep 0.05; done
                 sleep 0.$((RANDOM % 1000)); systemctl kill -s KILL gpu-gate"
            ));
        }
        node.run("systemctl stop granting");
        node.wait_until("systemctl start gpu-gate && gpu-gate reload");
        let kept: Vec<String> = listing(&node, "grants")
            .iter()
            .map(|grant| format!("Grant {}", grant["id"]))
            .collect();
        let acknowledged = node.run("cat /tmp/acknowledged");
        println!(
            "20 kills: {} grants acknowledged, {} kept",
            acknowledged.lines().count(),
            kept.len()
        );
        assert!(
            acknowledged.lines().count() >= 20
                && acknowledged
                    .lines()
                    .all(|line| kept.iter().any(|id| id == line))
        );
    }

    #[test]
    fn an_acknowledged_grant_survives_a_hard_power_off() {
        let node = Node::shared();
        let _revoke = node.revoke_later("alice");
        // The package and its setup must last; the grant must see to itself.
        node.run("sync; gpu-gate grant alice --gpus 0 --for 1h");
        node.power_cycle();
        assert_eq!(node.user("alice").opens(), [2]);
        assert_eq!(node.user("bob").opens(), NONE);
    }

    #[test]
    fn stepping_the_wall_clock_neither_lengthens_nor_cuts_a_grant() {
        let node = Node::shared();
        // A step back leaves slurmctld's timers in the future, which would stall later batch jobs.
        let _slurm = node.restart_slurm_later();
        let mut alice = node.user("alice").shell();
        let _long = node.grant("alice", "0", "1h");
        for (step, back) in [("+2days", "-2days"), ("-2days", "+2days")] {
            let _short = node.change("gpu-gate grant bob --gpus 1 --for 10s", "true");
            let _clock = node.change(
                &format!("date -s {step}; systemctl restart gpu-gate"),
                &format!("date -s {back}"),
            );
            assert_eq!(alice.opens(), [2]);
            node.wait_until("setpriv --reuid=bob gpu-probe /dev/nvidia3 | grep 'errno 1 '");
            let grants = listing(&node, "grants");
            assert!(
                grants.len() == 1
                    && (3300..3600).contains(&grants[0]["seconds_left"].as_u64().unwrap()),
                "{grants:?}"
            );
        }
    }
}
