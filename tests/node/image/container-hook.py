#!/usr/bin/python3
"""A stand-in for nvidia-container-runtime-hook, which `docker run --gpus` adds as a prestart hook.

Like the real hook, it finds the GPUs through NVML as uid 65534, in the cgroup where runc started
it, and then makes their nodes in the container. Unlike the real one, it leaves the container's
device filter alone, so the container also needs `--device-cgroup-rule 'c 195:* rw'`.
"""

import ctypes
import json
import os
import stat
import sys
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import NamedTuple

OVERFLOW_ID = 65534
# Scenarios read this to see where the hook ran.
CGROUP_RECORD = Path("/run/gpu-sim/hook-cgroup")


class HookError(Exception):
    pass


class Gpu(NamedTuple):
    uuid: str
    minor: int


def find_gpus_unprivileged() -> list[Gpu]:
    """Runs in a child process, since it gives up root for good."""
    os.setgroups([])
    os.setregid(OVERFLOW_ID, OVERFLOW_ID)
    os.setreuid(OVERFLOW_ID, OVERFLOW_ID)
    nvml = ctypes.CDLL("libnvidia-ml.so.1")

    def call(name: str, *arguments: object) -> None:
        result = getattr(nvml, name)(*arguments)
        if result != 0:
            raise HookError(
                f"initialization error: nvml error: {name} returned {result}"
            )

    count, minor = ctypes.c_uint(), ctypes.c_uint()
    handle, uuid = ctypes.c_void_p(), ctypes.create_string_buffer(96)
    call("nvmlInit_v2")
    call("nvmlDeviceGetCount_v2", ctypes.byref(count))
    gpus = []
    for index in range(count.value):
        call("nvmlDeviceGetHandleByIndex_v2", index, ctypes.byref(handle))
        call("nvmlDeviceGetUUID", handle, uuid, len(uuid))
        call("nvmlDeviceGetMinorNumber", handle, ctypes.byref(minor))
        gpus.append(Gpu(uuid.value.decode(), minor.value))
    call("nvmlShutdown")
    return gpus


def select(gpus: list[Gpu], wanted: str) -> list[Gpu]:
    if not gpus:
        raise HookError("detection error: nvml error: no devices were found")
    if wanted == "all":
        return gpus
    by_name = {gpu.uuid: gpu for gpu in gpus}
    by_name.update({str(index): gpu for index, gpu in enumerate(gpus)})
    selected = []
    for name in wanted.split(","):
        if name not in by_name:
            raise HookError(f"device error: {name}: unknown device")
        selected.append(by_name[name])
    return selected


def copy_node(name: str, container_dev: Path) -> None:
    target = container_dev / name
    if not target.exists():
        os.mknod(target, stat.S_IFCHR, Path("/dev", name).stat().st_rdev)
        target.chmod(0o666)


def main() -> None:
    CGROUP_RECORD.write_text(Path("/proc/self/cgroup").read_text())
    state = json.load(sys.stdin)
    bundle = Path(state["bundle"])
    config = json.loads((bundle / "config.json").read_text())
    environment = dict(entry.split("=", 1) for entry in config["process"]["env"])
    wanted = environment.get("NVIDIA_VISIBLE_DEVICES", "")
    if wanted in ("", "void", "none"):
        return

    with ProcessPoolExecutor(max_workers=1, mp_context=get_context("fork")) as child:
        gpus = select(child.submit(find_gpus_unprivileged).result(), wanted)

    # The container has its mounts by now, but has not yet moved into its root.
    root = bundle / config["root"]["path"]
    container_dev = Path(f"/proc/{state['pid']}/root{root}/dev")
    copy_node("nvidiactl", container_dev)
    for gpu in gpus:
        copy_node(f"nvidia{gpu.minor}", container_dev)


if __name__ == "__main__":
    try:
        main()
    except HookError as error:
        sys.exit(f"nvidia-container-cli: {error}")
