//! A shell on the node that stays open, and takes one command after another.

use std::io::{self, BufRead, BufReader, Write};
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{self, Receiver};
use std::thread;
use std::time::Instant;

use crate::wait::{DEADLINE, poll};
use crate::{Guard, Output, opened, quote};

const END: &str = "-- end of command, status ";

pub struct Shell<'a> {
    child: Child,
    lines: Receiver<String>,
    command: String,
    /// Dropped once the shell has ended.
    pub(crate) cleanup: Option<Guard<'a>>,
}

impl Shell<'_> {
    /// Returns once the shell that `ssh` starts is answering.
    #[track_caller]
    pub(crate) fn open(mut ssh: Command) -> Self {
        let (reader, writer) = io::pipe().expect("cannot make a pipe");
        let child = ssh
            .stdin(Stdio::piped())
            .stderr(writer.try_clone().expect("cannot copy a pipe"))
            .stdout(writer)
            .spawn()
            .expect("cannot run ssh");
        // It holds the pipe's other end, which would hide the shell's exit.
        drop(ssh);
        let (sender, lines) = mpsc::channel();
        thread::spawn(move || {
            let mut lines = BufReader::new(reader).lines().map_while(Result::ok);
            lines.try_for_each(|line| sender.send(line))
        });
        let mut shell = Self {
            child,
            lines,
            command: String::new(),
            cleanup: None,
        };
        shell.run("true");
        shell
    }

    /// Runs a command in this very shell, and returns its trimmed output.
    #[track_caller]
    pub fn run(&mut self, command: &str) -> String {
        self.try_run(command).text()
    }

    /// As [`Shell::run`], for a command that may fail. Both of the result's streams hold both of
    /// the command's.
    #[track_caller]
    pub fn try_run(&mut self, command: &str) -> Output {
        self.start(command);
        self.finish()
    }

    /// The minors that this shell can open now.
    #[track_caller]
    pub fn opens(&mut self) -> Vec<u32> {
        opened(&self.run("gpu-probe"))
    }

    /// Types a command without waiting for its end.
    pub fn start(&mut self, command: &str) {
        self.command = command.into();
        let line = format!(
            "eval {} </dev/null 2>&1; echo \"{END}$?\"\n",
            quote(command)
        );
        let stdin = self.child.stdin.as_mut().expect("the shell is open");
        // A shell that has gone is reported when its answer is read, with its last words.
        let _ = stdin.write_all(line.as_bytes());
    }

    /// The next line from the command that was started.
    #[track_caller]
    pub fn read_line(&mut self) -> String {
        let line = self.lines.recv_timeout(DEADLINE);
        line.unwrap_or_else(|error| panic!("no line from `{}`: {error}", self.command))
    }

    /// Waits for the command that was started.
    #[track_caller]
    pub fn finish(&mut self) -> Output {
        let (start, mut text) = (Instant::now(), String::new());
        loop {
            let left = DEADLINE.saturating_sub(start.elapsed());
            let line = match self.lines.recv_timeout(left) {
                Ok(line) => line,
                Err(error) => panic!("`{}` did not end: {error}\n{text}", self.command),
            };
            let Some((last, status)) = line.split_once(END) else {
                text += &line;
                text.push('\n');
                continue;
            };
            text += last;
            return Output {
                command: self.command.clone(),
                status: status.parse().expect("bash prints a status as a number"),
                bytes: text.clone().into(),
                stderr: text.clone(),
                stdout: text,
            };
        }
    }
}

impl Drop for Shell<'_> {
    fn drop(&mut self) {
        // At the end of its input the shell logs out by itself, unless a command is still running.
        drop(self.child.stdin.take());
        let patience = DEADLINE / if thread::panicking() { 60 } else { 6 };
        if !poll(patience, || !matches!(self.child.try_wait(), Ok(None))) {
            // `timeout` passes SIGTERM on to ssh; SIGKILL would leave ssh behind.
            let _ = Command::new("kill")
                .arg(self.child.id().to_string())
                .status();
            let _ = self.child.wait();
        }
    }
}
