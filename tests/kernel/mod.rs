//! Tests of the real filter in this machine's own kernel, on a scratch cgroup that holds nothing
//! else. They need root, so plain `cargo test` ignores them.

mod bench;
mod model;
mod paths;
mod probe_child;
mod real_gpu;
mod scratch;
mod stages;
