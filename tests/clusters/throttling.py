"""Throttles one node's link of three in the middle of a run, which must name it, and nothing before that.

sudo .venv/bin/python tests/clusters/throttling.py
"""

import json
import shlex
from pathlib import Path

import testbed
from testbed import NODES, TREADLE, daemon, losses, run, train, until

from treadle.research.loop import stragglers


def timings():
    file = Path("run/attempts/1/speeds.json")
    return json.loads(file.read_text())["timings"] if file.exists() else []


def main():
    testbed.enter("tc", nodes=3)
    settings = train("run", "steps=1000000", "batch_size=6", "data.feed=numpy", "optim.name=adamw")
    launcher = daemon("run", *TREADLE, "launch", "--hosts", ",".join(NODES), "--", *settings)
    until(timings, 600, pause=0.5)
    step = losses("run")[-1][0]
    until(lambda: losses("run")[-1][0] > step + 2 * stragglers.WINDOWS * stragglers.STEPS, pause=0.5)
    assert not any(timing["slow"] for timing in timings()), timings()
    run(*shlex.split("tc qdisc add dev to-node3 root tbf rate 15mbit burst 16k latency 400ms"))
    slow = until(lambda: timings()[-1]["slow"], 600, pause=0.5)
    launcher.terminate()
    assert launcher.wait(300) == 75
    assert len(slow) == 1, slow
    print(*(f"Step {timing['step']}: {timing['reason']}. {timing['slow']}" for timing in timings()), sep="\n")


if __name__ == "__main__":
    main()
