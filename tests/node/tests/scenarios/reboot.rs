//! The gate is shut from early boot, and grants last through one.

use gpu_gate_node::{NONE, Node, opened};

/// Runs the probe as bob as soon as an ordinary service can, which is before the daemon answers.
const EARLY_SERVICE: &str = "[Service]
Type=oneshot
User=bob
ExecStart=/bin/sh -c 'gpu-probe >/home/bob/service'
[Install]
WantedBy=multi-user.target
";

const CRONTAB: &str = "@reboot alice /usr/local/bin/gpu-probe >/home/alice/cron
@reboot bob /usr/local/bin/gpu-probe >/home/bob/cron
";

/// Reboots, and sees that bob never had a GPU. Returns the minors that alice's `@reboot` job opened.
pub fn reboot_and_probe_early(node: &Node) -> Vec<u32> {
    let _crontab = node.write("/etc/cron.d/probe", CRONTAB);
    let _unit = node.write("/etc/systemd/system/probe.service", EARLY_SERVICE);
    let _enabled = node.change(
        "systemctl enable --no-reload probe",
        "systemctl disable --no-reload probe; rm -f /home/*/cron /home/bob/service",
    );
    node.reboot();

    let result = |path: &str| {
        node.wait_until(&format!("grep -q ^opened {path}"));
        opened(&node.run(&format!("cat {path}")))
    };
    assert_eq!(result("/home/bob/service"), NONE);
    assert_eq!(result("/home/bob/cron"), NONE);

    let moment = |property: &str, unit: &str| -> u64 {
        let show = format!("systemctl show --value -p {property}TimestampMonotonic {unit}");
        node.run(&show).parse().unwrap()
    };
    let shut = moment("ExecMainExit", "gpu-gate-early");
    assert!(0 < shut && shut <= moment("ActiveEnter", "basic.target"));
    assert!(shut < moment("ExecMainStart", "cron"));
    result("/home/alice/cron")
}

mod long {
    use super::*;

    #[test]
    fn after_a_reboot_the_gate_is_shut_before_cron_and_a_grant_is_back() {
        let node = Node::shared();
        let _grant = node.grant("alice", "0", "1h");
        assert_eq!(reboot_and_probe_early(&node), [2]);
    }
}
