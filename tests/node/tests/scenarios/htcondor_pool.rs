//! A one-host HTCondor pool on the node, and jobs in it.

use gpu_gate_node::{Guard, Node, quote, wait_for};

pub const NESTED: &str = "nested";
pub const FLAT: &str = "flat";
const CONF: &str = "/etc/condor/config.d/50-node.conf";
const DISCOVERY: &str = "/usr/local/sbin/condor-gpus";
/// Holds each job's files, where HTCondor's private `/tmp` does not hide them.
pub const JOBS: &str = "/srv/condor";

/// What `use feature: GPUs` sets.
const STOCK_VARIABLES: &str = "GPU_DEVICE_ORDINAL=/(CUDA|OCL)// CUDA_VISIBLE_DEVICES=/CUDA//";

/// Stands in for `condor_gpu_discovery`, which needs CUDA. It numbers `CUDA<n>` by minor, so that
/// taking that number for nvidia-smi's fails.
const DISCOVERY_SCRIPT: &str = r#"#!/usr/bin/awk -f
BEGIN {
    while (("cat /proc/driver/nvidia/gpus/*/information" | getline) > 0) {
        if (/^GPU UUID/) uuid = $3
        if (/^Device Minor/) uuids[$3] = uuid
    }
    for (n = 0; n in uuids; n++) {
        id = ARGV[2] == "index" ? "CUDA" n : ARGV[2] == "short" ? substr(uuids[n], 1, 12) : uuids[n]
        ids = ids (n ? ", " : "") id
        name = id; gsub("-", "_", name)
        property = "DeviceUuid=\"" substr(uuids[n], 5) "\""
        ads = ads name (ARGV[1] == "nested" ? "=[ id=\"" id "\"; " property "; ]" : property) "\n"
    }
    printf "DetectedGPUs=\"%s\"\n%s", ids, ads
}
"#;

/// When dropped, stops HTCondor and leaves the gate set up as if it had never run.
pub struct Pool<'a> {
    node: &'a Node,
    _guard: Guard<'a>,
}

impl<'a> Pool<'a> {
    /// Starts HTCondor without running setup. `None`, said aloud, on a release that has none.
    pub fn start(node: &'a Node, layout: &str, ids: &str, settings: &str) -> Option<Self> {
        if !node.try_run("command -v condor_master").success() {
            eprintln!("skipped: this release has no HTCondor");
            return None;
        }
        let _guard = node.defer(&format!(
            "systemctl kill -s KILL condor || true; systemctl stop condor; systemctl reset-failed
             rm -rf {CONF} {DISCOVERY} {JOBS} /var/spool/condor/* /var/lib/condor/execute/*
             find /var/log/condor -type f -delete
             gpu-gate setup --yes"
        ));
        node.put(DISCOVERY, DISCOVERY_SCRIPT);
        let pool = Self { node, _guard };
        pool.configure(layout, ids, settings);
        node.run(&format!(
            "chmod 755 {DISCOVERY}; mkdir -m 1777 {JOBS}; systemctl start condor"
        ));
        pool.wait_for_slots(layout, ids);
        Some(pool)
    }

    fn configure(&self, layout: &str, ids: &str, settings: &str) {
        let conf = format!(
            "MACHINE_RESOURCE_INVENTORY_GPUs = {DISCOVERY} {layout} {ids}
             ENVIRONMENT_FOR_AssignedGPUs = {STOCK_VARIABLES}
             Discovered = \"{layout} {ids}\"
             STARTD_ATTRS = Discovered
             NUM_CPUS = 8
             MASTER_BACKOFF_CONSTANT = 1
             NEGOTIATOR_CYCLE_DELAY = 1
             NEGOTIATOR_MIN_INTERVAL = 1
             SCHEDD_MIN_INTERVAL = 1
             JOB_DEFAULT_REQUESTMEMORY = 128
             JOB_DEFAULT_REQUESTDISK = 1024
             STARTD_CRON_JOBLIST =
             STARTER_LIST = STARTER
             SINGULARITY =
             DOCKER =
             JAVA =
             ENABLE_URL_TRANSFERS = false
             {settings}\n"
        );
        self.node.put(CONF, conf);
    }

    fn wait_for_slots(&self, layout: &str, ids: &str) {
        self.node.wait_until(&format!(
            "condor_status -af Discovered | grep -qx '{layout} {ids}'"
        ));
    }

    /// Restarts the startd with another inventory.
    pub fn rediscover(&self, layout: &str, ids: &str, settings: &str) {
        self.configure(layout, ids, settings);
        self.node.run("condor_restart -fast -daemon startd");
        self.wait_for_slots(layout, ids);
    }

    /// Submits a job that runs a bash script and then stays until it is told to end.
    #[track_caller]
    pub fn submit(&self, user: &str, name: &str, settings: &str, script: &str) -> Job<'a> {
        let base = format!("{JOBS}/{name}");
        let script = quote(&format!(
            "#!/bin/bash\nPATH=/usr/local/bin:/usr/bin\n({script}) >{base}.part 2>&1; mkfifo -m 666 {base}.end
             mv {base}.part {base}.out; read <{base}.end\n"
        ));
        let description = quote(&format!(
            "executable = {base}\nerror = {base}.err\nshould_transfer_files = no\n{settings}\nqueue\n"
        ));
        let submit = format!(
            "echo {script} >{base}; chmod +x {base}; echo {description} | condor_submit -terse"
        );
        let printed = self.node.user(user).run(&submit);
        Job {
            id: printed.split(' ').next().expect("a job's id").into(),
            base,
            node: self.node,
        }
    }
}

pub struct Job<'a> {
    pub id: String,
    pub base: String,
    node: &'a Node,
}

impl Job<'_> {
    /// Waits for the script, and returns what it printed.
    #[track_caller]
    pub fn output(&self) -> String {
        self.node.wait_until(&format!("test -e {}.out", self.base));
        self.node.run(&format!("cat {}.out", self.base))
    }

    /// From a nested inventory, HTCondor 25.14's starter names the GPUs by their whole UUIDs,
    /// whatever their ids are. That of 23.9 does not.
    pub fn is_given_full_uuids(&self) -> bool {
        let both = format!(
            "grep -q '{DISCOVERY} {NESTED}' {CONF}
             grep -q 'forcing env CUDA_VISIBLE_DEVICES' /usr/sbin/condor_starter"
        );
        self.node.try_run(&both).success()
    }

    /// What the startd calls the GPUs that it gave the job.
    #[track_caller]
    pub fn assigned_ids(&self) -> Vec<String> {
        let query = format!(
            "condor_status -direct \"$(head -1 /var/log/condor/.startd_address)\" -af JobId AssignedGPUs | grep '^{} '",
            self.id
        );
        self.node
            .run(&query)
            .split([' ', ','])
            .skip(1)
            .filter(|id| !id.is_empty())
            .map(Into::into)
            .collect()
    }

    /// The minors of those GPUs.
    #[track_caller]
    pub fn assigned(&self, uuids: &[String]) -> Vec<u32> {
        let minor = |id: &str| match id.strip_prefix("CUDA") {
            Some(number) => number.parse().ok(),
            None => uuids
                .iter()
                .position(|uuid| uuid.starts_with(id))
                .map(|minor| minor as u32),
        };
        let mut minors: Vec<u32> = self
            .assigned_ids()
            .iter()
            .map(|id| minor(id).unwrap_or_else(|| panic!("no GPU {id}")))
            .collect();
        minors.sort_unstable();
        minors
    }

    /// Lets it end, and waits until its record has gone.
    #[track_caller]
    pub fn finish(&self) {
        self.node.run(&format!("echo >{}.end", self.base));
        let id = format!("\"{}@", self.id);
        wait_for("the job's record to go", || {
            !self.node.run("gpu-gate jobs --json").contains(&id)
        });
    }
}
