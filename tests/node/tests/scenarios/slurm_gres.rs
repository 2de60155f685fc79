//! Slurm names a job's GPUs by their position in a list, and its files can order that list in many
//! ways.

use gpu_gate_node::{Guard, Node};

use crate::support::{GRES_CONF, REPORT, SLURM_CONF, opened_and_numbered};

/// Runs Slurm with these lines as gres.conf and this as the node's `Gres=`, until the guards drop.
/// `…` stands for `Name=gpu File=/dev/nvidia`.
fn configure<'a>(node: &'a Node, gres_conf: &str, gres: &str) -> [Guard<'a>; 2] {
    let lines = gres_conf.replace('…', "Name=gpu File=/dev/nvidia") + "\n";
    let types: String = ["shard", "mps", "scratch"]
        .iter()
        .filter(|name| gres.contains(*name))
        .map(|name| format!(",{name}"))
        .collect();
    // The trailing space makes it an edit even where the value stays the same.
    let sed = format!("s/ Gres=gpu:8/ Gres={gres} /; s/^GresTypes=gpu$/&{types}/");
    let guards = [node.write(GRES_CONF, &lines), node.edit(SLURM_CONF, &sed)];
    node.restart_slurm();
    guards
}

/// Slurm hands out free GPUs from position 0 up, so jobs that overlap show each position's minor.
#[track_caller]
fn assert_positions(node: &Node, gres_conf: &str, gres: &str, minors: &[u32]) {
    println!("Gres={gres} with:\n{gres_conf}");
    let _files = configure(node, gres_conf, gres);
    let mut jobs = Vec::new();
    for (position, &minor) in minors.iter().enumerate() {
        let mut job = node.user("alice").srun("--gres=gpu:1").shell();
        let report = job.run(REPORT);
        assert_eq!(opened_and_numbered(&report), [minor], "at {position}");
        jobs.push(job);
    }
}

mod long {
    use super::*;

    fn check(cases: &[(&str, &str, &[u32])]) {
        let node = Node::shared();
        let _restart = node.restart_slurm_later();
        for (gres_conf, gres, minors) in cases {
            assert_positions(&node, gres_conf, gres, minors);
        }
    }

    #[test]
    fn ranges_and_lists_of_files_are_read_in_order() {
        let typed = "Name=gpu Type=l40 File=/dev/nvidia[1-3] Cores=0-15";
        check(&[
            (typed, "gpu:l40:3", &[1, 2, 3]),
            ("…[0-1,3]", "gpu:3", &[0, 1, 3]),
            ("…1,/dev/nvidia3 Count=2", "gpu:2", &[1, 3]),
            ("…3\n…1", "gpu:2", &[3, 1]),
        ]);
    }

    #[test]
    fn only_this_nodes_lines_count() {
        let others = "NodeName=gpu[02-03] …0\nNodeName=big,gpu[01,07-09] …[2-3]";
        let detection_off = "AutoDetect=nvml\nNodeName=gpu01 AutoDetect=off …[1-2]";
        check(&[
            (others, "gpu:2", &[2, 3]),
            (detection_off, "gpu:2", &[1, 2]),
        ]);
    }

    #[test]
    fn comments_case_and_continued_lines_are_read_as_slurm_reads_them() {
        check(&[
            ("#…0\nname=gpu\tfile=/dev/nvidia2 # spare", "gpu:1", &[2]),
            ("Name=gpu \\\nFile=/dev/nvidia3", "gpu:1", &[3]),
            ("Name=gpu File=/dev//nvidia2", "gpu:1", &[2]),
        ]);
    }

    #[test]
    fn slurm_conf_limits_and_orders_the_list() {
        let two_types = "…[0-1] Type=l40\n…3 Type=t4";
        check(&[
            ("…[1-3]", "gpu:2", &[1, 2]),
            (two_types, "gpu:t4:1,gpu:l40:2", &[3, 0, 1]),
        ]);
    }

    #[test]
    fn an_included_file_is_read_as_if_inline() {
        let node = Node::shared();
        let _restart = node.restart_slurm_later();
        let _cards = node.write("/etc/slurm/cards.conf", "Name=gpu File=/dev/nvidia[1-2]\n");
        assert_positions(&node, "include cards.conf", "gpu:2", &[1, 2]);
    }

    #[test]
    fn a_link_stands_for_its_target_whatever_digit_ends_its_name() {
        let node = Node::shared();
        let _restart = node.restart_slurm_later();
        let _links = node.change(
            "ln -s nvidia6 /dev/card0; ln -s nvidia1 /dev/card1",
            "rm /dev/card[01]",
        );
        assert_positions(&node, "Name=gpu File=/dev/card[0-1]", "gpu:2", &[6, 1]);
    }

    #[test]
    fn a_file_that_is_no_gpu_gives_none() {
        let node = Node::shared();
        let _restart = node.restart_slurm_later();
        let _device = node.change("mknod /dev/pretend0 c 1 3", "rm /dev/pretend0");
        let _files = configure(&node, "Name=gpu File=/dev/pretend0", "gpu:1");
        assert!(node.user("alice").srun("--gres=gpu:1").opens().is_empty());
    }

    #[test]
    fn multiple_files_are_one_position() {
        let node = Node::shared();
        let _restart = node.restart_slurm_later();
        let _mig = node.change("gpu-sim mig 1:1:0", "gpu-sim mig");
        let files = "/dev/nvidia1,/dev/nvidia-caps/nvidia-cap147,/dev/nvidia-caps/nvidia-cap148";
        let _files = configure(&node, &format!("Name=gpu MultipleFiles={files}"), "gpu:1");
        let mut job = node.user("alice").srun("--gres=gpu:1").shell();
        assert_eq!(job.opens(), [1]);
        let all = job.run(&format!("gpu-probe {}", files.replace(',', " ")));
        assert!(all.contains("opened 3 of 3"), "{all}");
    }

    #[test]
    fn a_shard_job_gets_the_whole_gpu_behind_it() {
        let node = Node::shared();
        let _restart = node.restart_slurm_later();
        let gres_conf = "…[2-3]\nName=shard Count=6 File=/dev/nvidia3";
        let _files = configure(&node, gres_conf, "gpu:2,shard:6");
        let alice = node.user("alice");
        // The controller may spread the shards evenly, whatever gres.conf says, so it is asked.
        let mut jobs = Vec::new();
        for shards in [3, 1] {
            let mut job = alice.srun(&format!("--gres=shard:{shards}")).shell();
            let shares = job
                .run("scontrol -d show job $SLURM_JOB_ID | grep -oP ' GRES=shard:\\d+\\(\\K[^)]*'");
            let position = shares
                .split(',')
                .position(|share| !share.starts_with("0/"))
                .expect("a share in use");
            assert_eq!(job.opens(), [[2, 3][position]], "{shares}");
            jobs.push((job.opens(), job));
        }
        assert_eq!(jobs[1].0, [3]);
        drop(jobs);
        assert_eq!(alice.srun("--gres=gpu:2").opens(), [2, 3]);
    }

    #[test]
    fn resources_with_no_file_take_no_position() {
        let node = Node::shared();
        let _restart = node.restart_slurm_later();
        let gres_conf = "…[2-3]\nName=mps Count=300\nName=scratch Count=9";
        let _files = configure(&node, gres_conf, "gpu:2,mps:300,scratch:9");
        let alice = node.user("alice");
        assert_eq!(alice.srun("--gres=gpu:2,scratch:1").opens(), [2, 3]);
        assert_eq!(alice.srun("--gres=mps:50").opens(), [2]);
    }

    #[test]
    fn detection_from_procfs_orders_gpus_by_minor() {
        let node = Node::shared();
        // The plugin came with Slurm 24.11.
        if !node.try_run("ls /usr/lib/*/slurm*/gpu_nvidia.so").success() {
            return;
        }
        let _restart = node.restart_slurm_later();
        assert_positions(&node, "AutoDetect=nvidia", "gpu:8", &[0, 1, 2]);
    }

    #[test]
    fn a_job_gets_minors_from_the_files_that_gres_conf_names() {
        let node = Node::shared();
        let _restart = node.restart_slurm_later();
        let _files = configure(&node, "…[4-7]", "gpu:4");
        let report = node.user("alice").srun("--gres=gpu:2").run(REPORT);
        assert_eq!(opened_and_numbered(&report), [4, 5]);
    }
}
