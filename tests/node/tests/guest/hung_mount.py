"""Mounts a FUSE file system that takes each request and never answers it.

Not even SIGKILL ends a process that waits for such an answer. Usage: hung_mount.py DIRECTORY
"""

import ctypes
import os
import struct
import sys

FUSE_INIT = 26

device = os.open("/dev/fuse", os.O_RDWR)
options = f"fd={device},rootmode=40000,user_id=0,group_id=0,allow_other".encode()
assert ctypes.CDLL(None).mount(b"hung", sys.argv[1].encode(), b"fuse", 0, options) == 0
while True:
    _, operation, request = struct.unpack_from("IIQ", os.read(device, 1 << 20))
    if operation == FUSE_INIT:
        # Version 7.22 of the protocol, with no optional feature.
        body = struct.pack("IIIIHHI", 7, 22, 0, 0, 0, 0, 4096)
        os.write(device, struct.pack("IiQ", 16 + len(body), 0, request) + body)
    else:
        print("waiting", flush=True)
