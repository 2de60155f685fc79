//! The test node.
