//! What the PAM module does to a login, and what it must not.

use gpu_gate_node::{ALL, NONE, Node, opened};

use crate::support::without_pam_systemd;

const ALICES_SLICE: &str = "0::/user.slice/user-1001.slice/";
const WHERE_AND_WHAT: &str = "grep ^0:: /proc/self/cgroup; gpu-probe";

#[test]
fn a_login_without_pam_systemd_lands_in_its_users_slice() {
    let node = Node::shared();
    let _pam = without_pam_systemd(&node);
    let report = node.user("alice").run(WHERE_AND_WHAT);
    assert!(report.starts_with(ALICES_SLICE), "{report}");
    assert_eq!(opened(&report), NONE);
}

#[test]
fn a_login_that_pam_systemd_placed_stays_in_its_session() {
    let report = Node::shared().user("alice").run(WHERE_AND_WHAT);
    let session = format!("{ALICES_SLICE}session-");
    assert!(report.starts_with(&session), "{report}");
}

#[test]
fn a_terminal_login_shows_the_notice() {
    let node = Node::shared();
    // The node's own greeting names gpu-gate too.
    let _motd = node.write("/etc/motd", "");
    let screen = node.user("alice").terminal("true");
    assert!(screen.contains("gpu-gate"), "{screen}");
    assert!(screen.contains("srun") || !node.has_slurm(), "{screen}");
}

#[test]
fn ssh_commands_scp_and_sftp_carry_no_extra_byte() {
    let node = Node::shared();
    let alice = node.user("alice");
    let _file = node.write("/tmp/payload", "payload");
    let copy = format!("{}/payload", env!("CARGO_TARGET_TMPDIR"));

    let command = alice.try_run("cat /tmp/payload");
    assert_eq!((&*command.stdout, &*command.stderr), ("payload", ""));

    let get = format!("@get /tmp/payload \"{copy}\"\n");
    // -O is scp's own protocol, which a stray byte breaks. Without it scp speaks sftp.
    for (program, args, input) in [
        ("scp", ["-O", "node:/tmp/payload", &copy], ""),
        ("sftp", ["-b", "-", "node"], &get),
    ] {
        let transfer = alice.client(program, &args, input);
        transfer.assert_success();
        assert_eq!((&*transfer.stdout, &*transfer.stderr), ("", ""));
        assert_eq!(std::fs::read_to_string(&copy).unwrap(), "payload");
        std::fs::remove_file(&copy).unwrap();
    }
}

#[test]
fn pausing_lifts_the_refusal_and_resuming_restores_it() {
    let node = Node::shared();
    let mut alice = node.user("alice").shell();
    let paused = node.pause();
    assert_eq!(alice.opens(), ALL);
    drop(paused);
    assert_eq!(alice.opens(), NONE);
}

#[test]
fn why_tells_a_refused_login_the_queues_command() {
    let node = Node::shared();
    let why = node.user("alice").try_run("gpu-gate why");
    assert!(why.stdout.contains("srun") || !node.has_slurm(), "{why}");
}

mod long {
    use std::thread;

    use super::*;

    #[test]
    fn thirty_logins_at_once_each_land_in_their_users_slice() {
        let node = Node::shared();
        let _pam = without_pam_systemd(&node);
        // The daemon may finish a move after the module has stopped waiting for it.
        // Thirty loops that started programs would leave it no CPU to do that with.
        let script = format!(
            "exec 3<> <(:); until [[ $(</proc/$$/cgroup) == *{ALICES_SLICE}* ]]; do read -t 1 -u 3 || true; done
             gpu-probe"
        );
        thread::scope(|scope| {
            for _ in 0..30 {
                scope.spawn(|| assert_eq!(opened(&node.user("alice").run(&script)), NONE));
            }
        });
    }
}
