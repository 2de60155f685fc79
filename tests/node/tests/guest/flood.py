"""Calls the daemon without end and without waiting, and keeps a count in /tmp/calls."""

import itertools
from pathlib import Path

import dbus
from dbus.lowlevel import MethodCallMessage

NAME = "org.gpugate.Gate1"
METHODS = [(NAME, "StatusJson"), (f"{NAME}.Internal", "Claim")]

bus = dbus.SystemBus()
for sent, method in enumerate(itertools.cycle(METHODS)):
    call = MethodCallMessage(NAME, "/org/gpugate/Gate1", *method)
    call.set_no_reply(True)
    bus.send_message(call)
    bus.flush()
    if sent % 1000 == 0:
        Path("/tmp/calls").write_text(str(sent))
