//! gpu-gate makes the kernel refuse GPUs to everything but batch jobs and grants.
//!
//! The modules are layers, and each imports only those before it in `tests/layers.rs`.
//! `docs/development/architecture.md` says what each one does.
//!
//! The product's interfaces are the command, the config and D-Bus. This library exports only what
//! the binary needs.

mod bus;
mod check;
mod cli;
mod container;
mod daemon;
mod error;
mod filter;
mod gate;
mod gpu;
mod hooks;
mod host;
mod memory;
mod policy;
mod proxy;
mod report;
mod scheduler;
mod selftest;
mod setup;
mod store;
mod text;
mod wiring;

// These tests are compiled into the library, so that it need not export what they use.
#[cfg(test)]
#[path = "../tests/kernel/mod.rs"]
mod kernel_tests;
#[cfg(test)]
#[path = "../tests/stored/mod.rs"]
mod stored_format_tests;

pub use cli::main;
