//! Jobs under HTCondor. Starting it is slow, so each test checks several rules.

use gpu_gate_node::{NONE, Node, opened};

use crate::htcondor_pool::{FLAT, JOBS, Job, NESTED, Pool};
use crate::support::{REPORT, opened_and_visible, uuids};

/// With HTCondor's own filter off, every refusal is the gate's.
const NO_HIDING: &str = "STARTER_HIDE_GPU_DEVICES = false";
const TWO: &str = "request_gpus = 2";

#[track_caller]
fn assert_exact(job: &Job, count: usize, uuids: &[String]) -> Vec<u32> {
    let minors = opened_and_visible(&job.output(), uuids);
    assert_eq!((minors.len(), &minors), (count, &job.assigned(uuids)));
    minors
}

mod long {
    use crate::support::assert_has;
    use gpu_gate_node::ALL;

    use super::*;

    const STARTER_LOGS: &str = "cat /var/log/condor/StarterLog*";
    const ATTACH_ERROR: &str = "could not attach gpu device limiter";

    #[test]
    fn htcondor_jobs_are_exact_with_every_inventory_and_with_hiding_on() {
        let node = Node::shared();
        let Some(pool) = Pool::start(&node, NESTED, "short", "") else { return };
        let uuids = uuids(&node);
        let cases = [(NESTED, "short"), (NESTED, "index"), (FLAT, "index"), (FLAT, "full")];
        for (number, (layout, ids)) in cases.into_iter().enumerate() {
            if number > 0 {
                pool.rediscover(layout, ids, "");
            }
            let plan = node.run("gpu-gate setup --yes");
            assert_eq!(plan.contains("+STARTER.STARTER_HIDE_GPU_DEVICES = false"), number == 2, "{plan}");
            let hides = node.run("condor_config_val -subsystem STARTER STARTER_HIDE_GPU_DEVICES");
            assert_eq!(hides.eq_ignore_ascii_case("true"), layout == NESTED);
            let job = pool.submit("alice", &format!("{layout}-{ids}"), TWO, REPORT);
            assert_exact(&job, 2, &uuids);
            job.finish();
        }
        assert!(!node.run(STARTER_LOGS).contains(ATTACH_ERROR));
    }

    #[test]
    fn check_fails_once_the_site_drops_its_wrapper_or_htcondor_skips_our_file() {
        let node = Node::shared();
        let settings = "USER_JOB_WRAPPER = /usr/bin/env";
        let Some(_pool) = Pool::start(&node, NESTED, "full", settings) else { return };
        node.run("gpu-gate setup --yes; gpu-gate check");
        node.run("sed -i /USER_JOB_WRAPPER/d /etc/condor/config.d/50-node.conf");
        assert_has(&node.try_run("gpu-gate check").stdout, &["FAIL  htcondor", "site-wrapper is left"]);
        node.run("gpu-gate setup --yes; gpu-gate check");
        let _skipped = node.preserve("/etc/condor/condor_config");
        node.run("echo 'LOCAL_CONFIG_DIR_EXCLUDE_REGEXP = ^99' >>/etc/condor/condor_config");
        assert_has(&node.try_run("gpu-gate check").stdout, &["FAIL  htcondor", "does not read"]);
        node.run("gpu-gate setup --undo --yes");
        assert_has(&node.try_run("gpu-gate setup --yes").refusal(), &["does not read", "is as it was"]);
        assert_eq!(node.user("alice").opens(), ALL);
    }

    #[test]
    fn an_htcondor_job_gains_nothing_from_its_slots_last_job_or_from_what_it_can_write() {
        let node = Node::shared();
        // A bash script, so that BASH_ENV runs, and so that a site's wrapper is seen to run too.
        let wrapper = "/usr/local/bin/site-wrapper";
        let _wrapper = node.write(wrapper, "#!/bin/bash\nexport SITE=wrapped\nexec \"$@\"\n");
        node.run(&format!("chmod 755 {wrapper}"));
        let settings = format!("{NO_HIDING}\nUSER_JOB_WRAPPER = {wrapper}\nCLAIM_WORKLIFE = 0");
        let Some(pool) = Pool::start(&node, NESTED, "full", &settings) else { return };
        node.run("gpu-gate setup --yes");
        let uuids = uuids(&node);
        let _grant = node.grant("alice", "/dev/nvidia7", "1h");

        let cgroup = "sed -n s/^0:://p /proc/self/cgroup";
        let first = pool.submit("alice", "first", TWO, &format!("echo $SITE; {cgroup} >{JOBS}/slot; {REPORT}"));
        assert_exact(&first, 2, &uuids);
        assert!(first.output().starts_with("wrapped"));
        let other = pool.submit("bob", "other", TWO, &format!("{cgroup} >{JOBS}/other-slot; {REPORT}"));
        assert_exact(&other, 2, &uuids);
        first.finish();
        node.wait_until("! condor_status -af Name | grep -q slot1_1@");

        node.put(&format!("{JOBS}/early"), format!("/usr/local/bin/gpu-probe >{JOBS}/early.out; unset BASH_ENV"));
        let script = format!(
            "set -e; [[ $({cgroup}) == $(<{JOBS}/slot) ]]
             all={}; export _CONDOR_AssignedGPUs=$all CUDA_VISIBLE_DEVICES=$all
             sed -i \"\\$a AssignedGPUs = \\\"$all\\\"\" $_CONDOR_MACHINE_AD $_CONDOR_JOB_AD
             own=/sys/fs/cgroup$({cgroup}); [[ -w $own ]] || own=${{own%/*}}
             own+=/$(basename $(<{JOBS}/other-slot) .scope)
             mkdir $own; echo $BASHPID >$own/cgroup.procs
             /usr/libexec/gpu-gate/condor-wrapper /bin/sh -c '{REPORT}'",
            uuids.join(",")
        );
        let second = pool.submit("alice", "second", &format!("environment = BASH_ENV={JOBS}/early"), &script);
        assert_eq!(opened(&second.output()), NONE);
        assert!(second.output().ends_with("visible="));
        assert_eq!(opened(&node.run(&format!("cat {JOBS}/early.out"))), NONE);

        let _paused = node.pause();
        assert_eq!(opened(&pool.submit("alice", "ungated", "", "gpu-probe").output()), ALL);
    }

    #[test]
    fn htcondor_jobs_outlast_setup_and_the_daemon_and_share_their_gpus_with_ssh() {
        let node = Node::ungated();
        node.install();
        let Some(pool) = Pool::start(&node, NESTED, "short", NO_HIDING) else { return };
        let uuids = uuids(&node);
        let again = format!("gpu-probe >{JOBS}/before; until [ -e {JOBS}/go ]; do sleep 1; done; gpu-probe");
        let early = pool.submit("alice", "early", TWO, &again);
        node.wait_until(&format!("grep -q opened {JOBS}/before"));
        assert_eq!(opened(&node.run(&format!("cat {JOBS}/before"))), ALL);
        node.gate();
        node.run(&format!("touch {JOBS}/go"));
        let gpus = early.assigned(&uuids);
        assert_eq!((gpus.len(), opened(&early.output())), (2, gpus.clone()));

        let alice = node.user("alice");
        assert_eq!(opened(&alice.run(&format!("condor_ssh_to_job {} /usr/local/bin/gpu-probe", early.id))), gpus);
        let interactive = alice.run("echo /usr/local/bin/gpu-probe | condor_submit -interactive request_gpus=1");
        assert!(matches!(opened(&interactive)[..], [minor] if !gpus.contains(&minor)), "{interactive}");
        assert_eq!(opened(&pool.submit("bob", "local", "universe = local", "gpu-probe").output()), NONE);

        let down = node.change("systemctl stop gpu-gate", "systemctl start gpu-gate");
        let waiting = pool.submit("bob", "waiting", TWO, REPORT);
        node.wait_until(&format!("grep -q 'waiting for its GPUs: the daemon is not running' {}.err", waiting.base));
        node.run(&format!("test ! -e {}.part", waiting.base));
        drop(down);
        assert_exact(&waiting, 2, &uuids);
        node.run("gpu-gate check --job");
    }

    #[test]
    fn an_htcondor_job_is_exact_when_htcondor_cannot_attach_its_own_filter() {
        let node = Node::shared();
        let Some(pool) = Pool::start(&node, NESTED, "short", "") else { return };
        // The filter goes with the cgroup, when HTCondor stops.
        node.put(&format!("{JOBS}/exclusive.py"), include_str!("../guest/htcondor_exclusive.py"));
        node.run(&format!("python3 {JOBS}/exclusive.py /sys/fs/cgroup/system.slice/condor.service"));
        node.run("gpu-gate setup --yes");
        assert_exact(&pool.submit("alice", "job", TWO, REPORT), 2, &uuids(&node));
        assert!(node.run(STARTER_LOGS).contains(ATTACH_ERROR));
    }

    #[test]
    fn htcondor_jobs_at_once_open_exactly_their_own_gpus() {
        let node = Node::shared();
        let Some(pool) = Pool::start(&node, NESTED, "short", NO_HIDING) else { return };
        node.run("gpu-gate setup --yes");
        let uuids = uuids(&node);
        let jobs = ["alice", "bob"].map(|user| pool.submit(user, user, TWO, REPORT));
        let [first, second] = jobs.each_ref().map(|job| assert_exact(job, 2, &uuids));
        assert!(first.iter().all(|minor| !second.contains(minor)), "{first:?} and {second:?}");
    }
}
