"""Deals seeded kills, errors, outages and stalls to runs in a bucket. None may lose a checkpoint or a loss.

python tests/research/loop/soak_buckets.py --faults 100 --seed 0

It needs SeaweedFS, as the tests do. Each job is a fork of a process that has imported everything, and has a
proxy of its own. A fault strikes at a random one of the job's writes and deletes. A stalled job is frozen
with that request on its way, and both go on at some point after the next job has taken the lease. A burst of
errors may come earlier in any job, which must outlast it.
"""

import argparse
import collections
import contextlib
import gc
import itertools
import multiprocessing
import os
import random
import re
import signal
import sys
import tempfile
import threading
from pathlib import Path

sys.path.append(str(SUPPORT := Path(__file__).absolute().parents[2] / "support"))
from proxy import PASSING, Proxy
from seaweed import BUCKET, endpoint, server

from treadle.research.runs import checksums
from treadle.research.runs.index import index_of
from treadle.research.runs.metrics import read_metrics
from treadle.storage import locate

ALLOWED = {"kill": {-9}, "outage": {0, 1, 2}, "stall": {0, 1}, None: {0}}
"""Each fault, and the exit statuses that it may lead to."""
STEPS, MILESTONES = 64, 24
COMMAND = (
    f"train steps={STEPS} batch_size=4 seq_len=8 model.type=bigram:Bigram optim.lr=0.05 optim.name=adamw "
    "log_every=3 eval.every=8 eval.batches=1 data.feed=numpy data.holdout=0.1 checkpoint.every=4 "
    f"checkpoint.keep=1 checkpoint.keep_every={MILESTONES} --data words.txt"
)
LOSSES = ("step", "loss", "lr", "grad_norm", "loss_max", "loss_max_step", "tokens", "eval_loss")
SLOW = "treadle.research.loop.trainer treadle.research.display.figures tensorboardX orbax.checkpoint s3fs"
SLOW += " matplotlib.backends.backend_agg treadle.cli.train treadle.experiments.recipes __main__"
forks = multiprocessing.get_context("forkserver")


def train(out, url, log):
    from treadle.cli import main

    gc.disable()  # A collection in a fork would copy every page.
    signal.alarm(900)  # A hang shows as an exit status that no fault allows.
    os.dup2(os.open(log, os.O_WRONLY), 2)
    sys.argv = ["treadle", *COMMAND.split(), "--code", str(SUPPORT / "bigram.py"), "--out", str(out)]
    with endpoint(url, TREADLE_LEASE_SECONDS="6"):
        main()


class Job:
    def __init__(self, run, fault=None, chance=None, sleeper=None):
        """`sleeper` is a stalled job, which wakes as this one works."""
        self.fault, self.struck, self.bursts, self.committed = fault, False, 0, 0
        self._run, self._chance, self._sleeper = run, chance, sleeper
        self._at, self._wake_at, self._burst_at = (
            chance.randint(1, n) if chance else 0 for n in (80, 30, 80)
        )
        self._writes, self._awake, self._held = itertools.count(1), threading.Event(), contextlib.ExitStack()
        self._proxy = self._held.enter_context(Proxy(os.environ["AWS_ENDPOINT_URL"]))
        self._proxy.rule = self._rule
        self._log = self._held.enter_context(tempfile.NamedTemporaryFile("r"))  # noqa: SIM115
        self._process = forks.Process(target=train, args=(run, self._proxy.url, self._log.name))
        self._process.start()

    def _rule(self, request):
        if self.struck and self.fault == "outage":
            return "expired"
        if request.method in ("GET", "HEAD") or request.path.endswith("/.lock"):
            return None
        number = next(self._writes)
        if number == self._wake_at and self._sleeper:
            self._sleeper.wake()
        if number == self._burst_at and self.fault and not self.struck:
            self.bursts, self._proxy.faults = 1, self._chance.choices(PASSING, k=self._chance.randint(1, 6))
        if number != self._at or not self.fault:
            return None
        self.committed = max(index_of(self._run).steps(), default=0)
        if self.fault in ("kill", "stall"):
            os.kill(self._process.pid, signal.SIGKILL if self.fault == "kill" else signal.SIGSTOP)
        self.struck = True
        if self.fault == "stall":
            self._awake.wait()
            return None
        return self._chance.choice(["cut", "lost"])

    def stalls(self):
        while self._process.is_alive() and not (self.struck and self.fault == "stall"):
            self._process.join(0.05)
        return self._process.is_alive()

    def wake(self):
        if not self._awake.is_set():
            self._awake.set()
            os.kill(self._process.pid, signal.SIGCONT)

    def end(self):
        with self._held:
            self._process.join()
            status, said = self._process.exitcode, self._log.read()
        assert status in ALLOWED[self.fault if self.struck else None], (self.fault, status, said)
        assert not re.search("DAMAGED|Traceback", said), said
        assert self.fault != "outage" or not status or "expired" in said, said
        assert self.fault != "stall" or not status or "lost its lease" in said, said
        return status


def outcome(run):
    """A finished run's numbers, and the checksums of its last state."""
    rows = [[row.get(key) for key in LOSSES] for row in read_metrics(run)]
    return rows, checksums.listing(index_of(run).path(STEPS))


def check_checkpoints(run, newest):
    """Returns the newest step, which is no older than one that was once committed."""
    index = index_of(run)
    steps = index.steps()
    assert max(steps, default=0) >= newest, f"step {newest} was committed, and there are {steps}"
    assert set(range(MILESTONES, newest + 1, MILESTONES)) <= set(steps), steps
    assert not any(checksums.damage(index.path(step)) for step in steps)
    return max(steps, default=0)


def soak(faults, seed, home):
    chance, dealt, runs = random.Random(seed), collections.Counter(), 0
    for run in (home / "local", locate(f"s3://{BUCKET}/unbroken")):
        Job(run).end()
    expected = outcome(home / "local")[0], outcome(run)[1]
    while dealt.total() < faults:
        run, newest, sleeper, status = locate(f"s3://{BUCKET}/{(runs := runs + 1)}"), 0, None, None
        while status != 0:
            kinds = ["kill", "kill", "outage", *["stall"] * 3 * (not sleeper)]
            fault = chance.choice(kinds) if dealt.total() < faults else None
            job = Job(run, fault, random.Random(chance.random()), sleeper)
            status = None if job.stalls() else job.end()
            if sleeper:
                sleeper.wake()
                print(f"    the stalled job ends with {sleeper.end()}")
            sleeper = job if status is None else None
            dealt.update({fault: job.struck, "errors": job.bursts})
            newest = check_checkpoints(run, max(newest, job.committed))
            print(f"{dealt.total():3} {fault if job.struck else '-':6} {status}, step {newest}", flush=True)
        assert outcome(run) == expected, f"{run} differs from the unbroken runs"
    kinds = ", ".join(f"{dealt[fault]} × {fault}" for fault in (*filter(None, ALLOWED), "errors"))
    print(f"{dealt.total()} faults ({kinds}) over {runs} runs lost no checkpoint, loss or weight.")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name, contextlib.chdir(home := Path(name)):
        Path("words.txt").write_text(" ".join(random.Random(0).choices(["the", "cat", "sat"], k=300)))
        os.environ.update(JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES="1", TREADLE_CACHE=str(home / "cache"))
        os.environ.update(JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS="0", OPENBLAS_NUM_THREADS="1")
        os.environ.update(JAX_COMPILATION_CACHE_DIR=str(home / "cache/xla"), TMPDIR=name)
        forks.set_forkserver_preload(SLOW.split())
        (home / "server").mkdir()
        with server(home / "server") as url, endpoint(url):
            try:
                soak(options.faults, options.seed, home)
            finally:
                for process in multiprocessing.active_children():
                    process.kill()


if __name__ == "__main__":
    main()
