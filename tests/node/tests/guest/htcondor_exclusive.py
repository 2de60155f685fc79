"""Runs on the node: gives a cgroup a device filter that allows all, and bars any below it.

An outer scheduler's filter, attached with no flags, does the same to HTCondor.
"""

import ctypes
import os
import struct
import sys

SYS_BPF, PROG_LOAD, PROG_ATTACH = 321, 5, 8
PROG_TYPE_CGROUP_DEVICE, ATTACH_CGROUP_DEVICE = 15, 6


def bpf(command: int, attributes: bytes) -> int:
    libc = ctypes.CDLL(None, use_errno=True)
    result: int = libc.syscall(SYS_BPF, command, attributes, len(attributes))
    if result < 0:
        raise OSError(ctypes.get_errno(), "bpf")
    return result


return_one = ctypes.create_string_buffer(
    struct.pack("BBhiBBhi", 0xB7, 0, 0, 1, 0x95, 0, 0, 0)
)
no_licence = ctypes.create_string_buffer(1)
addresses = ctypes.addressof(return_one), ctypes.addressof(no_licence)
program = bpf(PROG_LOAD, struct.pack("IIQQ", PROG_TYPE_CGROUP_DEVICE, 2, *addresses))
cgroup = os.open(sys.argv[1], os.O_RDONLY)
bpf(PROG_ATTACH, struct.pack("IIII", cgroup, program, ATTACH_CGROUP_DEVICE, 0))
