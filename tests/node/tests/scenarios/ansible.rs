//! The Ansible role, run by real Ansible against the cluster.

mod long {
    use std::process::Command;

    use gpu_gate_node::{ALL, NONE, Output, cache};
    use serde_json::{Value, json};

    use crate::cluster::Cluster;
    use crate::support::*;

    const RULE: &str = "[[access]]\nusers = 'carol'\ngpus = 0\n";

    /// Runs the playbook, and returns its output. `make test-long` puts Ansible on the PATH.
    fn play(cluster: &Cluster, variables: Value, flags: &[&str]) -> Output {
        let [first, second] = &cluster.nodes;
        let inventory = json!({ "gpu_gate": {
            "hosts": {
                "gpu01": { "ansible_port": first.machine().port() },
                "gpu02": { "ansible_port": second.machine().port() },
            },
            "vars": {
                "ansible_host": "127.0.0.1",
                "ansible_user": "root",
                "ansible_python_interpreter": "/usr/bin/python3",
                "ansible_ssh_private_key_file": cache().join("key"),
                "ansible_ssh_common_args":
                    "-F none -oUserKnownHostsFile=/dev/null -oKexAlgorithms=curve25519-sha256",
                "gpu_gate_package": first.package(),
                "gpu_gate_config": RULE,
                "gpu_gate_slurm_conf": SLURM_CONF,
            },
        }});
        let path = format!("{}/inventory.json", env!("CARGO_TARGET_TMPDIR"));
        std::fs::write(&path, inventory.to_string()).unwrap();
        let playbook = concat!(env!("CARGO_MANIFEST_DIR"), "/../../ansible/gpu-gate.yml");
        let mut ansible = Command::new("ansible-playbook");
        ansible
            .args([playbook, "-i", &path, "-e", &variables.to_string()])
            .args(flags)
            .env("LC_ALL", "C.UTF-8")
            .env("ANSIBLE_HOST_KEY_CHECKING", "false")
            .env("ANSIBLE_PIPELINING", "true")
            .env("ANSIBLE_TIMEOUT", "120");
        println!("playing with {variables} {}", flags.join(" "));
        Output::of(&mut ansible, &format!("the play with {variables}"), &[])
    }

    /// On how many hosts the play reports a change.
    #[track_caller]
    fn hosts_changed(cluster: &Cluster, state: &str, flags: &[&str]) -> usize {
        let said = play(cluster, json!({ "gpu_gate_state": state }), flags).text();
        let (_, recap) = said.split_once("PLAY RECAP").expect("Ansible sums up");
        assert_eq!(recap.matches("failed=0").count(), 2, "{said}");
        2 - recap.matches("changed=0").count()
    }

    /// The files, the package and the daemons' starts on each node.
    fn snapshot(cluster: &Cluster) -> [String; 2] {
        cluster.nodes.each_ref().map(|node| {
            node.run(&format!(
                "{SNAPSHOT}; cat {CONFIG} || true; ls /usr/bin/gpu-gate /var/cache/gpu-gate.deb || true
                 systemctl show -p InvocationID slurmd gpu-gate; scontrol show slurmd | grep Boot"
            ))
        })
    }

    #[track_caller]
    fn assert_check_mode_only_reports(cluster: &Cluster, state: &str) {
        let before = snapshot(cluster);
        assert_eq!(hosts_changed(cluster, state, &["--check"]), 2);
        assert_eq!(snapshot(cluster), before);
    }

    #[track_caller]
    fn assert_reached_in_one_run(cluster: &Cluster, state: &str) {
        assert_eq!(hosts_changed(cluster, state, &[]), 2);
        let before = snapshot(cluster);
        assert_eq!(hosts_changed(cluster, state, &[]), 0);
        assert_eq!(snapshot(cluster), before);
    }

    #[test]
    fn the_role_gates_a_busy_cluster_and_leaves_it_again_and_no_node_drains() {
        let cluster = Cluster::boot();
        let [first, second] = &cluster.nodes;
        let slurm_conf = first.get(SLURM_CONF);
        let mut lasting = first.user("bob").srun("-w gpu02 --gres=gpu:1").shell();
        // A drained node would leave the next of these waiting.
        let mut stream = first.user("bob").shell();
        stream.start(
            "n=0; until [[ -e /tmp/stop ]]; do
                 srun -Q -N 2 --gres=gpu:1 gpu-probe --summary >/dev/null || { echo a job failed; break; }
                 ((++n)); sleep 20
             done; echo $n jobs",
        );

        assert_check_mode_only_reports(&cluster, "enforce");
        let alone = json!({ "gpu_gate_state": "audit" });
        let stopped = play(&cluster, alone, &["--limit", "gpu01"]);
        assert!(!stopped.success(), "{stopped}");
        assert_has(&stopped.stdout, &["would harm the jobs on gpu02"]);
        assert_eq!(first.get(SLURM_CONF), slurm_conf);

        assert_eq!(hosts_changed(&cluster, "audit", &[]), 2);
        assert_eq!(second.json("gpu-gate status --json")["state"], "audit");
        assert_eq!(second.user("alice").opens(), ALL);
        assert_eq!(first.get(SLURM_CONF), second.get(SLURM_CONF));

        let config = second.get(CONFIG);
        let wrong = json!({
            "gpu_gate_state": "enforce",
            "gpu_gate_config": RULE.replace("carol", "carl"),
        });
        assert_has(
            &play(&cluster, wrong, &[]).stdout,
            &["no user", "carl", "failed=1"],
        );
        assert_eq!(second.get(CONFIG), config);

        assert_check_mode_only_reports(&cluster, "enforce");
        assert_reached_in_one_run(&cluster, "enforce");
        for node in &cluster.nodes {
            assert_eq!(node.user("alice").opens(), NONE);
            assert_eq!(node.user("carol").opens(), [2]);
        }
        let job = first.user("alice").srun("-w gpu02 --gres=gpu:2");
        assert_eq!(opened_and_numbered(&job.run(REPORT)).len(), 2);
        assert!(lasting.opens().contains(&4));

        let before = snapshot(&cluster);
        let one_leaves = "{{ 'absent' if inventory_hostname == 'gpu02' else 'installed' }}";
        let stopped = play(&cluster, json!({ "gpu_gate_state": one_leaves }), &[]);
        assert_has(&stopped.stdout, &["would harm the jobs on gpu01"]);
        assert_eq!(snapshot(&cluster), before);

        assert_check_mode_only_reports(&cluster, "absent");
        assert_reached_in_one_run(&cluster, "absent");
        for node in &cluster.nodes {
            node.run("test ! -e /usr/bin/gpu-gate");
            assert_eq!(node.get(SLURM_CONF), slurm_conf);
        }
        assert_eq!(job.opens(), ALL);
        assert_eq!(lasting.opens(), ALL);

        first.run("touch /tmp/stop");
        let jobs = stream.finish().text();
        println!("{jobs} ran meanwhile");
        let count = jobs.strip_suffix(" jobs").map(str::parse::<u32>);
        assert!(matches!(count, Some(Ok(10..))), "{jobs}");
        assert_eq!(
            first.run("sinfo -h -R; grep -i drain /var/log/slurm/slurmctld.log || true"),
            ""
        );
    }
}
