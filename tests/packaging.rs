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
