//! gpu-gate makes the kernel refuse GPUs to everything but batch jobs and grants.
//!
//! Data flows one way. An event changes a record in `store`; `policy` turns the records, the
//! config and the GPUs that `gpu` found into rules; `filter` writes the difference to the kernel.
//! `gate` is that path, and everything else calls it.
//!
//! The product's interfaces are the command, the config and D-Bus. This library exports only what
//! the binary needs.

mod cli;
mod daemon;
mod error;
mod filter;
mod gate;
mod gpu;
mod host;
#[cfg(test)]
mod native;
#[cfg(test)]
mod parser_tests;
mod policy;
mod report;
mod scheduler;
mod setup;
mod store;
mod text;

pub use cli::main;
