//! The D-Bus interface as both of its ends know it: names, types, and the client.

#![forbid(unsafe_code)]

pub mod client;
pub mod wire;

pub const NAME: &str = "org.gpugate.Gate1";
pub const INTERNAL: &str = "org.gpugate.Gate1.Internal";
pub const OBJECT: &str = "/org/gpugate/Gate1";

/// The message of a refusal that passes as soon as the user's other calls have returned.
pub const TOO_MANY_CALLS: &str = "too many calls at once";
