//! The module's line in the PAM stack. It is `optional`, so a missing module locks nobody out.

use std::fs;
use std::path::{Path, PathBuf};

use super::block::Block;
use super::change::{Action, Change, Undo, diff};
use crate::error::Result;
use crate::host::command;
use crate::store;

pub const MODULE: &str = "pam_gpu_gate.so";
pub const DIRECTORY: &str = "/etc/pam.d";
const PROFILE: &str = "/usr/share/pam-configs/gpu-gate";
const MANAGED_END: &str = "# end of pam-auth-update config";
/// The services that leave a login in their own unit when pam_systemd does not run.
const SERVICES: [&str; 2] = ["sshd", "login"];

pub fn module_is_installed() -> bool {
    ["/usr/lib/*/security", "/lib/*/security", "/usr/lib*/security", "/lib*/security"]
        .iter()
        .any(|directory| glob::glob(&format!("{directory}/{MODULE}")).is_ok_and(|mut found| found.next().is_some()))
}

fn read(directory: &Path, name: &str) -> String {
    String::from_utf8_lossy(&fs::read(directory.join(name)).unwrap_or_default()).into_owned()
}

/// Whether a service's sessions run the module, here or in a file that it includes.
fn runs_module(directory: &Path, text: &str, nesting: usize) -> bool {
    text.lines().any(|line| match line.split('#').next().unwrap_or_default().split_whitespace().collect::<Vec<_>>()[..]
    {
        ["@include", name] | ["session" | "-session", "include" | "substack", name] => {
            nesting < 8 && runs_module(directory, &read(directory, name), nesting + 1)
        }
        ["session" | "-session", ref rest @ ..] => rest.iter().any(|word| word.ends_with(MODULE)),
        _ => false,
    })
}

/// The login services of this host that do not run the module.
pub fn unwired_services(directory: &Path) -> Vec<&'static str> {
    let exists = |name: &&str| directory.join(name).exists();
    SERVICES.into_iter().filter(exists).filter(|name| !runs_module(directory, &read(directory, name), 0)).collect()
}

pub fn changes(directory: &Path) -> Vec<Change> {
    let common = read(directory, "common-session");
    let edited_before = SERVICES.iter().any(|name| read(directory, name).contains(MODULE));
    let is_managed = common.contains(MANAGED_END) && command::find("pam-auth-update").is_some();
    if is_managed && (!edited_before || Path::new(PROFILE).exists()) {
        vec![through_pam_auth_update(directory.to_owned(), &common)]
    } else {
        service_edits(directory)
    }
}

/// The last line of the stack, and so after pam_systemd.
fn service_edits(directory: &Path) -> Vec<Change> {
    let needs_ours = |name: &&str| {
        directory.join(name).exists() && !runs_module(directory, &super::without_ours(&read(directory, name)), 0)
    };
    let block = Block { lines: vec![format!("-session optional {MODULE}")], ..Block::default() };
    SERVICES
        .into_iter()
        .filter(needs_ours)
        .map(|name| Change::Edit { path: directory.join(name), block: block.clone() })
        .collect()
}

fn through_pam_auth_update(directory: PathBuf, common: &str) -> Change {
    let update = |verb: &str| Undo::Run(["pam-auth-update", "--package", verb, "gpu-gate"].map(str::to_owned).to_vec());
    let path = directory.join("common-session");
    let expected = common.replace(MANAGED_END, &format!("session\toptional\t{MODULE}\n{MANAGED_END}"));
    // pam-auth-update leaves a stack alone once the admin has edited it. So the service files get
    // the line if it does not add it, and the line is dropped if it does not remove it.
    let mut undo =
        vec![update("--remove"), Undo::DropLines(path.clone(), MODULE.to_owned()), Undo::Remove(PROFILE.into())];
    undo.extend(SERVICES.map(|name| Undo::Unedit(directory.join(name))));
    Change::Action(Action {
        shown: format!("install {PROFILE}, and run pam-auth-update:\n{}", diff(&path, common, &expected)),
        is_done: unwired_services(&directory).is_empty(),
        run: Box::new(move || -> Result<()> {
            store::replace(Path::new(PROFILE), include_bytes!("../../config/pam-profile"), 0o644)?;
            update("--enable").run()?;
            service_edits(&directory).iter().try_for_each(Change::make)
        }),
        undo,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stack_that_no_tool_manages_gets_the_line_in_its_service_files() {
        let stack = [
            (
                "sshd",
                "#%PAM-1.0\nauth substack password-auth\nsession include password-auth\nsession include postlogin\n",
            ),
            ("login", "#%PAM-1.0\nsession include system-auth\n#session optional pam_gpu_gate.so\n"),
            ("password-auth", "-session optional pam_systemd.so\nsession required pam_unix.so\n"),
        ];
        let directory = tempfile::tempdir().unwrap();
        let directory = directory.path();
        stack.iter().for_each(|(name, text)| fs::write(directory.join(name), text).unwrap());
        assert_eq!(unwired_services(directory), SERVICES);

        let wiring = changes(directory);
        wiring.iter().for_each(|change| change.make().unwrap());
        assert!(unwired_services(directory).is_empty());
        assert!(read(directory, "sshd").starts_with(stack[0].1));
        assert!(changes(directory).iter().all(|change| change.pending().unwrap().is_none()));

        wiring.iter().flat_map(Change::undo).for_each(|step| step.run().unwrap());
        assert!(stack.iter().all(|(name, text)| read(directory, name) == *text));
    }
}
