"""Opens and closes PAM sessions as a login program would.

Usage: pam.py (leaks | time) SERVICE COUNT
"""

import ctypes
import json
import os
import signal
import sys
import time

libpam = ctypes.CDLL("libpam.so.0")
PAM_TTY = 3
PAM_CONV_ERR = 19
notices = 0


@ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_int, *[ctypes.c_void_p] * 3)
def converse(_count: int, _messages: int, _responses: int, _data: int) -> int:
    global notices
    notices += 1
    return PAM_CONV_ERR


conversation = (ctypes.c_void_p * 2)(ctypes.cast(converse, ctypes.c_void_p), None)


def call(service: str, function: str) -> None:
    """Each call has a handle of its own, as it does in JupyterHub."""
    handle = ctypes.c_void_p()
    started = libpam.pam_start(
        service.encode(), b"alice", conversation, ctypes.byref(handle)
    )
    assert started == 0
    libpam.pam_set_item(handle, PAM_TTY, b"ssh")
    assert getattr(libpam, function)(handle, 0) == 0
    libpam.pam_end(handle, 0)


class MallocInfo(ctypes.Structure):
    _fields_ = [("figures", ctypes.c_size_t * 10)]


def allocated_bytes() -> int:
    """Resident memory would not do: Python's own rises by 400 KiB once, sooner or later."""
    mallinfo2 = ctypes.CDLL(None).mallinfo2
    mallinfo2.restype = MallocInfo
    _, _, _, _, mapped, _, _, on_the_heap, _, _ = mallinfo2().figures
    return int(mapped + on_the_heap)


def resources() -> dict[str, object]:
    with open("/proc/self/status") as status:
        fields = dict(line.split(":", 1) for line in status)
    return {
        "threads": int(fields["Threads"]),
        "handlers": [fields[name].strip() for name in ("SigCgt", "SigIgn", "SigBlk")],
        "descriptors": sorted(os.listdir("/proc/self/fd")),
        "bytes": allocated_bytes(),
    }


def leaks(service: str, count: int) -> object:
    def cycles(count: int) -> None:
        for _ in range(count):
            call(service, "pam_open_session")
            call(service, "pam_close_session")

    before = resources()
    cycles(20)
    before["bytes"] = resources()["bytes"]
    cycles(count)
    os.kill(os.getpid(), signal.SIGCHLD)
    return {"before": before, "after": resources(), "notices": notices - 20}


def seconds_to_open(service: str) -> float:
    """In a new process, so that loading the module counts, as it does in every login."""
    reader, writer = os.pipe()
    if os.fork() == 0:
        start = time.monotonic()
        call(service, "pam_open_session")
        os.write(writer, str(time.monotonic() - start).encode())
        os._exit(0)
    os.close(writer)
    os.wait()
    # Lets logind clear up, so that none of that work falls into the next login.
    time.sleep(0.3)
    with os.fdopen(reader) as answer:
        return float(answer.read())


if __name__ == "__main__":
    mode, service, count = sys.argv[1], sys.argv[2], int(sys.argv[3])
    if mode == "leaks":
        print(json.dumps(leaks(service, count)))
    else:
        print(json.dumps([seconds_to_open(service) for _ in range(count)]))
