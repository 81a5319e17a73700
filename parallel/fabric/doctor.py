"""Runs the host checks, compares hosts, captures NCCL's logs, and says what they all show."""

import dataclasses
import itertools
import os
import re
import shutil
import socket
from collections import defaultdict
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from rich.table import Table
from rich.text import Text

from treadle.errors import TreadleError
from treadle.parallel.fabric import hardware, software
from treadle.parallel.fabric.system import Check, System, Unanswered
from treadle.parallel.fabric.verdict import FIXES, SHM_FIX, Verdict, combine, judge
from treadle.storage import write_json
from treadle.terminal import plural, printable, results, say, warn

CHECKS: dict[str, Callable[[System], Check]] = {
    "jax": software.jax,
    "dali": software.dali,
    "driver": software.driver,
    "cuda": software.cuda,
    "cublas": software.cublas,
    "cudnn": software.cudnn,
    "nccl": software.nccl,
    "gpus": software.gpus,
    "nvlink": hardware.nvlink,
    "verbs": hardware.verbs,
    "ports": hardware.ports,
    "peer-memory": hardware.peer_memory,
    "gpu-nic-distance": hardware.distance,
    "acs": hardware.acs,
    "memlock": hardware.memlock,
    "shared-memory": hardware.shared_memory,
    "cores": hardware.cores,
    "settings": software.settings,
}
_WITHOUT_GPU = ("jax", "dali", "settings")
_NOT_NEEDED = Check("unknown", "there is no NVIDIA GPU here")
_COLOURS = {"pass": "green", "warn": "yellow", "fail": "bold red", "unknown": "dim"}


def examine(system: System, **more: Callable[[System], Check]) -> dict[str, Any]:
    """One host's checks, as JSON. `more` are run only where there is a GPU."""
    has_gpu = bool(system.gpus or system.read("/proc/driver/nvidia/version"))
    absent = _NOT_NEEDED
    if not has_gpu:
        system = dataclasses.replace(system, patience=min(system.patience, 3))
        if system.which("nvidia-smi"):  # Under WSL only the tool knows of the GPU.
            try:
                has_gpu = "GPU " in system.run("nvidia-smi", "-L")
            except Unanswered as error:
                absent = Check("unknown", f"the kernel shows no NVIDIA GPU, and {error}")
        system.patience *= 5 if has_gpu else 1
    checks = []
    for name, check in (CHECKS | more).items():
        try:
            result = check(system) if has_gpu or name in _WITHOUT_GPU else absent
        except (Unanswered, OSError) as error:
            result = Check("unknown", str(error), "Fix that, and run this again.")
        checks.append({"name": name, **result._asdict()})
    can_plan = bool(software.plugins(system))
    return {"host": socket.gethostname(), "has_gpu": has_gpu, "can_plan": can_plan, "checks": checks}


def compare(hosts: list[dict[str, Any]]) -> dict[str, Any]:
    """The report on every process's `examine`: what most hosts show, and each host that shows otherwise."""
    checks, differences = [], []
    for position in range(len(hosts[0]["checks"])):
        ranks_by_result = defaultdict(list)
        for rank, host in enumerate(hosts):
            ranks_by_result[tuple(host["checks"][position].items())].append(rank)
        # In a tie, the host that passes is taken as the usual one.
        usual, *others = sorted(
            ranks_by_result.items(), key=lambda item: (-len(item[1]), dict(item[0])["status"] != "pass")
        )
        checks.append(dict(usual[0]))
        for result, ranks in others:
            names = sorted({hosts[rank]["host"] for rank in ranks})
            differences.append(dict(result) | {"hosts": names, "ranks": ranks})
    failed = any(host["has_gpu"] and check["status"] == "fail" for host in hosts for check in host["checks"])
    return {"ok": not failed, "checks": checks, "differences": differences, "hosts": hosts}


def show_hosts(report: dict[str, Any]) -> None:
    hosts = report["hosts"]
    any_gpu = any(host["has_gpu"] for host in hosts)
    table = Table.grid(padding=(0, 2))
    for _ in range(3):
        table.add_column(overflow="fold")
    for usual in report["checks"]:
        others = [other for other in report["differences"] if other["name"] == usual["name"]]
        if not (any_gpu or others or usual["name"] in _WITHOUT_GPU):
            continue
        for check in (usual, *others):
            text = Text(printable(check["evidence"]))
            if check is not usual:
                who = f"{', '.join(check['hosts'])} (rank {spans(check['ranks'])}) differs: "
                text = Text(printable(who), "bold") + text
            if check["mend"]:
                text.append(f"\n{printable(check['mend'])}", "cyan")
            table.add_row(Text(check["status"], _COLOURS[check["status"]]), check["name"], text)
    results.print(table)
    lines = [""]
    if len(hosts) > 1:
        lines.append(f"{len(hosts)} processes answered" + ("." if report["differences"] else ", all alike."))
    if any_gpu:
        lines.append(
            "These checks show what is possible. `treadle doctor --nccl-log FILE` shows what a job used."
        )
    else:
        why = next(check["evidence"] for check in report["checks"] if check["name"] == "gpus")
        plan = "works too" if hosts[0]["can_plan"] else 'needs the compiler, on Linux: pip install ".[plan]"'
        lines.append(f"The GPU and network checks do not apply: {why}.")
        lines.append("Training, evaluation and sampling run on the CPU, where --devices N simulates a mesh.")
        lines.append(f"`treadle plan`, which compiles for a GPU cluster, {plan}.")
    results.print(printable("\n".join(lines)), soft_wrap=True)


def describe(verdict: Verdict, most_hosts: int = 8) -> str:
    """The verdict in a few lines, with the channels that fall short first."""
    transport = verdict.transport
    lines = [f"NCCL transport: {transport}. {verdict.meaning}"]
    channels = sorted(verdict.channels, key=lambda channel: channel.path == "gdr")
    for channel in channels[:most_hosts]:
        ranks = f", rank {spans(channel.ranks)}" if channel.ranks else ""
        lines.append(
            f"  {channel.host}{ranks}: {channel.path} on {plural(channel.count, 'channel line')}, such as"
        )
        lines.append(f"    {channel.file}:{channel.line_number}: {channel.line}")
    if len(channels) > most_hosts:
        lines.append(
            f"  and {len(channels) - most_hosts} more, which `treadle doctor --nccl-log FILE --json` lists"
        )
    if verdict.mnnvl and transport != "intra-node":
        lines.append("Some hosts are joined by NVLink (MNNVL). Traffic between those crosses no network.")
    if verdict.shm_hosts:
        lines.append(describe_shm(verdict, most_hosts))
    if verdict.ranks_without_log:
        lines.append(f"Ranks without a log, which were not judged: {spans(verdict.ranks_without_log)}")
    if verdict.cut_lines:
        lines.append(f"Channel lines cut too short to judge: {verdict.cut_lines}")
    if transport in FIXES:
        lines += [f"Possible cause, from {cause}" for cause in verdict.causes]
        lines.append(FIXES[transport])
    return "\n".join(lines)


def describe_shm(verdict: Verdict, most_hosts: int = 8) -> str:
    hosts = sorted(verdict.shm_hosts)
    more = f" and {len(hosts) - most_hosts} more" if len(hosts) > most_hosts else ""
    return (
        f"On {', '.join(hosts[:most_hosts])}{more}, GPUs talk through host memory (SHM), which is far slower "
        f"than NVLink. {SHM_FIX}"
    )


def spans(ranks: Iterable[int]) -> str:
    """Ranks written as 0-3, 8."""
    runs = itertools.groupby(enumerate(sorted(ranks)), key=lambda pair: pair[1] - pair[0])
    groups = [[rank for _, rank in run] for _, run in runs]
    return ", ".join(f"{group[0]}-{group[-1]}" if len(group) > 1 else str(group[0]) for group in groups)


def capture_log(folder: Path, rank: int) -> None:
    """Points NCCL's log at `folder`. Call it before the first collective. The user's own settings stand."""
    theirs = System().nccl_settings
    if not _logs_channels(theirs.get("NCCL_DEBUG", "INFO")):
        return  # A file would take their warnings off the terminal, and hold nothing to judge.
    ours = {
        "NCCL_DEBUG": "INFO",
        "NCCL_DEBUG_SUBSYS": "INIT,ENV,NET,GRAPH",
        "NCCL_DEBUG_FILE": str(_own_file(folder, rank)).replace("%", "%%"),
    }
    os.environ.update({name: value for name, value in ours.items() if name not in theirs})
    if rank == 0 and "NCCL_DEBUG" in theirs and "NCCL_DEBUG_FILE" not in theirs:
        say(f"NCCL's log is in {folder}. Set NCCL_DEBUG_FILE=/dev/stdout to have it here instead.")


def report_transport(
    folder: Path, rank: int, gather: Callable[[Any], list[Any]], require_gdr: bool, *, one_host: bool = False
) -> Verdict:
    """Judges every process's log. All processes call it, once a step has finished, and all raise alike.

    `gather` gives each process every process's JSON value. Rank 0 prints the verdict and writes nccl.json.
    A job on `one_host` crosses no network, even where the user's settings leave no log to show it.
    """
    settings = System().nccl_settings
    fields = {"%%": "%", "%h": socket.gethostname().partition(".")[0], "%p": str(os.getpid())}
    log = Path(re.sub("%[%hp]", lambda match: fields[match[0]], settings.get("NCCL_DEBUG_FILE", "")))
    own, mine = _own_file(folder, rank), Verdict()
    try:
        if log.is_file() and not log.is_relative_to("/dev"):
            mine = judge([log])
            if not (own.exists() and own.samefile(log)):
                shutil.copyfile(log, own)
        elif not _logs_channels(level := settings.get("NCCL_DEBUG", "INFO")):
            mine.causes.append(f"your settings: NCCL_DEBUG={level} hides the channel lines")
    except (OSError, TreadleError) as error:  # The other processes are waiting for this one's answer.
        mine.causes.append(f"rank {rank}: {error}")
    verdict = combine(gather(mine.as_json()))
    verdict.nodes = verdict.nodes or int(one_host)
    good = verdict.transport in ("gdr", "intra-node")
    if rank == 0:
        write_json(folder / "nccl.json", {"format": 1, **verdict.as_json()})
        if good:
            say(describe(verdict).partition("\n")[0])
            if verdict.shm_hosts:
                warn(describe_shm(verdict))
        else:
            say(f"WARNING: {describe(verdict)}", "bold red")
    if require_gdr and not good:
        raise TreadleError(
            f"cluster.require_gdr is set, and NCCL's transport is {verdict.transport}. "
            f"See {folder / 'nccl.json'}, and run `treadle doctor` under the same launcher."
        )
    return verdict


def _own_file(folder: Path, rank: int) -> Path:
    return folder.absolute() / f"nccl-{rank}.log"


def _logs_channels(level: str) -> bool:
    return level.upper() in ("INFO", "TRACE")
