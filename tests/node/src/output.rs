//! What a command did.

use std::fmt;
use std::io::Write;
use std::process::{Command, Stdio};
use std::thread;

/// The exit status of `timeout` when the deadline passed.
const TIMED_OUT: i32 = 124;

#[derive(Clone, Debug)]
pub struct Output {
    pub command: String,
    pub status: i32,
    pub stdout: String,
    pub stderr: String,
    /// `stdout` before it was read as text.
    pub bytes: Vec<u8>,
}

impl Output {
    /// Runs `command` to its end. `shown` stands for it in messages.
    pub fn of(command: &mut Command, shown: &str, input: &[u8]) -> Self {
        let mut child = command
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()
            .unwrap_or_else(|error| panic!("cannot run {:?}: {error}", command.get_program()));
        let mut stdin = child.stdin.take().expect("stdin is piped");
        let ended = thread::scope(|scope| {
            // A command that stops reading early says so in its status.
            scope.spawn(move || stdin.write_all(input));
            child.wait_with_output().expect("cannot wait for a command")
        });
        Self {
            command: shown.into(),
            status: ended.status.code().unwrap_or(-1),
            stdout: String::from_utf8_lossy(&ended.stdout).into(),
            stderr: String::from_utf8_lossy(&ended.stderr).into(),
            bytes: ended.stdout,
        }
    }

    /// Keeps a hang from passing for a refusal.
    #[track_caller]
    pub(crate) fn in_time(self) -> Self {
        assert!(self.status != TIMED_OUT, "past its deadline: {self}");
        self
    }

    pub fn success(&self) -> bool {
        self.status == 0
    }

    #[track_caller]
    pub fn assert_success(&self) {
        assert!(self.success(), "{self}");
    }

    /// The trimmed output of a command that must have succeeded.
    #[track_caller]
    pub fn text(&self) -> String {
        self.assert_success();
        self.stdout.trim().into()
    }

    /// The message of a command that must have failed.
    #[track_caller]
    pub fn refusal(&self) -> String {
        assert!(!self.success(), "should have been refused: {self}");
        self.stderr.trim().into()
    }
}

impl fmt::Display for Output {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "`{}` exited with {}", self.command, self.status)?;
        write!(f, "{}{}", self.stdout, self.stderr)
    }
}
