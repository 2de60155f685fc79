//! Messages to a user's terminals, as `write` sends them.

use std::fs::{self, OpenOptions};
use std::io::Write;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};

use crate::text::printable;

pub fn tell(uid: u32, message: &str) {
    let text = format!("\r\ngpu-gate: {}\r\n", printable(message));
    let terminals = ["/dev/pts/[0-9]*", "/dev/tty[0-9]*", "/dev/ttyS[0-9]*"].map(glob::glob);
    for path in terminals.into_iter().flatten().flatten().flatten() {
        if fs::metadata(&path).is_ok_and(|terminal| terminal.uid() == uid) {
            // A terminal that is stopped or full loses the message rather than holding us up.
            let open = OpenOptions::new()
                .write(true)
                .custom_flags(libc::O_NOCTTY | libc::O_NONBLOCK)
                .open(path);
            let _ = open.and_then(|mut terminal| terminal.write_all(text.as_bytes()));
        }
    }
}
