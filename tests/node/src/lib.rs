//! Builds and drives the QEMU node on which gpu-gate's scenarios run.
//! See `docs/development/testing.md`.
//!
//! This is test code: whatever goes wrong panics, with the command and its output.

mod guard;
mod machine;
mod node;
mod output;
mod probe;
mod product;
mod shell;
mod slurm;
mod spec;
mod ssh;
mod user;
mod wait;

pub use guard::Guard;
pub use machine::Machine;
pub use node::Node;
pub use output::Output;
pub use probe::{ALL, Counts, NONE, opened};
pub use product::{DEB, Grant};
pub use shell::Shell;
pub use slurm::{Batch, Job, Step, cancel_jobs_of};
pub use spec::{Link, Spec, cache};
pub use ssh::quote;
pub use user::User;
pub use wait::{wait_for, wait_for_within};
