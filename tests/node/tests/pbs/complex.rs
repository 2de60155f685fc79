//! A node that runs OpenPBS, and jobs on it.

use std::env;
use std::fs::{self, File};
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Duration;

use gpu_gate_node::{Guard, Node, Spec, opened, quote};

/// PBS's commands are on the `PATH` of interactive logins only.
pub const BIN: &str = "/opt/pbs/bin";
const STARTED: &str = "/var/lib/node/pbs-started";

/// A node of its own, with OpenPBS running and gpu-gate left as it is.
pub fn running() -> Node {
    let node = Node::attach(Spec {
        name: env::var("NODE_NAME").unwrap_or_else(|_| "pbs".into()),
        ..Spec::from_env()
    });
    if !node.try_run(&format!("test -e {STARTED}")).success() {
        // A setup from before PBS was there knows nothing of it.
        node.ungate();
        install(&node);
    }
    node.wait_until(&format!(
        "{BIN}/pbsnodes $HOSTNAME | grep -q 'state = free'"
    ));
    node
}

/// The same node, with the built package installed and set up.
pub fn gated() -> Node {
    let node = running();
    node.gate();
    node
}

fn install(node: &Node) {
    let root = env::var("PBS_ROOT").expect("set PBS_ROOT to an installed OpenPBS tree");
    assert!(
        Path::new(&root).join("sbin/pbs_mom").exists(),
        "PBS_ROOT must hold what /opt/pbs does, and {root} has no sbin/pbs_mom"
    );
    let tree = ["--owner=0", "--group=0", "--exclude=*.a", "-c", "."];
    unpack(
        node,
        "/opt/pbs",
        Command::new("tar").current_dir(root).args(tree),
    );

    let status = Path::new(env!("CARGO_TARGET_TMPDIR")).join("pbs-dpkg-status");
    fs::write(&status, node.get("/var/lib/dpkg/status")).expect("cannot save dpkg's status");
    let libraries = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/pbs/libraries.sh");
    unpack(
        node,
        "/",
        Command::new(libraries)
            .arg(&node.machine().spec().release)
            .stdin(File::open(status).expect("cannot read dpkg's status")),
    );

    node.put("/var/lib/node/pbs-start", include_str!("start.sh"));
    let start = format!("bash /var/lib/node/pbs-start; touch {STARTED}");
    node.try_run_within(&start, Duration::from_secs(900))
        .assert_success();
}

/// Unpacks on the node the archive that a command on the host prints.
fn unpack(node: &Node, directory: &str, archiver: &mut Command) {
    let archive = archiver.stderr(Stdio::inherit()).output();
    let archive = archive.unwrap_or_else(|error| panic!("cannot run {archiver:?}: {error}"));
    assert!(archive.status.success(), "{archiver:?} failed");
    node.put("/tmp/pbs.tar", archive.stdout);
    node.run(&format!("mkdir -p {directory}; tar -C {directory} --no-overwrite-dir -xf /tmp/pbs.tar; rm /tmp/pbs.tar"));
}

/// A batch job that runs a script, then stays until it is told to end. Deleted when dropped.
pub struct Job<'a> {
    pub id: String,
    node: &'a Node,
    _guard: Guard<'a>,
}

impl<'a> Job<'a> {
    /// Submits the job from a login of `user`, without waiting for its start.
    #[track_caller]
    pub fn submit(node: &'a Node, user: &str, options: &str, script: &str) -> Self {
        let script = quote(&format!(
            "PATH=$PATH:/usr/local/bin:{BIN}; base=/tmp/pbs.$PBS_JOBID
             ({script}) >$base.part 2>&1; mv $base.part $base.out
             until [ -e $base.end ]; do sleep 0.5; done"
        ));
        let id = node
            .user(user)
            .run(&format!("echo {script} | {BIN}/qsub -m n -k oe {options}"));
        let _guard = node.defer(&format!("{BIN}/qdel {id} || true; {}", until_gone(&id)));
        Self { id, node, _guard }
    }

    /// Waits for the script, and returns what it printed.
    #[track_caller]
    pub fn output(&self) -> String {
        let file = format!("/tmp/pbs.{}.out", self.id);
        self.node.wait_until(&format!("test -e {file}"));
        self.node.run(&format!("cat {file}"))
    }

    /// The minors that the script's one run of `gpu-probe` opened.
    #[track_caller]
    pub fn opened(&self) -> Vec<u32> {
        opened(&self.output())
    }

    /// Lets the job end by itself, and waits until PBS has forgotten it.
    #[track_caller]
    pub fn finish(&self) {
        let id = &self.id;
        self.node
            .run(&format!("touch /tmp/pbs.{id}.end; {}", until_gone(id)));
    }

    #[track_caller]
    pub fn qdel(&self) {
        let id = &self.id;
        self.node
            .run(&format!("{BIN}/qdel {id}; {}", until_gone(id)));
    }
}

fn until_gone(id: &str) -> String {
    format!("while {BIN}/qstat {id} &>/dev/null; do sleep 0.3; done")
}
