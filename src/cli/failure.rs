//! Reporting a wrong command line or a failed command, as text or as JSON.
//!
//! Both forms go to standard error, so that no script takes an error for a result.

use std::ffi::OsString;
use std::io::Write;
use std::process::ExitCode;

use clap::{CommandFactory, FromArgMatches};

use super::args::{Cli, Command};
use crate::error::{Error, Result};
use crate::host::output::print_error;

const WRONG_USAGE: u8 = 2;

/// The command, and whether it has `--json`. An error has been printed already.
pub fn parse(arguments: &[OsString]) -> Result<(Command, bool), ExitCode> {
    let parsed = Cli::command()
        .try_get_matches_from(arguments)
        .and_then(|matches| {
            let wants_json = matches
                .subcommand()
                .is_some_and(|(_, flags)| matches!(flags.try_get_one("json"), Ok(Some(true))));
            Ok((Cli::from_arg_matches(&matches)?.command, wants_json))
        });
    parsed.map_err(|error| {
        let mut options = arguments.iter().take_while(|word| *word != "--");
        if !error.use_stderr() || !options.any(|word| word == "--json") {
            error.exit();
        }
        print_as_json(&usage_error(&error));
        ExitCode::from(WRONG_USAGE)
    })
}

/// clap's first paragraph says what is wrong.
fn usage_error(error: &clap::Error) -> Error {
    let text = error.render().to_string();
    let first = text.split("\n\n").next().unwrap_or_default();
    let words: Vec<&str> = first
        .trim_start_matches("error:")
        .split_whitespace()
        .collect();
    Error::invalid(words.join(" ")).fix("see --help")
}

pub fn exit_code(outcome: Result<()>, wants_json: bool) -> ExitCode {
    match outcome {
        Ok(()) => return ExitCode::SUCCESS,
        Err(error) if wants_json => print_as_json(&error),
        Err(error) => print_error(error),
    }
    ExitCode::FAILURE
}

fn print_as_json(error: &Error) {
    match crate::text::json(&serde_json::json!({ "error": error })) {
        Ok(line) => _ = writeln!(std::io::stderr(), "{line}"),
        Err(_) => print_error(error),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn words(line: &str) -> Vec<OsString> {
        line.split(' ').map(Into::into).collect()
    }

    #[test]
    fn only_our_own_flag_asks_for_json() {
        let wants_json = |line| parse(&words(line)).ok().map(|(_, json)| json);
        assert_eq!(wants_json("gpu-gate revoke 7 --json"), Some(true));
        assert_eq!(wants_json("gpu-gate revoke 7"), Some(false));
        assert_eq!(wants_json("gpu-gate run python a.py --json"), Some(false));
    }

    #[test]
    fn a_natural_slip_is_told_the_right_flag() {
        for (line, flag) in [
            ("gpu-gate revoke alice", "--user NAME"),
            ("gpu-gate extend 2 --for 1h", "say --by"),
        ] {
            let wrong = Cli::command().try_get_matches_from(words(line));
            let said = usage_error(&wrong.unwrap_err()).message;
            assert!(said.contains(flag), "{said}");
        }
    }

    #[test]
    fn a_usage_error_is_one_line_that_names_the_flag() {
        let wrong = Cli::command().try_get_matches_from(words("gpu-gate check --host --json"));
        assert_eq!(
            usage_error(&wrong.unwrap_err()).message,
            "the following required arguments were not provided: --config <FILE>"
        );
    }
}
