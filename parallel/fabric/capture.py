"""Captures NCCL's log in a run's folder, and gives the verdict on it after the first step."""

import os
import re
import shutil
import socket
from collections.abc import Callable
from pathlib import Path
from typing import Any

from treadle.errors import TreadleError
from treadle.parallel.fabric.doctor import describe, describe_shm
from treadle.parallel.fabric.system import System
from treadle.parallel.fabric.verdict import Verdict, combine, judge
from treadle.storage import write_json
from treadle.terminal import say, warn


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
