//! Jobs under HTCondor. Starting it is slow, so each test checks several rules.

use gpu_gate_node::{NONE, Node, opened};

use crate::htcondor_pool::{FLAT, JOBS, Job, NESTED, Pool};
use crate::support::{REPORT, opened_and_named, opened_and_numbered, uuids, visible};

/// With HTCondor's own filter off, every refusal is the gate's.
const NO_HIDING: &str = "STARTER_HIDE_GPU_DEVICES = false";
const TWO: &str = "request_gpus = 2";

#[track_caller]
fn assert_exact(job: &Job, count: usize, uuids: &[String]) -> Vec<u32> {
    let (report, ids) = (job.output(), job.assigned_ids());
    let minors = if job.is_given_full_uuids() {
        opened_and_named(&report, uuids)
    } else if ids[0].starts_with("CUDA") {
        opened_and_numbered(&report)
    } else {
        // Where HTCondor's ids are UUIDs, they stay as it gave them.
        let names: Vec<&str> = visible(&report).split(',').map(str::trim).collect();
        assert_eq!(names, ids);
        opened(&report)
    };
    assert_eq!((minors.len(), &minors), (count, &job.assigned(uuids)));
    minors
}

mod long {
    use crate::support::{assert_has, assert_setup_stops, configure, installed_only, stop_daemon};
    use gpu_gate_node::ALL;

    use super::*;

    const STARTER_LOGS: &str = "cat /var/log/condor/StarterLog*";
    const ATTACH_ERROR: &str = "could not attach gpu device limiter";
    /// With no pattern, HTCondor keeps only the digits of each id, even of a UUID.
    const DIGITS_ONLY: &str = "ENVIRONMENT_FOR_AssignedGPUs = CUDA_VISIBLE_DEVICES";

    #[test]
    fn htcondor_jobs_are_exact_with_every_inventory_and_with_hiding_on() {
        let node = Node::shared();
        let Some(pool) = Pool::start(&node, NESTED, "short", "") else {
            return;
        };
        let uuids = uuids(&node);
        let cases = [
            (NESTED, "short"),
            (NESTED, "index"),
            (FLAT, "index"),
            (FLAT, "full"),
        ];
        for (number, (layout, ids)) in cases.into_iter().enumerate() {
            if number > 0 {
                pool.rediscover(layout, ids, "");
            }
            let plan = node.run("gpu-gate setup --yes");
            assert_eq!(
                plan.contains("+STARTER.STARTER_HIDE_GPU_DEVICES = false"),
                number == 2,
                "{plan}"
            );
            let hides = node.run("condor_config_val -subsystem STARTER STARTER_HIDE_GPU_DEVICES");
            assert_eq!(hides.eq_ignore_ascii_case("true"), layout == NESTED);
            let job = pool.submit("alice", &format!("{layout}-{ids}"), TWO, REPORT);
            assert_exact(&job, 2, &uuids);
            job.finish();
        }
        pool.rediscover(FLAT, "short", DIGITS_ONLY);
        let mangled = pool.submit("alice", "digits", TWO, REPORT);
        assert_eq!(
            opened_and_numbered(&mangled.output()),
            mangled.assigned(&uuids)
        );
        assert!(!node.run(STARTER_LOGS).contains(ATTACH_ERROR));
    }

    #[test]
    fn check_fails_once_the_site_drops_its_wrapper_or_htcondor_skips_our_file() {
        let node = Node::shared();
        let settings = "USER_JOB_WRAPPER = /usr/bin/env";
        let Some(_pool) = Pool::start(&node, NESTED, "full", settings) else {
            return;
        };
        node.run("gpu-gate setup --yes; gpu-gate check");
        node.run("sed -i /USER_JOB_WRAPPER/d /etc/condor/config.d/50-node.conf");
        assert_has(
            &node.try_run("gpu-gate check").stdout,
            &["FAIL  htcondor", "site-wrapper is left"],
        );
        node.run("gpu-gate setup --yes; gpu-gate check");
        let _skipped = node.preserve("/etc/condor/condor_config");
        node.run("echo 'LOCAL_CONFIG_DIR_EXCLUDE_REGEXP = ^99' >>/etc/condor/condor_config");
        assert_has(
            &node.try_run("gpu-gate check").stdout,
            &["FAIL  htcondor", "does not read"],
        );
        node.run("gpu-gate setup --undo --yes");
        assert_setup_stops(&node, &["does not read", "LOCAL_CONFIG_DIR_EXCLUDE_REGEXP"]);
    }

    #[test]
    fn an_htcondor_job_gains_nothing_from_its_slots_last_job_or_from_what_it_can_write() {
        let node = Node::shared();
        // A bash script, so that BASH_ENV runs, and so that a site's wrapper is seen to run too.
        let wrapper = "/usr/local/bin/site-wrapper";
        let _wrapper = node.write(wrapper, "#!/bin/bash\nexport SITE=wrapped\nexec \"$@\"\n");
        node.run(&format!("chmod 755 {wrapper}"));
        let settings = format!("{NO_HIDING}\nUSER_JOB_WRAPPER = {wrapper}\nCLAIM_WORKLIFE = 0");
        let Some(pool) = Pool::start(&node, NESTED, "full", &settings) else {
            return;
        };
        node.run("gpu-gate setup --yes");
        let uuids = uuids(&node);
        let _grant = node.grant("alice", "/dev/nvidia7", "1h");

        let cgroup = "sed -n s/^0:://p /proc/self/cgroup";
        let first = pool.submit(
            "alice",
            "first",
            TWO,
            &format!("echo $SITE; {cgroup} >{JOBS}/slot; {REPORT}"),
        );
        assert_exact(&first, 2, &uuids);
        assert!(first.output().starts_with("wrapped"));
        let other = pool.submit(
            "bob",
            "other",
            TWO,
            &format!("{cgroup} >{JOBS}/other-slot; {REPORT}"),
        );
        assert_exact(&other, 2, &uuids);
        first.finish();
        node.wait_until("! condor_status -af Name | grep -q slot1_1@");

        node.put(
            &format!("{JOBS}/early"),
            format!("/usr/local/bin/gpu-probe >{JOBS}/early.out; unset BASH_ENV"),
        );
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
        let second = pool.submit(
            "alice",
            "second",
            &format!("environment = BASH_ENV={JOBS}/early"),
            &script,
        );
        assert_eq!(opened(&second.output()), NONE);
        assert!(second.output().ends_with("visible="));
        assert_eq!(opened(&node.run(&format!("cat {JOBS}/early.out"))), NONE);

        let _paused = node.pause();
        assert_eq!(
            opened(&pool.submit("alice", "ungated", "", "gpu-probe").output()),
            ALL
        );
    }

    #[test]
    fn htcondor_jobs_outlast_setup_and_the_daemon_and_share_their_gpus_with_ssh() {
        let node = Node::ungated();
        node.install();
        let Some(pool) = Pool::start(&node, NESTED, "short", NO_HIDING) else {
            return;
        };
        let uuids = uuids(&node);
        let again = format!(
            "gpu-probe >{JOBS}/before; until [ -e {JOBS}/go ]; do sleep 1; done; gpu-probe"
        );
        let early = pool.submit("alice", "early", TWO, &again);
        node.wait_until(&format!("grep -q opened {JOBS}/before"));
        assert_eq!(opened(&node.run(&format!("cat {JOBS}/before"))), ALL);
        node.gate();
        node.run(&format!("touch {JOBS}/go"));
        let gpus = early.assigned(&uuids);
        assert_eq!((gpus.len(), opened(&early.output())), (2, gpus.clone()));

        let alice = node.user("alice");
        assert_eq!(
            opened(&alice.run(&format!(
                "condor_ssh_to_job {} /usr/local/bin/gpu-probe",
                early.id
            ))),
            gpus
        );
        let interactive =
            alice.run("echo /usr/local/bin/gpu-probe | condor_submit -interactive request_gpus=1");
        assert!(
            matches!(opened(&interactive)[..], [minor] if !gpus.contains(&minor)),
            "{interactive}"
        );
        assert_eq!(
            opened(
                &pool
                    .submit("bob", "local", "universe = local", "gpu-probe")
                    .output()
            ),
            NONE
        );

        let down = stop_daemon(&node);
        let waiting = pool.submit("bob", "waiting", TWO, REPORT);
        node.wait_until(&format!(
            "grep -q 'waiting for its GPUs: the daemon is not running' {}.err",
            waiting.base
        ));
        node.run(&format!("test ! -e {}.part", waiting.base));
        drop(down);
        assert_exact(&waiting, 2, &uuids);
        node.run("gpu-gate check --job");
    }

    #[test]
    fn an_htcondor_job_is_exact_when_htcondor_cannot_attach_its_own_filter() {
        let node = Node::shared();
        let Some(pool) = Pool::start(&node, NESTED, "short", "") else {
            return;
        };
        // The filter goes with the cgroup, when HTCondor stops.
        node.put(
            &format!("{JOBS}/exclusive.py"),
            include_str!("../guest/htcondor_exclusive.py"),
        );
        node.run(&format!(
            "python3 {JOBS}/exclusive.py /sys/fs/cgroup/system.slice/condor.service"
        ));
        node.run("gpu-gate setup --yes");
        assert_exact(&pool.submit("alice", "job", TWO, REPORT), 2, &uuids(&node));
        assert!(node.run(STARTER_LOGS).contains(ATTACH_ERROR));
    }

    #[test]
    fn htcondors_numbers_are_left_alone_and_keep_their_meaning_for_jobs_from_before_the_gate_enforced()
     {
        let node = installed_only();
        // Without the last, a newer starter puts UUIDs in place of the numbers.
        let settings =
            format!("{NO_HIDING}\n{DIGITS_ONLY}\nAUTO_SET_NVIDIA_VISIBLE_DEVICES = false");
        let Some(pool) = Pool::start(&node, NESTED, "index", &settings) else {
            return;
        };
        let script = format!("touch $0.runs; until [ -e {JOBS}/go ]; do sleep 1; done; {REPORT}");
        let start = |name| {
            let job = pool.submit("alice", name, TWO, &script);
            node.wait_until(&format!("test -e {}.runs", job.base));
            job
        };
        let (first, second) = (start("first"), start("second"));
        node.run("gpu-gate setup --audit --yes");
        let audited = start("audited");
        node.run(&format!("gpu-gate setup --yes; touch {JOBS}/go"));
        assert_eq!(opened_and_numbered(&first.output()), [0, 1]);
        for (job, numbers) in [(&second, "2,3"), (&audited, "4,5")] {
            assert_eq!(
                (opened(&job.output()), visible(&job.output())),
                (ALL.to_vec(), numbers)
            );
            assert_has(
                &node.run("gpu-gate status"),
                &[&format!("job {}@", job.id), "unconfined"],
            );
        }
        assert_eq!(
            opened_and_numbered(&pool.submit("bob", "later", TWO, REPORT).output()),
            [6, 7]
        );
    }

    #[test]
    fn setup_stops_for_an_htcondor_from_before_cgroup_v2() {
        let node = installed_only();
        let Some(_pool) = Pool::start(&node, NESTED, "short", "") else {
            return;
        };
        let _old = node.write(
            "/usr/bin/condor_version",
            "#!/bin/sh\necho '$CondorVersion: 10.0.9 2023-09-28 $'\n",
        );
        assert_setup_stops(&node, &["HTCondor 10.0.9", "upgrade to HTCondor 23.0"]);
    }

    #[test]
    fn docker_jobs_are_named_and_get_their_gpus_under_the_rule_that_is_offered() {
        let node = Node::shared();
        if !node.try_run("command -v docker").success() {
            return println!("this release's node has no Docker");
        }
        let _docker = node.change(
            "usermod -aG docker condor; systemctl start docker; tar -C /etc/skel/rootfs -c . | docker import - probe",
            "docker rm -f $(docker ps -aq) || true; systemctl stop docker.socket docker containerd; gpasswd -d condor docker",
        );
        // --device stands in for NVIDIA's runtime, which the node does not have.
        let settings = "DOCKER = /usr/bin/docker\nDOCKER_PERFORM_TEST = false\nDOCKER_EXTRA_ARGUMENTS = --device=/dev/nvidia0 --network=none";
        let Some(_pool) = Pool::start(&node, NESTED, "short", settings) else {
            return;
        };
        let plan = node.run("gpu-gate setup --yes");
        assert_has(
            &plan,
            &[
                "HTCondor's Docker and container universes",
                "system.slice/docker-*",
            ],
        );
        assert_has(
            &node.run("gpu-gate check"),
            &["warn  docker: HTCondor's Docker"],
        );
        let submit = format!(
            "cd {JOBS}; rm -f log out; printf '%s\\n' universe=docker docker_image=probe executable=/gpu-probe arguments=/dev/nvidia0 \
             transfer_executable=false should_transfer_files=yes output=out log=log queue | condor_submit >&2
             condor_wait -wait 110 log >&2; cat out"
        );
        assert_eq!(opened(&node.user("alice").run(&submit)), NONE);
        let rule: Vec<&str> = plan
            .lines()
            .skip_while(|line| line.trim() != "[[access]]")
            .take(3)
            .collect();
        let _config = configure(&node, &rule.join("\n"));
        assert_eq!(opened(&node.user("alice").run(&submit)), [0]);
        assert!(!node.run("gpu-gate check").contains("HTCondor's Docker"));
    }

    #[test]
    fn htcondor_jobs_at_once_open_exactly_their_own_gpus() {
        let node = Node::shared();
        let Some(pool) = Pool::start(&node, NESTED, "short", NO_HIDING) else {
            return;
        };
        node.run("gpu-gate setup --yes");
        let uuids = uuids(&node);
        let jobs = ["alice", "bob"].map(|user| pool.submit(user, user, TWO, REPORT));
        let [first, second] = jobs.each_ref().map(|job| assert_exact(job, 2, &uuids));
        assert!(
            first.iter().all(|minor| !second.contains(minor)),
            "{first:?} and {second:?}"
        );
    }
}
