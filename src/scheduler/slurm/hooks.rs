//! The names of our hooks, and their keys in slurm.conf.

use crate::scheduler::Hook;

pub const PROLOG: Hook = Hook {
    name: "slurm-prolog",
};
pub const EPILOG: Hook = Hook {
    name: "slurm-epilog",
};
pub const TASK_PROLOG: Hook = Hook {
    name: "slurm-task-prolog",
};
pub static ALL: [Hook; 3] = [PROLOG, EPILOG, TASK_PROLOG];

pub fn key_of(hook: &Hook) -> &'static str {
    match *hook {
        PROLOG => "Prolog",
        EPILOG => "Epilog",
        _ => "TaskProlog",
    }
}
