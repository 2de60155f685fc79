//! Many at once, and one who floods.

mod long {
    use std::time::Duration;

    use gpu_gate_node::{NONE, Node, opened, wait_for};

    use crate::hardware::{load_module, reachable};
    use crate::support::*;

    const PATIENCE: Duration = Duration::from_secs(1800);

    #[test]
    fn a_hundred_logins_at_once_all_succeed_and_get_no_gpu() {
        let node = Node::shared();
        let _key = node.preserve("/home/alice/.ssh/authorized_keys");
        let script = "rm -f /tmp/key*; ssh-keygen -q -t ed25519 -N '' -f /tmp/key; cat /tmp/key.pub >>/home/alice/.ssh/authorized_keys
            for _ in {1..100}; do
                ssh -nq -i /tmp/key -o StrictHostKeyChecking=no -o UserKnownHostsFile=/dev/null \
                    -o KexAlgorithms=curve25519-sha256 alice@127.0.0.1 \
                    'gpu-probe --summary; cut -d/ -f3 /proc/self/cgroup' &
            done | sort | uniq -c | xargs";
        assert_eq!(
            node.try_run_within(script, PATIENCE).text(),
            "100 opened 0 of 8 100 user-1001.slice"
        );
    }

    #[test]
    fn five_hundred_short_jobs_each_get_one_gpu_and_leave_no_rule() {
        let node = Node::shared();
        let _output = node.defer("scancel -u alice; rm -f /tmp/short.*");
        node.user("alice")
            .run("sbatch -a 1-500 --gres=gpu:1 -o /tmp/short.%a --wrap 'gpu-probe --summary'");
        node.try_run_within("while [[ $(squeue -h -o %A) ]]; do sleep 3; done", PATIENCE)
            .assert_success();
        // slurmstepd leaves its own cgroup, finds it in use, and only then starts to watch it. So it
        // can miss the change, and complain. If a process did stay there, so does the job's cgroup,
        // and the mkdir below fails.
        node.run("sed -i '\\,Timeout waiting for .*/step_batch/slurm/cgroup.events to become empty,d' /tmp/short.*");
        // A hook that fails shows as a line of slurmstepd's in the job's output.
        assert_eq!(node.run("grep -H slurmstepd /tmp/short.* || true"), "");
        assert_eq!(
            node.run("cat /tmp/short.* | cut -d: -f1 | sort | uniq -c"),
            "500 opened 1 of 8"
        );
        assert_eq!(node.run("ls -A /run/gpu-gate/jobs; sinfo -h -o %t"), "idle");
        // In Slurm's tree root opens every GPU, unless a job's rule is still there.
        let without_rule = node.run(
            "last=$(scontrol show job | grep -oP '^JobId=\\K[0-9]+' | sort -n | tail -n 1)
             cd /sys/fs/cgroup/system.slice/*slurmstepd.scope; jobs=$(seq -f job_%g $((last - 499)) $last); mkdir $jobs
             (for job in $jobs; do
                 echo $BASHPID >$job/cgroup.procs; [[ ! -r /dev/nvidia0 || ! -r /dev/nvidia1 ]] || echo $job
             done) >/tmp/short.free
             rmdir $jobs; wc -l </tmp/short.free",
        );
        assert_eq!(without_rule, "500");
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
        let lines = || {
            node.run(
                "journalctl --sync; journalctl -q -b -t gpu-gate -t dbus-daemon -t kernel | wc -l",
            )
            .parse::<u64>()
            .unwrap()
        };
        let calls = || {
            node.run("cat /tmp/calls 2>/dev/null || echo 0")
                .parse::<u64>()
                .unwrap_or(0)
        };
        let refused = || {
            node.json("gpu-gate status --json")["denials_total"]
                .as_u64()
                .unwrap()
        };
        let (refused_before, lines_before, kib_before) = (refused(), lines(), daemon_kib(&node));
        node.put("/tmp/flood.py", include_str!("../../guest/flood.py"));
        let flood = node.change(
            "systemd-run --unit=flood -p User=bob sh -c 'gpu-probe --loop /dev/nvidia0 /tmp/never & exec python3 /tmp/flood.py'",
            "systemctl stop flood; rm -f /tmp/calls",
        );
        gpu_gate_node::wait_for_within("the flood to build up", PATIENCE, || calls() >= 20_000);
        assert_eq!(node.user("alice").srun("--gres=gpu:2").opens(), [0, 1]);
        assert_eq!(node.user("alice").opens(), NONE);
        // The module's call, without its deadline: under emulation a socket's worth of calls takes
        // about as long.
        let login = "busctl call org.gpugate.Gate1 /org/gpugate/Gate1 org.gpugate.Gate1.Internal Login sb alice true";
        assert_has(&node.run(login), &["gpu-gate:"]);
        let (logged, kib, sent) = (lines() - lines_before, daemon_kib(&node), calls());
        node.run("systemctl is-active flood");
        drop(flood);
        let opens = refused() - refused_before;
        println!(
            "{sent} calls and {opens} refused opens: {logged} journal lines, daemon from {kib_before} to {kib} KiB"
        );
        assert!(opens > 100_000 && (1..20).contains(&logged) && kib < kib_before + 4096);
    }

    #[test]
    fn a_full_map_refuses_a_job_and_can_still_be_filled_with_other_rules() {
        let node = Node::shared();
        let _config = configure(&node, "");
        for slice in ["a", "b"] {
            // With Slurm's tree and the three container runtimes' rules, this is all that fits.
            let rules = format!("\"$(seq -f '\"{slice}/%g\"' -s, 32763)\"");
            node.run(&format!(
                "printf '[[access]]\\ngpus = 0\\ncgroups = [%s]' {rules} >{CONFIG}; gpu-gate reload"
            ));
        }
        let start = "gpu-gate job start --scheduler local --id 1 --user alice --cgroup system.slice/j.scope --gpus 0";
        assert_has(
            &node.try_run(start).refusal(),
            &["fewer than 32768 cgroup rules"],
        );
        assert_eq!(listing(&node, "jobs").len(), 0);
    }

    #[test]
    fn more_user_entries_than_the_filter_holds_stop_neither_the_gate_nor_jobs_nor_grants() {
        let node = Node::shared();
        let _config = configure(&node, "[[access]]\ngroups = 'gpu-admins'\ngpus = 'all'\n");
        let grant = node.grant("bob", "/dev/nvidia7", "1h");
        let _down = stop_daemon(&node);
        // As when a large group's rule was written before the driver showed its GPUs.
        let path = "/var/lib/gpu-gate/standing.json";
        let _record = node.preserve(path);
        let mut standing = node.json(&format!("cat {path}"));
        let members =
            (70_000..90_000).map(|uid| serde_json::json!({ "uid": uid, "name": "member" }));
        standing["groups"]["gpu-admins"] = members.collect();
        node.put(path, standing.to_string());
        // An upgrade runs this, and takes a failure to mean that the new filter did not load.
        assert_has(
            &node.run("gpu-gate sync 2>&1"),
            &["fewer than 131072 user entries"],
        );
        assert_has(
            &node.user("alice").run("gpu-gate why"),
            &["the filter is full"],
        );
        assert_eq!(node.user("alice").srun("--gres=gpu:1").opens(), [0]);

        let in_scope =
            || opened(&node.run("systemd-run -q --scope --collect --unit=j --uid=alice gpu-probe"));
        let job = node.change(
            "gpu-gate job start --scheduler local --id 1 --user alice --cgroup system.slice/j.scope --gpus /dev/nvidia5",
            "gpu-gate job end --scheduler local --id 1",
        );
        assert_eq!(in_scope(), [5]);
        drop(job);
        assert_eq!(in_scope(), NONE);

        // As at boot, from empty maps.
        node.run("gpu-gate pause; rm -r /sys/fs/bpf/gpu-gate");
        assert_eq!(node.user("alice").opens().len(), 8);
        node.run("gpu-gate resume");
        assert_eq!(node.user("alice").opens(), NONE);
        assert_eq!(node.user("bob").opens(), [7]);
        let member_opens =
            |uid| opened(&node.run(&format!("setpriv --reuid={uid} gpu-probe"))).len();
        assert_eq!([70_000, 89_999].map(member_opens), [8, 0]);

        node.run("systemctl start gpu-gate");
        drop(grant);
        assert_eq!(node.user("bob").opens(), NONE);
    }

    #[test]
    fn a_user_who_leaves_a_group_loses_its_gpus_though_the_filter_is_full() {
        let node = Node::shared();
        let _group = node.change("groupadd lab; gpasswd -a bob lab", "groupdel lab");
        let _config = configure(&node, "[[access]]\ngroups = 'lab'\ngpus = 'all'\n");
        let mut bob = node.user("bob").shell();
        assert_eq!(bob.opens().len(), 8);
        let holder = hold(&mut bob, "/dev/nvidia0");
        let _holder = node.defer(&format!("kill {holder} || true"));
        let _ranges = node.preserve("/etc/subuid");
        // A range that is not aligned takes about thirty blocks.
        node.run("seq -f 'alice:%.0f:65534' 1048577 65536 330000000 >>/etc/subuid");
        // With the daemon's own lookups stopped, only a login can show it a change.
        node.put(
            "/tmp/hold_thread.py",
            include_str!("../../guest/hold_thread.py"),
        );
        let _held = node.change(
            "systemd-run --unit=hold-thread -p Type=notify python3 /tmp/hold_thread.py \
             $(systemctl show --value -p MainPID gpu-gate) refresh",
            "systemctl stop hold-thread",
        );
        node.run("gpasswd -a alice lab");
        let mut alice = node.user("alice").shell();
        // So many entries can take longer to write than a login waits for the daemon.
        wait_for("alice to gain the group's GPUs", || {
            alice.opens().len() == 8
        });
        assert_has(
            &node.run("gpu-gate sync 2>&1"),
            &["fewer than 131072 user entries"],
        );
        node.run("gpasswd -d bob lab; gpu-gate sync");
        assert_eq!(bob.opens().len(), 8);
        node.user("bob").run("true");
        wait_for("bob to lose the group's GPUs", || bob.opens() == NONE);
        // Someone whose rule was left out would look just the same.
        assert_has(&node.run("gpu-gate reclaim"), &["For now, no process"]);
        assert_has(
            &node.try_run("gpu-gate reclaim --yes").refusal(),
            &["no process is ended"],
        );
        assert!(is_alive(&node, &holder));
    }

    #[test]
    fn rules_that_cannot_be_written_leave_the_gate_shut() {
        let node = Node::shared();
        let _drm = load_module(&node, "nvidia-drm");
        let _config = configure(&node, "");
        let _down = stop_daemon(&node);
        // Where the record is lost, the file stands in for it unchecked.
        let _lost = node.change(
            "mv /var/lib/gpu-gate/standing.json /tmp",
            "mv /tmp/standing.json /var/lib/gpu-gate",
        );
        node.run(&format!(
            "printf '[[access]]\\ngpus = 0\\ncgroups = [%s]' \"$(seq -f '\"a/%g\"' -s, 33000)\" >{CONFIG}"
        ));
        // As at boot, from empty maps.
        let _paused = node.change(
            "gpu-gate pause; rm -r /sys/fs/bpf/gpu-gate",
            "rm -f /run/gpu-gate/paused",
        );
        assert_eq!(node.user("alice").opens().len(), 8);
        assert_has(
            &node.try_run("gpu-gate resume").refusal(),
            &["fewer than 32768 cgroup rules"],
        );
        assert_eq!(node.user("alice").opens(), NONE);
        assert_eq!(
            reachable(&mut node.user("alice").shell(), "/dev/dri/card*"),
            ["card0"]
        );
        assert_eq!(opened(&node.run("gpu-probe")).len(), 8, "root");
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
            (
                format!("yes '#' | head -c 2M >{CONFIG}; gpu-gate reload"),
                "larger than 1 MiB",
            ),
            (
                "gpu-gate grant alice --gpus 0 --for 1h --reason $(seq -s_ 1000)".to_owned(),
                "longer than 1024 bytes",
            ),
            (
                "gpu-gate grant alice --gpus $(seq -s, 2000) --for 1h".to_owned(),
                "more than 1024 items",
            ),
        ] {
            assert_has(&node.try_run(&fault).refusal(), &[cause]);
        }
        assert_eq!(node.user("alice").srun("--gres=gpu:1").opens(), [0]);
    }
}
