//! Asking Docker, and taking its socket over. Nothing here calls the gate.

#![forbid(unsafe_code)]

pub mod api;
pub mod gpu_requests;
pub mod http;
pub mod site;
pub mod socket;
