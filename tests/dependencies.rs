//! Licences and bans, for every crate that ends up in the binary or the module.

use std::process::Command;

const LICENCES: [&str; 7] = [
    "MIT",
    "Apache-2.0",
    "BSD-2-Clause",
    "BSD-3-Clause",
    "ISC",
    "Unicode-3.0",
    "Zlib",
];

/// Each crate's name and licence.
fn crates(package: &str) -> Vec<(String, String)> {
    let mut tree = Command::new(env!("CARGO"));
    tree.args([
        "tree",
        "--locked",
        "--edges=normal,no-proc-macro",
        "--prefix=none",
        "--format={p}|{l}",
        "-p",
        package,
    ]);
    let printed = tree.output().unwrap();
    assert!(
        printed.status.success(),
        "{}",
        String::from_utf8_lossy(&printed.stderr)
    );
    let parse = |line: &str| {
        let (name, licence) = (line.split(' ').next()?, line.split_once('|')?.1);
        Some((name.to_owned(), licence.trim_end_matches(" (*)").to_owned()))
    };
    String::from_utf8(printed.stdout)
        .unwrap()
        .lines()
        .map(|line| parse(line).unwrap())
        .collect()
}

fn is_permitted(expression: &str) -> bool {
    let has_a_permitted_choice = |choices: &str| {
        choices
            .replace('/', " OR ")
            .split(" OR ")
            .any(|licence| LICENCES.contains(&licence.trim_matches(['(', ')'])))
    };
    expression.split(" AND ").all(has_a_permitted_choice)
}

#[test]
fn every_licence_is_permissive() {
    assert!(!is_permitted("GPL-3.0") && !is_permitted("MIT AND GPL-2.0") && !is_permitted(""));
    for (name, licence) in ["gpu-gate", "pam_gpu_gate"].into_iter().flat_map(crates) {
        assert!(is_permitted(&licence), "{name} is under {licence:?}");
    }
}

#[test]
fn no_runtime_gets_into_the_login_path() {
    // tokio anywhere would also switch zbus over to a runtime that outlives its caller.
    for (package, banned) in [
        ("gpu-gate", &["tokio", "openssl-sys"][..]),
        ("pam_gpu_gate", &["tokio", "zruntime", "tracing"]),
    ] {
        let crates = crates(package);
        assert!(crates.iter().any(|(name, _)| name == "zbus"));
        assert!(
            crates
                .iter()
                .all(|(name, _)| !banned.contains(&name.as_str())),
            "{package}: {crates:?}"
        );
    }
}
