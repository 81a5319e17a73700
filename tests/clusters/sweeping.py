"""Runs a pruned sweep on workers that die, under Slurm and over ssh. Compares with one worker.

sudo .venv/bin/python tests/clusters/sweeping.py [array] [pairs] [ssh]
"""

import contextlib
import json
import re
import sys
from pathlib import Path

import psutil
import testbed
from launchers import job_field, start_slurm
from testbed import NODES, TREADLE, daemon, power_off, run, until

from treadle.experiments.ablation.folder import SweepFolder

BIGRAM = (Path(__file__).parents[1] / "support/bigram.py").read_text()
RECIPE = """

def recipe():
    import treadle

    settings = {"model": Bigram(), "steps": 200, "batch_size": 4, "seq_len": 16, "optim.name": "adamw"}
    return treadle.recipe("tiny").override(settings | {"data.feed": "numpy"})
"""
SEARCH = ["bigram.py:recipe", "optim.lr=1e-4,1e-3,3e-3,1e-2,3e-2,1", "--data", "some text.txt", "--seeds=1"]


def sweep(out):
    return ["sweep", *SEARCH, "--prune", "--json", "--out", out]


def result(out):
    """What was decided, and the numbers that it was decided by."""
    trials = SweepFolder(out).trials()
    best = json.loads(run(*TREADLE, "compare", out, "--json"))["best"]
    decided = [(trial.variant, trial.status, trial.read().rung, len(trial.scores)) for trial in trials]
    numbers = [score for trial in trials for score in trial.scores.values()]
    return [best, decided], numbers + [x for trial in trials for x in trial.metrics["eval_loss"].values()]


def check(out, tolerance=0):
    (decided, numbers), (expected, expected_numbers) = result(out), result("alone")
    assert decided == expected, (decided, expected)
    assert {status for _, status, *_ in decided[1]} == {"done", "pruned"}
    worst = max(abs(ours - alone) for ours, alone in zip(numbers, expected_numbers, strict=True))
    assert worst <= tolerance, worst
    print(f"{out}: one worker's decisions and best ({decided[0]}), with every score within {worst:g}.")


def in_a_trial(out, **variables):
    """The processes of a sweep that have these variables, once one of them is training."""

    def processes():
        found = [
            process
            for process in psutil.process_iter(["cmdline", "environ"])
            if (process.info["cmdline"] or [])[1:5] == ["-P", "-m", "treadle", "sweep"]
            and variables.items() <= (process.info["environ"] or {}).items()
        ]
        records = [json.loads(file.read_text()) for file in Path(out).glob("*/seed-*.json")]
        workers = [str(record.get("worker")) for record in records if record["status"] == "started"]
        return (
            any(str(process.pid) in re.findall(r"\d+", worker) for process in found for worker in workers)
            and found
        )

    return until(processes, 900, pause=0.02)


def submit(out, *options):
    return run(*TREADLE, "launch", "--slurm", "--devices=1", *options, "--", *sweep(out)).strip()


def finish(job, tasks):
    until(lambda: not run("squeue", "--noheader"), 1200, pause=1)
    assert [job_field(f"{job}_{task}", "JobState") for task in range(tasks)] == ["COMPLETED"] * tasks


def array():
    job = submit("array", "--workers=2", "--restarts=1")
    for process in in_a_trial("array", SLURM_ARRAY_TASK_ID="0"):
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
    in_a_trial("array", SLURM_ARRAY_TASK_ID="1")
    run("scancel", "--signal=TERM", f"{job}_1")  # What Slurm itself does before the time limit.
    finish(job, 2)
    assert [job_field(f"{job}_{task}", "Restarts") for task in range(2)] == ["0", "1"]
    assert "Killed" in Path(f"treadle-{job}_0.log").read_text()
    assert Path(f"treadle-{job}_0.log").read_text().count("trial(s) to run") == 2
    check("array")


def pairs():
    finish(submit("pairs", "--workers=1", "--nodes=2"), 1)
    for file in Path("pairs").glob("*/seed-0/attempts/1/attempt.json"):
        assert len({rank["host"] for rank in json.loads(file.read_text())["ranks"]}) == 2
    check("pairs", 1e-4)


def ssh():
    launch = ["launch", "--hosts", ",".join(NODES), "--devices=1", "--workers=2", "--logs", "logs"]
    # A dead host would be noticed after 45 s. The other worker does not wait for that.
    launcher = daemon("ssh", *TREADLE, *launch, "--ssh", "ssh -o ServerAliveInterval=5", "--", *sweep("ssh"))
    until(lambda: any("node2" in file.read_text() for file in Path("ssh").glob("*/seed-0.json")), 900)
    power_off("node2")
    assert launcher.wait(1200) == 0
    assert Path("ssh.log").read_text().count('"best"') == 1
    check("ssh")


def main():
    testbed.enter("munged", "slurmctld", "slurmd", "sbatch")
    Path("bigram.py").write_text(BIGRAM + RECIPE)
    run(*TREADLE, *sweep("alone"))
    start_slurm()
    for name in sys.argv[1:] or ["array", "pairs", "ssh"]:
        {"array": array, "pairs": pairs, "ssh": ssh}[name]()


if __name__ == "__main__":
    main()
