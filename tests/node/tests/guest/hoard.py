"""Keeps many descriptors open in many processes. Usage: hoard.py PROCESSES DESCRIPTORS_EACH"""

import os
import signal
import sys

for _ in range(int(sys.argv[2])):
    os.set_inheritable(os.dup(0), True)
for _ in range(int(sys.argv[1]) - 1):
    os.posix_spawn("/bin/sleep", ["sleep", "infinity"], {})
print("hoarding", flush=True)
signal.pause()
