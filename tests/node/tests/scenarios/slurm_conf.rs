//! Setup on a slurm.conf as sites really write it.

mod long {
    use gpu_gate_node::{Guard, Node};

    use crate::support::{DEB, SLURM_CONF, assert_has};

    const RAN: &str = "/tmp/site-hook-ran";

    /// Edits slurm.conf on a node that is not set up. The guards undo any setup, then the edit.
    fn before_setup<'a>(node: &'a Node, sed: &str) -> [Guard<'a>; 3] {
        node.install();
        let restart = node.restart_slurm_later();
        let edit = node.edit(SLURM_CONF, sed);
        node.restart_slurm();
        [node.defer("gpu-gate setup --undo --yes"), edit, restart]
    }

    fn site_hook<'a>(node: &'a Node, path: &str) -> Guard<'a> {
        node.change(
            &format!("printf '#!/bin/sh\\ntouch {RAN}\\n' | install -D /dev/stdin {path}"),
            &format!("rm -rf /opt/site {RAN}"),
        )
    }

    #[track_caller]
    fn assert_setup_gives_exact_jobs(node: &Node) {
        node.run("gpu-gate setup --yes");
        assert_eq!(node.user("alice").srun("--gres=gpu:2").opens(), [0, 1]);
    }

    #[track_caller]
    fn assert_both_hooks_run(path: &str, sed: &str) {
        let node = Node::ungated();
        let _hook = site_hook(&node, path);
        let _conf = before_setup(&node, sed);
        assert_setup_gives_exact_jobs(&node);
        node.run(&format!("test -e {RAN}"));
    }

    #[test]
    fn the_package_stays_while_a_job_would_still_run_its_epilog_from_inside() {
        let node = Node::ungated();
        let _conf = before_setup(&node, "$a PrologFlags=RunInJob");
        node.run("gpu-gate setup --yes");
        let job = node.user("alice").srun("--gres=gpu:1").shell();
        let refusal = node.try_run("dpkg -r gpu-gate").refusal();
        assert_has(
            &refusal,
            &["RunInJob", "once this node's running jobs have ended"],
        );
        drop(job);

        let later = node.user("alice").srun("--gres=gpu:1").shell();
        let _package = node.change("dpkg -r gpu-gate", &format!("dpkg -i {DEB}"));
        drop(later);
        node.wait_until("[[ $(sinfo -h -o %t) == idle ]]");
    }

    #[test]
    fn a_sites_prolog_runs_beside_ours() {
        assert_both_hooks_run("/opt/site/start", "$a Prolog=/opt/site/start");
    }

    #[test]
    fn a_sites_glob_of_prologs_runs_beside_ours() {
        assert_both_hooks_run("/opt/site/pre.d/a.sh", "$a Prolog=/opt/site/pre.d/*.sh");
    }

    #[test]
    fn a_comment_or_a_task_prolog_is_not_a_prolog() {
        assert_both_hooks_run(
            "/opt/site/t",
            "$a #Prolog=/opt/old\\nTaskProlog=/opt/site/t",
        );
    }

    #[test]
    fn an_included_file_may_hold_the_nodes_and_the_prolog() {
        let node = Node::ungated();
        let _hook = site_hook(&node, "/opt/site/start");
        let nodes = node.run(&format!("grep ^NodeName= {SLURM_CONF}"));
        let site = format!("Prolog=/opt/site/start\n{nodes}\n");
        let _site = node.write("/etc/slurm/site.conf", &site);
        let _conf = before_setup(&node, "s/^NodeName=.*/include site.conf/");
        assert_setup_gives_exact_jobs(&node);
        node.run(&format!("test -e {RAN}"));
    }

    #[test]
    fn plugins_may_be_named_without_their_prefix() {
        let node = Node::ungated();
        let sed = "s/^TaskPlugin=.*/TaskPlugin=cgroup,affinity/; s/CPUs=16/CPUs=1/";
        let _conf = before_setup(&node, sed);
        assert_setup_gives_exact_jobs(&node);
    }
}
