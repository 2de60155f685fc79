//! The module's line in the PAM stack. It is `optional`, so a missing module locks nobody out.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use crate::error::Result;
use crate::host::command;
use crate::host::disk;
use crate::wiring::{Action, Block, Change, Undo, diff, without_ours};

pub const MODULE: &str = "pam_gpu_gate.so";
const PROFILE: &str = "/usr/share/pam-configs/gpu-gate";
const MANAGED_END: &str = "# end of pam-auth-update config";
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
    modules.any(|module| is_among_its_kind(&module))
}

/// A host may have a second PAM, for 32-bit programs.
fn is_among_its_kind(module: &Path) -> bool {
    let class_and_machine = |path: &Path| {
        let mut header = [0; 20];
        File::open(path)
            .and_then(|mut file| file.read_exact(&mut header))
            .ok()?;
        Some([header[4], header[18], header[19]])
    };
    let own = class_and_machine(module);
    own.is_some() && own == class_and_machine(&module.with_file_name("pam_permit.so"))
}

/// The directories that libpam reads services' stacks from.
#[derive(Clone)]
pub struct Stacks {
    /// The admin's. A file here hides a vendor's file of the same name.
    own: PathBuf,
    vendors: Vec<PathBuf>,
}

fn read(path: &Path) -> String {
    crate::host::read_lossy(path).unwrap_or_default()
}

impl Stacks {
    pub fn of_host() -> Self {
        Self {
            own: "/etc/pam.d".into(),
            vendors: vec!["/usr/lib/pam.d".into(), "/usr/etc/pam.d".into()],
        }
    }

    fn vendors_file(&self, name: &str) -> Option<PathBuf> {
        self.vendors
            .iter()
            .map(|directory| directory.join(name))
            .find(|path| path.exists())
    }

    fn file(&self, name: &str) -> Option<PathBuf> {
        Some(self.own.join(name))
            .filter(|path| path.exists())
            .or_else(|| self.vendors_file(name))
    }

    fn text(&self, name: &str) -> String {
        self.file(name).map(|path| read(&path)).unwrap_or_default()
    }

    /// Whether a service's sessions run the module, here or in a file that it includes.
    fn runs_module(&self, text: &str, nesting: usize) -> bool {
        text.lines().any(|line| {
            match line
                .split('#')
                .next()
                .unwrap_or_default()
                .split_whitespace()
                .collect::<Vec<_>>()[..]
            {
                ["@include", name] | ["session" | "-session", "include" | "substack", name] => {
                    nesting < 8 && self.runs_module(&self.text(name), nesting + 1)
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

    pub fn changes(&self) -> Vec<Change> {
        let common = read(&self.own.join("common-session"));
        let edited_before = SERVICES.iter().any(|name| self.text(name).contains(MODULE));
        let is_managed = common.contains(MANAGED_END) && command::find("pam-auth-update").is_some();
        if is_managed && (!edited_before || Path::new(PROFILE).exists()) {
            vec![self.clone().through_pam_auth_update(&common)]
        } else {
            self.service_edits()
        }
    }

    /// The last line of the stack, and so after pam_systemd.
    fn service_edits(&self) -> Vec<Change> {
        let mut edits = Vec::new();
        for name in self.services() {
            let path = self.own.join(name);
            let mut stack = without_ours(&read(&path));
            let mut lines = Vec::new();
            if let Some(vendors) = self.vendors_file(name).filter(|_| stack.is_empty()) {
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

    fn through_pam_auth_update(self, common: &str) -> Change {
        let update = |verb: &str| {
            Undo::Run(
                ["pam-auth-update", "--package", verb, "gpu-gate"]
                    .map(str::to_owned)
                    .to_vec(),
            )
        };
        let path = self.own.join("common-session");
        let expected = common.replace(
            MANAGED_END,
            &format!("session\toptional\t{MODULE}\n{MANAGED_END}"),
        );
        // pam-auth-update leaves a stack alone once the admin has edited it. So the service files get
        // the line if it does not add it, and the line is dropped if it does not remove it.
        let mut undo = vec![
            update("--remove"),
            Undo::DropLines(path.clone(), MODULE.to_owned()),
            Undo::Remove(PROFILE.into()),
        ];
        undo.extend(SERVICES.map(|name| Undo::Unedit(self.own.join(name))));
        Change::Action(Action {
            shown: format!(
                "install {PROFILE}, and run pam-auth-update:\n{}",
                diff(&path, common, &expected)
            ),
            is_done: self.unwired_services().is_empty(),
            writes: vec![PROFILE.into(), path],
            run: Box::new(move || -> Result<()> {
                disk::replace(
                    Path::new(PROFILE),
                    include_bytes!("../../config/pam-profile"),
                    0o644,
                )?;
                update("--enable").run()?;
                self.service_edits().iter().try_for_each(Change::make)
            }),
            undo,
        })
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    const STACK: [(&str, &str); 3] = [
        (
            "sshd",
            "#%PAM-1.0\nauth substack password-auth\nsession include password-auth\nsession include postlogin\n",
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

    /// Puts the stack in `etc` or `vendor`, wires it, and undoes that. Returns sshd's wired file.
    fn wire_and_undo(place: &str) -> String {
        let top = tempfile::tempdir().unwrap();
        let stacks = Stacks {
            own: top.path().join("etc"),
            vendors: vec![top.path().join("vendor")],
        };
        for (name, text) in STACK {
            disk::replace(&top.path().join(place).join(name), text.as_bytes(), 0o644).unwrap();
        }
        assert_eq!(stacks.unwired_services(), SERVICES);

        let wiring = stacks.changes();
        wiring.iter().for_each(|change| change.make().unwrap());
        assert!(stacks.unwired_services().is_empty());
        assert!(
            stacks
                .changes()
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
        assert!(!is_among_its_kind(&module));
        for (neighbour, expected) in [([1; 20], false), ([2; 20], true)] {
            fs::write(module.with_file_name("pam_permit.so"), neighbour).unwrap();
            assert_eq!(is_among_its_kind(&module), expected);
        }
    }
}
