//! Standard output and standard error.

use std::fmt::Display;
use std::io::Write;

/// Prints a line. Colours reach only a terminal that wants them, and a closed pipe ends the
/// output without a word but not the work.
pub fn print_line(line: impl Display) {
    try_print_line(line);
}

/// Returns whether anyone is still reading.
pub fn try_print_line(line: impl Display) -> bool {
    match writeln!(anstream::stdout().lock(), "{line}") {
        Err(error) if error.kind() != std::io::ErrorKind::BrokenPipe => {
            print_error(format!("cannot write the output: {error}"));
            std::process::exit(1)
        }
        written => written.is_ok(),
    }
}

pub fn print_error(message: impl Display) {
    let _ = writeln!(std::io::stderr(), "gpu-gate: {message}");
}
