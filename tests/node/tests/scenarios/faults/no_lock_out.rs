//! Whatever is broken, people still log in.

use gpu_gate_node::{NONE, Node};

use crate::support::*;

#[test]
fn logins_succeed_with_the_config_broken_and_the_module_deleted() {
    let node = Node::shared();
    let _restart = node.defer("systemctl restart gpu-gate");
    let _config = configure(&node, "[[access]]\nusers = ['bob']\ngpus = '0'\n");
    node.run(&format!(
        "echo '[[oops' >>{CONFIG}; systemctl restart gpu-gate"
    ));
    node.wait_until("journalctl -u gpu-gate -n 20 | grep 'last good config stays'");
    assert_eq!(node.user("bob").opens(), [2]);

    let module = node.run("echo /usr/lib/*/security/pam_gpu_gate.so");
    let _deleted = node.change(
        &format!("mv {module} /var/tmp"),
        &format!("mv /var/tmp/pam_gpu_gate.so {module}"),
    );
    assert_eq!(node.user("alice").opens(), NONE);
}

#[test]
fn internal_and_admin_methods_refuse_an_ordinary_user() {
    let node = Node::shared();
    let mut alice = node.user("alice").shell();
    let call = "busctl call org.gpugate.Gate1 /org/gpugate/Gate1 org.gpugate.Gate1";
    let internal = node.run("busctl introspect org.gpugate.Gate1 /org/gpugate/Gate1 org.gpugate.Gate1.Internal | awk '/method/ { print $1 }'");
    assert_eq!(
        internal, ".Claim\n.Login\n.Reload",
        "each of these is tried below"
    );
    // Without the bus's own policy, so that the daemon's checks are what refuses.
    let _reload = node.defer("systemctl reload dbus");
    let open = "<busconfig><policy context='default'><allow send_destination='org.gpugate.Gate1'/></policy></busconfig>";
    let _open = node.write("/etc/dbus-1/system.d/open.conf", open);
    node.run("systemctl reload dbus");
    for (method, refusal) in [
        (".Internal Login sb alice true", "only root"),
        (".Internal Reload", "only root"),
        (".Internal Claim", "no job's slot"),
        (" Reclaim 'a{sv}' 0", "not authorized"),
    ] {
        assert_has(
            &alice.try_run(&format!("{call}{method} 2>&1")).stdout,
            &[refusal],
        );
    }
    let rating =
        node.run("systemd-analyze security gpu-gate.service | grep -oP 'Overall.*: \\K[0-9.]+'");
    println!("systemd-analyze security: {rating}");
    assert!(rating.parse::<f64>().unwrap() <= 2.5);
}

mod long {
    use super::*;

    /// The module's deadline, and room for a slow guest. What it must not do is wait for good.
    const LONGEST: f64 = 4.0;

    fn seconds_to_open(node: &Node) -> f64 {
        node.json("python3 /tmp/pam.py time only-gpu_gate 1")[0]
            .as_f64()
            .unwrap()
    }

    #[test]
    fn a_frozen_bus_or_a_hung_directory_adds_at_most_the_deadline() {
        let node = Node::shared();
        let _pam = pam_driver(&node, &["gpu_gate"]);
        let bus = node.run("systemctl show --value -p MainPID dbus");
        let frozen = node.change(&format!("kill -STOP {bus}"), &format!("kill -CONT {bus}"));
        let with_frozen_bus = seconds_to_open(&node);
        drop(frozen);

        // Opening a FIFO that nobody writes to never returns.
        let _restart = node.defer("systemctl restart gpu-gate");
        let _config = configure(&node, "[[access]]\ngroups = ['gpu-admins']\ngpus = '0'\n");
        let _hung = node.change(
            "mkfifo /var/lib/extrausers/hung; sed 's/^passwd:.*/passwd: extrausers files/' /etc/nsswitch.conf >/run/hung-nsswitch
             mkdir /run/hung; mv /var/lib/extrausers/hung /run/hung/passwd
             nsenter -m -t $(systemctl show --value -p MainPID gpu-gate) sh -c \
                 'mount --bind /run/hung-nsswitch /etc/nsswitch.conf; mount --bind /run/hung /var/lib/extrausers'",
            "systemctl restart gpu-gate; rm -r /run/hung /run/hung-nsswitch",
        );
        let with_hung_nss = seconds_to_open(&node);
        println!(
            "the module took {with_frozen_bus:.2} s with the bus frozen, {with_hung_nss:.2} s with NSS hung"
        );
        assert!(
            [with_frozen_bus, with_hung_nss]
                .iter()
                .all(|seconds| (1.9..LONGEST).contains(seconds))
        );
        assert_eq!(node.user("carol").opens(), [2], "the old answer stands");
    }

    #[test]
    fn a_directory_that_answers_nothing_takes_no_rule_away_until_a_reload() {
        let node = Node::shared();
        let _nss = node.edit("/etc/nsswitch.conf", "/^passwd:/s/$/ extrausers/");
        let directory = node.write(
            "/var/lib/extrausers/passwd",
            "dana:x:70000:100::/:/bin/sh\n",
        );
        node.run("systemctl restart gpu-gate");
        let _config = configure(&node, "[[access]]\nusers = ['dana', 'later']\ngpus = '0'\n");
        let opens =
            |uid| gpu_gate_node::opened(&node.run(&format!("setpriv --reuid={uid} gpu-probe")));
        drop(directory);
        // The new name shows when the daemon has asked again.
        let _directory = node.write(
            "/var/lib/extrausers/passwd",
            "later:x:70001:100::/:/bin/sh\n",
        );
        node.run("systemctl restart gpu-gate");
        gpu_gate_node::wait_for("the refresh", || opens(70_001) == [2]);
        assert_eq!(opens(70_000), [2]);
        node.run("systemctl reload gpu-gate");
        assert_eq!(opens(70_000), NONE);
    }

    #[test]
    fn a_thousand_sessions_leave_nothing_behind_whatever_the_environment_says() {
        let node = Node::shared();
        let _pam = pam_driver(&node, &["gpu_gate"]);
        // Without its cache, malloc counts no freed block as in use.
        let run = "GLIBC_TUNABLES=glibc.malloc.tcache_count=0 \
                   DBUS_SYSTEM_BUS_ADDRESS=unix:path=/nonexistent \
                   python3 /tmp/pam.py leaks only-gpu_gate 1000";
        let found: serde_json::Value = serde_json::from_str(
            &node
                .try_run_within(run, std::time::Duration::from_secs(600))
                .text(),
        )
        .unwrap();
        println!("{found}");
        assert_eq!(found["notices"], 1000);
        for resource in ["threads", "handlers", "descriptors"] {
            assert_eq!(found["before"][resource], found["after"][resource]);
        }
        // The smallest possible leak, 32 bytes a session, would be twice this.
        assert!(
            found["after"]["bytes"].as_u64().unwrap()
                <= found["before"]["bytes"].as_u64().unwrap() + 16_000
        );
    }
}
