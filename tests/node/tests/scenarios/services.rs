//! Services, notebooks, and users who come from a directory.

use gpu_gate_node::{ALL, Guard, NONE, Node, opened, quote};

use crate::support::{assert_has, configure, example, listing, without_pam_systemd};

/// Installs a service that probes the GPUs whenever it starts.
fn service<'a>(node: &'a Node, name: &str, identity: &str) -> Guard<'a> {
    let path = format!("/run/systemd/system/{name}.service");
    let unit = format!(
        "[Service]\nType=oneshot\nRemainAfterExit=yes\n{identity}\nExecStart=gpu-probe\nStandardOutput=file:/run/probed"
    );
    node.change(
        &format!("echo {} >{path}", quote(&unit)),
        &format!("systemctl stop {name}; rm -f {path} /run/probed"),
    )
}

#[track_caller]
fn restart(node: &Node, name: &str) -> Vec<u32> {
    opened(&node.run(&format!(
        "rm -f /run/probed; systemctl restart {name}; cat /run/probed"
    )))
}

#[test]
fn a_service_has_the_gpus_of_its_rule_also_after_a_restart() {
    let node = Node::shared();
    let _fixed = service(&node, "ollama", "User=alice");
    let _dynamic = service(&node, "embedder", "DynamicUser=yes");
    assert_eq!(restart(&node, "embedder"), NONE);
    let _config = configure(&node, &example("containers.md", "service"));
    for name in ["ollama", "embedder", "ollama", "embedder"] {
        assert_eq!(restart(&node, name), [5], "{name}");
    }
}

mod long {
    use super::*;

    #[test]
    fn a_rule_is_suggested_for_a_services_own_account_and_not_for_its_guests() {
        let node = Node::shared();
        let as_guest = "setpriv --reuid=bob --regid=65534 --clear-groups";
        let _services = node.change(
            &format!(
                "refused='gpu-probe; exec sleep infinity'
                 systemd-run --unit=own -p User=bob sh -c \"$refused\"
                 systemd-run --unit=dynamic -p DynamicUser=yes sh -c \"$refused\"
                 systemd-run --unit=guests {as_guest} sh -c \"$refused\""
            ),
            "systemctl stop own dynamic guests",
        );
        for (name, gets_a_rule) in [("own", true), ("dynamic", true), ("guests", false)] {
            node.wait_until(&format!("gpu-gate denials --json | grep {name}.service"));
            let rule = format!("cgroups = [\"system.slice/{name}.service\"]");
            let why = format!("gpu-gate why $(systemctl show --value -p MainPID {name})");
            for command in [&why, "gpu-gate denials"] {
                let shown = node.user("bob").run(command);
                assert_eq!(shown.contains(&rule), gets_a_rule, "{name}: {shown}");
            }
        }
    }

    const LISTED: &str = "a.b@example.org";
    /// In the group only through its primary gid, so that no listing of the group shows it.
    const UNLISTED: &str = "c.d@example.org";

    /// Users whom only NSS knows, with uids above 2^31. The first has a short name too.
    fn directory(node: &Node) -> [Guard<'_>; 5] {
        let passwd = format!(
            "{LISTED}:x:3000000001:3000000001::/home/3000000001:/bin/bash
a.b:x:3000000001:3000000001::/home/3000000001:/bin/bash
{UNLISTED}:x:4000000002:3000000100::/home/4000000002:/bin/bash\n"
        );
        let shadow = [LISTED, "a.b", UNLISTED]
            .map(|name| format!("{name}:*:20000::::::\n"))
            .concat();
        let homes = "for uid in 3000000001 4000000002; do cp -r /etc/skel /home/$uid; chown -R $uid /home/$uid; done";
        [
            node.edit(
                "/etc/nsswitch.conf",
                "s/^(passwd|group|shadow):.*/& extrausers/",
            ),
            node.write("/var/lib/extrausers/passwd", &passwd),
            node.write("/var/lib/extrausers/shadow", &shadow),
            node.write(
                "/var/lib/extrausers/group",
                &format!("gpu users:x:3000000100:{LISTED}\n"),
            ),
            node.change(homes, "rm -rf /home/3000000001 /home/4000000002"),
        ]
    }

    #[test]
    fn a_groups_rule_reaches_users_who_come_from_a_directory() {
        let node = Node::shared();
        let _directory = directory(&node);
        // An old C library reads nsswitch.conf only once.
        node.run("systemctl restart gpu-gate");
        assert_eq!(node.user(LISTED).opens(), NONE);
        let _config = configure(
            &node,
            "[[access]]\ngroups = [\"gpu users\"]\ngpus = \"6-7\"\n",
        );
        assert_eq!(
            opened(&node.run("setpriv --reuid=3000000001 gpu-probe")),
            [4, 5],
            "with no login"
        );
        assert_eq!(node.user(UNLISTED).opens(), [4, 5]);
        assert_eq!(node.user("bob").opens(), NONE);

        let _left = node.edit("/var/lib/extrausers/group", "s/[^:]*$//");
        assert_eq!(node.user(LISTED).opens(), NONE);
    }

    #[test]
    fn a_directory_user_who_is_granted_under_one_name_has_the_gpu_under_the_other() {
        let node = Node::shared();
        let _directory = directory(&node);
        node.run("systemctl restart gpu-gate");
        let _grant = node.grant(LISTED, "0", "1h");
        assert_eq!(node.user("a.b").opens(), [2]);
        assert_eq!(listing(&node, "grants")[0]["uid"], 3_000_000_001_u32);
        assert_has(&node.run("gpu-gate status"), &[LISTED]);
    }

    #[test]
    fn a_notebook_has_no_gpu_and_gains_a_granted_one_while_the_hub_stays_put() {
        let node = Node::shared();
        if !node.try_run("command -v jupyterhub").success() {
            return println!("this release's node has no JupyterHub");
        }
        // It would move the hub into the first session that the hub opens, and hide whether we do.
        let _pam = without_pam_systemd(&node);
        let _reload = node.defer("systemctl daemon-reload");
        let _devices = node.write(
            "/run/systemd/system/jupyterhub.service.d/gpus.conf",
            &example("containers.md", "jupyterhub"),
        );
        let _config = node.write("/etc/jupyterhub/jupyterhub_config.py", HUB_CONFIG);
        let _client = node.write("/root/notebook.py", include_str!("../guest/notebook.py"));
        let _shadow = node.preserve("/etc/shadow");
        let _proxy = hubs_proxy(&node);
        let _hub = node.change(
            "printf '%s:notebook\\n' alice bob | chpasswd; systemctl daemon-reload; systemctl start jupyterhub",
            "systemctl stop jupyterhub; rm -rf /var/lib/jupyterhub/*",
        );
        let limit = std::time::Duration::from_secs(600);
        let answers = "ss -Hltn 'sport = 8081' | grep -q . && python3 /root/notebook.py";
        gpu_gate_node::wait_for_within("the hub", limit, || node.try_run(answers).success());
        let opens = |user: &str| {
            opened(
                &node
                    .try_run_within(
                        &format!("python3 /root/notebook.py {user} gpu-probe"),
                        limit,
                    )
                    .text(),
            )
        };
        assert_eq!(opens("alice"), NONE);
        let _grant = node.grant("alice", "0", "1h");
        assert_eq!(
            opens("alice"),
            [2],
            "in the kernel that was already running"
        );
        assert_eq!(opens("bob"), NONE);
        let hub = node.run("cat /proc/$(systemctl show --value -p MainPID jupyterhub)/cgroup");
        assert_eq!(hub, "0::/system.slice/jupyterhub.service");
        let _pause = node.pause();
        assert_eq!(opens("bob"), ALL);
    }

    /// A hub that starts its own proxy gives it ten seconds, which an emulated CPU can overrun.
    fn hubs_proxy(node: &Node) -> Guard<'_> {
        let proxy = node.change(
            "systemd-run --unit=hubs-proxy --collect --setenv=CONFIGPROXY_AUTH_TOKEN=test \
             configurable-http-proxy --ip 127.0.0.1 --port 8000 --api-ip 127.0.0.1 --api-port 8001",
            "systemctl stop hubs-proxy || true",
        );
        node.wait_until("ss -Hltn 'sport = 8001' | grep -q .");
        proxy
    }

    /// The local spawner, with PAM sessions on, and the patience that an emulated CPU needs.
    const HUB_CONFIG: &str = "c.JupyterHub.ip = '127.0.0.1'
c.ConfigurableHTTPProxy.should_start = False
c.ConfigurableHTTPProxy.auth_token = 'test'
c.Authenticator.allowed_users = {'alice', 'bob'}
c.PAMAuthenticator.open_sessions = True
c.Spawner.start_timeout = c.Spawner.http_timeout = 500
c.Spawner.environment = {'JUPYTERHUB_SINGLEUSER_APP': 'notebook.notebookapp.NotebookApp'}
";
}
