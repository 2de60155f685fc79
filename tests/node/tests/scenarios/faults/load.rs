//! Many at once, and one who floods.

mod long {
    use std::time::Duration;

    use gpu_gate_node::{NONE, Node};

    use crate::support::*;

    const PATIENCE: Duration = Duration::from_secs(1800);

    #[test]
    fn a_hundred_logins_at_once_all_succeed_and_get_no_gpu() {
        let node = Node::shared();
        let _key = node.preserve("/home/alice/.ssh/authorized_keys");
        let script = "rm -f /tmp/key*; ssh-keygen -q -t ed25519 -N '' -f /tmp/key; cat /tmp/key.pub >>/home/alice/.ssh/authorized_keys
            for _ in {1..100}; do
                ssh -nq -i /tmp/key -o StrictHostKeyChecking=no -o UserKnownHostsFile=/dev/null \
                    -o KexAlgorithms=curve25519-sha256 alice@127.0.0.1 gpu-probe --summary &
            done | sort | uniq -c";
        assert_eq!(node.try_run_within(script, PATIENCE).text(), "100 opened 0 of 8");
    }

    #[test]
    fn five_hundred_short_jobs_each_get_one_gpu_and_leave_no_rule() {
        let node = Node::shared();
        let _output = node.defer("scancel -u alice; rm -f /tmp/short.*");
        node.user("alice").run("sbatch -a 1-500 --gres=gpu:1 -o /tmp/short.%a --wrap 'gpu-probe --summary'");
        node.try_run_within("while [[ $(squeue -h -o %A) ]]; do sleep 3; done", PATIENCE).assert_success();
        assert_eq!(node.run("cat /tmp/short.* | cut -d: -f1 | sort | uniq -c"), "500 opened 1 of 8");
        assert_eq!(node.run("ls -A /run/gpu-gate/jobs; sinfo -h -o %t"), "idle");
        // A cgroup of the last job's name would have that job's GPU if its rule were still there.
        let last = node.run("scontrol show job | grep -oP '^JobId=\\K[0-9]+' | sort -n | tail -n 1");
        let opened = node.run(&format!(
            "job=$(echo /sys/fs/cgroup/system.slice/*slurmstepd.scope)/job_{last}; mkdir $job
             sh -c \"echo \\$\\$ >$job/cgroup.procs; exec setpriv --reuid=alice gpu-probe\"; rmdir $job"
        ));
        assert_eq!(gpu_gate_node::opened(&opened), NONE);
    }

    #[test]
    fn of_fifty_admins_who_grant_one_gpu_at_once_exactly_one_wins() {
        let node = Node::shared();
        let _revoke = node.revoke_later("alice");
        let script = "for _ in {1..50}; do gpu-gate grant alice --gpus 0 --for 1h 2>&1 | grep -oE '^Grant|holds it' & done | sort | uniq -c | xargs";
        assert_eq!(node.user("carol").run(script), "1 Grant 49 holds it");
        assert_eq!(listing(&node, "grants").len(), 1);
    }

    #[test]
    fn a_flood_fills_no_journal_grows_no_daemon_and_holds_nobody_up() {
        let node = Node::shared();
        let lines = || node.run("journalctl --sync; journalctl -q -b -t gpu-gate | wc -l").parse::<u64>().unwrap();
        let calls = || node.run("cat /tmp/calls 2>/dev/null || echo 0").parse::<u64>().unwrap_or(0);
        let (lines_before, kib_before) = (lines(), daemon_kib(&node));
        node.put(
            "/tmp/flood.py",
            "import dbus, dbus.lowlevel, itertools\nbus = dbus.SystemBus()\nfor sent in itertools.count():\n    \
             call = dbus.lowlevel.MethodCallMessage('org.gpugate.Gate1', '/org/gpugate/Gate1', 'org.gpugate.Gate1', 'StatusJson')\n    \
             call.set_no_reply(True)\n    bus.send_message(call)\n    bus.flush()\n    \
             if sent % 1000 == 0: open('/tmp/calls', 'w').write(str(sent))\n",
        );
        let flood = node.change(
            "systemd-run --unit=flood -p User=bob sh -c 'gpu-probe --loop /dev/nvidia0 /tmp/never & exec python3 /tmp/flood.py'",
            "systemctl stop flood; rm -f /tmp/calls",
        );
        gpu_gate_node::wait_for_within("the flood to build up", PATIENCE, || calls() >= 20_000);
        assert_eq!(node.user("alice").srun("--gres=gpu:2").opens(), [0, 1]);
        assert_has(&node.user("alice").terminal("true"), &["gpu-gate:"]);
        let (logged, kib, sent) = (lines() - lines_before, daemon_kib(&node), calls());
        drop(flood);
        println!(
            "{sent} calls and a loop of refused opens: {logged} journal lines, daemon from {kib_before} to {kib} KiB"
        );
        assert!(logged < 20 && kib < kib_before + 4096);
    }

    #[test]
    fn what_the_maps_cannot_hold_and_input_past_the_limits_is_refused() {
        let node = Node::shared();
        node.run("mkdir -p /etc/gpu-gate");
        let _config = node.preserve(CONFIG);
        for (fault, cause) in [
            (
                format!(
                    "printf '[[access]]\\ngpus = 0\\ncgroups = [%s]' \"$(seq -f '\"a/%g\"' -s, 33000)\" >{CONFIG}; gpu-gate reload"
                ),
                "fewer than 32768 cgroup rules",
            ),
            (format!("yes '#' | head -c 2M >{CONFIG}; gpu-gate reload"), "larger than 1 MiB"),
            ("gpu-gate grant alice --gpus 0 --for 1h --reason $(seq -s_ 1000)".to_owned(), "longer than 1024 bytes"),
            ("gpu-gate grant alice --gpus $(seq -s, 2000) --for 1h".to_owned(), "more than 1024 items"),
        ] {
            assert_has(&node.try_run(&fault).refusal(), &[cause]);
        }
        assert_eq!(node.user("alice").srun("--gres=gpu:1").opens(), [0]);
    }
}
