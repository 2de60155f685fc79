//! Upgrading a host that is in use from the last release. `make test-upgrade` builds that release.

mod long {
    use gpu_gate_node::{NONE, Node};
    use serde_json::Value;

    use crate::faults::no_gap::assert_no_gap_with_rules;
    use crate::support::*;

    /// With the rule of `assert_no_gap`, there is one for a user and one for a cgroup.
    const SERVICE_RULE: &str =
        "[[access]]\ncgroups = ['system.slice/inference.service']\ngpus = '/dev/nvidia7'\n";

    /// Fails unless each field of `old` is in `new`, with the same value. `new` may have more.
    #[track_caller]
    fn assert_kept(old: &[Value], new: &[Value], fields: &[&str]) {
        assert!(!old.is_empty());
        for row in old {
            assert!(fields.iter().all(|field| row.get(field).is_some()), "{row}");
            let is_same = |other: &Value| fields.iter().all(|field| other[field] == row[field]);
            assert!(new.iter().any(is_same), "{row} is not in {new:#?}");
        }
    }

    /// How many refusals `gpu-gate denials` lists for a user.
    fn denials_of(node: &Node, user: &str) -> u64 {
        let rows = listing(node, "denials");
        let own = rows.iter().filter(|row| row["user"] == user);
        own.map(|row| row["refused"].as_u64().unwrap()).sum()
    }

    fn service_opens(node: &Node) -> Vec<u32> {
        gpu_gate_node::opened(
            &node.run("systemd-run -q --wait --pipe --unit=inference -p User=nobody gpu-probe"),
        )
    }

    #[test]
    fn the_last_release_upgrades_with_nothing_lost_and_no_gap() {
        let last = std::env::var("NODE_LAST_DEB").expect("`make test-upgrade` sets NODE_LAST_DEB");
        let node = installed_only();
        node.put("/tmp/last.deb", std::fs::read(last).unwrap());
        // The purge leaves the last release none of the files that the current one has written.
        let _package = node.change(
            "dpkg --purge gpu-gate; dpkg -i /tmp/last.deb",
            &format!("dpkg -i {DEB}; gpu-gate setup --undo --yes"),
        );
        node.run("gpu-gate setup --yes");
        let old_binary = node.run("cksum /usr/bin/gpu-gate");

        assert_eq!(node.user("carol").opens(), NONE);
        gpu_gate_node::wait_for("carol's denials", || denials_of(&node, "carol") >= 8);

        assert_no_gap_with_rules(&node, SERVICE_RULE, 1000, || {
            // The openers' job has minor 0, so this job gets 1, and the reservation gets 2.
            let mut job = node.user("alice").srun("--gres=gpu:1").shell();
            let job_id = job.run("echo $SLURM_JOB_ID");
            let _revoke = node.revoke_later("alice");
            let reserved = node.json("gpu-gate grant alice --count 1 --for 2h --reserve --json");
            let grants = listing(&node, "grants");
            let jobs = listing(&node, "jobs");
            let denials = denials_of(&node, "carol");

            node.run(&format!("dpkg -i {DEB}"));

            assert_ne!(node.run("cksum /usr/bin/gpu-gate"), old_binary);
            let grant_fields = [
                "id",
                "user",
                "gpus",
                "granted_by",
                "granted_at",
                "placeholder_job",
            ];
            assert_kept(&grants, &listing(&node, "grants"), &grant_fields);
            assert_same_ends(&grants, &listing(&node, "grants"));
            assert_kept(&jobs, &listing(&node, "jobs"), &["id", "user", "gpus"]);
            assert!(denials_of(&node, "carol") >= denials);
            assert_eq!(job.opens(), [1]);
            assert_eq!(node.user("alice").opens(), [2]);
            assert_eq!(service_opens(&node), [7]);
            node.run("gpu-gate check");

            drop(job);
            gpu_gate_node::wait_for("the old job's record to go", || {
                listing(&node, "jobs").iter().all(|job| job["id"] != job_id)
            });
            assert_eq!(node.user("alice").srun("--gres=gpu:1").opens(), [1]);

            let placeholder = format!("squeue -h -j {} -o %l", reserved["placeholder_job"]);
            node.run(&format!("gpu-gate extend {} --by 1h", reserved["id"]));
            assert_has(&node.run(&placeholder), &["3:0"]);
            node.run(&format!("gpu-gate revoke {}", reserved["id"]));
            assert_eq!(node.user("alice").opens(), NONE);
            node.wait_until(&format!("[[ ! $({placeholder}) ]]"));
        });
    }

    /// Each grant has less time left than before, by no more than the upgrade can have taken.
    #[track_caller]
    fn assert_same_ends(old: &[Value], new: &[Value]) {
        let left = |grant: &Value| grant["seconds_left"].as_u64().unwrap();
        for grant in old {
            let same = new.iter().find(|other| other["id"] == grant["id"]).unwrap();
            let possible = left(grant) - 600..=left(grant);
            assert!(possible.contains(&left(same)), "{grant}\n{same}");
        }
    }
}
