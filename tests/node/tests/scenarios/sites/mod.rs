//! Slurm sites in the shapes that exist. To add one, add a few lines to `served.rs` or
//! `refused.rs`.

mod future;
mod host;
mod phases;
mod refused;
pub mod served;

/// How a site differs from the test node. In any text, `…` stands for `Name=gpu File=/dev/nvidia`.
#[derive(Clone, Copy)]
pub struct Site {
    /// Lines for slurm.conf. Each replaces those with its key.
    pub slurm_conf: &'static str,
    pub gres_conf: &'static str,
    pub constrains_devices: bool,
    /// Paths, each with its content. Scripts are made executable.
    pub files: &'static [(&'static str, &'static str)],
    /// Runs as root before Slurm starts. It may add to `/opt/site/env`, which Slurm's commands are
    /// run with, and to `/opt/site/undo`.
    pub prepare: &'static str,
    /// Lines for the `[Service]` of slurmd's unit.
    pub slurmd_unit: &'static str,
    pub start_slurmd: &'static str,
    /// A command that fails on releases that cannot run this site.
    pub needs: &'static str,
    /// Options of srun. bob has one GPU meanwhile, unless the site gives each job the whole node.
    pub jobs: &'static [&'static str],
    pub is_exclusive: bool,
    /// Other hosts read its slurm.conf, so the admin adds the lines that setup asks for.
    pub admin_adds_hooks: bool,
}

/// One node that is its own controller. Its GPUs are listed in PCI order, as `AutoDetect=nvml`
/// does.
pub const LAB: Site = Site {
    slurm_conf: "",
    gres_conf: "…[2-3]\n…[0-1]\n…[6-7]\n…[4-5]",
    constrains_devices: false,
    files: &[],
    prepare: "",
    slurmd_unit: "",
    start_slurmd: "systemctl start slurmd",
    needs: "true",
    jobs: &["--gres=gpu:2"],
    is_exclusive: false,
    admin_adds_hooks: false,
};

pub const PYXIS: [(&str, &str); 2] = [
    (
        "/etc/slurm/plugstack.conf",
        "include /etc/slurm/plugstack.conf.d/*.conf\n",
    ),
    (
        "/etc/slurm/plugstack.conf.d/pyxis.conf",
        "required /usr/local/lib/spank_pyxis.so\n",
    ),
];

/// A value for [`Site::needs`].
pub const SLURM_24_05: &str = "printf '%s\\n' 'slurm-wlm 24.05' \"$(sinfo --version)\" | sort -VC";
