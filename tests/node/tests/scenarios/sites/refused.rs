//! Sites that cannot be served. Each gets one message with the cause and the fix, and stays as it
//! was.

use super::{LAB, PYXIS, SLURM_24_05, Site};

macro_rules! sites {
    ($($name:ident: $site:expr => $cause_and_fix:expr,)*) => {
        mod long {
            use super::*;
            $(#[test] fn $name() { super::super::phases::assert_refused_and_untouched($site, &$cause_and_fix) })*
        }
    };
}

sites! {
    pyxis_where_a_task_prolog_is_needed:
        Site { files: &PYXIS, jobs: &["--gres=gpu:2 --container-image=ubuntu"], ..LAB }
        => ["pyxis (/etc/slurm/plugstack.conf.d/pyxis.conf:1)", "ConstrainDevices=yes in /etc/slurm/cgroup.conf"],
    pyxis_with_uuids:
        Site {
            files: &[PYXIS[0], PYXIS[1], ("/etc/gpu-gate/config.toml", "[jobs]\nvisible_devices = 'uuid'")],
            constrains_devices: true,
            jobs: &[],
            ..LAB
        }
        => ["pyxis", "remove visible_devices"],
    private_directories_that_hide_a_needed_task_prolog:
        Site {
            slurm_conf: "JobContainerType=job_container/tmpfs\nPrologFlags=Contain",
            files: &[("/etc/slurm/job_container.conf", "AutoBasePath=true\nBasePath=/opt/site/jobs Dirs=/tmp,/usr/libexec")],
            needs: SLURM_24_05,
            ..LAB
        }
        => ["Dirs= (/etc/slurm/job_container.conf:2)", "ConstrainDevices=yes"],
    gpus_that_are_not_consumed:
        Site { slurm_conf: "NodeName=gpu01 CPUs=16 RealMemory=2000 Gres=gpu:no_consume:8", ..LAB }
        => ["has no_consume", "remove no_consume"],
    jobs_with_no_cgroup:
        Site { slurm_conf: "ProctrackType=proctrack/linuxproc\nTaskPlugin=task/none", ..LAB }
        => ["uses no cgroup plugin", "ProctrackType=proctrack/cgroup"],
    a_shared_slurm_conf_without_our_hooks:
        Site { slurm_conf: "NodeName=gpu01 CPUs=16 RealMemory=2000 Gres=gpu:8\nNodeName=gpu02 State=FUTURE", ..LAB }
        => ["shared with other hosts", "Prolog=/usr/libexec/gpu-gate/slurm-prolog", "wired_by_site"],
    two_slurmds_on_one_host:
        Site {
            slurm_conf: "NodeName=a NodeHostname=gpu01 Port=7001 CPUs=8 Gres=gpu:4\nNodeName=b NodeHostname=gpu01 Port=7002 CPUs=8 Gres=gpu:4
                         SlurmdSpoolDir=/run/site-%n\nSlurmdPidFile=/run/slurmd-%n.pid",
            gres_conf: "NodeName=a …[0-3]\nNodeName=b …[4-7]",
            start_slurmd: "for name in a b; do systemd-run -q --scope slurmd -N $name </dev/null &>/dev/null; done",
            ..LAB
        }
        => ["several slurmds run on this host (a, b)"],
    a_slurmd_whose_file_has_gone:
        Site {
            start_slurmd: "cp -a /etc/slurm /opt/site/conf; systemd-run -q --scope slurmd -f /opt/site/conf/slurm.conf </dev/null &>/dev/null
                           until scontrol show slurmd; do sleep 0.2; done; rm /opt/site/conf/slurm.conf",
            jobs: &[],
            ..LAB
        }
        => ["slurmd runs as pid", "`conf` under [slurm]"],
}
