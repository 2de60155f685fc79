//! `pam_gpu_gate.so` tells the daemon of a new session and shows its notice.
//!
//! It decides nothing: the kernel refuses GPUs with or without it. So whatever happens it returns
//! `PAM_IGNORE`, which can neither fail a stack nor satisfy one.

mod bus;

use std::ffi::CStr;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::Path;
use std::time::Duration;

use pam::constants::{PAM_SILENT, PAM_TEXT_INFO, PamFlag, PamResultCode};
use pam::conv::Conv;
use pam::items::{Tty, User};
use pam::module::{PamHandle, PamHooks};

/// The address is fixed, because under su the environment is the user's.
const SYSTEM_BUS: &str = "/run/dbus/system_bus_socket";
const LOGIN_TIMEOUT: Duration = Duration::from_secs(2);

struct Module;

impl PamHooks for Module {
    fn sm_open_session(pam: &mut PamHandle, _args: Vec<&CStr>, flags: PamFlag) -> PamResultCode {
        let _ = catch_unwind(AssertUnwindSafe(|| open_session(pam, flags)));
        PamResultCode::PAM_IGNORE
    }
}

#[allow(unsafe_code)]
mod exports {
    use super::Module;

    pam::pam_hooks!(Module);
}

fn open_session(pam: &PamHandle, flags: PamFlag) -> Option<()> {
    let user = pam.get_item::<User>().ok()??;
    let tty = pam.get_item::<Tty>().ok().flatten();
    let terminal = flags & PAM_SILENT == 0 && tty.is_some_and(|tty| is_terminal(tty.to_bytes()));
    let notice = bus::login(
        Path::new(SYSTEM_BUS),
        user.to_str().ok()?,
        terminal,
        LOGIN_TIMEOUT,
    )
    .ok()?;
    if terminal && !notice.is_empty() {
        pam.get_item::<Conv>()
            .ok()??
            .send(PAM_TEXT_INFO, &notice)
            .ok()?;
    }
    Some(())
}

/// sshd opens the session before it knows of a terminal, and calls that `ssh`. It then shows our
/// message with the message of the day, and so not to commands, scp or sftp.
fn is_terminal(tty: &[u8]) -> bool {
    tty == b"ssh"
        || ["/dev/", "tty", "pts/"]
            .iter()
            .any(|start| tty.starts_with(start.as_bytes()))
}
