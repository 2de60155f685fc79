//! Running the child that calls NVML. There is at most one on the host. It outlives a caller who
//! cannot wait, and stores its answer for the next.

use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use rustix::fs::{Access, access};
use rustix::process::{Signal, getpid, kill_process};

use super::record::{Asking, Record, too_slow, unavailable};
use super::{Answer, Question, Reading, library};
use crate::error::{Cannot, Result};
use crate::host;
use crate::host::command::{Attempt, Program};
use crate::policy::inventory::Inventory;
use crate::policy::processes::SeenProcess;
use crate::policy::rights::is_nvidia_gpu;
use crate::store::Store;

pub const LONGEST_LIFE: Duration = Duration::from_secs(120);
const NAME: &std::ffi::CStr = c"gpu-gate-nvml";
const CRASHED: &str = "it crashed";

/// It has every GPU open, which is of interest to nobody.
pub fn is_our_child(process: &SeenProcess) -> bool {
    process.user.uid == 0 && process.name.as_bytes() == NAME.to_bytes()
}

/// Needs root.
pub fn ask(store: &Store, inventory: &Inventory, question: Question) -> Result<Answer> {
    let call = Asking {
        nodes: inventory.all_nodes(),
        started: host::since_boot(),
    };
    if !store.is_set_up()? {
        return ask_without_storing(&call, question.patience);
    }
    let record = load(store)?;
    if let Some(answer) = record.sufficient(&call, question) {
        return answer;
    }
    let waiting_since = record.waiting_since(&call);
    let lock = store.open_nvml_lock()?;
    let has_lock = host::wait_until(time_left(waiting_since, question), || {
        lock.try_lock().is_ok()
    });
    let mut record = load(store)?;
    if let Some(answer) = record.sufficient(&call, question) {
        return answer;
    }
    if !has_lock {
        return record.stand_in(&call, question);
    }

    record.running = Some(Asking {
        started: host::since_boot(),
        ..call.clone()
    });
    store.nvml().overwrite(&record)?;
    // The lock passes to the child, and ends with it.
    let child = program(inventory)?.start(lock)?;
    if !child.ends_within(time_left(call.started, question)) {
        return record.stand_in(&call, question);
    }
    let answer = load(store)?.sufficient(&call, question);
    answer.unwrap_or_else(|| Err(unavailable(CRASHED)))
}

fn load(store: &Store) -> Result<Record> {
    Ok(store.nvml().load_if_valid()?.unwrap_or_default())
}

fn time_left(since: Duration, question: Question) -> Duration {
    (since + question.patience).saturating_sub(host::since_boot())
}

/// NVML makes the nodes that are missing, which the daemon's sandbox would forbid. And from where
/// some GPUs are refused it would leave those out. In both cases systemd runs the child.
fn program(inventory: &Inventory) -> Result<Program> {
    let nvidias = inventory
        .units()
        .filter(|&unit| is_nvidia_gpu(inventory.gpu(unit).device));
    let mut nodes = nvidias
        .map(|unit| inventory.own_node(unit))
        .chain(["/dev/nvidiactl".to_owned()]);
    if nodes.all(|node| access(node, Access::EXISTS).is_ok()) {
        return Ok(Program::new("/proc/self/exe").args(["nvml", "--store"]));
    }
    let binary = std::env::current_exe().cannot(|| "find this program")?;
    let program = Program::new(binary).args(["nvml", "--store"]);
    Ok(program.timeout(LONGEST_LIFE * 2).through_systemd())
}

/// Before setup, looking must leave nothing behind.
fn ask_without_storing(call: &Asking, patience: Duration) -> Result<Answer> {
    let child = Program::new("/proc/self/exe")
        .args(["nvml"])
        .timeout(patience);
    let Attempt::Finished(child) = child.attempt()? else {
        return Err(too_slow(patience));
    };
    let readings: Result<Vec<Reading>, String> =
        serde_json::from_str(&child.stdout).unwrap_or(Err(CRASHED.to_owned()));
    Ok(Answer {
        asked_at: call.started,
        readings: readings.map_err(|cause| unavailable(&cause))?,
    })
}

/// The child's work.
pub fn read() -> Result<Vec<Reading>, String> {
    let _ = rustix::thread::set_name(NAME);
    let (sender, receiver) = mpsc::channel();
    thread::spawn(move || sender.send(library::read_all().map_err(library::describe)));
    match receiver.recv_timeout(LONGEST_LIFE) {
        Ok(readings) => readings,
        Err(mpsc::RecvTimeoutError::Timeout) => {
            Err(format!("no answer in {} s", LONGEST_LIFE.as_secs()))
        }
        Err(mpsc::RecvTimeoutError::Disconnected) => Err(CRASHED.to_owned()),
    }
}

/// The work of a child that holds the lock.
pub fn read_and_store(store: &Store) -> Result<()> {
    let started = host::since_boot();
    let readings = read();
    let finished = host::since_boot();
    // The setup may have been undone meanwhile.
    if store.is_set_up()? {
        let mut record = load(store)?;
        record.finish(readings, finished);
        store.nvml().overwrite(&record)?;
    }
    if finished >= started + LONGEST_LIFE {
        // An ordinary exit would run the hung library's own handlers.
        kill_process(getpid(), Signal::KILL).cannot(|| "exit")?;
    }
    Ok(())
}
