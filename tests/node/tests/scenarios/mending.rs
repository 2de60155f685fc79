//! The gate reports only what is so, and mends what has been knocked out of place.

mod long {
    use gpu_gate_node::{ALL, NONE, Node, wait_for};

    use crate::support::*;

    const ANSWERS: &str = "gpu-gate status --json | grep -q 'daemon_running.: true'";

    fn daemon_pid(node: &Node) -> String {
        node.run("systemctl show --value -p MainPID gpu-gate")
    }

    #[test]
    fn pins_that_are_removed_are_made_again() {
        let node = Node::shared();
        let _grant = node.grant("alice", "0", "1h");
        let mut alice = node.user("alice").shell();
        let before = daemon_pid(&node);
        let frozen = node.change(
            "systemctl kill -s STOP gpu-gate",
            "systemctl kill -s CONT gpu-gate",
        );
        node.run("rm -rf /sys/fs/bpf/gpu-gate");
        wait_for("the gate to open", || alice.opens() == ALL);
        drop(frozen);
        wait_for("the gate to shut", || alice.opens() == [2]);
        wait_for("a new daemon", || daemon_pid(&node) != before);
        node.wait_until(ANSWERS);
        let _second = node.grant("alice", "1", "1h");
        assert_eq!(alice.opens(), [2, 3]);
    }

    #[test]
    fn after_the_bpf_file_system_is_mounted_afresh_one_filter_runs_and_follows_the_records() {
        let node = Node::shared();
        let _revoke = node.revoke_later("alice");
        let mut alice = node.user("alice").shell();
        let before = daemon_pid(&node);
        node.run("umount /sys/fs/bpf; mount -t bpf bpf /sys/fs/bpf");
        assert_eq!(node.user("bob").srun("--gres=gpu:1").opens(), [0]);
        wait_for("a new daemon", || daemon_pid(&node) != before);
        node.wait_until(ANSWERS);
        assert_eq!(alice.opens(), NONE);
        node.run("gpu-gate grant alice --gpus 0 --for 1h");
        assert_eq!(alice.opens(), [2]);
        assert_has(
            &node.run("gpu-gate check"),
            &["a user with a right was let through"],
        );
    }

    #[test]
    fn check_fails_where_another_filter_refuses_those_who_have_a_right() {
        let node = Node::shared();
        let only_root = "systemd-run -q --wait --pipe -p DevicePolicy=closed gpu-gate check";
        assert_has(
            &node.try_run(only_root).stdout,
            &["FAIL  open: a user with a right was refused 8 GPUs"],
        );
    }

    #[test]
    fn a_soft_reboot_ends_a_pause() {
        let node = Node::shared();
        let paused = node.change(
            "gpu-gate pause; touch /run/before-soft-reboot",
            "gpu-gate resume",
        );
        assert_eq!(node.user("alice").opens(), ALL);
        node.soft_reboot();
        node.run("rm /run/before-soft-reboot");
        assert_eq!(node.user("alice").opens(), NONE);
        drop(paused);
        // The simulated driver's unit is not made for a soft reboot.
        node.reboot();
    }

    #[test]
    fn a_process_that_is_stuck_on_a_hung_mount_is_named_and_its_gpu_is_not_shown_free() {
        let node = Node::shared();
        let _config = configure(&node, "[grants]\ngrace = '1s'\n");
        node.put("/tmp/hung_mount.py", include_str!("../guest/hung_mount.py"));
        let mount = node.change(
            "modprobe fuse; mkdir /run/hung
             systemd-run --unit=hung -p StandardOutput=truncate:/tmp/hung python3 /tmp/hung_mount.py /run/hung",
            "systemctl stop hung; umount -l /run/hung; rmdir /run/hung",
        );
        node.wait_until("grep -q /run/hung /proc/mounts");
        let mut bob = node.user("bob").shell();
        let paused = node.pause();
        let pid = bob.run("cat /run/hung/file 3</dev/nvidia2 >/dev/null 2>&1 & disown; echo $!");
        node.wait_until("grep -q waiting /tmp/hung");
        drop(paused);

        let reclaim = node.try_run("gpu-gate reclaim --yes");
        assert_eq!(reclaim.status, 1, "{reclaim}");
        assert_has(&reclaim.stdout, &["Ended 0 of 1"]);
        assert_has(
            &reclaim.stderr,
            &[&format!("cat (pid {pid}) of bob on GPU 0")],
        );
        assert_has(
            &node.run("gpu-gate status"),
            &["!bob:cat", "stuck in the kernel"],
        );
        drop(mount);
        node.wait_until("! grep -q cleanups /var/lib/gpu-gate/grants.json");
        assert_has(&node.run("gpu-gate reclaim --yes"), &["No process holds"]);
    }

    #[test]
    fn the_sigkill_after_a_grace_period_outlasts_the_daemon() {
        let node = Node::shared();
        let _config = configure(&node, "[grants]\non_expiry = 'terminate'\ngrace = '15s'\n");
        let mut alice = node.user("alice").shell();
        let _grant = node.grant("alice", "0", "8s");
        alice.run("trap '' TERM");
        let pid = hold(&mut alice, "/dev/nvidia2");
        let _kill = node.defer(&format!("kill -KILL {pid} || true"));
        node.wait_until(&format!(
            "journalctl GPU_GATE_SIGNAL=SIGTERM | grep -q 'pid {pid})'"
        ));
        let down = stop_daemon(&node);
        assert!(is_alive(&node, &pid));
        drop(down);
        wait_for("the SIGKILL", || !is_alive(&node, &pid));
    }

    #[test]
    fn reclaim_lists_what_it_spares_and_gives_no_all_clear_that_it_cannot_vouch_for() {
        let node = Node::shared();
        let _service = node.change(
            "systemd-run --unit=box gpu-probe --compute /dev/nvidia2",
            "systemctl stop box",
        );
        node.wait_until(
            "ls -l /proc/$(systemctl show --value -p MainPID box)/fd | grep -q nvidia2",
        );
        let _config = configure(
            &node,
            "[[access]]\ncgroups = 'system.slice/box.service'\ngpus = 'none'\n",
        );
        assert_has(
            &node.run("gpu-gate reclaim"),
            &["of root on GPU 0 has no right", "since it runs as root"],
        );
        assert_has(&node.run("gpu-gate status"), &["system.slice/box.service"]);

        let _down = stop_daemon(&node);
        let by_an_admin = node.user("carol").try_run("gpu-gate reclaim --yes");
        assert_has(&by_an_admin.refusal(), &["the daemon is not running"]);
        assert_eq!(by_an_admin.stdout, "");
    }

    #[test]
    fn a_count_passes_over_a_services_gpu_and_one_that_has_fallen_off_the_bus() {
        let node = Node::shared();
        let _revoke = node.revoke_later("alice");
        let _config = configure(
            &node,
            "[[access]]\ncgroups = 'system.slice/a.service'\ngpus = '7'\n",
        );
        let lost = "/sys/module/nvidia/parameters/lost";
        let _lost = node.change(&format!("echo 4 >{lost}"), &format!("echo -1 >{lost}"));
        let _usage = node.change("gpu-sim usage 7 97 40960", "gpu-sim usage");
        assert_has(
            &node.run("gpu-gate grant alice --count 2 --for 1h"),
            &["may use GPUs 3, 4 until"],
        );
        assert_has(
            &node.run("gpu-gate check"),
            &["warn  gpus: NVML cannot reach GPU 6"],
        );
        let metrics = node.run("gpu-gate metrics | grep '^gpu_gate_gpu_unreachable.* 1$'");
        assert!(
            metrics.lines().count() == 1 && metrics.contains("gpu=\"6\""),
            "{metrics}"
        );
    }

    #[test]
    fn a_user_who_hoards_descriptors_is_named_and_does_not_make_the_daemon_look_down() {
        let node = Node::shared();
        let _hoard = hoard(&node, 5, 100_000);
        assert_has(&node.run("gpu-gate metrics"), &["gpu_gate_daemon_up 1"]);
        assert_has(
            &node.run("gpu-gate status"),
            &["not all the open files of bob"],
        );
        assert_has(
            &node.user("carol").run("gpu-gate reclaim"),
            &["there may be more"],
        );
    }

    #[test]
    fn a_daemon_that_cannot_report_is_not_called_down_and_gives_no_all_clear() {
        let node = Node::shared();
        // A socket cannot be opened, and only the daemon sees it there.
        let spoil = format!(
            "nsenter -m -t {} mount --bind /run/systemd/private /etc/subuid",
            daemon_pid(&node)
        );
        let _spoilt = node.change(&spoil, "systemctl restart gpu-gate");
        let reclaim = node.user("carol").try_run("gpu-gate reclaim");
        assert!(!reclaim.success(), "{}", reclaim.stdout);
        assert_has(&reclaim.stderr, &["/etc/subuid"]);
        assert_has(&node.run("gpu-gate metrics"), &["gpu_gate_daemon_up 1"]);
    }

    #[test]
    fn a_job_that_started_while_the_lock_was_stuck_soon_suspends_a_grant() {
        let node = Node::shared();
        let _grant = node.grant("bob", "/dev/nvidia0", "1h");
        let mut bob = node.user("bob").shell();
        assert_eq!(bob.opens(), [0]);
        let stuck = node.change(
            "systemd-run -q -u stuck flock /run/gpu-gate/lock sleep infinity",
            "systemctl stop stuck",
        );
        node.wait_until("! flock -n /run/gpu-gate/lock true");
        let mut job = node.user("alice").srun("--gres=gpu:1").shell();
        assert_eq!(job.opens(), [0]);
        drop(stuck);
        wait_for("the suspension", || bob.opens() == NONE);
        node.run("journalctl -n 1 GPU_GATE_EVENT=suspend | grep 'to bob is suspended'");
    }

    #[test]
    fn advice_is_given_once_and_a_revocation_says_what_it_left() {
        let node = Node::shared();
        let _revoke = node.revoke_later("alice");
        node.run("rm -f /run/gpu-gate/once.*");
        let grant = |gpu| node.run(&format!("gpu-gate grant alice --gpus {gpu} --for 1h"));
        assert_has(&grant(0), &["--reserve"]);
        assert!(!grant(1).contains("--reserve"));
        let mut alice = node.user("alice").shell();
        alice.run("exec 7</dev/nvidia2");
        assert_has(
            &node.run("gpu-gate revoke --user alice"),
            &["Still running"],
        );
    }

    #[test]
    fn status_and_a_dry_run_store_nothing_but_nvmls_answer_even_where_mig_is_on() {
        let node = Node::shared();
        let _slices = node.change("gpu-sim mig 1:1:0", "gpu-sim mig");
        let _down = stop_daemon(&node);
        let files = "find /run/gpu-gate /var/lib/gpu-gate -type f ! -name 'nvml.*' -printf '%p %i %T@\\n' | sort";
        let before = node.run(files);
        assert_has(
            &node.run("gpu-gate status"),
            &[&node.run("cat /run/gpu-sim/slices/1:1:0")],
        );
        node.run("gpu-gate setup --dry-run");
        assert_eq!(node.run(files), before);
    }

    #[test]
    fn the_event_log_has_a_grant_and_a_job_though_the_daemon_was_down_for_the_job() {
        let node = Node::shared();
        let grant = node.grant("alice", "2", "1h");
        let down = stop_daemon(&node);
        node.user("bob").srun("--gres=gpu:1").run("true");
        node.wait_until("[[ ! $(ls /run/gpu-gate/jobs) ]]");
        drop(down);
        node.run(&format!("gpu-gate revoke {} --reason done", grant.id));
        // On a slow node the grant lasts long enough for its load to be sampled.
        let logged = node
            .user("alice")
            .run(r#"grep -hv '"event":"load"' /var/lib/gpu-gate/events/*.jsonl | tail -n 6"#);
        let events: Vec<serde_json::Value> = logged
            .lines()
            .map(|line| serde_json::from_str(line).unwrap())
            .collect();
        let names: Vec<_> = events.iter().map(|event| event["event"].clone()).collect();
        assert_eq!(
            names,
            [
                "grant",
                "job_start",
                "suspend",
                "job_end",
                "unsuspend",
                "revoke"
            ]
        );
        assert_eq!(events[1]["job"]["user"]["name"], "bob");
        assert_eq!(events[5]["reason"], "done");
    }
}
