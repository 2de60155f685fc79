//! The real filter in this machine's own kernel, on a scratch cgroup that holds nothing else.
//! These need root, so plain `cargo test` ignores them.

mod bench;
mod model;
mod scratch;
