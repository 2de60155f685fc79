"""Prints the microseconds from one run's end to the next one's start, for several hand-overs.

Usage: hand_over.py OTHERS ROUNDS. The others wait behind, as copies of a real waiter's record with
a sleeping process each.
"""

import json
import subprocess
import sys
import time
from itertools import pairwise
from pathlib import Path
from typing import Any

LIST = Path("/run/gpu-gate/waiting.json")
AS_ALICE = ["setpriv", "--reuid=alice", "--regid=alice", "--clear-groups"]
RUN = [*AS_ALICE, "gpu-gate", "run"]
WORK = ["bash", "-c", "echo ${EPOCHREALTIME/.}; read"]


def read_list() -> Any:
    return json.loads(LIST.read_text())


def add_others(count: int) -> "list[subprocess.Popen[bytes]]":
    subprocess.run(["systemctl", "stop", "gpu-gate"], check=True)
    stored = read_list()
    sleepers = [subprocess.Popen(["sleep", "infinity"]) for _ in range(count)]
    for sleeper in sleepers:
        started = int(Path(f"/proc/{sleeper.pid}/stat").read_text().split()[21])
        requester = {
            "process": {"pid": sleeper.pid, "started": started},
            "wants_signal": False,
        }
        stored["last_ticket"] += 1
        copy = {
            **stored["waiters"][0],
            "ticket": stored["last_ticket"],
            "requester": requester,
        }
        stored["waiters"].append(copy)
    LIST.write_text(json.dumps(stored))
    subprocess.run(["systemctl", "start", "gpu-gate"], check=True)
    return sleepers


def main() -> None:
    others, rounds = (int(word) for word in sys.argv[1:])
    runs = []
    for _ in range(rounds + 2):
        pipe = subprocess.PIPE
        run = subprocess.Popen(RUN + WORK, stdin=pipe, stdout=pipe, stderr=pipe)
        assert run.stderr
        run.stderr.readline()
        runs.append(run)
    sleepers = add_others(others)
    for holder, following in pairwise(runs[: rounds + 1]):
        assert holder.stdin and following.stdout
        # What the last hand-over set going must not be counted in this one.
        time.sleep(3)
        released = time.time_ns() // 1000
        holder.stdin.close()
        print(int(following.stdout.readline()) - released)
    for process in [*sleepers, *reversed(runs)]:
        process.kill()
        process.wait()


main()
