//! Slurm's commands as a user runs them: under their own name, limits and environment.

use std::ffi::OsString;
use std::io::{BufRead, BufReader, IsTerminal};
use std::process::{Command, Stdio};
use std::time::Duration;

use super::request::{minutes, word_after};
use crate::error::{Cannot, Error, Result};

pub(super) const JOB_NAME: &str = "gpu-gate-borrow";

pub struct UsersRequest<'a> {
    pub node: &'a str,
    pub gpus: usize,
    /// Without it, the partition's default applies.
    pub length: Option<Duration>,
    /// Without it, the job waits for as long as it takes.
    pub patience: Option<Duration>,
    pub partition: Option<&'a str>,
    pub account: Option<&'a str>,
}

fn client(name: &str) -> Command {
    let mut command = Command::new(name);
    // In the shell of an salloc, these would make it a step of that job.
    command.env_remove("SLURM_JOB_ID").env_remove("SLURM_JOBID");
    command
}

impl UsersRequest<'_> {
    fn command(&self, name: &str, minutes: Option<u64>) -> Command {
        let mut command = client(name);
        command.args([
            format!("--nodelist={}", self.node),
            format!("--gres=gpu:{}", self.gpus),
            "--ntasks=1".to_owned(),
        ]);
        command.args(minutes.map(|minutes| format!("--time={minutes}")));
        command.args(
            self.patience
                .map(|time| format!("--immediate={}", time.as_secs().max(1))),
        );
        command.args(self.partition.map(|name| format!("--partition={name}")));
        command.args(self.account.map(|name| format!("--account={name}")));
        command
    }

    pub fn srun(&self, program: &[OsString]) -> Command {
        let mut srun = self.command(
            "srun",
            self.length.map(|length| length.as_secs().div_ceil(60)),
        );
        if std::io::stdin().is_terminal() && std::io::stdout().is_terminal() {
            srun.arg("--pty");
        }
        srun.arg("--").args(program);
        srun
    }

    /// Waits for an allocation whose Prolog has run here, and returns its id. `show` is given what
    /// Slurm says meanwhile.
    pub fn allocate(&self, show: impl Fn(&str)) -> Result<String> {
        let mut salloc = self.command("salloc", self.length.map(minutes));
        salloc.args(["--no-shell", &format!("--job-name={JOB_NAME}")]);
        let mut child = salloc
            .stdin(Stdio::null())
            .stderr(Stdio::piped())
            .spawn()
            .cannot(|| "run salloc")?;
        let mut id = None;
        let said = child
            .stderr
            .take()
            .into_iter()
            .flat_map(|said| BufReader::new(said).lines());
        for line in said.map_while(std::io::Result::ok) {
            match word_after(&line, "Granted job allocation ") {
                Some(granted) => id = Some(granted.to_owned()),
                None => show(&line),
            }
        }
        child.wait().cannot(|| "wait for salloc")?;
        let id = id.ok_or_else(|| Error::failed("Slurm did not allocate the GPUs"))?;
        let step = client("srun")
            .args(["--jobid", &id, "--ntasks=1", "/bin/true"])
            .stdin(Stdio::null())
            .status();
        if !step.is_ok_and(|status| status.success()) {
            cancel(&id);
            return Err(Error::failed(format!(
                "Slurm job {id} could not start a step, and is cancelled"
            )));
        }
        Ok(id)
    }
}

/// scancel itself says if it fails.
pub fn cancel(id: &str) {
    let _ = client("scancel").arg(id).status();
}
