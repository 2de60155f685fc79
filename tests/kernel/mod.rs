//! Tests of the real filter in this machine's own kernel, on a scratch cgroup that holds nothing
//! else. They need root, so plain `cargo test` ignores them.

mod bench;
mod denials;
mod model;
mod paths;
mod scratch;
mod stages;
