//! Slurm jobs, submitted from a user's login. Each helper leaves no job behind.

use crate::guard::unique;
use crate::{Guard, Node, Shell, User, opened, quote};

/// A command line, such as `srun --gres=gpu:1`, that runs a program in a new job.
pub struct Step<'a> {
    user: User<'a>,
    program: &'static str,
    options: String,
}

/// An `sbatch` command line, short of its script.
pub struct Batch<'a> {
    user: User<'a>,
    options: String,
}

/// A submitted batch job, cancelled when dropped.
pub struct Job<'a> {
    pub id: u32,
    node: &'a Node,
    name: String,
    _guard: Guard<'a>,
}

impl<'a> User<'a> {
    pub fn srun(&self, options: &str) -> Step<'a> {
        self.step("srun", options)
    }

    /// The program runs in the login, beside the allocation, as `salloc`'s shell does.
    pub fn salloc(&self, options: &str) -> Step<'a> {
        self.step("salloc", options)
    }

    pub fn sbatch(&self, options: &str) -> Batch<'a> {
        let (user, options) = (self.clone(), options.into());
        Batch { user, options }
    }

    fn step(&self, program: &'static str, options: &str) -> Step<'a> {
        Step {
            user: self.clone(),
            program,
            options: options.into(),
        }
    }
}

/// A script that waits until the jobs that `squeue FILTER` lists have ended, Epilog included.
/// It gives up by itself, since the harness's deadline ends only the ssh client.
fn until_gone(filter: &str) -> String {
    format!("while [[ $(squeue -h -o %i {filter}) ]]; do ((SECONDS < 100)); sleep 0.2; done")
}

/// A script that cancels these users' jobs, and waits until the queue is empty.
pub fn cancel_jobs_of(users: &[&str]) -> String {
    format!(
        "for user in {}; do scancel -u $user; done; {}",
        users.join(" "),
        until_gone("")
    )
}

impl Node {
    pub fn has_slurm(&self) -> bool {
        self.try_run("command -v slurmd").success()
    }

    /// Restarts Slurm's daemons, and waits until the node takes jobs.
    #[track_caller]
    pub fn restart_slurm(&self) {
        self.run(RESTART);
    }

    /// Restarts Slurm when dropped. Take it before the guards that edit Slurm's files.
    #[track_caller]
    pub fn restart_slurm_later(&self) -> Guard<'_> {
        self.defer(RESTART)
    }

    /// A hook that failed in one test drains the node, and would leave every later job waiting.
    pub(crate) fn undrain(&self) {
        self.run(
            "if systemctl -q is-active slurmctld && [[ $(sinfo -h -o %t) == drain* ]]; then
                 scontrol update node=$HOSTNAME state=resume || true
             fi",
        );
    }

    /// A name for a new job, and a guard that ends the jobs of that name.
    #[track_caller]
    fn job_name(&self) -> (String, Guard<'_>) {
        let name = format!("test-{}", unique());
        let filter = format!("--name={name}");
        let end = format!(
            "[[ $(squeue -h -o %i {filter}) ]] || exit 0; scancel {filter}; {}",
            until_gone(&filter)
        );
        (name, self.defer(&end))
    }
}

/// The controller forgets the node's state, or it would drain a node whose GPUs have changed.
const RESTART: &str = "systemctl stop slurmd slurmctld
    rm -f /var/lib/slurm/slurmctld/node_state*
    systemctl reset-failed slurmctld 2>/dev/null || true
    systemctl start slurmctld slurmd
    until [[ $(sinfo -h -o %t) == idle ]]; do
        ((SECONDS < 100)) || { sinfo -R; exit 1; }
        sleep 0.2
    done";

impl<'a> Step<'a> {
    #[track_caller]
    fn launch(&self, program: &str) -> (String, Guard<'a>) {
        let (name, guard) = self.user.node.job_name();
        let (slurm, options) = (self.program, &self.options);
        (format!("{slurm} -Q -J {name} {options} {program}"), guard)
    }

    /// Runs a bash script in the job, and returns its trimmed output.
    #[track_caller]
    pub fn run(&self, script: &str) -> String {
        let (command, _guard) = self.launch(&format!("bash -ec {}", quote(script)));
        self.user.run(&command)
    }

    /// The minors that the job can open. The probe is the job's first program.
    #[track_caller]
    pub fn opens(&self) -> Vec<u32> {
        let (command, _guard) = self.launch("gpu-probe");
        opened(&self.user.run(&command))
    }

    /// A shell in the job, which runs until the shell is dropped.
    #[track_caller]
    pub fn shell(&self) -> Shell<'a> {
        let (command, guard) = self.launch("bash");
        let mut shell = Shell::open(self.user.lasting(&command));
        shell.cleanup = Some(guard);
        shell
    }
}

impl<'a> Batch<'a> {
    #[track_caller]
    pub fn submit(&self, script: &str) -> Job<'a> {
        let node = self.user.node;
        let (name, _guard) = node.job_name();
        let (options, script) = (&self.options, quote(script));
        let id = self.user.run(&format!(
            "sbatch --parsable -J {name} -o /tmp/{name}.%a --open-mode=append \
             {options} --wrap {script}"
        ));
        let id = id.parse().expect("sbatch prints the job's id");
        Job {
            id,
            node,
            name,
            _guard,
        }
    }

    /// The minors that the job's script can open.
    #[track_caller]
    pub fn opens(&self) -> Vec<u32> {
        opened(&self.submit("gpu-probe").wait().concat())
    }
}

impl Job<'_> {
    /// What the job has printed so far: one text, or one for each started task of an array.
    #[track_caller]
    pub fn outputs(&self) -> Vec<String> {
        let text = self.node.run(&format!(
            "shopt -s nullglob; for f in /tmp/{}.*; do echo \"$(<$f)\"; printf '\\0'; done",
            self.name
        ));
        text.split_terminator('\0').map(Into::into).collect()
    }

    /// Waits for the job's end, and returns its outputs.
    #[track_caller]
    pub fn wait(&self) -> Vec<String> {
        self.node.run(&until_gone(&format!("--name={}", self.name)));
        self.outputs()
    }
}
