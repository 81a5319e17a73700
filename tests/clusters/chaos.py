"""Deals seeded faults to runs on two nodes. Each must end with the unbroken run's losses, bit for bit.

sudo .venv/bin/python tests/clusters/chaos.py --faults 30 --seed 0
"""

import argparse
import random
import signal
import time
from pathlib import Path

import testbed
from testbed import NODES, TREADLE, daemon, losses, ranks, set_link, train, until

FAULTS = (
    "kill in a save",
    "freeze",
    "terminate",
    "cut the link",
    "kill the coordinator",
    "kill",
    "kill early",
)
STEPS_A_FAULT = 50


class Run:
    def __init__(self, out, steps):
        settings = [
            f"steps={steps}",
            "checkpoint.every=15",
            "checkpoint.keep=2",
            "cluster.heartbeat_timeout=6",
        ]
        self.out = Path(out)
        launch = ["launch", "--hosts", ",".join(NODES), "--restarts", "20", "--logs", f"logs-{out}", "--"]
        self.command = [*TREADLE, *launch, *train(out, *settings)]
        self.start()

    def start(self):
        self.launcher = daemon(self.out, *self.command)

    def step(self):
        assert self.launcher.poll() is None, f"The launcher ended early, with {self.launcher.returncode}."
        return max((step for step, _ in losses(self.out)), default=0)

    def deal(self, fault, chance):
        """Waits for the fault's moment, deals it, and returns when that attempt's ranks are all gone."""
        victim = 0 if fault == "kill the coordinator" else chance.randrange(2)
        # Past the furthest step so far, so that it is this attempt that has come there.
        target, delay = self.step() + chance.randint(1, 15), chance.random()
        until(lambda: len(ranks()) == 2, pause=0.2)
        attempt = ranks()
        if fault == "kill early":  # While it imports, joins, restores or compiles.
            deadline = time.monotonic() + 5 * delay
            until(lambda: time.monotonic() > deadline or self.step() >= target)
        else:
            until(lambda: self.step() >= target)
            time.sleep(0.03 * delay)
        if fault == "kill in a save":
            stale = set(self.out.glob("checkpoints/.saving-*"))
            until(lambda: set(self.out.glob("checkpoints/.saving-*")) - stale, pause=0.002)
        step, began = self.step(), time.monotonic()
        if fault == "cut the link":
            set_link(NODES[victim], "down")
        else:
            kinds = {"freeze": signal.SIGSTOP, "terminate": signal.SIGTERM}
            attempt[victim].send_signal(kinds.get(fault, signal.SIGKILL))
        until(lambda: not set(attempt.values()) & set(ranks().values()), 120, pause=0.2)
        print(f"  {fault}, rank {victim}, step {step}: all ranks gone in {time.monotonic() - began:.1f} s")
        set_link(NODES[victim], "up")
        if fault == "terminate":
            assert self.launcher.wait(120) == 75
            assert Path(self.out, "checkpoints", str(losses(self.out)[-1][0])).is_dir()
            self.start()

    def finish(self):
        assert self.launcher.wait(600) == 0
        assert not ranks()
        assert not list(self.out.glob("checkpoints/damaged-*"))
        return losses(self.out)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=30)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    testbed.enter()
    chance = random.Random(options.seed)
    steps = STEPS_A_FAULT * (min(options.faults, len(FAULTS)) + 1)
    unbroken = Run("unbroken", steps).finish()
    assert {step for step, _ in unbroken} == set(range(1, steps + 1))
    for dealt in range(0, options.faults, len(FAULTS)):
        faults = list(FAULTS[: options.faults - dealt])
        chance.shuffle(faults)
        run = Run(f"run-{dealt}", steps)
        for fault in faults:
            run.deal(fault, chance)
        assert run.finish() == unbroken
        print(f"After {dealt + len(faults)} faults: the same {len(unbroken)} losses, bit for bit.")


if __name__ == "__main__":
    main()
