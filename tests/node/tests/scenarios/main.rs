//! gpu-gate's rules, each checked on the test node. See `docs/development/testing.md`.
//!
//! GPUs are named by minor here, as in `/dev/nvidiaN`. In nvidia-smi's order the minors are
//! 2, 3, 0, 1, 6, 7, 4, 5. Slow or wide tests are in modules named `long`.

mod accounts;
mod amd;
mod ansible;
mod apptainer;
mod automation;
mod bad_input;
mod bench;
mod borrowing;
mod check;
mod cluster;
mod containers;
mod daemon_down;
mod docker;
mod driver;
mod drm;
mod faults;
mod grants;
mod hardware;
mod harness;
mod htcondor;
mod htcondor_pool;
mod images;
mod installing;
mod logins;
mod mending;
mod mig;
mod month;
mod nvidia_software;
mod open_or_used;
mod other_schedulers;
mod pbs_hook;
mod platforms;
mod preflight;
mod race;
mod reboot;
mod reclaim;
mod reserve;
mod rhel_like;
mod seeing;
mod selftest;
mod services;
mod setup;
mod sites;
mod slow_driver;
mod slurm_changes;
mod slurm_conf;
mod slurm_gres;
mod slurm_jobs;
mod slurm_site;
mod slurm_visible;
mod support;
mod ways_in;
