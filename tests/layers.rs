//! Imports run one way: a module may use only those in the rows above its own.

use std::fs;

const LAYERS: [&[&str]; 13] = [
    &["error", "memory", "text"],
    &["policy"],
    &["host"],
    &["store"],
    &["filter", "gpu", "wiring"],
    &["scheduler", "container"],
    &["gate"],
    &["report"],
    &["bus"],
    &["setup", "hooks"],
    &["check", "daemon", "proxy", "selftest"],
    &["cli"],
    &["lib", "main"],
];

/// What `policy` must not name, since it does no I/O and reads no clock.
const IMPURE: [&str; 7] = [
    "std::fs",
    "std::io",
    "std::env",
    "std::process",
    "::now()",
    "tracing::",
    "rustix::",
];

fn layer_of(module: &str) -> usize {
    let layer = LAYERS.iter().position(|row| row.contains(&module));
    layer.unwrap_or_else(|| panic!("give the module `{module}` a row in LAYERS"))
}

fn first_word(text: &str) -> &str {
    let mut words = text
        .trim_start()
        .split(|c: char| !c.is_alphanumeric() && c != '_');
    words.next().unwrap()
}

/// The first name of each path in a group, given the text after the group's `{`.
fn names_in_group(group: &str) -> Vec<&str> {
    let mut names = vec![first_word(group)];
    let mut nesting = 0;
    for (at, c) in group.char_indices() {
        match c {
            '{' => nesting += 1,
            '}' if nesting == 0 => break,
            '}' => nesting -= 1,
            ',' if nesting == 0 => names.push(first_word(&group[at + 1..])),
            _ => {}
        }
    }
    names.retain(|name| !name.is_empty());
    names
}

/// The top-level modules that a file names. `depth` is how many `super::` lead to the crate's root.
fn modules_named_in(source: &str, depth: usize) -> Vec<&str> {
    let mut names = Vec::new();
    for root in ["crate::".to_owned(), "super::".repeat(depth)] {
        for rest in source.split(&root).skip(1) {
            match rest.strip_prefix('{') {
                Some(group) => names.extend(names_in_group(group)),
                None => names.push(first_word(rest)),
            }
        }
    }
    // Within a nested module, the same number of `super::` stays inside the file's own layer.
    names.retain(|name| LAYERS.iter().any(|row| row.contains(name)));
    names
}

fn upward_imports<'a>(path: &str, source: &'a str) -> Vec<&'a str> {
    let module = first_word(path);
    let depth = path.trim_end_matches("/mod.rs").split('/').count();
    let mut names = modules_named_in(source, depth);
    names.retain(|&name| name != module && layer_of(name) >= layer_of(module));
    names
}

/// Each file's path below `src/`, and its text.
fn sources() -> Vec<(String, String)> {
    let top = concat!(env!("CARGO_MANIFEST_DIR"), "/src/");
    let mut sources = Vec::new();
    for path in glob::glob(&format!("{}**/*.rs", glob::Pattern::escape(top))).unwrap() {
        let path = path.unwrap();
        let name = path.strip_prefix(top).unwrap().display().to_string();
        sources.push((name, fs::read_to_string(path).unwrap()));
    }
    assert!(sources.len() > 100);
    sources
}

#[test]
fn every_form_of_an_upward_import_is_found() {
    let source = "use crate::{policy::{a, b}, gate,\n setup::c,\n}; \
        crate::cli::d(); super::super::gpu::e();";
    assert_eq!(
        upward_imports("filter/maps.rs", source),
        ["gate", "setup", "cli", "gpu"]
    );
}

#[test]
fn no_module_imports_one_beside_or_below_its_row() {
    for (path, source) in sources() {
        assert_eq!(upward_imports(&path, &source), [""; 0], "in src/{path}");
    }
}

#[test]
fn policy_does_no_io() {
    for (path, source) in sources() {
        if path.starts_with("policy/") {
            assert_eq!(
                IMPURE.iter().find(|name| source.contains(**name)),
                None,
                "in src/{path}"
            );
        }
    }
}
