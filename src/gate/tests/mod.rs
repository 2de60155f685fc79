//! The gate on a made-up machine, with its records in a scratch directory. None of this needs root.

mod cleanups;
mod config;
mod containers;
mod faults;
mod jobs;
mod machine;
mod model;
mod queue;
mod rig;
mod switch;
mod time;
