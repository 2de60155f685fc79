//! `make fuzz` feeds this to the parser of the requests that users send to Docker.

#![cfg_attr(fuzzing, no_main)]

#[cfg(fuzzing)]
#[allow(dead_code)]
#[path = "../../src/container/http.rs"]
mod http;

#[cfg(fuzzing)]
libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let _ = http::check_round_trip(bytes);
});

#[cfg(not(fuzzing))]
fn main() -> std::process::ExitCode {
    eprintln!("run this with `make fuzz`");
    std::process::ExitCode::FAILURE
}
