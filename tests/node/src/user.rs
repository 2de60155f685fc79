//! An account on the node. Every command here is a new ssh login, through PAM.

use std::process::Command;
use std::time::Duration;

use crate::wait::DEADLINE;
use crate::{Node, Output, Shell, opened};

/// How long a shell may stay open.
const SHELL_LIFE: Duration = Duration::from_secs(7200);

#[derive(Clone)]
pub struct User<'a> {
    pub(crate) node: &'a Node,
    name: String,
}

impl<'a> User<'a> {
    pub(crate) fn new(node: &'a Node, name: &str) -> Self {
        let name = name.into();
        Self { node, name }
    }

    /// Runs a bash script as `ssh host script` does, and returns its trimmed output.
    #[track_caller]
    pub fn run(&self, script: &str) -> String {
        self.try_run(script).text()
    }

    /// As [`User::run`], for a script that may fail.
    #[track_caller]
    pub fn try_run(&self, script: &str) -> Output {
        self.client("ssh", &["node", &format!("set -e; {script}")], "")
    }

    /// The minors that a new login can open.
    #[track_caller]
    pub fn opens(&self) -> Vec<u32> {
        opened(&self.run("gpu-probe"))
    }

    /// Logs in on a terminal, types a line, logs out, and returns all that the terminal showed.
    #[track_caller]
    pub fn terminal(&self, line: &str) -> String {
        let typed = format!("{line}; exit\n");
        self.client("ssh", &["-tt", "node"], &typed).text()
    }

    /// Runs the host's `ssh`, `scp` or `sftp` as this user. In `args`, the host is `node`.
    #[track_caller]
    pub fn client(&self, program: &str, args: &[&str], input: &str) -> Output {
        let mut client = self.node.ssh.client(program, &self.name, DEADLINE);
        let shown = format!("{}: {program} {}", self.name, args.join(" "));
        Output::of(client.args(args), &shown, input.as_bytes()).in_time()
    }

    /// A login that stays open.
    #[track_caller]
    pub fn shell(&self) -> Shell<'a> {
        Shell::open(self.lasting("exec bash"))
    }

    pub(crate) fn lasting(&self, script: &str) -> Command {
        let mut ssh = self.node.ssh.client("ssh", &self.name, SHELL_LIFE);
        ssh.args(["node", script]);
        ssh
    }
}
