"""Measures the launcher's part in a restart: the seconds from a fault until the next ranks are started.

sudo .venv/bin/python tests/clusters/restarting.py [--min-hosts=2]
"""

import signal
import sys
import time
from pathlib import Path

import psutil
import testbed
from launchers import start_slurm
from testbed import NODES, TREADLE, daemon, run, until

# The ranks sleep, as they would in an NCCL collective, so that only heartbeats tell them of a loss.
JOB = """
import os, pathlib, signal, time
print(time.time(), file=open("starts", "a"), flush=True)
from treadle.parallel.cluster import group
from treadle.parallel.cluster.start import start
start()
signal.signal(signal.SIGUSR1, lambda *_: 1 / 0)
group.barrier()
pathlib.Path(f"ready-{group.rank()}").write_text(str(os.getpid()))
time.sleep(0 if os.path.exists("enough") else 1000)
"""
FAULTS = {"frozen": signal.SIGSTOP, "raises an error": signal.SIGUSR1, "killed": signal.SIGKILL}


def deal(launcher):
    ready, starts = Path("ready-1"), Path("starts")
    for fault, kind in FAULTS.items():
        victim = psutil.Process(int(until(lambda: ready.exists() and ready.read_text())))
        ready.unlink()
        before, began = len(starts.read_text().split()), time.time()
        victim.send_signal(kind)
        if kind == signal.SIGKILL:
            Path("enough").touch()
        later = until(lambda before=before: starts.read_text().split()[before + 1 :])
        print(f"{launcher}, rank 1 {fault}: {float(later[0]) - began:.1f} s")


def main():
    testbed.enter("munged", "slurmctld", "slurmd", "sbatch")
    Path("job.py").write_text(JOB)
    launch = [*TREADLE, "launch", "--devices=1", "--restarts=3", *sys.argv[1:]]
    launcher = daemon("ssh", *launch, "--hosts", ",".join(NODES), "--", "job.py")
    deal("ssh")
    assert launcher.wait(300) == 0
    for name in ("enough", "ready-1"):
        Path(name).unlink()
    start_slurm()
    run(*launch, "--slurm", "--nodes=2", "--", "job.py")
    deal("Slurm")


if __name__ == "__main__":
    main()
