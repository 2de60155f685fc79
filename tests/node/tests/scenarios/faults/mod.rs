//! The promises under faults and load. `make test-faults` runs all of these and prints its counts.

mod load;
pub mod no_gap;
mod no_lock_out;
mod no_loss;
mod upgrade;
