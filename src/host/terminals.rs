//! Messages to users' terminals, as `write` sends them.

use std::collections::BTreeMap;
use std::fs::{self, OpenOptions};
use std::io::Write;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};

use crate::text::printable;

const TERMINALS: [&str; 3] = ["/dev/pts/[0-9]*", "/dev/tty[0-9]*", "/dev/ttyS[0-9]*"];

/// Sends each message to every terminal of the uid beside it.
pub fn tell(messages: &[(u32, String)]) {
    if messages.is_empty() {
        return;
    }
    let mut texts: BTreeMap<u32, String> = BTreeMap::new();
    for (uid, message) in messages {
        *texts.entry(*uid).or_default() += &format!("\r\ngpu-gate: {}\r\n", printable(message));
    }
    for path in TERMINALS
        .into_iter()
        .flat_map(glob::glob)
        .flatten()
        .flatten()
    {
        let Ok(terminal) = fs::metadata(&path) else {
            continue;
        };
        if let Some(text) = texts.get(&terminal.uid()) {
            // A terminal that is stopped or full loses the message rather than holding us up.
            let open = OpenOptions::new()
                .write(true)
                .custom_flags(libc::O_NOCTTY | libc::O_NONBLOCK)
                .open(path);
            let _ = open.and_then(|mut terminal| terminal.write_all(text.as_bytes()));
        }
    }
}
