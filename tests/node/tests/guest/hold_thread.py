"""Stops one thread of a process while it is idle, and keeps it so until this program ends.

Usage, as a service with Type=notify: hold_thread.py PID NAME
"""

import ctypes
import os
import signal
import socket
import sys
import time
from pathlib import Path

DETACH, SEIZE, INTERRUPT = 17, 0x4206, 0x4207
ALL_THREADS = 0x40000000
FUTEX = "202"

libc = ctypes.CDLL(None, use_errno=True)
tasks = Path(f"/proc/{sys.argv[1]}/task").iterdir()
task = next(
    task for task in tasks if (task / "comm").read_text().strip() == sys.argv[2]
)
tid = int(task.name)


def ptrace(request):
    if libc.ptrace(request, tid, None, None):
        raise OSError(ctypes.get_errno(), "ptrace")


def is_idle():
    """A wait for work has a timeout. One for a lock has none, and the thread may hold another."""
    call = (task / "syscall").read_text().split()
    return call[0] == FUTEX and int(call[4], 16) != 0


while True:
    if is_idle():
        ptrace(SEIZE)
        ptrace(INTERRUPT)
        os.waitpid(tid, ALL_THREADS)
        if is_idle():
            break
        ptrace(DETACH)
    time.sleep(0.2)

socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM).sendto(
    b"READY=1", os.environ["NOTIFY_SOCKET"]
)
signal.pause()
