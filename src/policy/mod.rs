//! Who may open what. Nothing here does I/O or reads a clock.

#![forbid(unsafe_code)]

pub mod allocation;
pub mod borrow;
pub mod cgroup;
pub mod cleanup;
pub mod config;
pub mod conflict;
pub mod containers;
pub mod deadline;
pub mod decision;
pub mod denials;
pub mod drain;
pub mod event;
pub mod expiry;
pub mod history;
pub mod inventory;
pub mod lending;
pub mod login;
pub mod occupancy;
pub mod processes;
pub mod records;
pub mod replay;
pub mod rights;
pub mod rules;
pub mod select;
pub mod services;
pub mod subuids;
pub mod system_users;
pub mod time;
pub mod verdict;
pub mod visible;
pub mod world;

#[cfg(test)]
pub mod fixtures;
#[cfg(test)]
mod parser_tests;
