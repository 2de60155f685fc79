//! `USER_JOB_WRAPPER`. It runs as the job's owner and decides nothing.

use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::time::Duration;
use std::{env, fs, thread};

use crate::error::{Cannot, Error, Kind, Result};
use crate::host::output::complain;
use crate::scheduler::Hook;
use crate::{daemon, gate, store};

pub static HOOK: Hook = Hook { name: "condor-wrapper", run };

/// A link to the wrapper that the site had, if it had one.
pub const SITE_WRAPPER: &str = "/etc/gpu-gate/htcondor/site-wrapper";
const LONGEST_PAUSE: Duration = Duration::from_secs(5);

fn run(job: Vec<OsString>) -> Result<()> {
    let mut words = fs::read_link(SITE_WRAPPER).map(OsString::from).into_iter().chain(job);
    let program = words.next().ok_or_else(|| Error::invalid("no job was given").fix("only HTCondor runs this hook"))?;
    let mut command = Command::new(&program);
    command.args(words).envs(claim().map(|visible| ("CUDA_VISIBLE_DEVICES", visible)));
    Err(command.exec()).cannot(|| format!("run {}", program.display())).inspect_err(|error| {
        // This is how a wrapper tells the starter that the job never ran.
        if let Some(file) = env::var_os("_CONDOR_WRAPPER_ERROR_FILE") {
            let _ = fs::write(file, format!("{error}\n"));
        }
    })
}

/// Returns the job's `CUDA_VISIBLE_DEVICES`, or `None` if the gate has no say in it. A wrapper that
/// exits loses its job, so every failure is waited out.
fn claim() -> Option<String> {
    let (mut said, mut pause) = (None, Duration::from_millis(250));
    while store::keeps_jobs() {
        match daemon::client::claim() {
            Ok(visible) => return Some(visible),
            Err(error) if error.kind == Kind::NotAuthorized || gate::is_lifted() => return None,
            Err(error) if said.as_ref() == Some(&error) => {}
            Err(error) => complain(format!("this job is waiting for its GPUs: {}", said.insert(error))),
        }
        thread::sleep(pause);
        pause = LONGEST_PAUSE.min(pause * 2);
    }
    None
}
