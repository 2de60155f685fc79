//! The story that `make demo` tells. Every command is really run, and its result is checked.

use gpu_gate_node::{Node, Shell, opened, wait_for};

const NODE: &str = "cargo run -q -p gpu-gate-node --";

pub fn play(stay: bool) {
    println!(
        "This demo runs on a virtual machine with a real kernel, systemd, sshd and Slurm.\n\
         Its NVIDIA kernel driver is simulated: eight devices with no GPU behind them."
    );
    let node = Node::ungated();
    node.install();
    story(&node);
    borrowing(&node);
    let settings =
        std::env::vars().filter(|(name, _)| name == "NODE_NAME" || name == "NODE_RELEASE");
    let command = settings
        .map(|(name, value)| format!("{name}={value} "))
        .collect::<String>()
        + NODE;
    if stay {
        println!(
            "\nThe node is still running, with the gate shut.\n  \
             {command} ssh alice    log in (also bob, root, or carol of gpu-admins)\n  \
             {command} down         stop it\n\
             Try nvidia-smi, gpu-gate why, gpu-gate status, or srun --gres=gpu:3 nvidia-smi."
        );
    } else {
        node.machine().stop();
        println!("\nThe node is stopped. To stay and try commands: {command} demo --stay");
    }
}

fn story(node: &Node) {
    let mut alice = node.user("alice").shell();
    let lister = if node.has_nvidia_software() {
        println!("nvidia-smi and NVML are NVIDIA's own.");
        "nvidia-smi -L"
    } else {
        println!("gpu-probe stands in for it, and lists the GPUs that it can open.");
        "gpu-probe --summary"
    };

    say("1. alice logs in. She has asked the queue for nothing, yet every GPU is hers.");
    assert_eq!(gpus_shown(&mut alice, lister), 8);

    say("2. The admin has installed the package, and now turns it on.");
    as_root(node, "gpu-gate setup --yes");
    node.gate();

    say("3. The kernel now refuses her, even in the shell that she already had open.");
    assert_eq!(gpus_shown(&mut alice, lister), 0);
    show(
        "alice$",
        "gpu-gate why",
        &alice.try_run("gpu-gate why").stdout,
    );

    say("4. A Slurm job gets exactly the GPUs that it asked for.");
    let job = format!("srun -Q --gres=gpu:2 {lister}");
    assert_eq!(gpus_shown(&mut alice, &job), 2);
    node.wait_until("[[ -z $(squeue -h) ]]");

    say("5. The admin lends her GPU 4. It is the only one that she sees, so to her it is GPU 0.");
    let _revoke = node.revoke_later("alice");
    as_root(
        node,
        "gpu-gate grant alice --gpus 4 --for 15s --reason demo",
    );
    assert_eq!(gpus_shown(&mut alice, lister), 1);
    as_root(node, "gpu-gate status");

    say("6. The grant ends by itself. Waiting for that...");
    wait_for("the grant to end", || alice.opens().is_empty());
    assert_eq!(gpus_shown(&mut alice, lister), 0);
}

fn borrowing(node: &Node) {
    let (mut alice, mut bob) = (node.user("alice").shell(), node.user("bob").shell());
    say("7. Another lab has no scheduler. Its admin lets people take GPUs for themselves.");
    let _slurm = node.change(
        "gpu-gate setup --undo --yes; systemctl stop slurmd slurmctld; mv /etc/slurm /etc/slurm.away",
        "gpu-gate setup --undo --yes; rm -r /etc/gpu-gate; mv /etc/slurm.away /etc/slurm
         systemctl reset-failed; systemctl start slurmctld slurmd; gpu-gate setup --yes",
    );
    let set_up = node.run("gpu-gate setup --borrow --yes | sed -n '/^The gate is set up/,$p'");
    show(
        "root#",
        "gpu-gate setup --borrow --yes",
        &format!("…\n{set_up}"),
    );

    say("8. alice runs one command on two GPUs, and then borrows four for her notebooks.");
    let _revoke = node.revoke_later("alice");
    assert_eq!(
        gpus_shown(&mut alice, "gpu-gate run -n 2 -- gpu-probe --summary"),
        2
    );
    show(
        "alice$",
        "gpu-gate borrow -n 4 --for 3h",
        &alice.run("gpu-gate borrow -n 4 --for 3h"),
    );

    say("9. bob wants one of hers, so he waits. When she gives them back, his command starts.");
    let wish = "gpu-gate run --gpu-ids 0 -- gpu-probe --summary";
    bob.start(wish);
    node.wait_until("gpu-gate queue | grep bob");
    as_root(node, "gpu-gate queue");
    show("alice$", "gpu-gate release", &alice.run("gpu-gate release"));
    let output = bob.finish().text();
    show("bob$", wish, &output);
    assert_eq!(opened(&output), [2]);
}

fn say(text: &str) {
    println!("\n{text}\n");
}

/// Shows one of alice's commands, and returns how many GPUs it lists.
fn gpus_shown(alice: &mut Shell, command: &str) -> usize {
    let output = alice.run(command);
    show("alice$", command, &output);
    if command.contains("gpu-probe") {
        opened(&output).len()
    } else {
        output.matches("(UUID: GPU-").count()
    }
}

fn as_root(node: &Node, command: &str) {
    show("root#", command, &node.run(&format!("{command} 2>&1")));
}

fn show(prompt: &str, command: &str, output: &str) {
    println!("    {prompt} {command}");
    output.lines().for_each(|line| println!("    {line}"));
}
