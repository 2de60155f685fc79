//! A running node, held by one test at a time.

use std::fs::File;
use std::time::Duration;

use crate::machine::EMULATED_BOOT;
use crate::ssh::Ssh;
use crate::wait::DEADLINE;
use crate::{Machine, Output, Spec, User, opened, quote, wait_for, wait_for_within};

const BOOT_ID: &str = "cat /proc/sys/kernel/random/boot_id";

pub struct Node {
    machine: Machine,
    pub(crate) ssh: Ssh,
    _lock: File,
}

impl Drop for Node {
    /// A test whose guest has crashed would otherwise report only that something took too long.
    fn drop(&mut self) {
        if let Some(console) = self.machine.crash() {
            eprintln!("The node's kernel panicked:\n{console}");
        }
    }
}

impl Node {
    /// The node that the environment names, with the built package installed and set up.
    pub fn shared() -> Self {
        let node = Self::attach(Spec::from_env());
        node.gate();
        node
    }

    /// The same node with gpu-gate's setup undone, or never done.
    pub fn ungated() -> Self {
        let node = Self::attach(Spec::from_env());
        node.ungate();
        node
    }

    /// Waits for its turn on a node, booting it if need be, and clears what a killed test left.
    /// The node keeps running afterwards.
    pub fn attach(spec: Spec) -> Self {
        let (machine, _lock) = Machine::take(&spec);
        machine.ensure_running();
        let ssh = machine.ssh();
        let node = Self {
            machine,
            ssh,
            _lock,
        };
        node.undo_leftovers();
        node.undrain();
        node
    }

    pub fn machine(&self) -> &Machine {
        &self.machine
    }

    pub fn user(&self, name: &str) -> User<'_> {
        User::new(self, name)
    }

    /// Runs a bash script as root under `set -e`, and returns its trimmed output.
    #[track_caller]
    pub fn run(&self, script: &str) -> String {
        self.try_run(script).text()
    }

    /// As [`Node::run`], for a script that may fail.
    #[track_caller]
    pub fn try_run(&self, script: &str) -> Output {
        self.try_run_within(script, DEADLINE)
    }

    #[track_caller]
    pub fn try_run_within(&self, script: &str, limit: Duration) -> Output {
        let script = format!("set -e; {script}");
        self.ssh.as_root(&script, &[], limit).in_time()
    }

    /// Runs a script as root and parses its output.
    #[track_caller]
    pub fn json(&self, script: &str) -> serde_json::Value {
        let text = self.run(script);
        serde_json::from_str(&text).unwrap_or_else(|error| panic!("{script}: {error} in:\n{text}"))
    }

    /// The minors that root's login can open.
    #[track_caller]
    pub fn opens(&self) -> Vec<u32> {
        opened(&self.run("gpu-probe"))
    }

    /// Whether the image has NVIDIA's own nvidia-smi and NVML. If it has not, this says so.
    pub fn has_nvidia_software(&self) -> bool {
        let has_it = self.try_run("command -v nvidia-smi").success();
        if !has_it {
            println!("this node has no nvidia-smi, and its NVML is our stand-in");
        }
        has_it
    }

    /// Waits until a script succeeds.
    #[track_caller]
    pub fn wait_until(&self, script: &str) {
        wait_for(script, || self.try_run(script).success());
    }

    #[track_caller]
    pub fn put(&self, path: &str, content: impl AsRef<[u8]>) {
        let script = format!("f={}; mkdir -p \"${{f%/*}}\" && cat >\"$f\"", quote(path));
        let written = self.ssh.as_root(&script, content.as_ref(), DEADLINE);
        written.assert_success();
    }

    #[track_caller]
    pub fn get(&self, path: &str) -> Vec<u8> {
        let read = self.try_run(&format!("cat {}", quote(path)));
        read.assert_success();
        read.bytes
    }

    /// Shuts down in good order and boots again.
    pub fn reboot(&self) {
        // The connection may end before the command does, so its status says nothing.
        self.restart(BOOT_ID, || drop(self.try_run("systemctl reboot")));
    }

    /// Restarts all of user space. The kernel and `/run` stay.
    pub fn soft_reboot(&self) {
        let journals_run = "systemctl show --value -p InvocationID systemd-journald | grep .";
        self.restart(journals_run, || drop(self.try_run("systemctl soft-reboot")));
    }

    /// Resets the machine with no warning: what the guest has not written to its disk is lost.
    pub fn power_cycle(&self) {
        self.restart(BOOT_ID, || self.machine.monitor("system_reset"));
    }

    /// `identity` is a script that prints something else after the restart.
    fn restart(&self, identity: &str, cause: impl FnOnce()) {
        let before = self.run(identity);
        cause();
        wait_for_within("the node to come back", EMULATED_BOOT, || {
            self.ssh.disconnect();
            self.ssh.connect(EMULATED_BOOT) && {
                let now = self.ssh.as_root(identity, &[], Duration::from_secs(15));
                now.success() && now.stdout.trim() != before
            }
        });
        self.ssh.wait_for_boot();
    }
}
