"""Takes a host of three away for good, under a real sshd and under Slurm. Compares with an unbroken run.

sudo .venv/bin/python tests/clusters/shrinking.py [ssh] [slurm]
"""

import json
import sys
import time
from pathlib import Path

import testbed
from launchers import job_field, start_slurm
from testbed import NODES, TREADLE, daemon, losses, on, power_off, power_on, ranks, run, train, until

STEPS = 60
SETTINGS = [f"steps={STEPS}", "batch_size=6", "model.width=48", "optim.name=adamw", "optim.lr=1e-3"]
SETTINGS += ["checkpoint.every=10", "data.feed=numpy"]
SPLIT = ["mesh.fsdp=3", "microbatches=2"]  # Neither fits two hosts.
SHRINKING = ["--devices=1", "--restarts=2", "--min-hosts=2"]
WAIT = """
import signal, sys, time
signal.signal(signal.SIGTERM, lambda *_: sys.exit(75))
print(file=open("ready", "a"), flush=True)
time.sleep(1000)
"""


def hosts_by_attempt(out):
    attempts = sorted(Path(out).glob("attempts/*/attempt.json"))
    return [[rank["host"] for rank in json.loads(file.read_text())["ranks"]] for file in attempts]


def lose(node, out):
    """Powers the node off once the run has a checkpoint, and returns when all of those ranks are gone."""
    until(Path(out, "checkpoints/10").exists, 600, pause=0.01)
    before = set(ranks().values())
    power_off(node)
    began, step = time.monotonic(), losses(out)[-1][0]
    assert step < STEPS
    until(lambda: set(ranks().values()) - before, 600, pause=0.1)
    print(f"  {node} went after step {step}. New ranks started {time.monotonic() - began:.1f} s later.")


def check(out, unbroken, victim):
    assert hosts_by_attempt(out) == [NODES, [node for node in NODES if node != victim]], hosts_by_attempt(out)
    assert [step for step, _ in losses(out)] == [step for step, _ in unbroken]
    worst = max(abs(ours - theirs) for (_, ours), (_, theirs) in zip(losses(out), unbroken, strict=True))
    assert worst < 1e-4, worst
    print(f"{out}: ended without {victim}, within {worst:.1e} of the unbroken run's losses.")


def over_ssh(unbroken):
    check_subset()
    for victim in ("node2", "node1"):  # The second has the coordinator and the lease.
        out = f"ssh-{victim}"
        launch = [*TREADLE, "launch", "--hosts", ",".join(NODES), *SHRINKING, "--logs", f"logs-{out}"]
        launcher = daemon(out, *launch, "--", *train(out, *SETTINGS, *SPLIT))
        lose(victim, out)
        assert launcher.wait(600) == 0
        check(out, unbroken, victim)
        power_on(victim)


def check_subset():
    """A batch of three does not divide between the two hosts that are left, so one of them takes it."""
    power_off("node1")
    launch = [*TREADLE, "launch", "--hosts", ",".join(NODES), "--ssh", "ssh -o ConnectTimeout=5"]
    run(*launch, "--restarts=1", "--min-hosts=1", "--", *train("subset", "steps=2", "batch_size=3"))
    assert hosts_by_attempt("subset") == [["node2"]]
    power_on("node1")


def check_signals():
    """The warning before the time limit requeues such a job too, and a cancellation does not."""
    Path("wait.py").write_text(WAIT)
    job = run(*TREADLE, "launch", "--slurm", "--nodes=2", "--spares=1", *SHRINKING, "--", "wait.py").strip()
    until(lambda: Path("ready").exists() and Path("ready").read_text() == "\n" * 2)
    run("scancel", "--signal=TERM", job)
    until(lambda: Path("ready").read_text() == "\n" * 4)
    run("scancel", job)
    until(lambda: job_field(job, "JobState") == "CANCELLED", pause=0.5)
    assert job_field(job, "Restarts") == "1"


def under_slurm(unbroken):
    start_slurm("SlurmdTimeout=45", "ReturnToService=2")
    check_signals()
    for victim in ("node2", "node1"):  # The second runs the batch script, so Slurm must requeue the job.
        out = f"slurm-{victim}"
        until(lambda: run("sinfo", "--noheader", "--format=%D %T") == "3 idle\n", 600, pause=1)
        job = run(
            *TREADLE, "launch", "--slurm", "--nodes=3", *SHRINKING, "--", *train(out, *SETTINGS, *SPLIT)
        )
        job = job.strip()
        lose(victim, out)
        until(
            lambda job=job: job_field(job, "JobState") in ("COMPLETED", "FAILED", "NODE_FAIL"), 600, pause=1
        )
        assert job_field(job, "JobState") == "COMPLETED"
        assert job_field(job, "Restarts") == str(int(victim == "node1"))
        check(out, unbroken, victim)
        power_on(victim)
        daemon(f"slurmd-{victim}", *on(victim), "slurmd", "-D")


def main():
    testbed.enter("munged", "slurmctld", "slurmd", "sbatch", nodes=3)
    run(*TREADLE, *train("unbroken", *SETTINGS))
    for launcher in sys.argv[1:] or ["ssh", "slurm"]:
        {"ssh": over_ssh, "slurm": under_slurm}[launcher](losses("unbroken"))


if __name__ == "__main__":
    main()
