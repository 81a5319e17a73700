"""Trains one run in turn under a real sshd, mpirun and Slurm, on two nodes. Compares with one process.

sudo .venv/bin/python tests/clusters/launchers.py
"""

import json
import os
import resource
import subprocess
from pathlib import Path

import testbed
from testbed import NODES, TREADLE, daemon, losses, on, ranks, run, train, until

OUT = "it's a $run"
SETTINGS = ["steps=300", "optim.lr=1e-3"]


def start_slurm(*settings):
    here = Path.cwd()
    Path("/run/munge").mkdir(mode=0o755)
    run("mungekey", "--create", f"--keyfile={here}/munge.key")
    files = [f"--{kind}-file={here}/munge.{kind}" for kind in ("key", "pid", "seed")]
    daemon("munge", "munged", "--foreground", "--force", *files)
    until(Path("/run/munge/munge.socket.2").exists)
    Path("slurm.conf").write_text(f"""
        ClusterName=testbed
        SlurmctldHost=login
        SlurmUser=root
        ProctrackType=proctrack/linuxproc
        MpiDefault=none
        SelectType=select/cons_tres
        SlurmdParameters=config_overrides
        StateSaveLocation={here}/slurm-state
        SlurmdSpoolDir=/run/slurmd-%n
        SlurmdPidFile=/run/slurmd-%n.pid
        AuthInfo=cred_expire=5
        SchedulerParameters=batch_sched_delay=0,sched_interval=1
        MailProg=/bin/true
        {chr(10).join(settings)}
        NodeName={",".join(NODES)} CPUs=4 RealMemory=16000
        PartitionName=all Nodes=ALL Default=YES State=UP
    """)
    os.environ["SLURM_CONF"] = str(here / "slurm.conf")
    daemon("slurmctld", "slurmctld", "-D")
    for node in NODES:
        daemon(f"slurmd-{node}", *on(node), "slurmd", "-D")
    idle = ["sinfo", "--noheader", "--format=%D %T"]
    until(
        lambda: subprocess.run(idle, capture_output=True, text=True).stdout == f"{len(NODES)} idle\n",
        pause=0.5,
    )


def mpirun():
    """The start of a command that runs once on each node."""
    passed_on = [f"-x {name}" for name in os.environ if name.startswith(("JAX_", "TREADLE_", "PYTHONPATH"))]
    options = f"--allow-run-as-root --bind-to none --host {','.join(NODES)} {' '.join(passed_on)}"
    return [*on("node1"), "mpirun", *options.split()]


def job_field(job, name):
    return run("scontrol", "show", "job", job).partition(f" {name}=")[2].split()[0]


def check(launcher, attempts):
    attempt = json.loads(Path(OUT, f"attempts/{attempts}/attempt.json").read_text())
    assert [rank["host"] for rank in attempt["ranks"]] == list(NODES)
    assert ("TREADLE_JOB_KEY" in attempt["environment"]) == (launcher != "mpirun")
    until(lambda: not ranks(), 10)
    print(f"{launcher}: trained on {' and '.join(NODES)} up to step {losses(OUT)[-1][0]}")


def check_memlock():
    """Submitted from a shell with a low limit, the ranks still get the node's."""
    Path("limit.py").write_text("import resource as r; print('memlock', r.getrlimit(r.RLIMIT_MEMLOCK)[0])")
    launch = [*TREADLE, "launch", "--slurm", "--nodes=2", "--devices=1", "--", "limit.py"]
    job = run("prlimit", "--memlock=65536:", *launch).strip()
    until(lambda: job_field(job, "JobState") == "COMPLETED", 60, pause=0.5)
    limits = [
        int(line.split()[-1])
        for line in Path(f"treadle-{job}.log").read_text().splitlines()
        if "memlock " in line
    ]
    hard = resource.getrlimit(resource.RLIMIT_MEMLOCK)[1]
    assert len(limits) == 2 and set(limits) <= {hard, resource.RLIM_INFINITY}, limits
    print(f"sbatch: memlock is {limits[0]}")


def main():
    testbed.enter("mpirun", "munged", "slurmctld", "slurmd", "sbatch")
    run(*TREADLE, "launch", "--hosts", ",".join(NODES), "--", *train(OUT, *SETTINGS), "--stop-at", "10")
    check("ssh", 1)

    run(*mpirun(), *TREADLE, *train(OUT, *SETTINGS), "--stop-at", "20")
    check("mpirun", 2)

    start_slurm()
    check_memlock()
    job = run(*TREADLE, "launch", "--slurm", "--nodes=2", "--devices=1", "--", *train(OUT, *SETTINGS)).strip()
    until(lambda: losses(OUT)[-1][0] > 22)
    run("scancel", "--signal=TERM", job)  # What Slurm itself does before the time limit.
    until(lambda: job_field(job, "Restarts") == "1", pause=0.5)
    assert f"saved step {losses(OUT)[-1][0]}." in Path(f"treadle-{job}.log").read_text()
    check("sbatch", 3)
    until(lambda: job_field(job, "JobState") not in ("COMPLETING", "PENDING", "RUNNING"), pause=0.5)
    assert job_field(job, "JobState") == "COMPLETED"
    check("requeue", 4)

    run(*TREADLE, *train("alone", *SETTINGS))
    assert [step for step, _ in losses(OUT)] == [step for step, _ in losses("alone")]
    worst = max(abs(ours - alone) for (_, ours), (_, alone) in zip(losses(OUT), losses("alone"), strict=True))
    print(f"The losses are within {worst:.1e} of one process's.")
    assert worst < 1e-4


if __name__ == "__main__":
    main()
