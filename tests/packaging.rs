//! The scripts in `packaging/`.

use std::fs;
use std::process::Command;

fn pam_directory_among(directories: &[&str]) -> String {
    let root = tempfile::tempdir().unwrap();
    for directory in directories {
        let security = root.path().join(directory).join("security");
        fs::create_dir_all(&security).unwrap();
        fs::write(security.join("pam_permit.so"), "").unwrap();
    }
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/packaging/pam-directory.sh");
    let printed = Command::new(script)
        .arg("x86_64-linux-gnu")
        .arg(root.path())
        .output()
        .unwrap()
        .stdout;
    String::from_utf8(printed).unwrap().trim().to_owned()
}

#[test]
fn the_module_goes_among_the_64_bit_ones_where_32_bit_pam_is_installed_too() {
    assert_eq!(
        pam_directory_among(&["usr/lib", "usr/lib64"]),
        "/usr/lib64/security"
    );
    assert_eq!(
        pam_directory_among(&["usr/lib/i386-linux-gnu", "usr/lib/x86_64-linux-gnu"]),
        "/usr/lib/x86_64-linux-gnu/security"
    );
    assert_eq!(pam_directory_among(&["usr/lib"]), "/usr/lib/security");
}

#[test]
fn a_build_that_lacks_a_tool_stops_and_names_make_deps() {
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/packaging/require.sh");
    let mut require = Command::new(script);
    require.arg("build");
    assert!(require.status().unwrap().success());

    let stopped = require.env("CLANG", "no-such-clang").output().unwrap();
    let said = String::from_utf8(stopped.stderr).unwrap();
    assert!(!stopped.status.success());
    assert!(said.contains("needs no-such-clang"), "{said}");
    assert!(said.contains("`make deps`"), "{said}");
}

#[test]
fn building_and_packaging_install_no_tools() {
    let commands = Command::new("make")
        .args(["--dry-run", "--always-make", "PORTABLE=yes"])
        .args(["all", "install", "deb", "rpm"])
        .current_dir(env!("CARGO_MANIFEST_DIR"))
        .output()
        .unwrap();
    let commands = String::from_utf8(commands.stdout).unwrap();
    assert!(commands.contains("packaging/deb.sh"), "{commands}");
    for installer in ["tools.sh", "sudo", "apt-get"] {
        assert!(!commands.contains(installer), "{commands}");
    }
}
