//! gpu-gate.
