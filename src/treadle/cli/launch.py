"""`treadle launch`: one command on many ranks."""

import contextlib
import os
import shlex
import shutil
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import typer

from treadle.cli import branch, train
from treadle.cli._shared import Devices
from treadle.errors import InputError, suggest
from treadle.parallel.cluster.environment import split_address
from treadle.parallel.launch import ranks, slurm
from treadle.parallel.launch.supervisor import supervise
from treadle.research.runs.secrets import secret_in
from treadle.storage import cache_folder, is_url
from treadle.storage.outputs import check_outside_checkpoints
from treadle.terminal import say

_FETCHING = ("train", "branch", "prepare", "eval", "sample", "export")
_VERBS = (*_FETCHING, "sweep", "doctor", "bench")


def _option(text: str, *names: str, **settings: Any) -> Any:
    return typer.Option(*names, help=text, **settings)


def command(
    context: typer.Context,
    arguments: Annotated[
        list[str], typer.Argument(metavar="-- VERB ...", help=f"One of {', '.join(_VERBS)}, or a SCRIPT.py.")
    ],
    processes: Annotated[int, _option("Ranks on each host. They split its GPUs.", min=1)] = 1,
    devices: Devices = None,
    restarts: Annotated[int, _option("Run again after a crash, this many times at most.", min=0)] = 0,
    logs: Annotated[
        Path | None, _option("Folder for logs. Default: in the cache; for --slurm, here.")
    ] = None,
    dry_run: Annotated[bool, _option("Print what would run, and stop.", "--dry-run")] = False,
    hosts: Annotated[str | None, _option("Start over ssh on these: a,b,c or a file with one a line.")] = None,
    ssh: Annotated[str | None, _option("With --hosts: the ssh command, such as 'ssh -p 2222'.")] = None,
    coordinator: Annotated[str | None, _option("With --hosts: HOST:PORT at which rank 0 is reached.")] = None,
    use_slurm: Annotated[bool, _option("Write an sbatch script and submit it.", "--slurm")] = False,
    nodes: Annotated[int | None, _option("With --slurm: whole nodes. Default: 1.", min=1)] = None,
    gpus: Annotated[int | None, _option("With --slurm: GPUs a node. Default: 8.", min=0)] = None,
    limit: Annotated[str | None, _option("With --slurm: time limit. Default: 4:00:00.", "--time")] = None,
    partition: Annotated[str | None, _option("With --slurm: the partition.")] = None,
    account: Annotated[str | None, _option("With --slurm: the account.")] = None,
    sbatch: Annotated[list[str] | None, _option("With --slurm: any other, as --sbatch=--qos=high.")] = None,
    container: Annotated[str | None, _option("With --slurm: a Pyxis image that holds Treadle.")] = None,
    mount: Annotated[list[str] | None, _option("With --container: a folder to mount. Repeat it.")] = None,
) -> None:
    """Run a command on several ranks: on this machine, over ssh, or under Slurm."""
    _only_with("--hosts", hosts is not None, ssh=ssh, coordinator=coordinator)
    _only_with("--slurm", use_slurm, nodes=nodes, gpus=gpus, time=limit, partition=partition, account=account)
    _only_with("--slurm", use_slurm, sbatch=sbatch, container=container)
    _only_with("--container", bool(container), mount=mount)
    if use_slurm and hosts is not None:
        raise InputError("--slurm and --hosts each choose the hosts. Give one of them.")
    for argument in (*arguments, *(sbatch or []), container or ""):
        if secret := secret_in(argument):
            raise InputError(
                f"The command holds {secret}, which logs and other users would see. Leave it out, and have "
                "your code read it from the environment."
            )
    program = ["python3" if container else sys.executable, *_python_arguments(arguments)]
    cache = str(cache_folder(""))
    environment = {"TREADLE_CACHE": cache}
    if devices:
        environment |= {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(devices)}
    if hosts is not None or use_slurm:
        several = (nodes or 1) > 1 or (hosts is not None and len(ranks.read_hosts(hosts)) > 1)
        if arguments[0] in _FETCHING:
            out = _get_ready(context, arguments, several_hosts=several, dry_run=dry_run)
            # Compute nodes may be offline, and thousands should not ask at once. But hosts that write to a
            # bucket may not share this cache.
            environment |= {} if is_url(out) else {"HF_HUB_OFFLINE": "1"}
    stamp = f"{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}"
    logs = (logs or (Path() if use_slurm else cache_folder("launches") / stamp)).absolute()
    check_outside_checkpoints(logs, "--logs")

    if use_slurm:
        named = {"partition": partition, "account": account}
        allocation = slurm.Allocation(
            nodes=nodes or 1,
            processes=processes,
            gpus=gpus if gpus is not None else 0 if devices else slurm.Allocation.gpus,
            time=limit or slurm.Allocation.time,
            options=[f"--{name}={value}" for name, value in named.items() if value] + (sbatch or []),
            container=container,
            mounts=[str(Path.cwd()), cache, *(mount or [])],
        )
        text = slurm.script(
            program, environment, allocation, logs, restarts, in_step=arguments[0] != "prepare"
        )
        if dry_run:
            print(text, end="")
            return
        script = logs / f"treadle-{stamp}.sbatch"
        with _writing_in(logs):
            script.touch(mode=0o600)  # A script's arguments may be private.
            script.write_bytes(os.fsencode(text))
        job = slurm.submit(script)
        say(f"Submitted {script} as job {job}. Its log is {logs / f'treadle-{job}.log'}")
        print(job)
        return

    remote = None if hosts is None else ranks.read_hosts(hosts)
    if coordinator:
        split_address(coordinator)

    def make_ranks() -> list[ranks.Rank]:
        if remote:
            return ranks.over_ssh(program, environment, processes, remote, _ssh_command(ssh), coordinator)
        return ranks.here(program, environment, processes)

    if dry_run:
        print(*make_ranks(), sep="\n")
        return
    if remote and not shutil.which(_ssh_command(ssh)[0]):
        raise InputError(f"There is no {_ssh_command(ssh)[0]} here. Install it, or name another with --ssh.")
    with _writing_in(logs):
        (logs / "rank-0.log").touch()
    raise typer.Exit(supervise(make_ranks, logs, restarts))


def _get_ready(context: typer.Context, arguments: list[str], *, several_hosts: bool, dry_run: bool) -> Any:
    """Meets a command's mistakes before the queue does, and downloads what it names. Returns its --out."""
    verb, *rest = arguments
    root: Any = context.find_root()
    options = root.command.get_command(root, verb).make_context(verb, rest, parent=root).params
    config, out = train.configure(**options) if verb == "train" else (None, None)
    changes = branch.configure(**options) if verb == "branch" else {}
    if dry_run:
        return options.get("out")
    from treadle.data.tokenizer import load_tokenizer
    from treadle.research.inference.loading import open_source
    from treadle.research.loop import preflight

    if config and out:
        preflight.get_ready(config, out, several_hosts=several_hosts)
    if verb == "branch":
        preflight.get_branch_ready(
            options["checkpoint"], changes, options["out"], several_hosts=several_hosts
        )
    if options.get("model"):
        open_source(options["model"]).fetch()
    if options.get("tokenizer"):
        load_tokenizer(options["tokenizer"])
    return options.get("out")


def _only_with(needed: str, given: bool, **options: Any) -> None:
    for name, value in options.items():
        if value is not None and not given:
            raise InputError(f"--{name} applies only with {needed}. Add {needed}, or leave it out.")


def _python_arguments(arguments: list[str]) -> list[str]:
    first = arguments[0]
    if first in _VERBS:
        return ["-P", "-m", "treadle", *arguments]  # -P: files in the user's folder must not hide modules.
    if not first.endswith(".py"):
        raise InputError(
            f"Cannot launch {first}: after -- comes a verb or a SCRIPT.py. {suggest(first, _VERBS)}"
        )
    if not Path(first).is_file():
        raise InputError(f"There is no script {first}. Check the path.")
    return ["-u", *arguments]


def _ssh_command(given: str | None) -> list[str]:
    try:
        return shlex.split(given or "") or ["ssh"]
    except ValueError as error:
        raise InputError(f"Cannot read --ssh {given}: {error}. Quote it as for a shell.") from None


@contextlib.contextmanager
def _writing_in(logs: Path) -> Iterator[None]:
    try:
        logs.mkdir(parents=True, exist_ok=True)
        yield
    except OSError as error:
        raise InputError(
            f"Cannot write in {logs}: {error.strerror}. Choose another folder with --logs."
        ) from None
