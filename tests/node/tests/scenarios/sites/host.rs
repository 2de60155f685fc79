//! Making the test node into a site, and back.

use gpu_gate_node::{Guard, Node, quote};

use super::Site;
use crate::support::{GRES_CONF, SLURM_CONF};

/// Put before a script that runs Slurm's commands.
pub const AT_SITE: &str = "set -a; . /opt/site/env; set +a";

const STOP: &str = "systemctl stop slurmd slurmctld; pkill -x slurmd || true
    while pgrep -x slurmd; do sleep 0.1; done
    rm -rf /var/lib/slurm/slurmctld/* /var/lib/slurm/slurmd/{cred_state*,conf-cache} /run/slurm/conf";

/// When dropped, the node is as it was.
pub struct Hosted<'a> {
    _guards: [Guard<'a>; 2],
}

impl Site {
    /// `None`, said aloud, on a release that cannot run it.
    pub fn host_on<'a>(&self, node: &'a Node) -> Option<Hosted<'a>> {
        if !node.try_run(self.needs).success() {
            println!("skipped: this release fails `{}`", self.needs);
            return None;
        }
        let restart = node.restart_slurm_later();
        let site = node.change(
            &format!("cp -a /etc/slurm /var/lib/node/slurm; mkdir -p /opt/site; touch /opt/site/{{env,undo}}; {STOP}"),
            &format!(
                "set +e; ({AT_SITE}; timeout 20 scancel -u alice; timeout 20 scancel -u bob
                          while [[ $(timeout 5 squeue -h) ]] && ((SECONDS < 40)); do sleep 0.2; done)
                 gpu-gate setup --undo --yes; {STOP}; bash /opt/site/undo
                 rm -rf /etc/slurm /etc/gpu-gate /opt/* /run/systemd/system/slurm*; mv /var/lib/node/slurm /etc/slurm
                 systemctl daemon-reload"
            ),
        );
        node.run(&self.configuration());
        let node_is_idle = "sinfo -h -o %t | grep -qx idle";
        node.run(&format!(
            "systemctl reset-failed; systemctl start slurmctld; {}
             {AT_SITE}; until {node_is_idle}; do ((SECONDS < 100)) || {{ sinfo -R; exit 1; }}; sleep 0.2; done",
            self.start_slurmd
        ));
        Some(Hosted {
            _guards: [site, restart],
        })
    }

    fn configuration(&self) -> String {
        let write = |path: &str, content: &str| {
            let mode = if content.starts_with("#!") { 755 } else { 644 };
            let content = quote(&content.replace('…', "Name=gpu File=/dev/nvidia"));
            format!("printf '%s\\n' {content} | install -D -m {mode} /dev/stdin {path}\n")
        };
        let lines: Vec<&str> = self.slurm_conf.lines().map(str::trim).collect();
        let mut script = String::new();
        for (key, _) in lines.iter().filter_map(|line| line.split_once('=')) {
            script += &format!("sed -i '/^{key}=/d' {SLURM_CONF}\n");
        }
        script += &format!(
            "printf '%s\\n' {} >>{SLURM_CONF}\n",
            quote(&lines.join("\n"))
        );
        script += &write(GRES_CONF, self.gres_conf);
        if self.constrains_devices {
            script += &write("/etc/slurm/cgroup.conf", "ConstrainDevices=yes");
        }
        if !self.slurmd_unit.is_empty() {
            script += &write(
                "/run/systemd/system/slurmd.service.d/site.conf",
                &format!("[Service]\n{}", self.slurmd_unit),
            );
            script += "systemctl daemon-reload\n";
        }
        script.extend(
            self.files
                .iter()
                .map(|(path, content)| write(path, content)),
        );
        script + self.prepare
    }
}
