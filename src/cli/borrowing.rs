//! `run`, `borrow` and `release`.

use std::io::ErrorKind;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::time::Duration;

use jiff::tz::TimeZone;

use super::args::{Borrow, Run};
use super::lending::labels;
use super::table::wrap;
use super::waiting::Request;
use super::{print_error, print_json, print_line, reclaim};
use crate::bus::client;
use crate::error::{Error, Result};
use crate::gate::Gate;
use crate::policy::borrow::Kind;
use crate::report::borrowing::Progress;
use crate::report::{GrantView, term, term_in};
use crate::scheduler::slurm::user::{self, UsersRequest};
use crate::text::quoted;

fn unexpected() -> Error {
    Error::failed("cannot read the daemon's answer")
}

fn for_slurm<'a>(request: &'a Request, node: &'a str) -> UsersRequest<'a> {
    UsersRequest {
        node,
        gpus: request.wish.count.unwrap_or(1) as usize,
        length: request.length,
        patience: request.patience,
        partition: request.wish.partition.as_deref(),
        account: request.wish.account.as_deref(),
    }
}

/// The command takes this process over, so its signals, terminal and exit status are its own.
pub fn run(gate: &Gate, args: &Run) -> Result<()> {
    let request = Request::new(Kind::Run, &args.wish)?;
    // Finding the zone reads many files, which should not keep a GPU idle after a wait.
    let zone = TimeZone::system();
    let mut command = match request.wait_for_turn(gate)? {
        Progress::Running {
            job,
            visible_devices,
        } => {
            let until = job.until.ok_or_else(unexpected)?;
            let seconds = until.duration_since(jiff::Timestamp::now()).as_secs() + 1;
            print_error(format!(
                "running on {} {}.",
                labels(&job.gpus),
                term_in(zone, until, seconds.max(0) as u64)
            ));
            let mut command = Command::new(&args.command[0]);
            command
                .args(&args.command[1..])
                .env("CUDA_VISIBLE_DEVICES", visible_devices);
            if std::env::var_os("CUDA_DEVICE_ORDER").is_none() {
                command.env("CUDA_DEVICE_ORDER", "PCI_BUS_ID");
            }
            command
        }
        Progress::AskSlurm { node, .. } => for_slurm(&request, &node).srun(&args.command),
        _ => return Err(unexpected()),
    };
    let error = command.exec();
    print_error(format!(
        "cannot run {}: {error}",
        quoted(&command.get_program().to_string_lossy())
    ));
    // As a shell would.
    std::process::exit(if error.kind() == ErrorKind::NotFound {
        127
    } else {
        126
    })
}

pub fn borrow(gate: &Gate, args: &Borrow) -> Result<()> {
    let request = Request::new(Kind::Borrow, &args.wish)?;
    let grant = match request.wait_for_turn(gate)? {
        Progress::Granted { grant } => grant,
        Progress::AskSlurm { node, seconds } => {
            through_slurm(&request, &node, Duration::from_secs(seconds))?
        }
        _ => return Err(unexpected()),
    };
    if args.format.json {
        return print_json(&grant);
    }
    let id = grant.id;
    print_line(format!(
        "Grant {id}: you have {} {}.",
        labels(&grant.gpus),
        term(grant.until, grant.seconds_left)
    ));
    let ending = match &grant.placeholder_job {
        Some(job) => format!(
            "Slurm charges it to your job {job}. `gpu-gate release` gives it back. When it ends, programs that are still on it are ended."
        ),
        None => format!(
            "`gpu-gate extend {id} --by 1h` makes it longer, and `gpu-gate release` gives it back. Once it has ended, programs that are still on it are ended when someone needs the GPU."
        ),
    };
    let numbering = "Your programs number their GPUs from 0, so leave CUDA_VISIBLE_DEVICES unset.";
    print_line(wrap(&format!("{numbering} {ending}"), 0));
    Ok(())
}

fn through_slurm(request: &Request, node: &str, length: Duration) -> Result<GrantView> {
    let allocation = UsersRequest {
        length: Some(length),
        ..for_slurm(request, node)
    };
    let job = allocation.allocate(|line| print_error(line))?;
    let mut options = request.options();
    options.insert("job", job.clone().into());
    let tied = client::ask_for_gpus(Kind::Borrow, &[], Some(length), &options);
    match tied.inspect_err(|_| user::cancel(&job))? {
        Progress::Granted { grant } => Ok(grant),
        _ => Err(unexpected()),
    }
}

pub fn release(gate: &Gate, ids: &[u64]) -> Result<()> {
    let outcome = client::release(ids, gate.settings()?.grace)?;
    for grant in &outcome.revoked {
        print_line(format!(
            "You have given back {} (grant {}).",
            labels(&grant.gpus),
            grant.id
        ));
    }
    for process in &outcome.ended {
        print_line(wrap(&format!("Ended {process}."), 0));
    }
    for process in &outcome.left {
        print_line(wrap(
            &format!(
                "Still running: {process}. Please stop it, so that the next person gets an empty GPU."
            ),
            0,
        ));
    }
    for note in &outcome.notes {
        print_line(wrap(note, 0));
    }
    reclaim::check_finished(&outcome)
}
