//! A rootless container has its caller's GPUs. A rootful one has root's, unless a rule says
//! otherwise.

use gpu_gate_node::{ALL, NONE, Node, Shell, opened};

use crate::apptainer;
use crate::support::{assert_has, configure, example};

/// What follows `podman run` and its flags.
const PROBE: &str = "--rm --network=none -v /dev:/dev --rootfs ~/rootfs /gpu-probe";
/// The flags that `why` and the docs give.
const STAY_IN_JOB: &str = "--cgroups=disabled";

#[track_caller]
fn podman(shell: &mut Shell, flags: &str) -> Vec<u32> {
    opened(&shell.run(&format!("podman run {flags} {PROBE}")))
}

mod long {
    use super::*;
    use crate::docker::docker;

    #[test]
    fn podman_has_nothing_of_another_users_grant() {
        let node = Node::shared();
        let _grant = node.grant("alice", "0", "1h");
        assert_eq!(podman(&mut node.user("alice").shell(), ""), [2]);
        let mut bob = node.user("bob").shell();
        assert_eq!(podman(&mut bob, ""), NONE);
        assert_eq!(podman(&mut bob, "--user 1000"), NONE);
        let _pause = node.pause();
        assert_eq!(podman(&mut bob, "--user 1000"), ALL);
    }

    #[test]
    fn podman_that_leaves_its_job_has_a_logins_rights_and_why_gives_the_flag() {
        let node = Node::shared();
        let mut job = node.user("alice").srun("--gres=gpu:1").shell();
        assert_eq!(podman(&mut job, ""), NONE);

        let _container = node.defer(
            "cd /; runuser -u alice -- env XDG_RUNTIME_DIR=/run/user/1001 podman rm -f -t 0 left",
        );
        job.run(&format!(
            "podman run -d --name left {PROBE} --hold /dev/null"
        ));
        assert_has(
            &job.run("gpu-gate why $(podman inspect -f '{{.State.Pid}}' left)"),
            &[STAY_IN_JOB],
        );
    }

    #[test]
    fn podman_with_the_documented_flag_has_its_jobs_gpus() {
        let node = Node::shared();
        assert_has(
            &example("containers.md", "podman-in-a-job"),
            &[&format!("podman run {STAY_IN_JOB}")],
        );
        let mut job = node.user("alice").srun("--gres=gpu:2").shell();
        assert_eq!(podman(&mut job, STAY_IN_JOB), [0, 1]);
        assert_eq!(
            podman(&mut job, &format!("{STAY_IN_JOB} --user 1000")),
            [0, 1]
        );
    }

    #[test]
    fn apptainer_has_its_callers_gpus() {
        let node = Node::shared();
        let _installed = apptainer::install(&node);
        let probe = |shell: &mut Shell, flags: &str| {
            opened(&shell.run(&format!(
                "{} exec {flags} ~/rootfs /gpu-probe",
                apptainer::PROGRAM
            )))
        };
        let mut alice = node.user("alice").shell();
        assert_eq!(probe(&mut alice, ""), NONE);
        let _grant = node.grant("alice", "/dev/nvidia5", "1h");
        assert_eq!(probe(&mut alice, ""), [5]);
        assert_eq!(probe(&mut alice, "--fakeroot"), [5]);
        assert_eq!(
            probe(&mut node.user("alice").srun("--gres=gpu:2").shell(), ""),
            [0, 1]
        );
    }

    fn docker_run(flags: &str) -> String {
        format!(
            "docker run --network=none $(printf -- '--device=%s ' /dev/nvidia[0-7]) {flags} probe /gpu-probe"
        )
    }

    #[test]
    fn docker_is_unchanged_until_a_rule_confines_it_and_a_systemd_reload_changes_nothing() {
        let node = Node::shared();
        let Some(_docker) = docker(&node) else { return };
        node.run(&format!(
            "{} --hold /dev/null",
            docker_run("-d --name held")
        ));
        let opens = || opened(&node.run("docker exec held /gpu-probe"));
        assert_eq!(opens(), ALL);
        node.run("systemctl daemon-reload");
        assert_eq!(opens(), ALL);
        assert_eq!(
            opened(&node.run("docker exec --user 1000 held /gpu-probe")),
            NONE,
            "uid 1000 is a regular user"
        );

        let some = configure(&node, &example("docker.md", "docker"));
        assert_eq!(opens(), [4, 5]);
        node.run("systemctl daemon-reload");
        assert_eq!(opens(), [4, 5]);
        assert_eq!(
            opened(&node.run(&docker_run("--rm --privileged --user 1000"))),
            [4, 5]
        );
        drop(some);
    }

    #[test]
    fn nvidias_hook_finds_the_gpus_for_docker_and_its_uid_gains_nothing_elsewhere() {
        let node = Node::shared();
        let Some(_docker) = docker(&node) else { return };
        let run = |flags: &str| {
            node.try_run(&format!(
                "docker run --rm --network=none --gpus all --device-cgroup-rule 'c 195:* rw' {flags} probe /gpu-probe"
            ))
        };
        assert_eq!(opened(&run("").text()), ALL);
        assert_eq!(opened(&run("--user 65534").text()), NONE);
        for launcher in ["setpriv --reuid=65534", "systemd-run -qP -p User=nobody"] {
            assert_eq!(opened(&node.run(&format!("{launcher} gpu-probe"))), NONE);
        }
        {
            let _some = configure(&node, &example("docker.md", "docker"));
            assert_eq!(opened(&run("").text()), [4, 5]);
        }
        let _refused = configure(
            &node,
            "[[access]]\ncgroups = 'system.slice/containerd.service'\ngpus = 'none'",
        );
        assert_has(&run("").refusal(), &["hook"]);
    }

    #[test]
    fn the_docker_group_gets_past_a_job_unless_a_rule_denies_docker_and_check_warns_of_it() {
        let node = Node::shared();
        let Some(_docker) = docker(&node) else { return };
        assert!(
            !node
                .try_run("gpu-gate check")
                .stdout
                .contains("docker group")
        );
        let _member = node.change("gpasswd -a bob docker", "gpasswd -d bob docker");
        assert_has(
            &node.try_run("gpu-gate check").stdout,
            &["docker group can get round the gate: bob"],
        );

        // Slurm remembers each user's groups.
        node.restart_slurm();
        let mut job = node.user("bob").srun("--gres=gpu:1").shell();
        assert_eq!(opened(&job.run(&docker_run("--rm"))), ALL);
        let _none = configure(
            &node,
            &example("docker.md", "docker").replace("6-7", "none"),
        );
        assert_eq!(opened(&job.run(&docker_run("--rm"))), NONE);
    }

    #[test]
    fn podman_has_a_grants_gpus_also_for_a_user_inside_it() {
        let node = Node::shared();
        let mut alice = node.user("alice").shell();
        let grant = node.grant("alice", "0", "1h");
        assert_eq!(podman(&mut alice, "--user 1000"), [2]);
        drop(grant);
        assert_eq!(podman(&mut alice, "--user 1000"), NONE);
    }
}
