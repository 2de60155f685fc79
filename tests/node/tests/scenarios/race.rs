//! The filter can be preempted, so one caller's working data must never reach another's verdict.

use gpu_gate_node::{Counts, Node};

/// A filter that kept the path in a per-CPU map erred about once in 10,000 opens.
const OPENS: u64 = 150_000;

mod long {
    use super::*;

    #[test]
    fn a_job_and_a_login_opening_one_gpu_never_get_each_others_verdict() {
        let node = Node::shared();
        node.run("grep -qw preempt=full /proc/cmdline");
        let mut job = node.user("bob").srun("--gres=gpu:1").shell();
        let mut login = node.user("alice").shell();
        let _stop = node.defer("rm -f /tmp/stop");

        // On one CPU, each loop runs only by preempting the other.
        job.start("taskset -c 0 gpu-probe --loop /dev/nvidia0 /tmp/stop");
        assert_eq!(job.read_line(), "looping");
        let refused = login.run(&format!(
            "taskset -c 0 gpu-probe --loop /dev/nvidia0 {OPENS}"
        ));
        node.run("touch /tmp/stop");

        let (login, job) = (Counts::parse(&refused), Counts::parse(&job.finish().text()));
        assert_eq!((login.allowed, login.eperm), (0, OPENS), "{login:?}");
        assert_eq!((job.eperm, job.other), (0, 0), "{job:?}");
        assert!(job.allowed > OPENS / 10, "the loops hardly met: {job:?}");
    }
}
