//! The test node, by hand.

mod demo;

use std::io::{self, IsTerminal};
use std::os::unix::process::CommandExt;
use std::process::ExitCode;

use clap::Parser;
use gpu_gate_node::{Machine, Node, Spec};

/// Runs gpu-gate's test node. NODE_RELEASE and NODE_NAME choose which: see
/// docs/development/testing.md.
#[derive(Parser)]
#[command(name = "node")]
enum Action {
    /// Build the image, unless it is cached
    Build,
    /// Boot the node, unless it is running
    Up,
    /// Stop the node and discard its changes
    Down,
    /// Log in to the running node
    Ssh {
        /// root, alice, bob, or carol (who is in gpu-admins)
        #[arg(default_value = "root")]
        user: String,
        #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
        command: Vec<String>,
    },
    /// Install the built package on the node
    Install {
        /// Also run `gpu-gate setup --yes`
        #[arg(long)]
        setup: bool,
    },
    /// Show what gpu-gate does, from an open node to a grant's end
    Demo {
        /// Leave the node running, to try commands on it
        #[arg(long)]
        stay: bool,
    },
}

fn main() -> ExitCode {
    let spec = Spec::from_env();
    match Action::parse() {
        Action::Build => println!("{}", spec.image().display()),
        Action::Up => {
            eprintln!(
                "Getting the node {} ready, once no test is using it.",
                spec.name
            );
            for member in spec.members() {
                drop(Node::attach(member));
            }
        }
        Action::Down => {
            for member in spec.members() {
                Machine::new(member).stop();
            }
        }
        Action::Ssh { user, command } => return ssh(&Machine::new(spec), &user, &command),
        Action::Install { setup: false } => Node::attach(spec).install(),
        Action::Install { setup: true } => Node::attach(spec).gate(),
        Action::Demo { stay } => demo::play(stay),
    }
    ExitCode::SUCCESS
}

fn ssh(machine: &Machine, user: &str, command: &[String]) -> ExitCode {
    if machine.is_running() {
        let terminal = io::stdin().is_terminal() && io::stdout().is_terminal();
        let error = machine.login(user, terminal).args(command).exec();
        eprintln!("node: cannot run ssh: {error}");
    } else {
        let name = &machine.spec().name;
        eprintln!("node: {name} is not running: start it with `node up`");
    }
    ExitCode::FAILURE
}
