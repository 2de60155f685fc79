//! `setup --root`, and nodes that boot from what it has prepared.

mod long {
    use gpu_gate_node::{ALL, Guard, NONE, Node};

    use crate::reboot::reboot_and_probe_early;
    use crate::support::*;

    const SET_UP: &str = "gpu-gate setup --root /mnt/image";

    /// A copy of the node's files at /mnt/image, with no /proc, /sys or /run.
    fn copy_as_image(node: &Node) -> Guard<'_> {
        node.change(
            "mkdir /mnt/image /mnt/layer; mount -t tmpfs none /mnt/layer; mkdir /mnt/layer/{upper,work}
             mount -t overlay -o lowerdir=/,upperdir=/mnt/layer/upper,workdir=/mnt/layer/work none /mnt/image",
            "umount -Rl /mnt/image /mnt/layer; rmdir /mnt/image /mnt/layer",
        )
    }

    #[test]
    fn a_node_that_boots_from_an_image_with_nothing_stored_is_shut_before_cron_and_runs_jobs() {
        let node = installed_only();
        let before = node.run(SNAPSHOT);
        let undo = node.defer("gpu-gate setup --undo --yes");
        // The node's own disk is the image, seen without what is mounted on it.
        let image = node.change(
            "mkdir /mnt/image; mount --bind / /mnt/image",
            "umount /mnt/image; rmdir /mnt/image",
        );
        assert_has(
            &node.run(&format!("{SET_UP} --dry-run")),
            &["+Prolog=", "pam_gpu_gate.so", "/etc/gpu-gate/enabled"],
        );
        assert_eq!(node.run(SNAPSHOT), before);
        assert_eq!(
            node.json(&format!("{SET_UP} --yes --json"))["changed"],
            true
        );
        let again = node.json("chroot /mnt/image gpu-gate setup --root / --yes --json");
        assert_eq!(again["changed"], false);
        drop(image);
        assert_eq!(node.user("alice").opens(), ALL);

        node.run("rm -rf /var/lib/gpu-gate");
        assert_eq!(reboot_and_probe_early(&node), NONE);
        let job = node.user("alice").srun("--gres=gpu:2").run(REPORT);
        assert_eq!(opened_and_numbered(&job), [0, 1]);
        node.run("gpu-gate check --job");
        assert_eq!(node.json("gpu-gate setup --yes --json")["changed"], false);
        let grant = node.grant("alice", "0", "1h");
        assert_eq!(node.user("alice").opens(), [2]);
        drop(grant);

        assert_has(
            &node.run("udevadm test --action=bind /sys/bus/pci/devices/0000:3b:00.0 2>&1"),
            &["/usr/bin/gpu-gate sync"],
        );

        drop(undo);
        assert_eq!(node.user("alice").opens(), ALL);
        assert_eq!(node.run(SNAPSHOT), before);
    }

    #[test]
    fn an_image_whose_nodes_would_not_work_is_refused_with_the_fix() {
        let node = installed_only();
        let _image = copy_as_image(&node);
        let refusal = || node.try_run(&format!("{SET_UP} --yes")).refusal();
        let conf = format!("/mnt/image{SLURM_CONF}");
        node.run(&format!(
            "sed -i 's/^NodeName=gpu01/NodeName=gpu[01-99]/' {conf}"
        ));
        let lines = lines_to_add(&refusal());
        node.run(&format!(
            "test ! -e /mnt/image/etc/gpu-gate; mv {conf} {conf}.away"
        ));
        let unchecked = node.run(&format!("{SET_UP} --dry-run"));
        assert_eq!(lines_to_add(&unchecked), lines);

        node.run(&format!("mv {conf}.away {conf}"));
        let options = "/mnt/image/etc/default/slurmd";
        let configless = node.run(&format!(
            "echo 'SLURMD_OPTIONS=--conf-server=head' >{options}; {SET_UP} --dry-run; rm {options}"
        ));
        assert_has(&configless, &["a missing Prolog drains a node"]);

        // An image that comes from a container has nothing in /dev.
        node.run(&format!("rm -r /mnt/image/dev/*; echo '{lines}' >>{conf}"));
        node.run("systemctl --root=/mnt/image enable condor");
        assert_has(
            &node.run(&format!("{SET_UP} --audit --yes")),
            &["+STARTER.USER_JOB_WRAPPER", "+mode = \"audit\""],
        );
        assert_eq!(node.run("ls -A /mnt/image/dev"), "");
        node.run("sed -i /etc.gpu-gate/d /mnt/image/usr/lib/systemd/system/gpu-gate-early.service");
        assert_has(&refusal(), &["this version of gpu-gate is not installed"]);
    }

    #[test]
    fn work_in_an_images_chroot_leaves_the_host_that_builds_it_alone() {
        let node = Node::shared();
        let _image = copy_as_image(&node);
        node.run(
            "for d in proc sys run dev; do mount --rbind --make-rslave /$d /mnt/image/$d; done",
        );
        let host = format!(
            "{SNAPSHOT}; scontrol show slurmd | grep Boot; systemctl show -p InvocationID gpu-gate"
        );
        let before = node.run(&host);
        node.run(&format!(
            "chroot /mnt/image sh -ec 'dpkg -i {DEB}
                 gpu-gate setup --root / --yes; test -e /etc/gpu-gate/enabled; dpkg --purge gpu-gate'",
        ));
        let left =
            "cd /mnt/image; grep -rl gpu.gate etc/pam.d etc/slurm; find etc -name 'gpu-gate*'";
        assert_eq!(node.try_run(&format!("set +e; {left}")).stdout, "");
        assert_eq!(node.run(&host), before);
        assert_eq!(node.user("alice").srun("--gres=gpu:1").opens(), [0]);
        assert_has(
            &node
                .try_run("gpu-gate setup --root / --undo --yes")
                .refusal(),
            &["without --root"],
        );
    }
}
