//! A Docker container has the GPUs of whoever started it. All of these are slow.

mod long {
    mod binding;
    mod endings;
    mod faults;
    mod invisible;
    mod setup;
}

use gpu_gate_node::{Guard, Node, Shell, opened};

use crate::support::CONFIG;

/// Where Docker itself listens while the proxy has its socket.
pub const BARE: &str = "unix:///run/gpu-gate-docker/docker.sock";
/// Every device file, with no hook.
const DEVICES: &str = "$(printf -- '--device=%s ' /dev/nvidia[0-7])";
/// What `--gpus` needs beside it, since our stand-in for NVIDIA's hook does not do it.
const FOR_HOOK: &str = "--device-cgroup-rule 'c 195:* rw'";

/// Starts Docker with an image named `probe`, on the releases that have it.
pub fn docker(node: &Node) -> Option<[Guard<'_>; 2]> {
    if !node.try_run("command -v dockerd").success() {
        println!("this release's node has no Docker");
        return None;
    }
    let offline = node.write(
        "/etc/docker/daemon.json",
        r#"{"bridge": "none", "iptables": false}"#,
    );
    let running = node.change(
        "systemctl reset-failed; systemctl start docker
         if ! docker image inspect probe >/dev/null 2>&1; then
             root=$(mktemp -d); cp -a /etc/skel/rootfs/. $root; mkdir -p $root/{bin,tmp}
             cp /usr/bin/busybox $root/bin; chroot $root /bin/busybox --install -s /bin
             tar -C $root -c . | docker import - probe
         fi",
        "docker ps -aq | xargs -r docker rm -f; systemctl stop docker.socket docker containerd",
    );
    Some([running, offline])
}

/// Lets alice and bob use Docker, and has the proxy taken out again in the end.
pub fn prepare(node: &Node) -> Option<Vec<Guard<'_>>> {
    let mut guards = Vec::from(docker(node)?);
    let members = node.change("gpasswd -M alice,bob docker", "gpasswd -M '' docker");
    let undo = node.defer(&format!("rm -f {CONFIG}; gpu-gate setup --yes"));
    guards.splice(..0, [undo, members]);
    // Slurm remembers each user's groups.
    node.restart_slurm();
    Some(guards)
}

pub fn with_proxy(node: &Node) -> Option<Vec<Guard<'_>>> {
    let guards = prepare(node)?;
    node.run("gpu-gate setup --docker --yes");
    Some(guards)
}

/// A command that prints what a new container can open.
pub fn probe(flags: &str) -> String {
    format!("docker run --rm --network=none {DEVICES} {flags} probe /gpu-probe")
}

/// A command that starts a container which does nothing.
fn sleeper(name: &str, flags: &str) -> String {
    format!(
        "docker run -d --name {name} --stop-signal KILL --network=none {DEVICES} {flags} probe sleep 9999"
    )
}

#[track_caller]
fn opens_in(node: &Node, name: &str) -> Vec<u32> {
    opened(&node.run(&format!("docker exec {name} /gpu-probe")))
}

fn is_running(node: &Node, name: &str) -> bool {
    node.run(&format!(
        "docker inspect -f '{{{{.State.Running}}}}' {name}"
    )) == "true"
}

/// Starts work on a GPU in a running container.
#[track_caller]
fn work_in(shell: &mut Shell, name: &str, device: &str) {
    shell.run(&format!(
        "docker exec {name} sh -c '/gpu-probe --hold {device} >/tmp/said 2>&1 & until grep -q . /tmp/said; do sleep 0.1; done; grep holding /tmp/said'"
    ));
}
