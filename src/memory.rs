//! Giving memory back to the system.

#![allow(unsafe_code)]

/// glibc keeps what has been freed, so without this the daemon would stay at the size of its
/// largest transaction.
pub fn release_unused() {
    // SAFETY: malloc_trim takes no pointer, may be called from any thread, and releases only memory
    // that is free.
    #[cfg(target_env = "gnu")]
    unsafe {
        libc::malloc_trim(0);
    }
}
