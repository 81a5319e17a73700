"""Makes a command that runs on many ranks speak once."""

import os
import shutil
import sys

from treadle import terminal
from treadle.parallel.cluster.environment import detect


def speak_from_rank_0() -> None:
    """In a job of several ranks, leaves standard output to rank 0's results. Errors show from any rank."""
    job = detect()
    if job.size == 1 or sys.stdout.fileno() != 1:  # The latter: this has been done already.
        return
    terminal.console.quiet = job.rank > 0
    nowhere = os.open(os.devnull, os.O_WRONLY)
    sys.stdout.flush()
    sys.stdout = os.fdopen(nowhere if job.rank else os.dup(1), "w", buffering=1, encoding=sys.stdout.encoding)
    # Native code prints on descriptor 1, which would spoil --json: NCCL warnings, and Gloo only greetings.
    os.dup2(2 if shutil.which("nvidia-smi") else nowhere, 1)
