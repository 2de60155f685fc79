"""The OpenPBS hook, against the stand-in `pbs` module and a stand-in for gpu-gate."""

from __future__ import annotations

import ast
import os
import subprocess
import tempfile
import unittest
from pathlib import Path
from typing import Any
from unittest import mock

import pbs

HOOK = Path(__file__).resolve().parents[2] / "config/pbs/gpu_gate.py"
REFUSE = "printf 'gpu-gate: no\\n  ask an admin\\n' >&2; exit 1"


class Hook(unittest.TestCase):
    def setUp(self) -> None:
        directory = tempfile.TemporaryDirectory()
        self.addCleanup(directory.cleanup)
        self.command = Path(directory.name, "pbs-hook")
        self.calls = Path(directory.name, "calls")
        self.calls.touch()
        self.gate_does("")

    def gate_does(self, script: str) -> None:
        self.command.write_text(f'#!/bin/sh\necho "$@" >>"{self.calls}"\n{script}\n')
        self.command.chmod(0o755)

    def fire(
        self,
        event: int,
        vnodes: str = "(gpu01:ngpus=2:ncpus=1)",
        node_name: str = "gpu01",
    ) -> pbs.Mom:
        """Runs the hook as MoM does: its text, not as `__main__`, until it gives its answer."""
        job = pbs._job("5[1].gpu01", "alice", pbs.exec_vnode(vnodes))
        submitted = {"CUDA_VISIBLE_DEVICES": "7"}
        pbs.mom = pbs.Mom(pbs._event(event, job, pid=4242, env=submitted), node_name)
        run = subprocess.run

        def run_stand_in(words: list[str], **options: Any) -> object:
            self.assertEqual(words[0], "/usr/libexec/gpu-gate/pbs-hook")
            self.assertLess(options["timeout"], 30, "the hook's alarm would come first")
            return run([self.command, *words[1:]], **options)

        code = compile(HOOK.read_text(), HOOK, "exec")
        with mock.patch("subprocess.run", run_stand_in), self.assertRaises(SystemExit):
            exec(code, {"__name__": "builtins"})  # noqa: S102
        return pbs.mom

    def called(self) -> str:
        return self.calls.read_text().splitlines()[-1]

    def count(self, vnodes: str, node_name: str = "gpu01") -> int:
        self.assertTrue(self.fire(pbs.EXECJOB_BEGIN, vnodes, node_name).accepted)
        return int(self.called().split()[-1])

    def test_begin_names_the_job_its_user_and_its_count(self) -> None:
        self.assertTrue(self.fire(pbs.EXECJOB_BEGIN).accepted)
        self.assertEqual(self.called(), "begin --id 5[1].gpu01 --user alice --count 2")

    def test_a_job_with_no_gpus_is_reported_too(self) -> None:
        self.assertEqual(self.count("(gpu01:ngpus=0:ncpus=1)"), 0)
        self.assertEqual(self.count("(gpu01:ncpus=1)"), 0)

    def test_only_the_chunks_on_this_host_count(self) -> None:
        self.assertEqual(
            self.count("(gpu01:ngpus=2)+(gpu01:ncpus=1)+(gpu01:ngpus=1)"), 3
        )
        self.assertEqual(self.count("(gpu01[0]:ngpus=1+gpu01[1]:ngpus=1)"), 2)
        self.assertEqual(self.count("(gpu01:ncpus=1)+(gpu011:ngpus=4)"), 0)
        self.assertEqual(self.count("(gpu01.example.org:ngpus=1)+(gpu02:ngpus=4)"), 1)
        self.assertEqual(
            self.count("(10.0.0.1:ngpus=1)+(10.0.0.2:ngpus=4)", "10.0.0.1"), 1
        )

    def test_a_gpu_job_on_unrecognised_vnodes_is_rejected_with_the_fix(self) -> None:
        rejection = self.fire(pbs.EXECJOB_BEGIN, "(left:ngpus=1)").rejection
        self.assertIn("name its vnodes gpu01 or gpu01[N]", rejection or "")
        self.assertEqual(self.count("(left:ncpus=1)"), 0)

    def test_an_ungated_host_takes_a_job_on_unrecognised_vnodes(self) -> None:
        self.gate_does("echo ungated")
        self.assertTrue(self.fire(pbs.EXECJOB_BEGIN, "(left:ngpus=1)").accepted)
        # A record with no GPUs would empty the job's CUDA_VISIBLE_DEVICES.
        self.assertEqual(self.called(), "uncounted --id 5[1].gpu01")

    def test_launch_moves_the_job_starter_and_shows_the_job_every_uuid(self) -> None:
        self.gate_does("echo GPU-aaa,GPU-bbb")
        mom = self.fire(pbs.EXECJOB_LAUNCH)
        self.assertTrue(mom.accepted)
        self.assertEqual(self.called(), f"launch --id 5[1].gpu01 --pid {os.getppid()}")
        self.assertEqual(mom.job_sees("CUDA_VISIBLE_DEVICES"), "GPU-aaa,GPU-bbb")

    def test_launch_with_no_gpus_empties_a_submitted_list(self) -> None:
        self.gate_does("echo")
        mom = self.fire(pbs.EXECJOB_LAUNCH)
        self.assertEqual(mom.job_sees("CUDA_VISIBLE_DEVICES"), "")

    def test_launch_on_an_ungated_host_leaves_a_submitted_list(self) -> None:
        self.gate_does("echo ungated")
        mom = self.fire(pbs.EXECJOB_LAUNCH)
        self.assertEqual(mom.job_sees("CUDA_VISIBLE_DEVICES"), "7")

    def test_attach_passes_on_the_requested_pid(self) -> None:
        self.assertTrue(self.fire(pbs.EXECJOB_ATTACH).accepted)
        self.assertEqual(self.called(), "attach --id 5[1].gpu01 --pid 4242")

    def test_a_refusal_rejects_with_its_message_on_one_line(self) -> None:
        self.gate_does(REFUSE)
        for event in pbs.EXECJOB_BEGIN, pbs.EXECJOB_LAUNCH, pbs.EXECJOB_ATTACH:
            self.assertEqual(self.fire(event).rejection, "gpu-gate: no ask an admin")

    def test_a_silent_failure_still_rejects(self) -> None:
        self.gate_does("kill -9 $$")
        self.assertIn("ended with -9", self.fire(pbs.EXECJOB_BEGIN).rejection or "")

    def test_a_missing_or_hung_command_rejects(self) -> None:
        hang = subprocess.TimeoutExpired("pbs-hook", 25)
        with mock.patch("subprocess.run", side_effect=hang):
            self.assertIn("timed out", self.fire(pbs.EXECJOB_LAUNCH).rejection or "")
        self.command.unlink()
        self.assertIn("cannot run", self.fire(pbs.EXECJOB_LAUNCH).rejection or "")

    def test_end_and_abort_release_the_job_and_never_reject(self) -> None:
        self.gate_does(REFUSE)
        for event in pbs.EXECJOB_END, pbs.EXECJOB_ABORT:
            self.calls.write_text("")
            mom = self.fire(event)
            self.assertTrue(mom.accepted)
            self.assertEqual(self.called(), "end --id 5[1].gpu01")
            self.assertEqual(mom.log, ["5[1].gpu01: gpu-gate: no ask an admin"])

    def test_other_events_are_left_alone(self) -> None:
        self.assertTrue(self.fire(pbs.EXECJOB_EPILOGUE).accepted)
        self.assertEqual(self.calls.read_text(), "")

    def test_the_hook_parses_as_the_oldest_python_that_openpbs_takes(self) -> None:
        ast.parse(HOOK.read_text(), feature_version=(3, 6))
