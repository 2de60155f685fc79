//! The story that `make demo` tells. Every command is really run, and its result is checked.

use gpu_gate_node::{ALL, NONE, Node, Shell, opened, wait_for};

const PROBE: &str = "gpu-probe --summary";
const NODE: &str = "cargo run -q -p gpu-gate-node --";

pub fn play(stay: bool) {
    println!(
        "This demo runs on a virtual machine with a real kernel, systemd, sshd and Slurm.\n\
         Its NVIDIA driver is simulated: eight devices with the real numbers, and no GPU behind\n\
         them. gpu-probe stands in for nvidia-smi, and lists the GPUs that it can open."
    );
    let node = Node::ungated();
    node.install();
    story(&node);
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
             Try gpu-probe, gpu-gate why, gpu-gate status, or srun --gres=gpu:3 gpu-probe."
        );
    } else {
        node.machine().stop();
        println!("\nThe node is stopped. To stay and try commands: {command} demo --stay");
    }
}

fn story(node: &Node) {
    let mut alice = node.user("alice").shell();

    say("1. alice logs in. She has asked the queue for nothing, yet every GPU is hers.");
    assert_eq!(opened(&as_alice(&mut alice, PROBE)), ALL);

    say("2. The admin has installed the package, and now turns it on.");
    as_root(node, "gpu-gate setup --yes");
    node.gate();

    say("3. The kernel now refuses her, even in the shell that she already had open.");
    assert_eq!(opened(&as_alice(&mut alice, PROBE)), NONE);
    show(
        "alice$",
        "gpu-gate why",
        &alice.try_run("gpu-gate why").stdout,
    );

    say("4. A Slurm job gets exactly the GPUs that it asked for.");
    let job = as_alice(&mut alice, &format!("srun -Q --gres=gpu:2 {PROBE}"));
    assert_eq!(opened(&job).len(), 2);
    node.wait_until("[[ -z $(squeue -h) ]]");

    say("5. The admin lends her GPU 0, which is /dev/nvidia2: nvidia-smi counts in PCI order.");
    let _revoke = node.revoke_later("alice");
    as_root(
        node,
        "gpu-gate grant alice --gpus 0 --for 15s --reason demo",
    );
    assert_eq!(opened(&as_alice(&mut alice, PROBE)), [2]);
    as_root(node, "gpu-gate status");

    say("6. The grant ends by itself. Waiting for that...");
    wait_for("the grant to end", || alice.opens().is_empty());
    assert_eq!(opened(&as_alice(&mut alice, PROBE)), NONE);
}

fn say(text: &str) {
    println!("\n{text}\n");
}

fn as_alice(shell: &mut Shell, command: &str) -> String {
    let output = shell.run(command);
    show("alice$", command, &output);
    output
}

fn as_root(node: &Node, command: &str) {
    show("root#", command, &node.run(&format!("{command} 2>&1")));
}

fn show(prompt: &str, command: &str, output: &str) {
    println!("    {prompt} {command}");
    output.lines().for_each(|line| println!("    {line}"));
}
