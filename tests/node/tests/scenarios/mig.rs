//! MIG slices share their GPU's minor, and differ in their capability nodes.

use gpu_gate_node::{Guard, NONE, Node, Shell};

use crate::hardware::{give_slurm, gpus_in, reachable, restore_driver_later, simulate, status};
use crate::support::assert_has;

const FIRST: [&str; 2] = ["nvidia-cap147", "nvidia-cap148"];
const SECOND: [&str; 2] = ["nvidia-cap156", "nvidia-cap157"];

/// Two slices of /dev/nvidia1, which is GPU 3, and one of /dev/nvidia5.
fn partition(node: &Node) -> Guard<'_> {
    node.change("gpu-sim mig 1:1:0,1:2:0,5:1:0", "gpu-sim mig")
}

fn uuid(node: &Node, slice: &str) -> String {
    node.run(&format!("cat /run/gpu-sim/slices/{slice}"))
}

/// The slices' nodes that open. The driver's own have one digit.
#[track_caller]
fn capabilities(shell: &mut Shell) -> Vec<String> {
    reachable(shell, "/dev/nvidia-caps/nvidia-cap???")
}

#[test]
fn a_slice_is_listed_and_its_grant_opens_its_parent_and_its_own_two_nodes() {
    let node = Node::shared();
    let _slices = partition(&node);
    let mut alice = node.user("alice").shell();
    let second = uuid(&node, "1:2:0");
    assert_has(
        &alice.run("gpu-gate status"),
        &["3/1.0", "3/2.0", "7/1.0", &second],
    );
    assert!(capabilities(&mut alice).is_empty());

    let _grant = node.grant("alice", &second, "1h");
    assert_eq!(alice.opens(), [1]);
    assert_eq!(capabilities(&mut alice), SECOND);
    let _pause = node.pause();
    assert_eq!(capabilities(&mut alice).len(), 6);
}

#[test]
fn a_whole_gpu_covers_its_slices_and_no_others() {
    let node = Node::shared();
    let _slices = partition(&node);
    let _grant = node.grant("alice", "/dev/nvidia1", "1h");
    assert_eq!(
        capabilities(&mut node.user("alice").shell()),
        [FIRST, SECOND].concat()
    );
}

mod long {
    use super::*;

    #[test]
    fn two_jobs_on_one_gpu_each_open_only_their_own_slice() {
        let node = Node::shared();
        let _slices = partition(&node);
        let line = |caps: [&str; 2]| {
            format!(
                "Name=gpu MultipleFiles=/dev/nvidia1,/dev/nvidia-caps/{}",
                caps.join(",/dev/nvidia-caps/")
            )
        };
        // A report has the daemon notice the slices, and store their UUIDs.
        status(&node);
        node.wait_until(&format!(
            "grep -q {} /run/gpu-gate/slices.json",
            uuid(&node, "1:2:0")
        ));
        let _slurm = give_slurm(&node, &[FIRST, SECOND].map(line).join("\n"), 2);
        let mut jobs = ["alice", "bob"].map(|user| node.user(user).srun("--gres=gpu:1").shell());
        for (job, own) in jobs.iter_mut().zip([FIRST, SECOND]) {
            assert_eq!(job.opens(), [1]);
            assert_eq!(capabilities(job), own);
        }
        assert_eq!(
            jobs[1].run("echo $CUDA_VISIBLE_DEVICES"),
            uuid(&node, "1:2:0")
        );
    }

    #[test]
    fn a_job_gets_only_its_slice_after_the_driver_reloads_under_a_running_slurmd() {
        let node = Node::shared();
        let _driver = restore_driver_later(&node);
        let _slices = partition(&node);
        let [instance, compute] = FIRST.map(|name| format!("/dev/nvidia-caps/{name}"));
        let line = format!("Name=gpu MultipleFiles=/dev/nvidia1,{instance},{compute}");
        let _slurm = give_slurm(&node, &line, 1);
        let job = node.user("alice").srun("--gres=gpu:1");
        assert_eq!(capabilities(&mut job.shell()), FIRST);

        let major = format!("stat -c %t {instance}");
        let old_major = node.run(&major);
        simulate(&node, "reload spare_majors=2");
        node.run("gpu-sim mig 1:1:0,1:2:0");
        assert_ne!(node.run(&major), old_major);
        assert_eq!(capabilities(&mut job.shell()), FIRST);
    }

    #[test]
    fn neighbouring_slices_can_be_lent_to_two_users_but_not_their_gpu_to_a_third() {
        let node = Node::shared();
        let _slices = partition(&node);
        let _alice = node.grant("alice", &uuid(&node, "1:1:0"), "1h");
        let _bob = node.grant("bob", &uuid(&node, "1:2:0"), "1h");
        assert_eq!(capabilities(&mut node.user("alice").shell()), FIRST);
        assert_eq!(capabilities(&mut node.user("bob").shell()), SECOND);
        let _carol = node.revoke_later("carol");
        assert_has(
            &node
                .try_run("gpu-gate grant carol --gpus /dev/nvidia1 --for 1h")
                .refusal(),
            &["alice"],
        );
    }

    #[test]
    fn a_slices_grant_gives_nothing_while_it_is_gone_and_follows_its_uuid_when_it_is_made_again() {
        let node = Node::shared();
        let _slices = partition(&node);
        let mut alice = node.user("alice").shell();
        let old = uuid(&node, "1:1:0");
        let _grant = node.grant("alice", &old, "1h");
        assert_eq!(capabilities(&mut alice), FIRST);
        let mut repartition = |commands: &str, expected: &[&str]| {
            node.run(commands);
            let now = status(&node);
            gpu_gate_node::wait_for("the daemon to follow", || {
                capabilities(&mut alice) == expected
                    && (alice.opens() == NONE) == expected.is_empty()
            });
            now["notes"].to_string()
        };
        let missing = format!("{old} (missing)");
        assert_has(&repartition("gpu-sim mig 1:2:0", &[]), &[&missing]);
        assert!(!repartition("gpu-sim mig 1:1:0", &FIRST).contains(&missing));
        let renamed = repartition("echo MIG-0123 >/run/gpu-sim/slices/1:1:0", &[]);
        assert_has(&renamed, &[&missing]);
    }

    #[test]
    fn a_lent_slice_keeps_its_name_when_root_asks_nvml_from_where_its_gpu_is_hidden() {
        let node = Node::shared();
        let _slices = partition(&node);
        let _grant = node.grant("alice", &uuid(&node, "1:1:0"), "1h");
        let _daemon = crate::support::stop_daemon(&node);
        node.run("systemd-run -q --scope -p DevicePolicy=closed -p DeviceAllow=/dev/nvidiactl gpu-gate metrics; gpu-gate sync");
        assert_eq!(capabilities(&mut node.user("alice").shell()), FIRST);
    }

    #[test]
    fn a_jobs_hook_finds_new_slices_without_the_daemon() {
        let node = Node::shared();
        let _daemon = crate::support::stop_daemon(&node);
        let _slices = partition(&node);
        let mut job = node.user("alice").srun("--gres=gpu:2").shell();
        assert_eq!(capabilities(&mut job), [FIRST, SECOND].concat());
    }

    #[test]
    fn between_requests_the_daemon_holds_nothing_of_the_driver() {
        let node = Node::shared();
        let _slices = partition(&node);
        let _grant = node.grant("alice", &uuid(&node, "1:1:0"), "1h");
        assert!(
            gpus_in(&status(&node))[0]["memory_total_bytes"].is_u64(),
            "NVML was asked"
        );
        // The daemon's own timer may be asking just now.
        node.wait_until("[[ $(</sys/module/nvidia/refcnt) == 0 ]]");
        let maps = node.run("cat /proc/$(systemctl show --value -p MainPID gpu-gate)/maps");
        assert!(!maps.contains("libnvidia"), "{maps}");
    }
}
