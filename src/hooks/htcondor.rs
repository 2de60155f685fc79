//! `USER_JOB_WRAPPER`. It runs as the job's owner and decides nothing.

use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::time::Duration;
use std::{env, fs, thread};

use super::{CUDA, numbers_from_zero};
use crate::bus::client::{self, Claim};
use crate::error::{Cannot, Error, Result};
use crate::gate::Gate;
use crate::host::output::print_error;
use crate::policy::visible::{is_uuid_list, parse_numbers};
use crate::scheduler::htcondor::SITE_WRAPPER;

const LONGEST_PAUSE: Duration = Duration::from_secs(5);

pub fn run(gate: &Gate, job: Vec<OsString>) -> Result<()> {
    let mut words = fs::read_link(SITE_WRAPPER)
        .map(OsString::from)
        .into_iter()
        .chain(job);
    let program = words
        .next()
        .ok_or_else(|| Error::invalid("no job was given").fix("only HTCondor runs this hook"))?;
    let mut command = Command::new(&program);
    command.args(words);
    if let Some(visible) = claim(gate)
        && !gate.is_open_to_all()
    {
        command.envs(corrections(&visible, &|name| env::var(name).ok()));
    }
    let failure = Err(command.exec()).cannot(|| format!("run {}", program.display()));
    // This is how a wrapper tells the starter that the job never ran.
    if let Err(error) = &failure
        && let Some(file) = env::var_os("_CONDOR_WRAPPER_ERROR_FILE")
    {
        let _ = fs::write(file, format!("{error}\n"));
    }
    failure
}

/// The variables to set in a job whose GPUs are `visible`. What HTCondor got right is left alone.
fn corrections(
    visible: &str,
    variable: &dyn Fn(&str) -> Option<String>,
) -> Vec<(&'static str, String)> {
    let gpus: Vec<&str> = visible.split_terminator(',').collect();
    let mut corrections = Vec::new();
    // HTCondor's UUIDs may be cut short, as CUDA allows.
    let given = variable(CUDA)
        .filter(|given| is_uuid_list(given))
        .unwrap_or_default();
    let given: Vec<&str> = given.split_terminator(',').map(str::trim).collect();
    let is_given = |gpu: &&str| given.iter().any(|uuid| gpu.starts_with(uuid));
    if gpus.is_empty() || given.len() != gpus.len() || !gpus.iter().all(is_given) {
        corrections.push((CUDA, visible.to_owned()));
    }
    for name in ["GPU_DEVICE_ORDINAL", "ROCR_VISIBLE_DEVICES"] {
        if variable(name)
            .and_then(|value| parse_numbers(&value))
            .is_some_and(|numbers| numbers.len() == gpus.len())
        {
            corrections.push((name, numbers_from_zero(gpus.len())));
        }
    }
    corrections
}

/// Returns the job's `CUDA_VISIBLE_DEVICES`, or `None` if the gate has no say in it. A wrapper that
/// exits loses its job, so every failure is waited out.
fn claim(gate: &Gate) -> Option<String> {
    let mut last_error = None;
    let mut pause = Duration::from_millis(250);
    while gate.store.hooks_are_active() != Ok(false) {
        match client::claim() {
            Ok(Claim::Granted(visible)) => return Some(visible),
            Ok(Claim::NotInASlot) => return None,
            Err(_) if gate.is_open_to_all() => return None,
            Err(error) if last_error.as_ref() == Some(&error) => {}
            Err(error) => {
                print_error(format!("this job is waiting for its GPUs: {error}"));
                last_error = Some(error);
            }
        }
        thread::sleep(pause);
        pause = LONGEST_PAUSE.min(pause * 2);
    }
    None
}

#[cfg(test)]
mod tests {
    use super::*;

    fn corrected(visible: &str, given: &str) -> Vec<String> {
        let variable = |name: &str| (name != "ROCR_VISIBLE_DEVICES").then(|| given.to_owned());
        corrections(visible, &variable)
            .into_iter()
            .map(|(_, value)| value)
            .collect()
    }

    #[test]
    fn htcondors_own_uuids_stay_and_its_numbers_are_counted_afresh() {
        assert!(corrected("GPU-aaaa,GPU-bbbb", "GPU-bb, GPU-aa").is_empty());
        assert_eq!(corrected("0,1", "4,6"), ["0,1", "0,1"]);
        assert_eq!(corrected("GPU-aaaa", "GPU-aaaa,GPU-bbbb"), ["GPU-aaaa"]);
        assert_eq!(corrected("", "10000"), [""]);
    }
}
