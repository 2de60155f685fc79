//! Apptainer for the node. It comes from conda-forge, through the host's micromamba.

use std::path::PathBuf;
use std::process::Command;

use gpu_gate_node::{Guard, Node, cache};

const PREFIX: &str = "/opt/apptainer";
pub const PROGRAM: &str = "/opt/apptainer/bin/apptainer";

/// Running a directory takes only these. The rest builds and mounts images.
const FETCH: &str = r#"
    command -v micromamba >/dev/null || { echo "this test needs micromamba, to fetch Apptainer" >&2; exit 1; }
    work=$(mktemp -d "$1.XXXXXX"); trap 'rm -rf "$work"' EXIT
    micromamba create -q -y -p "$work/env" --relocate-prefix "$2" -c conda-forge apptainer
    cd "$work/env"
    tar -cf ../tar bin/apptainer libexec/apptainer/bin/starter {etc,var}/apptainer lib/libseccomp.so*
    mv ../tar "$1"
"#;

fn archive() -> PathBuf {
    let path = cache().join("apptainer.tar");
    if !path.exists() {
        let fetched = Command::new("bash")
            .args(["-ec", FETCH, "fetch"])
            .arg(&path)
            .arg(PREFIX)
            .output()
            .unwrap();
        assert!(
            fetched.status.success(),
            "{}",
            String::from_utf8_lossy(&fetched.stderr)
        );
    }
    path
}

pub fn install(node: &Node) -> [Guard<'_>; 2] {
    let installed = node.defer(&format!("rm -rf {PREFIX}"));
    node.put(&format!("{PREFIX}/tar"), std::fs::read(archive()).unwrap());
    node.run(&format!("tar -C {PREFIX} --no-same-owner -xf {PREFIX}/tar"));
    // The node has no resolver, and Apptainer insists on this file.
    [node.write("/etc/resolv.conf", ""), installed]
}
