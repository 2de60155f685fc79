//! Every way for a user with no allocation to run a program.

use std::panic::{AssertUnwindSafe, catch_unwind};

use gpu_gate_node::{ALL, NONE, Node, opened};

use crate::docker;
use crate::support::without_pam_systemd;

/// A name, and a function that runs `gpu-probe` as alice by that way and returns its output.
type Way = (&'static str, fn(&Node) -> String);

const AS_SERVICE: &str = "systemd-run --quiet --wait --pipe --collect";
const AS_USER_SERVICE: &str = "systemd-run --user --quiet --wait --pipe --collect gpu-probe";
/// For the ways that have no output of their own.
const RESULT: &str = "/home/alice/result";

const WAYS: [Way; 11] = [
    ("ssh command", |node| node.user("alice").run("gpu-probe")),
    ("ssh terminal", |node| {
        node.user("alice").terminal("gpu-probe")
    }),
    ("console login", console),
    ("systemd-run --user", |node| {
        node.user("alice").run(AS_USER_SERVICE)
    }),
    ("cron", cron),
    ("at", |node| {
        let submit = format!("echo 'gpu-probe >{RESULT}' | at now");
        node.user("alice").run(&submit);
        result(node)
    }),
    ("su from a root service", |node| {
        node.run(&format!("{AS_SERVICE} su alice -c gpu-probe"))
    }),
    ("sudo -u from a root login", |node| {
        node.run("sudo -u alice /usr/local/bin/gpu-probe")
    }),
    ("a system service with User=", |node| {
        node.run(&format!("{AS_SERVICE} -p User=alice gpu-probe"))
    }),
    ("ssh without pam_systemd", |node| {
        let _pam = without_pam_systemd(node);
        node.user("alice").run("gpu-probe")
    }),
    ("a rootless container", |node| {
        let podman = "podman run --rm --network=none -v /dev:/dev --rootfs ~/rootfs /gpu-probe";
        node.user("alice").run(podman)
    }),
];

const SLURM_WAYS: [Way; 3] = [
    ("an salloc shell", |node| {
        node.user("alice").salloc("-n1").run("gpu-probe")
    }),
    ("a job that asked for no GPU", |node| {
        node.user("alice").srun("-n1").run("gpu-probe")
    }),
    ("a job that starts a user service", |node| {
        node.user("alice").srun("-n1").run(AS_USER_SERVICE)
    }),
];

/// It is closed only after `setup --docker`, so only the survey tries it.
const DOCKER: Way = ("a Docker container", |node| {
    let is_set_up = node.try_run("test -e /var/lib/gpu-gate/enabled").success();
    let _with_proxy = is_set_up.then(|| docker::with_proxy(node));
    let _bare = (!is_set_up).then(|| docker::docker(node));
    let _member = node.change("gpasswd -M alice docker", "gpasswd -M '' docker");
    node.user("alice").run(&docker::probe(""))
});

fn console(node: &Node) -> String {
    let profile = format!("gpu-probe >{RESULT}; exit");
    let _profile = node.write("/home/alice/.bash_profile", &profile);
    node.run(
        "systemd-run --quiet --collect -p TTYPath=/dev/tty5 -p StandardInput=tty \
         -p StandardOutput=tty /bin/login -f alice",
    );
    result(node)
}

/// `@reboot` entries run when cron first starts, which spares waiting for the next minute.
fn cron(node: &Node) -> String {
    let _crontab = node.defer("crontab -u alice -r");
    let entry = format!("echo '@reboot /usr/local/bin/gpu-probe >{RESULT}' | crontab -");
    node.user("alice").run(&entry);
    node.run("rm -f /run/crond.reboot; systemctl restart cron");
    result(node)
}

fn result(node: &Node) -> String {
    node.wait_until(&format!("grep -q ^opened {RESULT}"));
    node.run(&format!("cat {RESULT}; rm {RESULT}"))
}

/// Tries every way, so that one failure does not hide the next.
#[track_caller]
fn assert_every_way_opens(node: &Node, expected: &[u32]) {
    node.run(&format!("rm -f {RESULT}"));
    let slurm_ways = SLURM_WAYS.iter().filter({
        let has_slurm = node.has_slurm();
        move |_| has_slurm
    });
    let mut wrong = Vec::new();
    for (name, way) in WAYS.iter().chain(slurm_ways) {
        let minors = opened(&way(node));
        println!("{name}: {minors:?}");
        if minors != expected {
            wrong.push(name);
        }
    }
    assert!(wrong.is_empty(), "should open {expected:?}: {wrong:?}");
}

#[test]
fn every_way_in_is_open_before_setup() {
    assert_every_way_opens(&Node::ungated(), &ALL);
}

#[test]
fn every_way_in_is_closed_after_setup() {
    assert_every_way_opens(&Node::shared(), &NONE);
}

#[test]
fn root_still_opens_every_gpu() {
    let node = Node::shared();
    assert_eq!(node.opens(), ALL);
    assert_eq!(node.user("root").opens(), ALL);
}

#[test]
fn other_devices_and_user_services_still_work() {
    let node = Node::shared();
    let mut alice = node.user("alice").shell();
    let others = alice.run("gpu-probe /dev/fuse /dev/net/tun /dev/nvidiactl /dev/nvidia-uvm");
    assert!(others.contains("opened 4 of 4"), "{others}");
    assert_eq!(
        alice.run("systemctl --user is-active default.target"),
        "active"
    );
}

/// Each way's name, and whether it is `open`, `closed`, or `broken`: no longer runs a program at
/// all.
pub fn survey(node: &Node) -> Vec<(&'static str, &'static str)> {
    let attempt =
        |way: fn(&Node) -> String| match catch_unwind(AssertUnwindSafe(|| opened(&way(node)))) {
            Ok(minors) if minors.is_empty() => "closed",
            Ok(_) => "open",
            Err(_) => "broken",
        };
    WAYS.iter()
        .chain(&SLURM_WAYS)
        .chain([&DOCKER])
        .map(|&(name, way)| (name, attempt(way)))
        .collect()
}
