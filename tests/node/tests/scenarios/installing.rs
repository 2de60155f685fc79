//! The ways to install other than the package. Each builds the last commit, in a clone.

mod long {
    use std::process::Command;
    use std::sync::Mutex;

    use gpu_gate_node::{NONE, Node};

    use crate::support::*;

    /// Runs a script in a fresh clone, and returns as a tar file what it put into `$ROOT`. It gets
    /// a copy of the built dependencies: in a shared directory, cargo would take its build for the
    /// checkout's.
    fn build(script: &str) -> Vec<u8> {
        // Every build uses the same directory. A poisoned lock is held all the same.
        static CLONE: Mutex<()> = Mutex::new(());
        let _turn = CLONE.lock();
        let script = format!(
            "top=$(git rev-parse --show-toplevel); fresh=$top/target/fresh; trap 'rm -rf $fresh' EXIT
             rm -rf $fresh; git clone -q $top $fresh; cd $fresh
             mkdir target; cp -a ${{CARGO_TARGET_DIR:-$top/target}}/release target/ || true
             export CARGO_TARGET_DIR=$fresh/target ROOT=$fresh/root
             {script} >&2; tar -c -C $ROOT $(cd $ROOT; find . ! -type d)"
        );
        let built = Command::new("bash")
            .args(["-ec", &script])
            .output()
            .unwrap();
        assert!(
            built.status.success(),
            "{}",
            String::from_utf8_lossy(&built.stderr)
        );
        built.stdout
    }

    fn without_the_package(files: &[u8]) -> Node {
        let node = Node::ungated();
        node.run("dpkg -r gpu-gate");
        node.put("/tmp/files.tar", files);
        node
    }

    #[track_caller]
    fn assert_gates(node: &Node) {
        assert_eq!(node.user("alice").opens(), NONE);
        assert_eq!(node.user("alice").srun("--gres=gpu:2").opens(), [0, 1]);
        node.user("carol")
            .run("gpu-gate grant bob --gpus 0 --for 1h; gpu-gate revoke --user bob");
    }

    #[test]
    fn what_make_install_installs_does_the_main_job() {
        let node = without_the_package(&build("make install DESTDIR=$ROOT"));
        let _files = node.change(
            "tar -xf /tmp/files.tar -C /; systemctl daemon-reload",
            "gpu-gate setup --undo --yes; cd /; tar -tf /tmp/files.tar | xargs rm; rm -r /usr/{libexec,share}/gpu-gate",
        );
        node.run("gpu-gate setup --yes");
        assert_gates(&node);
        assert!(
            node.run("gpu-gate check")
                .lines()
                .all(|line| line.starts_with("ok"))
        );
    }

    #[test]
    fn the_binary_of_cargo_install_installs_itself_and_says_what_is_missing() {
        let node = without_the_package(&build(
            "cargo install --locked --git file://$PWD --root $ROOT gpu-gate",
        ));
        let binary = "/home/alice/.cargo/bin/gpu-gate";
        let _binary = node.change(
            "runuser -u alice -- sh -c 'mkdir ~/.cargo; tar -xf /tmp/files.tar -C ~/.cargo'",
            &format!("{binary} setup --undo --yes; rm -r /home/alice/.cargo"),
        );
        assert_has(
            &node.run(&format!("{binary} setup --yes")),
            &["pam_gpu_gate.so is not installed"],
        );
        assert_eq!(node.run("stat -c '%U %a' /usr/bin/gpu-gate"), "root 755");
        assert_gates(&node);
        assert_has(&node.run("gpu-gate check"), &["warn  pam"]);
        node.run("gpu-gate setup --undo --yes");
        assert_eq!(
            node.run("ls -d /usr/{bin,libexec,share}/gpu-gate /usr/lib/systemd/system/gpu-gate* 2>/dev/null || true"),
            ""
        );
    }
}
