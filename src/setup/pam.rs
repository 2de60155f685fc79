//! The module's line in the PAM stack. It is `optional`, so a missing module locks nobody out.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use super::pam_auth_update::{self, END_OF_BLOCKS};
use crate::error::Result;
use crate::host::command;
use crate::host::disk;
use crate::wiring::{Action, Block, Change, Undo, diff, without_ours};

pub const MODULE: &str = "pam_gpu_gate.so";
const PROFILE: &str = "/usr/share/pam-configs/gpu-gate";
const MAX_NESTING: usize = 8;
const COMMON_SESSION: &str = "common-session";
/// The services that leave a login in their own unit when pam_systemd does not run.
const SERVICES: [&str; 2] = ["sshd", "login"];

/// Whether the module lies among those that this host's own libpam loads.
pub fn module_is_installed() -> bool {
    let directories = [
        "/usr/lib/*/security",
        "/lib/*/security",
        "/usr/lib*/security",
        "/lib*/security",
    ];
    let mut modules = directories
        .iter()
        .flat_map(|directory| glob::glob(&format!("{directory}/{MODULE}")))
        .flatten()
        .flatten();
    modules.any(|module| matches_its_neighbours(&module))
}

/// Whether a module is built for the same architecture as the `pam_permit.so` beside it. A host
/// may have a second PAM, for 32-bit programs.
fn matches_its_neighbours(module: &Path) -> bool {
    let own = elf_architecture(module);
    own.is_some() && own == elf_architecture(&module.with_file_name("pam_permit.so"))
}

/// The class and the machine in an ELF file's header.
fn elf_architecture(path: &Path) -> Option<[u8; 3]> {
    let mut header = [0; 20];
    File::open(path).ok()?.read_exact(&mut header).ok()?;
    Some([header[4], header[18], header[19]])
}

/// The directories that libpam reads services' stacks from.
#[derive(Clone)]
pub struct Stacks {
    /// The admin's. A file here hides a vendor's file of the same name.
    own: PathBuf,
    vendors: Vec<PathBuf>,
    /// Where pam-auth-update records what it has written.
    records: PathBuf,
    /// For a preview: the text to assume for `common-session`, in place of the file's.
    assumed_common_session: Option<String>,
}

fn read(path: &Path) -> String {
    crate::host::read_lossy(path).unwrap_or_default()
}

impl Stacks {
    pub fn of_host() -> Self {
        Self {
            own: "/etc/pam.d".into(),
            vendors: vec!["/usr/lib/pam.d".into(), "/usr/etc/pam.d".into()],
            records: "/var/lib/pam".into(),
            assumed_common_session: None,
        }
    }

    fn vendors_file(&self, name: &str) -> Option<PathBuf> {
        self.vendors
            .iter()
            .map(|directory| directory.join(name))
            .find(|path| path.exists())
    }

    fn file(&self, name: &str) -> Option<PathBuf> {
        let own = self.own.join(name);
        if own.exists() {
            return Some(own);
        }
        self.vendors_file(name)
    }

    fn text(&self, name: &str) -> String {
        if name == COMMON_SESSION
            && let Some(text) = &self.assumed_common_session
        {
            return text.clone();
        }
        self.file(name).map(|path| read(&path)).unwrap_or_default()
    }

    /// Whether a service's sessions run the module, here or in a file that it includes.
    fn runs_module(&self, text: &str, nesting: usize) -> bool {
        text.lines().any(|line| {
            let code = line.split('#').next().unwrap_or_default();
            let words: Vec<&str> = code.split_whitespace().collect();
            match words[..] {
                ["@include", name] | ["session" | "-session", "include" | "substack", name] => {
                    nesting < MAX_NESTING && self.runs_module(&self.text(name), nesting + 1)
                }
                ["session" | "-session", ref rest @ ..] => {
                    rest.iter().any(|word| word.ends_with(MODULE))
                }
                _ => false,
            }
        })
    }

    /// The login services that this host has.
    pub fn services(&self) -> Vec<&'static str> {
        SERVICES
            .into_iter()
            .filter(|name| self.file(name).is_some())
            .collect()
    }

    pub fn unwired_services(&self) -> Vec<&'static str> {
        self.services()
            .into_iter()
            .filter(|name| !self.runs_module(&self.text(name), 0))
            .collect()
    }

    pub fn changes(&self) -> Result<Vec<Change>> {
        let common = read(&self.own.join(COMMON_SESSION));
        let edited_before = SERVICES.iter().any(|name| self.text(name).contains(MODULE));
        let is_managed =
            common.contains(END_OF_BLOCKS) && command::find("pam-auth-update").is_some();
        if is_managed && (!edited_before || Path::new(PROFILE).exists()) {
            Ok(vec![self.clone().through_pam_auth_update(&common)?])
        } else {
            Ok(self.service_edits())
        }
    }

    /// Adds the module to each service's own file, as the last line, so that it follows
    /// pam_systemd.
    fn service_edits(&self) -> Vec<Change> {
        let mut edits = Vec::new();
        for name in self.services() {
            let path = self.own.join(name);
            let mut stack = without_ours(&read(&path));
            let mut lines = Vec::new();
            if stack.is_empty()
                && let Some(vendors) = self.vendors_file(name)
            {
                // The vendor's file is its package's. Ours hides it, and so must include it.
                let include = |kind| format!("{kind} include {}", vendors.display());
                lines.extend(["auth", "account", "password", "session"].map(include));
                stack = read(&vendors);
            }
            if !self.runs_module(&stack, 0) {
                lines.push(format!("-session optional {MODULE}"));
                edits.push(Change::Edit {
                    path,
                    block: Block {
                        lines,
                        ..Block::default()
                    },
                });
            }
        }
        edits
    }

    /// Installs our profile and runs pam-auth-update. That leaves the stacks alone once the admin
    /// has edited one, so any service that still lacks the module gets it in its own file.
    fn through_pam_auth_update(self, common: &str) -> Result<Change> {
        let path = self.own.join(COMMON_SESSION);
        let will_update = pam_auth_update::will_update(&self.own, &self.records);
        let mut shown = format!("install {PROFILE}, and run pam-auth-update");
        let mut expected = common.to_owned();
        if !will_update {
            shown.push_str(
                ".\n   It will leave the locally edited common-* files alone, so also edit",
            );
        } else if !self.runs_module(common, 0) {
            let with_module = format!("session\toptional\t{MODULE}\n{END_OF_BLOCKS}");
            expected = common.replace(END_OF_BLOCKS, &with_module);
        }
        shown.push_str(":\n");
        shown.push_str(&diff(&path, common, &expected));

        let mut writes = vec![PROFILE.into(), path.clone()];
        let updated = Self {
            assumed_common_session: Some(expected),
            ..self.clone()
        };
        for edit in updated.service_edits() {
            shown.push_str(&edit.pending()?.unwrap_or_default());
            writes.extend(edit.path().map(Path::to_owned));
        }

        // The admin may edit the stack later, and pam-auth-update then leaves our line in it.
        let mut undo = vec![
            pam_auth_update_command("--remove"),
            Undo::DropLines(path, MODULE.to_owned()),
            Undo::Remove(PROFILE.into()),
        ];
        undo.extend(SERVICES.map(|name| Undo::Unedit(self.own.join(name))));
        Ok(Change::Action(Action {
            shown,
            is_done: self.unwired_services().is_empty(),
            writes,
            run: Box::new(move || self.enable_profile()),
            undo,
        }))
    }

    fn enable_profile(&self) -> Result<()> {
        let profile = include_bytes!("../../config/pam-profile");
        disk::replace(Path::new(PROFILE), profile, 0o644)?;
        pam_auth_update_command("--enable").run()?;
        for edit in self.service_edits() {
            edit.make()?;
        }
        Ok(())
    }
}

fn pam_auth_update_command(option: &str) -> Undo {
    let words = ["pam-auth-update", "--package", option, "gpu-gate"];
    Undo::Run(words.map(str::to_owned).to_vec())
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    const STACK: [(&str, &str); 3] = [
        (
            "sshd",
            "#%PAM-1.0\nauth substack password-auth\n\
             session include password-auth\n\
             session include postlogin\n",
        ),
        (
            "login",
            "#%PAM-1.0\nsession include system-auth\n#session optional pam_gpu_gate.so\n",
        ),
        (
            "password-auth",
            "-session optional pam_systemd.so\nsession required pam_unix.so\n",
        ),
    ];

    fn stacks_in(top: &Path) -> Stacks {
        Stacks {
            own: top.join("etc"),
            vendors: vec![top.join("vendor")],
            records: top.join("records"),
            assumed_common_session: None,
        }
    }

    #[test]
    fn the_preview_shows_the_files_that_will_get_the_line() {
        let top = tempfile::tempdir().unwrap();
        let stacks = stacks_in(top.path());
        pam_auth_update::tests::generate(&stacks.own, &stacks.records);
        for name in SERVICES {
            fs::write(stacks.own.join(name), "@include common-session\n").unwrap();
        }
        let previewed_files = || {
            let common = stacks.text(COMMON_SESSION);
            let change = stacks.clone().through_pam_auth_update(&common).unwrap();
            let shown = change.pending().unwrap().unwrap();
            let headers = shown.lines().filter(|line| line.starts_with("+++ "));
            crate::text::list(headers.filter_map(|line| line.rsplit('/').next()))
        };
        assert_eq!(previewed_files(), "common-session");

        fs::write(stacks.own.join("login"), "session required pam_unix.so\n").unwrap();
        assert_eq!(previewed_files(), "common-session, login");

        let edited = stacks.text("common-auth").replace("pam_systemd", "pam_own");
        fs::write(stacks.own.join("common-auth"), edited).unwrap();
        assert_eq!(previewed_files(), "sshd, login");
    }

    /// Puts the stack in `etc` or `vendor`, wires it, and undoes that. Returns sshd's wired file.
    fn wire_and_undo(place: &str) -> String {
        let top = tempfile::tempdir().unwrap();
        let stacks = stacks_in(top.path());
        for (name, text) in STACK {
            disk::replace(&top.path().join(place).join(name), text.as_bytes(), 0o644).unwrap();
        }
        assert_eq!(stacks.unwired_services(), SERVICES);

        let wiring = stacks.changes().unwrap();
        wiring.iter().for_each(|change| change.make().unwrap());
        assert!(stacks.unwired_services().is_empty());
        assert!(
            stacks
                .changes()
                .unwrap()
                .iter()
                .all(|change| change.pending().unwrap().is_none())
        );
        let wired = stacks.text("sshd");

        wiring
            .iter()
            .flat_map(Change::undo)
            .for_each(|step| step.run().unwrap());
        assert!(STACK.iter().all(|(name, text)| stacks.text(name) == *text));
        assert_eq!(stacks.own.join("sshd").exists(), place == "etc");
        wired
    }

    #[test]
    fn a_stack_that_no_tool_manages_gets_the_line_in_its_service_files() {
        assert!(wire_and_undo("etc").starts_with(STACK[0].1));
    }

    #[test]
    fn a_vendors_stack_is_included_whole_from_a_file_of_ours() {
        assert_eq!(wire_and_undo("vendor").matches("/vendor/sshd\n").count(), 4);
    }

    #[test]
    fn a_module_among_those_of_another_architecture_is_not_installed() {
        let directory = tempfile::tempdir().unwrap();
        let module = directory.path().join(MODULE);
        fs::write(&module, [2; 20]).unwrap();
        assert!(!matches_its_neighbours(&module));
        for (neighbour, expected) in [([1; 20], false), ([2; 20], true)] {
            fs::write(module.with_file_name("pam_permit.so"), neighbour).unwrap();
            assert_eq!(matches_its_neighbours(&module), expected);
        }
    }
}
