"""DiLoCo beside plain training, on two hosts that share a slow link.

The hosts are network namespaces of this benchmark's own, which reach nothing but each other.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from treadle.errors import InputError, TreadleError
from treadle.experiments.benchmarks.harness import python
from treadle.parallel.cluster import tls
from treadle.parallel.cluster.environment import Launch
from treadle.research.runs.goodput import read_goodput
from treadle.research.runs.metrics import read_metrics
from treadle.terminal import say

MODEL = (
    "speedrun-cpu",
    "model.width=64",
    "batch_size=32",
    "optim.lr=0.02",
    "log_every=100",
    "data.feed=numpy",
)
DILOCO = ("diloco.workers=2", "diloco.precision=bf16")
WAITING = 3.2
"""The link takes this many times as long to send a plain step's bytes as the step takes without it."""
STRETCHES = (1.0, 1.2, 1.5, 2.0)
"""DiLoCo trains for these multiples of the steps, until it has reached plain training's loss."""
_ADDRESSES = ("192.0.2.1", "192.0.2.2")


def bench(steps: int, overrides: Sequence[str]) -> dict[str, Any]:
    """`overrides` are arguments of `treadle train`. Only DiLoCo's runs get the keys of `diloco`."""
    for program in ("unshare", "nsenter", "taskset", "ip", "tc"):
        if not shutil.which(program):
            raise InputError(
                f"This benchmark needs {program}, from Linux's util-linux and iproute2. Install it."
            )
    inside = ["unshare", "--map-root-user", "--net", *python("-m", __name__, steps, *overrides)]
    done = subprocess.run(inside, stdout=subprocess.PIPE)
    if done.returncode:
        raise TreadleError("The benchmark failed. Its error is above.")
    return json.loads(done.stdout)


class _Hosts:
    """The first is this process's namespace. Each has a core of its own."""

    def __init__(self, resources: ExitStack) -> None:
        self._folder = Path(resources.enter_context(tempfile.TemporaryDirectory()))
        holder = ["unshare", "--net", "sh", "-c", "echo; exec cat"]
        other = resources.enter_context(
            subprocess.Popen(holder, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        )
        assert other.stdout and other.stdout.readline()
        self._on = [[], ["nsenter", f"--net=/proc/{other.pid}/ns/net"]]
        self._do(0, f"ip link add wire type veth peer name wire netns {other.pid}")
        for host, address in enumerate(_ADDRESSES):
            for command in (f"addr add {address}/24 dev wire", "link set wire up", "link set lo up"):
                self._do(host, f"ip {command}")

    def limit(self, bytes_per_second: float) -> None:
        for host in (0, 1):
            self._do(
                host, f"tc qdisc add dev wire root tbf rate {bytes_per_second:.0f}bps burst 16k latency 1s"
            )

    def train(self, name: str, arguments: Sequence[str]) -> dict[str, Any]:
        """The run's time as whole processes, and the bytes that the interface counted in both directions."""
        say(f"Training {name}")
        run, cores, key = self._folder / name, sorted(os.sched_getaffinity(0)), tls.new_key()
        before, began = self._bytes(), time.perf_counter()
        with ExitStack() as running, (self._folder / "log").open("w+") as log:
            ranks = []
            for rank in (0, 1):
                core = ["taskset", "-c", str(cores[rank % len(cores)])]
                command = [
                    *self._on[rank],
                    *core,
                    *python("-m", "treadle", "train", *arguments, "--out", run),
                ]
                place = Launch(rank, 2, 0, 1, f"{_ADDRESSES[0]}:7000").variables()
                settings = os.environ | key | place | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "1"}
                ranks.append(
                    running.enter_context(subprocess.Popen(command, env=settings, stdout=log, stderr=log))
                )
            if any([rank.wait() for rank in ranks]):  # noqa: C419 (Both must end.)
                log.seek(0)
                raise TreadleError(f"A part of the benchmark failed:\n{log.read()[-2000:]}")
        seconds, last, goodput = time.perf_counter() - began, read_metrics(run)[-1], read_goodput(run)
        assert goodput
        return {
            "name": name,
            "steps": last["step"],
            "loss": last["eval_loss"],
            "seconds": seconds,
            "training_seconds": goodput.seconds["training"],
            "bytes": self._bytes() - before,
        }

    def _bytes(self) -> int:
        counters = json.loads(self._do(0, "ip -json -stats link show wire"))[0]["stats64"]
        return counters["rx"]["bytes"] + counters["tx"]["bytes"]

    def _do(self, host: int, command: str) -> bytes:
        return subprocess.run([*self._on[host], *command.split()], check=True, stdout=subprocess.PIPE).stdout


def _measure(steps: int, overrides: Sequence[str]) -> dict[str, Any]:
    plain = [*MODEL, f"steps={steps}", *(word for word in overrides if not word.startswith("diloco."))]
    with ExitStack() as resources:
        hosts = _Hosts(resources)
        fast = hosts.train("plain, on a fast link", plain)
        rate = fast["bytes"] / 2 / (WAITING * fast["training_seconds"])
        hosts.limit(rate)
        slow, runs = hosts.train("plain", plain), []
        for stretch in STRETCHES:
            arguments = [*MODEL, *DILOCO, *overrides, f"steps={round(stretch * steps)}"]
            runs.append(hosts.train(f"DiLoCo, {stretch:g}× the steps", arguments))
            if runs[-1]["loss"] <= slow["loss"]:
                break
    return {
        "megabits_per_second": 8 * rate / 1e6,
        "waiting_share": 1 - fast["training_seconds"] / slow["training_seconds"],
        "fast": fast,
        "plain": slow,
        "diloco": runs,
    }


if __name__ == "__main__":
    try:
        print(json.dumps(_measure(int(sys.argv[1]), sys.argv[2:])))
    except TreadleError as error:
        sys.exit(str(error))
