//! Scenarios on real OpenPBS. No distribution packages it, so they are ignored unless asked for:
//! `PBS_ROOT=DIR cargo test -p gpu-gate-node --test pbs -- --ignored`, where DIR holds what
//! `/opt/pbs` does, built for the node's release.

mod complex;
mod jobs;
mod setup;
