"""Starts the ranks of a job by hand, so that no launcher hides how each one ends."""

import os
import subprocess
import sys
import textwrap

from treadle.parallel.launch.ranks import here

PREAMBLE = """
import os, signal, sys, time
from treadle.parallel.cluster import group
from treadle.parallel.cluster.config import ClusterConfig
from treadle.parallel.cluster.signals import StopRequest
from treadle.parallel.cluster.start import start
from treadle.parallel.cluster.watchdog import Watchdog
rank = int(os.environ["TREADLE_RANK"])
"""


def run_ranks(code, size=2, *, cwd=None, env=None, wait_for=None):
    """Runs `code` on each rank. Returns how those in `wait_for` (by default all) ended; kills the rest."""
    command = [sys.executable, "-c", PREAMBLE + textwrap.dedent(code)]
    settings = {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "1"} | (env or {})
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, "cwd": cwd}
    ranks = [
        subprocess.Popen(command, env=os.environ | r.environment, **pipes)
        for r in here(command, settings, size)
    ]
    try:
        chosen = [ranks[rank] for rank in wait_for or range(size)]
        outputs = [rank.communicate(timeout=200) for rank in chosen]
        return [
            subprocess.CompletedProcess("rank", rank.returncode, *output)
            for rank, output in zip(chosen, outputs, strict=True)
        ]
    finally:
        for rank in ranks:
            rank.kill()
            rank.communicate()


def results(done):
    """What each rank printed after "RESULT ", once all have ended well."""
    assert [rank.returncode for rank in done] == [0] * len(done), [rank.stderr for rank in done]
    return [rank.stdout.partition("RESULT ")[2].partition("\n")[0] for rank in done]
