//! Sites that `gpu-gate setup --yes` gates, with their jobs running as before.

use super::future::FUTURE_NODE;
use super::{LAB, PYXIS, SLURM_24_05, Site};

macro_rules! sites {
    ($($name:ident: $site:expr,)*) => {
        mod long {
            use super::*;
            $(#[test] fn $name() { super::super::phases::assert_jobs_run_as_before($site) })*
        }
    };
}

const BINDING_JOBS: &[&str] = &[
    "--gres=gpu:2",
    "-n 1",
    "-n 3 --gpus-per-task=1",
    "-n 2 --gres=gpu:4 --gpu-bind=mask_gpu:0x6,0x18",
];
const CONTAINER_JOBS: &[&str] = &["--gres=gpu:2", "--gres=gpu:2 --container-image=ubuntu"];
const MIXED_CARDS: &str = "…[2-3] Type=a\n…[0-1] Type=a\n…[6-7] Type=b\n…[4-5] Type=b";

const MIG_SLICES: &str =
    "Name=gpu Type=3g MultipleFiles=/dev/nvidia1,/dev/nvidia-caps/nvidia-cap147,/dev/nvidia-caps/nvidia-cap148
Name=gpu Type=3g MultipleFiles=/dev/nvidia1,/dev/nvidia-caps/nvidia-cap156,/dev/nvidia-caps/nvidia-cap157
Name=gpu Type=1g MultipleFiles=/dev/nvidia5,/dev/nvidia-caps/nvidia-cap687,/dev/nvidia-caps/nvidia-cap688
Name=gpu Type=whole File=/dev/nvidia[0,2-4,6-7]";

/// A build with `--prefix=/opt/s`: its library has another default path, of the same length.
const UNDER_OPT: &str = "library=$(ls /usr/lib/*/slurm-wlm/libslurmfull.so); mkdir -p /opt/s/{bin,sbin}
    sed 's,/etc/slurm/slurm.conf,/opt/s/etc/slurm.conf,g' $library >/opt/s/library; mount --bind /opt/s/library $library
    echo \"umount -l $library\" >/opt/site/undo
    cp -L /usr/sbin/slurmd /opt/s/sbin/; ln -s /usr/bin/{salloc,scancel,scontrol,squeue,srun} /opt/s/bin/
    cp -a /etc/slurm /opt/s/etc; cp -r /var/lib/node/slurm/* /etc/slurm/";

/// slurmdbd uses stored procedures, which MariaDB keeps in its system tables.
const ACCOUNTING: &str = "mkdir -p /opt/site/db/mysql
    { echo 'use mysql;'; cat /usr/share/mariadb/mariadb_system_tables.sql; } |
        mariadbd --no-defaults --user=root --datadir=/opt/site/db --innodb-log-file-size=8M --bootstrap
    systemd-run -q --unit=site-db mariadbd --no-defaults --user=root --datadir=/opt/site/db --skip-grant-tables \
        --bind-address=127.0.0.1 --socket=/opt/site/socket --innodb-log-file-size=8M --innodb-flush-log-at-trx-commit=0
    echo 'systemctl stop slurmdbd site-db' >/opt/site/undo
    until mariadb --no-defaults -S /opt/site/socket -e 'create database slurm_acct_db'; do ((SECONDS < 100)); sleep 1; done
    chown slurm /etc/slurm/slurmdbd.conf; chmod 600 /etc/slurm/slurmdbd.conf; systemctl start slurmdbd
    until sacctmgr -i add cluster lab; do ((SECONDS < 100)); sleep 1; done
    sacctmgr -i add account lab,admin; sacctmgr -i add user alice,bob account=lab; sacctmgr -i add user root account=admin";

pub const WITH_ACCOUNTING: Site = Site {
    slurm_conf: "AccountingStorageType=accounting_storage/slurmdbd\nAccountingStorageEnforce=associations,limits
                 AccountingStorageTRES=gres/gpu\nPartitionName=main Nodes=ALL Default=YES AllowAccounts=lab,admin",
    files: &[
        ("/etc/slurm/slurmdbd.conf", "DbdHost=gpu01\nSlurmUser=slurm\nStorageType=accounting_storage/mysql\nStorageHost=127.0.0.1\nPidFile=/run/slurmdbd/slurmdbd.pid"),
        ("/etc/gpu-gate/config.toml", "[slurm]\nreserve_options = ['--account=admin']"),
    ],
    prepare: ACCOUNTING,
    needs: "command -v slurmdbd",
    ..LAB
};

sites! {
    a_one_node_lab: Site { jobs: BINDING_JOBS, ..LAB },
    a_lab_with_slurms_own_filter: Site { constrains_devices: true, jobs: &["--gres=gpu:2", "-n 3 --gpus-per-task=1"], ..LAB },
    deepops: Site {
        slurm_conf: "NodeName=gpu01 CPUs=16 RealMemory=2000 Gres=gpu:8\nNodeName=gpu02 State=FUTURE
                     PrologFlags=Alloc,Serial\nProlog=/etc/slurm/prolog.sh\nEpilog=/etc/slurm/epilog.sh",
        constrains_devices: true,
        files: &[
            PYXIS[0], PYXIS[1],
            ("/etc/slurm/prolog.sh", "#!/bin/sh\nrun-parts --exit-on-error /etc/slurm/prolog.d"),
            ("/etc/slurm/epilog.sh", "#!/bin/sh\nrun-parts --exit-on-error \"$(dirname \"$0\")/epilog.d\""),
        ],
        prepare: "cd /etc/slurm; for hook in prolog epilog; do mkdir $hook.d; ln -s /usr/libexec/gpu-gate/slurm-$hook $hook.d/10-gate; done",
        jobs: CONTAINER_JOBS,
        ..LAB
    },
    openhpc: Site {
        slurm_conf: "PartitionName=normal Nodes=gpu01 Default=YES MaxTime=24:00:00 OverSubscribe=EXCLUSIVE
                     TaskPlugin=task/none\nSlurmctldParameters=enable_configless\nEpilog=/etc/slurm/clean",
        files: &[("/etc/slurm/clean", "#!/bin/sh\nrm -rf /tmp/job-$SLURM_JOB_ID")],
        slurmd_unit: "Environment=\"SLURMD_OPTIONS=--conf-server gpu01\"\nEnvironmentFile=",
        needs: SLURM_24_05,
        jobs: &["--gres=gpu:8"],
        is_exclusive: true,
        admin_adds_hooks: true,
        ..LAB
    },
    parallelcluster_under_opt_with_a_stale_file_in_etc: Site {
        slurm_conf: "NodeName=queue1-st-g5-1 NodeAddr=gpu01 NodeHostname=gpu01 CPUs=16 RealMemory=2000 Gres=gpu:8",
        constrains_devices: true,
        prepare: UNDER_OPT,
        slurmd_unit: "Type=simple\nExecStart=\nExecStart=/opt/s/sbin/slurmd -D -s -N queue1-st-g5-1",
        ..LAB
    },
    a_directory_that_only_slurms_units_see_as_etc_slurm: Site {
        slurmd_unit: "BindPaths=/opt/slurm/etc/slurm:/etc/slurm\n[Unit]\nConditionPathExists=",
        prepare: "mkdir -p /opt/slurm/etc/slurm; mv /etc/slurm/* /opt/slurm/etc/slurm/
                  cp -r /run/systemd/system/slurm{d,ctld}.service.d; systemctl daemon-reload
                  echo SLURM_CONF=/opt/slurm/etc/slurm/slurm.conf >/opt/site/env",
        ..LAB
    },
    mixed_cards: Site {
        slurm_conf: "NodeName=gpu01 CPUs=16 RealMemory=2000 Gres=gpu:a:4,gpu:b:4",
        gres_conf: MIXED_CARDS,
        jobs: &["--gres=gpu:a:1,gpu:b:1", "--gres=gpu:6", "-n 1"],
        ..LAB
    },
    mixed_cards_with_the_prolog_at_allocation: Site {
        slurm_conf: "NodeName=gpu01 CPUs=16 RealMemory=2000 Gres=gpu:a:4,gpu:b:4\nPrologFlags=Alloc",
        gres_conf: MIXED_CARDS,
        jobs: &["--gres=gpu:a:1,gpu:b:1", "--gres=gpu:6"],
        ..LAB
    },
    mixed_cards_in_an_exclusive_partition: Site {
        slurm_conf: "NodeName=gpu01 CPUs=16 RealMemory=2000 Gres=gpu:a:4,gpu:b:4
                     PartitionName=main Nodes=ALL Default=YES OverSubscribe=EXCLUSIVE",
        gres_conf: MIXED_CARDS,
        jobs: &["--gres=gpu:8"],
        is_exclusive: true,
        ..LAB
    },
    mig_with_mixed_profiles: Site {
        slurm_conf: "NodeName=gpu01 CPUs=16 RealMemory=2000 Gres=gpu:3g:2,gpu:1g:1,gpu:whole:6\nPrologFlags=Contain",
        gres_conf: MIG_SLICES,
        constrains_devices: true,
        files: &[("/opt/site/report", "gpu-probe --summary /dev/nvidia-caps/nvidia-cap??? | sed s/opened/has/")],
        prepare: "gpu-sim mig 1:1:0,1:2:0,5:1:0; echo gpu-sim mig >/opt/site/undo",
        jobs: &["--gres=gpu:3g:1,gpu:1g:1", "--gres=gpu:2"],
        ..LAB
    },
    shards: Site {
        slurm_conf: "GresTypes=gpu,shard\nNodeName=gpu01 CPUs=16 RealMemory=2000 Gres=gpu:8,shard:16",
        gres_conf: "…[2-3]\n…[0-1]\n…[6-7]\n…[4-5]\nName=shard Count=16",
        jobs: &["--gres=gpu:2", "--gres=shard:1"],
        ..LAB
    },
    preempting_partitions_and_one_that_is_closed: Site {
        slurm_conf: "PreemptType=preempt/partition_prio\nPreemptMode=CANCEL\nEnforcePartLimits=ALL
                     PartitionName=spare Nodes=ALL Default=YES PriorityTier=1
                     PartitionName=short Nodes=ALL PriorityTier=9 MaxTime=1
                     PartitionName=closed Nodes=ALL PriorityTier=9 State=INACTIVE
                     PartitionName=owners Nodes=ALL PriorityTier=9",
        jobs: &["--gres=gpu:2", "--gres=gpu:2 -p owners"],
        ..LAB
    },
    slurmdbd_with_enforced_accounts: WITH_ACCOUNTING,
    pyxis: Site { constrains_devices: true, files: &PYXIS, jobs: CONTAINER_JOBS, ..LAB },
    private_directories_that_hide_our_hooks: Site {
        slurm_conf: "JobContainerType=job_container/tmpfs\nPrologFlags=Contain",
        constrains_devices: true,
        files: &[("/etc/slurm/job_container.conf", "AutoBasePath=true\nBasePath=/var/lib/node/jobs Dirs=/tmp,/usr/libexec")],
        prepare: "mkdir -p /var/lib/node/jobs",
        needs: SLURM_24_05,
        ..LAB
    },
    the_prolog_inside_the_job_and_detected_gpus: Site {
        slurm_conf: "PrologFlags=RunInJob",
        gres_conf: "AutoDetect=nvidia",
        constrains_devices: true,
        needs: "ls /usr/lib/*/slurm*/gpu_nvidia.so",
        ..LAB
    },
    hooks_of_its_own_by_relative_paths: Site {
        slurm_conf: "Prolog=start\nTaskProlog=/etc/slurm/task",
        files: &[("/etc/slurm/start", "#!/bin/sh\ntrue"), ("/etc/slurm/task", "#!/bin/sh\necho export SITE=ours")],
        needs: SLURM_24_05,
        ..LAB
    },
    a_node_named_localhost: Site { slurm_conf: "NodeName=localhost CPUs=16 RealMemory=2000 Gres=gpu:8", ..LAB },
    a_node_named_by_an_alias: Site {
        slurm_conf: "NodeName=big NodeHostname=gpu01 CPUs=16 RealMemory=2000 Gres=gpu:8",
        ..LAB
    },
    a_node_with_a_port_of_its_own: Site { slurm_conf: "NodeName=gpu01 Port=7001 CPUs=16 RealMemory=2000 Gres=gpu:8", ..LAB },
    a_slurmd_that_does_not_listen_on_localhost: Site { slurm_conf: "CommunicationParameters=NoInAddrAny", ..LAB },
    a_slurmd_in_the_foreground: Site { slurmd_unit: "Type=simple\nExecStart=\nExecStart=/usr/sbin/slurmd -D -s", ..LAB },
    a_slurmd_started_by_hand_with_a_file_of_its_own: Site {
        prepare: "cp -a /etc/slurm /opt/site/conf",
        start_slurmd: "cd /opt/site; systemd-run -q --scope slurmd -vf /opt/site/conf/slurm.conf </dev/null &>/dev/null
                       mount --bind /opt/site/conf /etc/slurm; echo umount -l /etc/slurm >/opt/site/undo",
        ..LAB
    },
    a_dynamic_node: Site {
        slurm_conf: "MaxNodeCount=4\nNodeName=DEFAULT",
        slurmd_unit: "ExecStart=\nExecStart=/usr/sbin/slurmd --systemd -Z --conf 'CPUs=16 RealMemory=2000 Gres=gpu:8'",
        needs: SLURM_24_05,
        admin_adds_hooks: true,
        ..LAB
    },
    a_future_node_that_slurmd_claims: Site {
        // The hooks are there from the start, since adding them later would end bob's job.
        slurm_conf: "NodeName=spare1 CPUs=2 CoresPerSocket=2 RealMemory=2000 Gres=gpu:8 State=FUTURE
                     Prolog=/usr/libexec/gpu-gate/slurm-prolog
                     Epilog=/usr/libexec/gpu-gate/slurm-epilog
                     TaskProlog=/usr/libexec/gpu-gate/slurm-task-prolog",
        ..FUTURE_NODE
    },
}
