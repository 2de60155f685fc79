"""A STAND-IN for OpenPBS's `pbs` module: just what gpu-gate's hook uses.

It is not OpenPBS and shares no code with it. Its names, values and behaviour are those
seen from a hook on OpenPBS 23.06.06 under Python 3.13. `make test-pbs` runs the real one.
"""

from __future__ import annotations

import re
from collections import defaultdict
from dataclasses import dataclass, field
from typing import NoReturn

EXECJOB_BEGIN = 64
EXECJOB_EPILOGUE = 256
EXECJOB_END = 512
EXECJOB_LAUNCH = 2048
EXECJOB_ATTACH = 16384
EXECJOB_ABORT = 262144
LOG_WARNING = 6


class vchunk:
    def __init__(self, text: str) -> None:
        self.vnode_name, *resources = text.split(":")
        # A resource that the chunk does not ask for reads as None.
        self.chunk_resources: dict[str, int | None] = defaultdict(lambda: None)
        for resource in resources:
            name, count = resource.split("=")
            self.chunk_resources[name] = int(count)


class exec_vnode:
    def __init__(self, text: str) -> None:
        self._text = text
        self.chunks = [vchunk(part) for part in re.findall(r"[^()+]+", text)]

    def __str__(self) -> str:
        return self._text


@dataclass
class _job:
    id: str
    euser: str
    exec_vnode: exec_vnode


@dataclass
class _event:
    type: int
    job: _job
    pid: int = 0
    env: dict[str, str] = field(default_factory=dict)

    def accept(self) -> NoReturn:
        mom.accepted = True
        raise SystemExit("0")

    def reject(self, message: str) -> NoReturn:
        mom.rejection = message
        raise SystemExit


@dataclass
class Mom:
    """What MoM would give the hook and learn from it. The real module has no such thing."""

    event: _event
    node_name: str
    accepted: bool = False
    rejection: str | None = None
    log: list[str] = field(default_factory=list)

    def job_sees(self, variable: str) -> str:
        """A value ends at its first bare comma, and loses the backslash before the others."""
        return re.split(r"(?<!\\),", self.event.env[variable])[0].replace("\\,", ",")


# Each test puts its own here.
mom = Mom(_event(EXECJOB_END, _job("", "", exec_vnode(""))), "")


def event() -> _event:
    return mom.event


def get_local_nodename() -> str:
    return mom.node_name


def logmsg(level: int, message: str) -> None:
    mom.log.append(message)
