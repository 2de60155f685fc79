"""gpu-gate's OpenPBS hook: tells gpu-gate about each job, and holds no policy.

`gpu-gate setup` imports this file into the PBS server, which copies it to every MoM.
MoM runs it as root, under any Python from 3.6.
"""

import os
import subprocess

import pbs

COMMAND = "/usr/libexec/gpu-gate/pbs-hook"

# What the command prints about a job that the gate has no say in.
UNGATED = "ungated"

# Under the hook's alarm of 30 s, so that a hang is reported by us and the command is killed.
TIMEOUT_SECONDS = 25


class Refused(Exception):
    """The event must not go ahead, for the reason given."""


def gate(verb: str, job: "pbs._job", *options: str) -> str:
    """Runs gpu-gate for one event of a job, and returns what it printed."""
    try:
        done = subprocess.run(  # noqa: UP022 (3.6 has no capture_output)
            [COMMAND, verb, "--id", job.id, *options],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            encoding="utf-8",
            errors="replace",
            timeout=TIMEOUT_SECONDS,
            check=False,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise Refused(f"gpu-gate: cannot run {COMMAND}: {error}") from error
    if done.returncode != 0:
        # MoM reads a hook's answer line by line.
        message = " ".join(done.stderr.split())
        raise Refused(message or f"gpu-gate: {COMMAND} ended with {done.returncode}")
    return done.stdout.strip()


def host_of(vnode: str) -> str:
    """`gpu01`, `gpu01[1]` and `gpu01.example.org` are all on the host `gpu01`."""
    name = vnode.partition("[")[0].lower()
    is_address = name.replace(".", "").isdigit()
    return name if is_address else name.partition(".")[0]


def begin(job: "pbs._job") -> None:
    """Counts GPUs from the job's chunks, since Resource_List.ngpus is for all hosts together."""
    host = host_of(pbs.get_local_nodename())
    chunks = [
        (host_of(chunk.vnode_name), int(chunk.chunk_resources["ngpus"] or 0))
        for chunk in job.exec_vnode.chunks
    ]
    here = [count for name, count in chunks if name == host]
    if here or not any(count for _, count in chunks):
        gate("begin", job, "--user", job.euser, "--count", str(sum(here)))
    elif gate("uncounted", job) != UNGATED:
        raise Refused(
            f"gpu-gate: no vnode of {job.exec_vnode} is named after this host:"
            f" name its vnodes {host} or {host}[N], or set PBS_MOM_NODE_NAME"
        )


def handle(event: "pbs._event") -> None:
    job = event.job
    if event.type == pbs.EXECJOB_BEGIN:
        begin(job)
    elif event.type == pbs.EXECJOB_LAUNCH:
        # Our parent is MoM's job starter, which waits for us and then becomes the job.
        uuids = gate("launch", job, "--pid", str(os.getppid()))
        if uuids != UNGATED:
            # PBS ends a variable at a bare comma.
            event.env["CUDA_VISIBLE_DEVICES"] = uuids.replace(",", "\\,")
    elif event.type == pbs.EXECJOB_ATTACH:
        gate("attach", job, "--pid", str(event.pid))
    elif event.type in (pbs.EXECJOB_END, pbs.EXECJOB_ABORT):
        try:
            gate("end", job)
        except Refused as refusal:
            # Rejecting would only keep the site's later hooks from cleaning up.
            pbs.logmsg(pbs.LOG_WARNING, f"{job.id}: {refusal}")


def main() -> None:
    event = pbs.event()
    try:
        handle(event)
    except Refused as refusal:
        event.reject(str(refusal))
    event.accept()


# PBS does not run a hook as `__main__`.
main()
