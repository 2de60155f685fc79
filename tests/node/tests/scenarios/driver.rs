//! Drivers load late, reload, renumber and fail. A grant is for a UUID through all of it.

use gpu_gate_node::{ALL, Counts, NONE, Node};

use crate::hardware::{
    break_nvml, gpus_in, notes, reachable, restore_driver_later, simulate, status,
};
use crate::support::{assert_has, configure, stop_daemon};

/// GPU 0 moves from minor 2 to minor 7, and GPU 1 from 3 to 6.
const RENUMBERED: &str = "minors=7,6,5,4,3,2,1,0";
const CAPS_MAJOR: &str = "awk '$2 == \"nvidia-caps\" { print $1 }' /proc/devices";

#[test]
fn a_grant_follows_its_uuid_through_a_reload_even_with_the_daemon_down() {
    let node = Node::shared();
    let _driver = restore_driver_later(&node);
    let _grant = node.grant("alice", "0", "1h");
    let _daemon = stop_daemon(&node);
    let mut alice = node.user("alice").shell();
    assert_eq!(alice.opens(), [2]);
    let old_major = node.run(CAPS_MAJOR);

    simulate(&node, &format!("reload {RENUMBERED} spare_majors=2"));
    assert_eq!(alice.opens(), [7]);

    assert_ne!(node.run(CAPS_MAJOR), old_major);
    let _other = node.change(
        &format!("mknod -m 666 /dev/other c {old_major} 147; gpu-sim mig 1:1:0"),
        "rm /dev/other",
    );
    assert_eq!(
        reachable(&mut alice, "/dev/other /dev/nvidia-caps/nvidia-cap147"),
        ["other"]
    );
}

mod long {
    use super::*;

    /// The daemon is stopped meanwhile, or its NVML could bring out the UUIDs.
    fn reload_with_nvml_broken<'a>(node: &'a Node, parameters: &str) -> gpu_gate_node::Guard<'a> {
        let _daemon = stop_daemon(node);
        simulate(node, &format!("reload {parameters}"));
        break_nvml(node, "mismatch")
    }

    #[test]
    fn a_driver_that_loads_after_the_daemon_is_gated_from_the_first_open() {
        let node = Node::shared();
        let _driver = restore_driver_later(&node);
        let _grant = node.grant("alice", "0", "1h");
        simulate(&node, "unload");
        node.run("systemctl restart gpu-gate");
        assert_has(
            &notes(&node),
            &["is the driver loaded?", "GPU-7c1e52a4", "(missing)"],
        );

        // Minor 2 was hers before, and will be another GPU.
        let _stop = node.defer("rm -f /run/stop");
        let mut alice = node.user("alice").shell();
        alice.start("gpu-probe --loop /dev/nvidia2 /run/stop");
        assert_eq!(alice.read_line(), "looping");
        simulate(&node, &format!("load {RENUMBERED}"));
        node.run("touch /run/stop");
        let counts = Counts::parse(&alice.finish().text());
        assert!(counts.allowed == 0 && counts.eperm > 0, "{counts:?}");
        assert_eq!(alice.opens(), [7]);
        assert_eq!(node.user("bob").opens(), NONE);
    }

    #[test]
    fn a_grant_waits_for_its_uuid_and_the_gate_has_nvml_bring_it_out() {
        let node = Node::shared();
        let _driver = restore_driver_later(&node);
        let _grant = node.grant("alice", "0", "1h");
        let mut alice = node.user("alice").shell();
        for form in ["masked", "omitted"] {
            let broken = reload_with_nvml_broken(&node, &format!("uuids={form} {RENUMBERED}"));
            assert_has(&notes(&node), &["no UUID yet", "(missing)"]);
            assert_eq!(alice.opens(), NONE);
            drop(broken);
            // As at boot: nobody asks for anything.
            node.run("systemctl restart gpu-gate");
            gpu_gate_node::wait_for("the grant to apply", || alice.opens() == [7]);
        }
    }

    #[test]
    fn a_gpu_with_no_uuid_is_lent_by_its_pci_address() {
        let node = Node::shared();
        let _driver = restore_driver_later(&node);
        let _broken = reload_with_nvml_broken(&node, "uuids=omitted");
        let _grant = node.grant("alice", "0", "1h");
        assert_eq!(node.user("alice").opens(), [2]);
        simulate(&node, &format!("reload {RENUMBERED}"));
        assert_eq!(node.user("alice").opens(), [7]);
    }

    #[test]
    fn when_a_gpu_goes_nobody_gains_the_one_that_takes_its_index() {
        let node = Node::shared();
        let _driver = restore_driver_later(&node);
        let _config = configure(&node, "[[access]]\nusers = [\"bob\"]\ngpus = \"0-1\"\n");
        let _grant = node.grant("alice", "0", "1h");
        node.run("echo 0000:3b:00.0 >/sys/bus/pci/drivers/nvidia/unbind; udevadm settle");
        assert_eq!(node.user("alice").opens(), NONE);
        assert_eq!(node.user("bob").opens(), [3]);
        assert_has(
            &notes(&node),
            &[
                "grant",
                "[[access]] rule at line",
                "GPU-7c1e52a4",
                "(missing)",
            ],
        );

        node.run("echo 0000:3b:00.0 >/sys/bus/pci/drivers/nvidia/bind; udevadm settle");
        assert_eq!(node.user("alice").opens(), [2]);
    }

    #[test]
    fn a_gpu_that_falls_off_the_bus_is_named_and_costs_the_others_nothing() {
        let node = Node::shared();
        let lost = "/sys/module/nvidia/parameters/lost";
        let _lost = node.change(&format!("echo 3 >{lost}"), &format!("echo -1 >{lost}"));
        let _grant = node.grant("alice", "0", "1h");
        assert_eq!(node.user("alice").opens(), [2]);
        gpu_gate_node::wait_for("status to name it", || {
            notes(&node).contains("NVML cannot reach GPU 1;")
        });
        let measured = gpus_in(&status(&node))
            .iter()
            .filter(|gpu| gpu["load_percent"].is_u64())
            .count();
        assert_eq!(measured, 7);
    }

    #[test]
    fn a_reboot_that_renumbers_the_gpus_hands_nobody_the_wrong_one() {
        let node = Node::shared();
        let _driver = restore_driver_later(&node);
        let _config = configure(
            &node,
            "[[access]]\nusers = [\"bob\"]\ngpus = \"/dev/nvidia3\"\n",
        );
        let _grant = node.grant("alice", "/dev/nvidia2", "1h");
        let _options = node.write(
            "/etc/modprobe.d/renumber.conf",
            &format!("options nvidia {RENUMBERED}\n"),
        );
        node.reboot();
        assert_eq!(node.user("alice").opens(), [7]);
        assert_eq!(node.user("bob").opens(), [6]);
    }

    #[test]
    fn nvml_that_is_absent_mismatched_or_hung_costs_only_load_and_memory() {
        let node = Node::shared();
        let _forget = crate::hardware::forget_nvml_later(&node);
        let library = "/usr/lib/x86_64-linux-gnu/libnvidia-ml.so.1";
        for (fault, cause) in [
            ("absent", "does not load"),
            ("mismatch", "mismatch"),
            ("hang", "no answer"),
        ] {
            // Or else the last figures would stand in.
            node.run("rm -f /run/gpu-gate/nvml.json");
            let _broken = match fault {
                "absent" => node.change(
                    &format!("mv {library} /root/nvml"),
                    &format!("mv /root/nvml {library}"),
                ),
                _ => break_nvml(&node, fault),
            };
            let _grant = node.grant("alice", "0", "1h");
            assert_eq!(node.user("alice").opens(), [2]);
            if node.has_slurm() {
                assert_eq!(node.user("bob").srun("--gres=gpu:1").opens(), [0]);
            }
            let now = status(&node);
            assert_has(&now["notes"].to_string(), &["no load or memory", cause]);
            assert_eq!(
                (&now["daemon_running"], gpus_in(&now).len()),
                (&true.into(), ALL.len())
            );
            let first = &gpus_in(&now)[0];
            assert_eq!(first["holders"][0]["user"], "alice");
            assert!(first["load_percent"].is_null() && first["memory_used_bytes"].is_null());
        }
        gpu_gate_node::wait_for_within(
            "the hung child to give up",
            std::time::Duration::from_secs(240),
            || node.run("cat /sys/module/nvidia/refcnt") == "0",
        );
        assert_has(&notes(&node), &["no answer in 120 s"]);
    }
}
