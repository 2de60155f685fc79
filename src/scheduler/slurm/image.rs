//! Slurm in an image, where no slurmd runs and slurm.conf may come only with the boot.

use super::hooks::{EPILOG, PROLOG, TASK_PROLOG, key_of};
use super::site::Site;
use super::wiring;
use crate::error::Result;
use crate::host::command;
use crate::policy::config::Config;
use crate::scheduler::Wiring;

pub fn wiring(config: &Config) -> Result<Option<Wiring>> {
    let conf_path = config.slurm.conf.as_deref();
    let Some(slurmd) = command::find("slurmd") else {
        // Nodes often mount Slurm from a shared file system.
        return Ok(conf_path.map(|_| lines_to_add()));
    };
    match Site::in_image(slurmd, conf_path) {
        Some(site) => wiring::plan_for_image(&site, config).map(Some),
        None => Ok(Some(lines_to_add())),
    }
}

fn lines_to_add() -> Wiring {
    let mut note = "The image has no slurm.conf to check. Its nodes' jobs get no GPU unless \
                    Slurm runs these hooks, of which ConstrainDevices=yes makes the last needless:"
        .to_owned();
    for hook in [&PROLOG, &EPILOG, &TASK_PROLOG] {
        note += &format!("\n    {}={}", key_of(hook), hook.path());
    }
    Wiring {
        advice: vec![note],
        ..Wiring::default()
    }
}
