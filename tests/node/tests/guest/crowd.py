"""Makes the node a busy host. Usage: crowd.py USERS RULES GRANTS JOBS

It adds accounts, groups and subordinate uids in front of the node's own, and writes one rule for each
group. It copies alice's grant and the job local.0, which must exist. Each grant is for one of GPUs
4 to 7, and each job has one of GPUs 0, 1 and 3, so GPU 2 stays free.
"""

import glob
import json
import re
import sys
from pathlib import Path

users, rules, grants, jobs = map(int, sys.argv[1:])
GRANTS = Path("/var/lib/gpu-gate/grants.json")
JOBS = Path("/run/gpu-gate/jobs")


def prepend(path: str, lines: list[str]) -> None:
    own = Path(path).read_text().splitlines(keepends=True)
    kept = [line for line in own[1:] if not line.startswith("crowd")]
    Path(path).write_text("".join(own[:1] + lines + kept))


def account(number: int) -> dict[str, object]:
    return {"uid": 20000 + number % users, "name": f"crowd{number % users}"}


files = sorted(glob.glob("/proc/driver/nvidia/gpus/*/information"))
uuids = [re.findall(r"GPU-\S+", Path(file).read_text())[0] for file in files]

everyone = range(users)
prepend("/etc/passwd", [f"crowd{n}:x:{20000 + n}:100::/:/bin/sh\n" for n in everyone])
prepend("/etc/subuid", [f"crowd{n}:{(100 + n) * 65536}:65536\n" for n in everyone])
groups = []
config = ""
for rule in range(rules):
    members = [f"crowd{n}" for n in range(rule, users, rules)]
    if rule == 0:
        members.append("alice")
    groups.append(f"crowd{rule}:x:{20000 + rule}:{','.join(members)}\n")
    config += f'[[access]]\ngroups = ["crowd{rule}"]\ngpus = "{4 + rule % 4}"\n\n'
prepend("/etc/group", groups)
Path("/etc/gpu-gate/config.toml").write_text(config)

stored = json.loads(GRANTS.read_text())
stored["grants"] = stored["grants"][:1]
for n in range(1, grants):
    stored["last_id"] += 1
    own = {"id": stored["last_id"], "user": account(n)}
    stored["grants"].append(
        stored["grants"][0] | own | {"gpus": [{"gpu": uuids[4 + n % 4]}]}
    )
GRANTS.write_text(json.dumps(stored, indent=2))

job = json.loads((JOBS / "local.0.json").read_text())
for n in range(1, jobs):
    job |= {"id": str(n), "user": account(n), "cgroups": [f"system.slice/job-{n}"]}
    job["gpus"] = [{"gpu": uuids[[0, 1, 3][n % 3]]}]
    (JOBS / f"local.{n}.json").write_text(json.dumps(job, indent=2))
