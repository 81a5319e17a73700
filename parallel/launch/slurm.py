"""The sbatch script for a job or an array of workers, which saves before its time limit and then requeues."""

import re
import shlex
import shutil
import subprocess
from dataclasses import dataclass, field
from pathlib import Path

from treadle.errors import InputError
from treadle.parallel.cluster import tls
from treadle.parallel.launch.job import Job

WARNING = 300
"""Seconds before the time limit at which the ranks are told to save, or a quarter of a shorter limit."""
NODE_GPUS = 8
"""A worker with fewer GPUs shares its node."""
CORES_A_GPU, GB_A_GPU = 4, 32
"""A worker's share of such a node. One without a GPU gets half the cores, and an eighth of the memory."""

_BODY = """\
cd {folder} || exit 2
{exports}
ulimit -c 0  # Ranks abort when they lose a peer, and their cores would fill the disk.
# RDMA locks its buffers in memory, and Slurm hands the login node's low limit down to the ranks.
ulimit -l unlimited 2>/dev/null || ulimit -l "$(ulimit -Hl)"

# The warning before the time limit goes to the ranks alone. A signal here means that the job was cancelled,
# or that Slurm is requeueing it itself.
trap 'ending=1' TERM

{run}
# Saved, and stopped by a signal. The last task of an array has the id of the whole array.
if [[ $status == 75 && ! $ending ]]; then scontrol requeue "{job}"; fi
exit $status
"""

_ON_ALL_NODES = """\
for ((restart = 0; restart <= {restarts}; restart++)); do
    # The ranks' key for mutual TLS. It is drawn here, so that neither this file nor Slurm's records hold it.
    export {key}="$(od -An -N32 -tx1 /dev/urandom | tr -d ' \\n')"
    srun {options} \\
        --cpus-per-task=$((SLURM_CPUS_ON_NODE / {processes})) \\
        {command}
    status=$?
    [[ $ending ]] && break
    case $status in 0 | 2 | 3 | 75) break ;; esac  # Done, bad input, diverged, stopped.
done"""

_ON_THE_NODES_LEFT = """\
# If this node is lost, Slurm 22.05 leaves a --no-kill job running without its script. So every node watches
# for that, seldom enough to spare the controller, and requeues the job.
srun --overlap --no-kill --ntasks-per-node=1 bash -c '
    while sleep $((10 + RANDOM % SLURM_JOB_NUM_NODES)); do
        left=$(squeue --noheader --jobs="$SLURM_JOB_ID" --states=RUNNING --format=%N) && [[ $left ]] &&
            left=$(scontrol show hostnames "$left") && ! grep -qFx "$0" <<< "$left" &&
            scontrol requeue "$SLURM_JOB_ID"
    done' "$SLURMD_NODENAME" &> /dev/null &

# This chooses the nodes for each start, and restarts the ranks.
{supervisor}"$SLURM_JOB_ID" $(scontrol show hostnames)
status=$?"""


@dataclass(frozen=True)
class Allocation:
    nodes: int = 1
    processes: int = 1
    """On each node."""
    gpus: int = NODE_GPUS
    """On each node."""
    time: str = "4:00:00"
    options: list[str] = field(default_factory=list)
    """More options for sbatch. They come last, so they win."""
    container: str | None = None
    """An image for Pyxis."""
    mounts: list[str] = field(default_factory=list)
    min_nodes: int | None = None
    """If set, the job outlives its nodes, down to so many."""
    spares: int = 0
    """Nodes beside `nodes`."""
    workers: int | None = None
    """The tasks of an array. Each has all of the above."""


def script(
    command: list[str],
    environment: dict[str, str],
    allocation: Allocation,
    logs: Path,
    restarts: int = 0,
    *,
    in_step: bool = True,
) -> str:
    """The script's text. `in_step` says that the ranks end together, so that a straggler is stuck."""
    if allocation.gpus % allocation.processes:
        raise InputError(
            f"{allocation.processes} processes cannot share a node's {allocation.gpus} GPUs evenly. "
            "Change --processes or --gpus."
        )
    directives = [
        "--job-name=treadle",
        *_resources(allocation),
        *([f"--gpus-per-node={allocation.gpus}"] if allocation.gpus else []),
        f"--time={allocation.time}",
        f"--signal=TERM@{min(WARNING, seconds(allocation.time) // 4)}",
        "--requeue",
        "--open-mode=append",
        f"--output={str(logs).replace('%', '%%')}/treadle-{'%A_%a' if allocation.workers else '%j'}.log",
        *allocation.options,
    ]
    options = ["--export=ALL", "--cpu-bind=none"]
    if allocation.container:
        if bad := [mount for mount in allocation.mounts if "," in mount]:
            raise InputError(f"Pyxis cannot mount {bad[0]}, as its name holds a comma. Use another folder.")
        mounts = dict.fromkeys(mount if ":" in mount else f"{mount}:{mount}" for mount in allocation.mounts)
        options += [
            f"--container-image={allocation.container}",
            f"--container-mounts={','.join(mounts)}",
            f"--container-workdir={Path.cwd()}",
        ]
        # Enroot adds GPUs and CUDA only if asked, and only NVIDIA's own images ask. On a node without a
        # driver, their asking would fail.
        environment = environment | {
            "NVIDIA_VISIBLE_DEVICES": "all" if allocation.gpus else "void",
            "NVIDIA_DRIVER_CAPABILITIES": "compute,utility",
        }
    if allocation.min_nodes:
        sizes = (allocation.min_nodes, allocation.nodes)
        job = Job(command, {}, allocation.processes, restarts, srun=["srun", *options], sizes=sizes)
        run = _ON_THE_NODES_LEFT.format(supervisor=shlex.join(job.command(f"{logs}/treadle-")))
    else:
        # Killing the rest when one rank exits 75 would hide that status behind the signal's.
        ending = ["--kill-on-bad-exit=0", "--wait=15"] if in_step else ["--kill-on-bad-exit=1", "--wait=0"]
        run = _ON_ALL_NODES.format(
            restarts=restarts,
            key=tls.KEY,
            options=shlex.join(["--label", *ending, *options]),
            processes=allocation.processes,
            # sbatch refuses a script that holds a DOS line break.
            command=shlex.join(command).replace("\r", "'$'\\r''"),
        )
    body = _BODY.format(
        folder=shlex.quote(str(Path.cwd())),
        exports="\n".join(f"export {name}={shlex.quote(value)}" for name, value in environment.items()),
        run=run,
        job="${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID" if allocation.workers else "$SLURM_JOB_ID",
    )
    return "\n".join(["#!/bin/bash", *map(_directive, directives), "", body])


def _resources(allocation: Allocation) -> list[str]:
    nodes, gpus = allocation.nodes + allocation.spares, allocation.gpus
    if allocation.min_nodes:
        # After a requeue, Slurm may have fewer nodes to give.
        # With --ntasks-per-node, it would never give more than the fewest.
        return [f"--nodes={allocation.min_nodes}-{nodes}", "--no-kill", "--exclusive", "--mem=0"]
    array = [f"--array=0-{allocation.workers - 1}"] if allocation.workers else []
    shape = [*array, f"--nodes={nodes}", f"--ntasks-per-node={allocation.processes}"]
    if not array or nodes > 1 or gpus >= NODE_GPUS:
        return [*shape, "--exclusive", "--mem=0"]
    cores = gpus * CORES_A_GPU // allocation.processes or CORES_A_GPU // 2
    return [*shape, f"--cpus-per-task={cores}", f"--mem={gpus * GB_A_GPU or GB_A_GPU // 8}G"]


def submit(path: Path) -> str:
    """Queues the script and returns the job's id."""
    if not shutil.which("sbatch"):
        raise InputError(f"There is no sbatch here. Launch from a login node, or submit {path} from one.")
    done = subprocess.run(["sbatch", "--parsable", str(path)], capture_output=True, text=True)
    if done.returncode:
        raise InputError(f"Slurm refused {path}:\n{done.stderr.strip()}\nFix the options that it names.")
    return done.stdout.strip().rpartition("\n")[2].partition(";")[0]


def seconds(time: str) -> int:
    """The length of a time limit in any of Slurm's spellings: M, M:S, H:M:S, D-H, D-H:M or D-H:M:S."""
    if match := re.fullmatch(r"(?:([0-9]+)-)?([0-9]+(?::[0-9]+){0,2})", time):
        parts = [int(part) for part in match[2].split(":")]
        units = (3600, 60, 1) if match[1] or len(parts) == 3 else (60, 1)
        if total := int(match[1] or 0) * 86400 + sum(p * unit for p, unit in zip(parts, units, strict=False)):
            return total
    raise InputError(f"--time {time} is not a time limit. Give one like 90 (minutes), 4:00:00 or 2-00:00:00.")


def _directive(option: str) -> str:
    if not re.fullmatch(r"--[a-z][\w-]*(=[^\n\r\\\"]*)?", option):
        raise InputError(
            f"{option!r} cannot go in an sbatch script. Write it as --name=value, with no line break, "
            "backslash or double quote."
        )
    name, _, value = option.partition("=")
    return f'#SBATCH {name}="{value}"' if re.search(r"[\s#']", value) else f"#SBATCH {option}"
