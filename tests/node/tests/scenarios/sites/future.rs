//! A node that `slurmd -F` claims, which Slurm rejects if that slurmd rereads its files.

use super::{LAB, Site};

pub const FUTURE_NODE: Site = Site {
    slurm_conf: "NodeName=spare1 CPUs=2 CoresPerSocket=2 RealMemory=2000 Gres=gpu:8 State=FUTURE",
    slurmd_unit: "ExecStart=\nExecStart=/usr/sbin/slurmd --systemd -F",
    prepare: "sed -i \"s/CPUs=2 CoresPerSocket=2/CPUs=$(nproc) CoresPerSocket=$(nproc)/\" /etc/slurm/slurm.conf",
    needs: "(($(nproc) > 1)) && ls /usr/lib/*/slurm*/gpu_nvidia.so",
    ..LAB
};

mod long {
    use gpu_gate_node::{NONE, opened};

    use super::*;
    use crate::support::{SLURM_CONF, assert_setup_stops, installed_only, lines_to_add};

    #[test]
    fn setup_leaves_the_rereading_to_the_admin_with_steps_that_work() {
        let node = installed_only();
        let Some(_hosted) = FUTURE_NODE.host_on(&node) else {
            return;
        };
        let hand_back = "scontrol update NodeName=NAME State=FUTURE";
        assert_setup_stops(&node, &["does not run our hooks yet", hand_back]);

        // slurmd gives its boot time in whole seconds.
        node.wait_until(
            "(($(date +%s) > $(SLURM_TIME_FORMAT=%s scontrol show slurmd | sed -n 's/^Boot time *= //p')))",
        );
        let lines = lines_to_add(&node.try_run("gpu-gate setup --dry-run").refusal());
        node.run(&format!(
            "echo '{lines}' >>{SLURM_CONF}; touch -d yesterday {SLURM_CONF}"
        ));
        assert_setup_stops(
            &node,
            &["slurm.conf has changed since slurmd read it", hand_back],
        );

        node.run(
            "scontrol update NodeName=spare1 State=DRAIN Reason=gate; systemctl stop slurmd
             scontrol update NodeName=spare1 State=FUTURE; scontrol reconfigure; systemctl start slurmd",
        );
        node.wait_until("sinfo -h -o %t | grep -qx idle");
        let plan = node.run("gpu-gate setup --yes");
        assert!(!plan.contains("reread"), "{plan}");
        assert_eq!(opened(&node.user("alice").run("gpu-probe")), NONE);
        assert_eq!(
            opened(&node.user("alice").run("srun --gres=gpu:2 gpu-probe")).len(),
            2
        );
    }

    /// The reason for the test above. It fails on a Slurm that has mended this.
    #[test]
    fn slurm_alone_rejects_the_node_when_it_is_reconfigured_or_restarted() {
        let node = installed_only();
        for rereading in [
            "scontrol reconfigure",
            "systemctl restart --no-block slurmd",
        ] {
            let Some(_hosted) = FUTURE_NODE.host_on(&node) else {
                return;
            };
            node.run(rereading);
            node.wait_until("sinfo -h -o %t | grep -qx inval");
        }
    }
}
