"""Writes the event log of a lab of 25 for the past 30 days, and prints each one's GPU-hours.

Usage: month.py DIRECTORY UUID...
"""

import json
import random
import sys
import time
from pathlib import Path

STEP = 300
STEPS = 30 * 86400 // STEP
directory, gpus = Path(sys.argv[1]), sys.argv[2:]
chance = random.Random(195)
start = int(time.time()) - STEPS * STEP - 3600
users = [{"uid": 2000 + n, "name": f"user{n:02}"} for n in range(1, 26)]
weights = [1 / (n + 1.5) for n in range(25)]
diligence = {user["name"]: chance.uniform(0.35, 1) for user in users}
hours = {user["name"]: 0.0 for user in users}
files = {}
running = []


def log(step, event, **fields):
    moment = time.gmtime(start + step * STEP)
    line = {
        "format": 1,
        "time": time.strftime("%Y-%m-%dT%H:%M:%SZ", moment),
        "boot_id": "earlier",
        "since_boot": {"secs": step * STEP, "nanos": 0},
        "event": event,
    }
    lines = files.setdefault(time.strftime("%Y-%m.jsonl", moment), [])
    lines.append(json.dumps(line | fields) + "\n")


def held_by(run):
    return [gpu["gpu"] for gpu in run["job"]["gpus"]]


for step in range(STEPS + 1):
    for run in [run for run in running if step in (run["end"], STEPS)]:
        running.remove(run)
        log(step, "job_end", job=run["job"], cause="ended")
    taken = [gpu for run in running for gpu in held_by(run)]
    free = [gpu for gpu in gpus if gpu not in taken]
    moment = time.gmtime(start + step * STEP)
    is_office_time = moment.tm_wday < 5 and 8 <= moment.tm_hour < 19
    if free and step < STEPS and chance.random() < (0.07 if is_office_time else 0.006):
        newcomers = [user for user in users if not hours[user["name"]]]
        [user] = chance.choices(users, weights)
        if newcomers and chance.random() < 0.3:
            user = newcomers[0]
        chosen = free[: chance.choice([1, 1, 1, 2, 2, 4])]
        job = {
            "scheduler": "run",
            "id": str(step),
            "title": "gpu-gate",
            "user": user,
            "gpus": [{"gpu": gpu, "label": str(gpus.index(gpu))} for gpu in chosen],
            "started": {"secs": step * STEP, "nanos": 0},
        }
        length = chance.choice([6, 24, 48, 96, 144, 288, 600])
        work = length * min(1, diligence[user["name"]] * chance.uniform(0.6, 1.6))
        running.append({"job": job, "end": step + length, "rests": step + work})
        log(step, "job_start", job=job)
    loads = {"busy": [], "idle": []}
    for run in running:
        hours[run["job"]["user"]["name"]] += len(held_by(run)) * STEP / 3600
        loads["busy" if step < run["rests"] else "idle"] += held_by(run)
    # The daemon is down for most of one day.
    if running and not 3000 < step < 3200:
        log(step, "load", **loads)

for name, lines in files.items():
    (directory / name).write_text("".join(lines))
print(json.dumps(hours))
