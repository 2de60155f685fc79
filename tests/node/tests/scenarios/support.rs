//! What several subjects' scenarios share.

pub use gpu_gate_node::{DEB, cancel_jobs_of};
use gpu_gate_node::{Guard, Node, opened};
use serde_json::Value;

pub const SLURM_CONF: &str = "/etc/slurm/slurm.conf";
pub const GRES_CONF: &str = "/etc/slurm/gres.conf";
pub const CONFIG: &str = "/etc/gpu-gate/config.toml";

/// Prints what a process can open, and the GPUs that CUDA would look for.
pub const REPORT: &str = "gpu-probe; echo visible=$CUDA_VISIBLE_DEVICES";

pub fn without_pam_systemd(node: &Node) -> Guard<'_> {
    let stack = if node.machine().spec().is_like_rhel() {
        "/etc/pam.d/password-auth"
    } else {
        "/etc/pam.d/common-session"
    };
    node.edit(stack, "/pam_systemd.so/d")
}

/// The array that `gpu-gate NAME --json` prints.
#[track_caller]
pub fn listing(node: &Node, name: &str) -> Vec<Value> {
    let listing = node.json(&format!("gpu-gate {name} --json"));
    listing.as_array().expect("a listing is an array").clone()
}

/// The driver's UUID for each GPU, in the order of their minors.
pub fn uuids(node: &Node) -> Vec<String> {
    let sorted = node.run(
        "awk '/^GPU UUID/ { uuid = $3 } /^Device Minor/ { print $3, uuid }' \
         /proc/driver/nvidia/gpus/*/information | sort -n",
    );
    let uuids = sorted.lines().filter_map(|line| line.split_once(' '));
    uuids.map(|(_, uuid)| uuid.into()).collect()
}

/// The minors in nvidia-smi's order, which is CUDA's for GPUs that are alike.
pub const PCI_ORDER: [u32; 8] = [2, 3, 0, 1, 6, 7, 4, 5];

/// A [`REPORT`]'s `CUDA_VISIBLE_DEVICES`.
#[track_caller]
pub fn visible(report: &str) -> &str {
    let (_, rest) = report.split_once("visible=").expect("a whole report");
    rest.lines().next().unwrap_or_default().trim()
}

/// The minors that CUDA would use in a [`REPORT`]'s process. Like vLLM, this takes only numbers.
#[track_caller]
pub fn cuda_uses(report: &str) -> Vec<u32> {
    let open = opened(report);
    let counted: Vec<u32> = PCI_ORDER
        .into_iter()
        .filter(|minor| open.contains(minor))
        .collect();
    let minor = |number: &str| counted.get(number.parse::<usize>().ok()?).copied();
    let numbers = visible(report).split_terminator(',');
    let mut used: Vec<u32> = numbers
        .map(|number| minor(number).unwrap_or_else(|| panic!("no GPU {number} in:\n{report}")))
        .collect();
    used.sort_unstable();
    used
}

/// The minors that a [`REPORT`] opened, once it is sure that its numbers name just those.
#[track_caller]
pub fn opened_and_numbered(report: &str) -> Vec<u32> {
    let minors = opened(report);
    let numbers: Vec<String> = (0..minors.len()).map(|number| number.to_string()).collect();
    assert_eq!(visible(report), numbers.join(","), "in:\n{report}");
    minors
}

/// The minors that a [`REPORT`] opened, once it is sure that its UUIDs name just those.
#[track_caller]
pub fn opened_and_named(report: &str, uuids: &[String]) -> Vec<u32> {
    let minors = opened(report);
    let mut visible: Vec<_> = visible(report).split(',').collect();
    visible.sort_unstable();
    let mut expected: Vec<_> = minors.iter().map(|&m| &uuids[m as usize]).collect();
    expected.sort_unstable();
    assert_eq!(visible, expected, "in:\n{report}");
    minors
}

/// Every file that setup could touch, with its mode and content, and what is pinned in the kernel.
pub const SNAPSHOT: &str = "cd /; find etc/pam.d etc/slurm etc/gpu-gate etc/systemd/system usr/share/pam-configs opt \
                            var/lib/pam sys/fs/bpf -printf '%p %m %l\\n' 2>/dev/null | sort
                            find etc/pam.d etc/slurm var/lib/pam opt -type f -size -100k | sort | xargs cat | cksum";

/// The node with the package installed, and no setup.
pub fn installed_only() -> Node {
    let node = Node::ungated();
    node.install();
    node.run("rmdir /etc/gpu-gate 2>/dev/null || true");
    node
}

/// A dry run and a real one must both stop with the same message, and change nothing.
#[track_caller]
pub fn assert_setup_stops(node: &Node, cause_and_fix: &[&str]) {
    let before = node.run(SNAPSHOT);
    let refusal = node.try_run("gpu-gate setup --dry-run").refusal();
    assert_has(&refusal, cause_and_fix);
    let real = node.try_run("gpu-gate setup --yes");
    assert_eq!((real.refusal(), &*real.stdout), (refusal, ""));
    assert_eq!(node.run(SNAPSHOT), before);
    assert_eq!(
        opened(&node.run("setpriv --reuid=alice gpu-probe")),
        gpu_gate_node::ALL
    );
}

/// Puts a config in force until the guards are dropped.
pub fn configure<'a>(node: &'a Node, config: &str) -> [Guard<'a>; 2] {
    let reload = node.defer("systemctl reload gpu-gate");
    node.run("mkdir -p /etc/gpu-gate");
    let file = node.write(CONFIG, config);
    node.run("systemctl reload gpu-gate");
    [file, reload]
}

pub fn constrain_devices(node: &Node) -> [Guard<'_>; 2] {
    let restart = node.restart_slurm_later();
    let edit = node.edit(
        "/etc/slurm/cgroup.conf",
        "s/ConstrainDevices=no/ConstrainDevices=yes/",
    );
    node.restart_slurm();
    [edit, restart]
}

/// Kills the daemon, and keeps it down until the guard is dropped.
pub fn stop_daemon(node: &Node) -> Guard<'_> {
    node.change("systemctl stop gpu-gate", "systemctl start gpu-gate")
}

/// The fenced block that follows `<!-- example: NAME -->` in a page of `docs/guide/`.
#[track_caller]
pub fn example(page: &str, name: &str) -> String {
    let path = format!("{}/../../docs/guide/{page}", env!("CARGO_MANIFEST_DIR"));
    let text = std::fs::read_to_string(path).unwrap();
    let (_, rest) = text
        .split_once(&format!("<!-- example: {name} -->"))
        .expect("the page has this example");
    let block = rest
        .split("```")
        .nth(1)
        .and_then(|block| block.split_once('\n'));
    block.expect("a fenced block follows").1.to_owned()
}

#[track_caller]
pub fn assert_has(text: &str, parts: &[&str]) {
    let flowing = text.split_whitespace().collect::<Vec<_>>().join(" ");
    for part in parts {
        assert!(
            text.contains(part) || flowing.contains(part),
            "{part:?} is not in:\n{text}"
        );
    }
}

/// Starts `gpu-probe ARGUMENTS` in a shell's background, and returns its pid once it has its GPUs.
#[track_caller]
pub fn start_probe(shell: &mut gpu_gate_node::Shell, arguments: &str) -> String {
    shell.run(&format!(
        "read -r said < <(exec gpu-probe {arguments} 2>&1) && [[ $said == holding* ]] && echo ${{said##* }}"
    ))
}

/// Starts work on a GPU, and returns its pid.
#[track_caller]
pub fn hold(shell: &mut gpu_gate_node::Shell, device: &str) -> String {
    start_probe(shell, &format!("--compute {device}"))
}

pub fn is_alive(node: &Node, pid: &str) -> bool {
    node.try_run(&format!("grep -q '^State:.[^Z]' /proc/{pid}/status"))
        .success()
}

/// The settings that `setup` asks an admin to add to slurm.conf.
pub fn lines_to_add(refusal: &str) -> String {
    let lines: Vec<&str> = refusal
        .lines()
        .map(str::trim)
        .filter(|line| line.contains("log=/"))
        .collect();
    assert!(lines.len() >= 2, "{refusal}");
    lines.join("\n")
}

/// The newest journal entry of a kind, with all its fields.
#[track_caller]
pub fn journal_entry(node: &Node, event: &str) -> Value {
    node.json(&format!(
        "journalctl --sync; journalctl -n 1 -o json GPU_GATE_EVENT={event}"
    ))
}

/// Installs `tests/guest/pam.py`, and a PAM service `only-NAME` that runs just that module.
pub fn pam_driver<'a>(node: &'a Node, modules: &[&str]) -> Guard<'a> {
    node.put("/tmp/pam.py", include_str!("../guest/pam.py"));
    let service = |name| {
        format!("printf 'session optional pam_%s.so\\n' {name} permit >/etc/pam.d/only-{name}")
    };
    node.change(
        &modules.iter().map(service).collect::<Vec<_>>().join("\n"),
        "rm /etc/pam.d/only-*",
    )
}

/// The daemon's resident memory.
pub fn daemon_kib(node: &Node) -> u64 {
    node.run(
        "awk '/^VmRSS/ { print $2 }' /proc/$(systemctl show --value -p MainPID gpu-gate)/status",
    )
    .parse()
    .unwrap()
}

/// Has bob keep this many processes running, each with this many descriptors.
pub fn hoard(node: &Node, processes: u32, each: u32) -> Guard<'_> {
    node.put("/tmp/hoard.py", include_str!("../guest/hoard.py"));
    let guard = node.change(
        &format!(
            "systemd-run --unit=hoard -p User=bob -p LimitNOFILE=200000 -p TasksMax=infinity \
             -p StandardOutput=truncate:/tmp/hoard python3 /tmp/hoard.py {processes} {each}"
        ),
        "systemctl stop hoard; rm /tmp/hoard",
    );
    gpu_gate_node::wait_for_within("the hoard", std::time::Duration::from_secs(900), || {
        node.try_run("grep -q hoarding /tmp/hoard").success()
    });
    guard
}
