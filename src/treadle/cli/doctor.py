from pathlib import Path
from typing import Annotated

import typer

from treadle.cli._shared import Json, print_json
from treadle.errors import InputError
from treadle.terminal import printable, results


def command(
    files: Annotated[
        list[Path] | None,
        typer.Argument(metavar="[FILE ...]", help="With --nccl-log: one job's logs, or a folder."),
    ] = None,
    nccl_log: Annotated[
        bool, typer.Option("--nccl-log", help="Judge NCCL's logs instead of this host.")
    ] = False,
    json: Json = False,
) -> None:
    """Check GPUs, libraries and the network, or read from NCCL's logs whether GPUDirect RDMA was used."""
    from treadle.cli._kernels import kernels
    from treadle.parallel.cluster.environment import detect
    from treadle.parallel.cluster.group import gather
    from treadle.parallel.cluster.limits import raise_memlock
    from treadle.parallel.fabric import doctor
    from treadle.parallel.fabric.system import System
    from treadle.parallel.fabric.verdict import judge

    if nccl_log != bool(files):
        raise InputError("Logs are judged with: treadle doctor --nccl-log FILE...")
    if files:
        verdict = judge(dict.fromkeys(log for path in files for log in _logs(path)))
        if json:
            print_json(verdict.as_json())
        else:
            results.print(printable(doctor.describe(verdict)), soft_wrap=True)
        return
    if detect().size > 1:
        from treadle.parallel.cluster.start import join

        join()
    raise_memlock()  # As a run does.
    report = doctor.compare(gather(doctor.examine(System(), kernels=kernels)))
    (print_json if json else doctor.show_hosts)(report)
    if not report["ok"]:
        raise typer.Exit(1)


def _logs(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    logs = sorted(file for file in path.iterdir() if file.is_file() and file.suffix != ".json")
    if not logs:
        raise InputError(
            f"The folder {path} holds no logs. Name the files, or a folder such as RUN/attempts/1."
        )
    return logs
