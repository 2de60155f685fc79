//! Slurm in an image, where no slurmd runs and slurm.conf may come only with the boot.

use std::path::Path;

use super::conf::matching;
use super::hooks::{EPILOG, PROLOG, TASK_PROLOG, key_of};
use super::site::Site;
use super::wiring;
use crate::error::Result;
use crate::host::{self, command};
use crate::policy::config::Config;
use crate::scheduler::Wiring;

/// Where slurmd's unit gets its options.
const OPTION_FILES: [&str; 4] = [
    "/etc/default/slurmd",
    "/etc/sysconfig/slurmd",
    "/etc/systemd/system/slurmd.service",
    "/etc/systemd/system/slurmd.service.d/*.conf",
];

pub fn wiring(config: &Config) -> Result<Option<Wiring>> {
    let conf_path = config.slurm.conf.as_deref();
    let slurmd = command::find("slurmd");
    // Nodes often mount Slurm from a shared file system, and then only the config shows it.
    if slurmd.is_none() && conf_path.is_none() {
        return Ok(None);
    }
    let site = slurmd.and_then(|slurmd| Site::in_image(slurmd, conf_path));
    let mut wiring = Wiring::default();
    match site {
        Some(site) if !is_configless() => {
            wiring = wiring::plan_for_image(&site, config)?;
            // A distribution's sample describes a single host too, and its nodes may never read it.
            if !wiring.changes.is_empty() {
                let path = site.conf_path.display();
                let doubt =
                    format!("If the nodes read another slurm.conf than the image's {path}:");
                wiring.advice.push(lines_to_add(&doubt));
            }
        }
        _ => {
            let doubt = "The nodes' slurm.conf is not in the image, so setup cannot check it:";
            wiring.advice.push(lines_to_add(doubt));
        }
    }
    Ok(Some(wiring))
}

fn is_configless() -> bool {
    let names_a_server = |line: &str| {
        let code = line.split('#').next().unwrap_or_default();
        code.contains("--conf-server")
    };
    OPTION_FILES
        .iter()
        .flat_map(|pattern| matching(Path::new(pattern)))
        .any(|path| host::read_lossy(path).is_ok_and(|text| text.lines().any(names_a_server)))
}

fn lines_to_add(doubt: &str) -> String {
    let mut note = format!(
        "{doubt} jobs get no GPU unless it has the lines below. Leave out the last if \
         ConstrainDevices=yes. Add them only once every node, with or without GPUs, has gpu-gate \
         both installed and in its image, since a missing Prolog drains a node."
    );
    for hook in [&PROLOG, &EPILOG, &TASK_PROLOG] {
        note += &format!("\n    {}={}", key_of(hook), hook.path());
    }
    note
}
