//! Command lines for OpenSSH's clients, each under a deadline.

use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::time::Duration;

use crate::Output;
use crate::spec::cache;
use crate::wait::{DEADLINE, poll};

const OPTIONS: [&str; 8] = [
    "BatchMode=yes",
    "IdentitiesOnly=yes",
    "IdentityAgent=none",
    "StrictHostKeyChecking=no",
    "UserKnownHostsFile=/dev/null",
    "LogLevel=ERROR",
    // The default, post-quantum exchange takes seconds under emulation.
    "KexAlgorithms=curve25519-sha256",
    "HostName=127.0.0.1",
];

/// Makes `text` one word for a shell.
pub fn quote(text: &str) -> String {
    format!("'{}'", text.replace('\'', r"'\''"))
}

pub(crate) struct Ssh {
    port: String,
    /// The socket of root's one lasting connection.
    control: PathBuf,
}

impl Ssh {
    pub fn new(port: String, control: PathBuf) -> Self {
        Self { port, control }
    }

    fn with_options(&self, mut command: Command, user: &str) -> Command {
        command.args(["-F", "none", "-i"]).arg(cache().join("key"));
        command.args(OPTIONS.map(|option| format!("-o{option}")));
        command.args([format!("-oPort={}", self.port), format!("-oUser={user}")]);
        command
    }

    /// `ssh`, `scp` or `sftp` for a new login, short of its host. Any host name leads to the node.
    pub fn client(&self, program: &str, user: &str, limit: Duration) -> Command {
        let mut command = Command::new("timeout");
        command.args(["--foreground", &limit.as_secs().to_string(), program]);
        self.with_options(command, user)
    }

    pub fn interactive(&self, user: &str, terminal: bool) -> Command {
        let mut command = self.with_options(Command::new("ssh"), user);
        command.args([if terminal { "-t" } else { "-T" }, "node"]);
        command
    }

    fn shared(&self, limit: Duration) -> Command {
        let mut command = self.client("ssh", "root", limit);
        command.arg("-S").arg(&self.control);
        command
    }

    pub fn as_root(&self, script: &str, input: &[u8], limit: Duration) -> Output {
        Output::of(self.shared(limit).args(["node", script]), script, input)
    }

    fn control(&self, request: &str) -> bool {
        let mut command = self.shared(DEADLINE);
        Output::of(command.args(["-O", request, "node"]), request, &[]).success()
    }

    /// Opens root's connection unless it is open, and says whether that worked in time.
    pub fn connect(&self, limit: Duration) -> bool {
        if self.control("check") {
            return true;
        }
        // A connection that was killed leaves its socket, which would stop the next from sharing.
        let _ = std::fs::remove_file(&self.control);
        poll(limit, || {
            // QEMU accepts a connection even while the guest has no network, so tries are short.
            self.shared(limit)
                .args(["-oConnectTimeout=4", "-MNf", "node"])
                .stdin(Stdio::null())
                .stdout(Stdio::null())
                .stderr(Stdio::null())
                .status()
                .expect("cannot run ssh")
                .success()
        })
    }

    pub fn disconnect(&self) {
        self.control("exit");
    }

    pub fn wait_for_boot(&self) {
        let state = self.as_root("systemctl is-system-running --wait", &[], DEADLINE);
        // A unit that failed is for the scenario to judge.
        let booted = matches!(state.stdout.trim(), "running" | "degraded");
        assert!(booted, "the boot did not finish: {state}");
    }
}
