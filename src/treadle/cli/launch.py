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

from treadle.cli import branch, sweep, train
from treadle.cli._shared import Devices
from treadle.errors import InputError, suggest
from treadle.parallel.cluster.environment import split_address
from treadle.parallel.launch import ranks, slurm
from treadle.parallel.launch.job import Job
from treadle.parallel.launch.supervisor import supervise
from treadle.parallel.launch.workers import share_hosts, supervise_workers
from treadle.research.runs.secrets import secret_in
from treadle.storage import cache_folder, is_url
from treadle.storage.outputs import check_outside_checkpoints
from treadle.terminal import plural, say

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
    min_hosts: Annotated[
        int | None, _option("With --restarts: go on without hosts that fail, down to this many.", min=1)
    ] = None,
    spares: Annotated[
        int | None, _option("With --restarts: hosts that stand by, beside --nodes or last in --hosts.", min=1)
    ] = None,
    workers: Annotated[
        int | None, _option("For a sweep: trials at once, each a job of its own.", min=1)
    ] = None,
    logs: Annotated[
        Path | None, _option("Folder for logs. Default: in the cache; for --slurm, here.")
    ] = None,
    dry_run: Annotated[bool, _option("Print what would run, and stop.", "--dry-run")] = False,
    hosts: Annotated[str | None, _option("Start over ssh on these: a,b,c or a file with one a line.")] = None,
    ssh: Annotated[str | None, _option("With --hosts: the ssh command, such as 'ssh -p 2222'.")] = None,
    coordinator: Annotated[str | None, _option("With --hosts: HOST:PORT at which rank 0 is reached.")] = None,
    use_slurm: Annotated[bool, _option("Write an sbatch script and submit it.", "--slurm")] = False,
    nodes: Annotated[int | None, _option("With --slurm: nodes, of each worker. Default: 1.", min=1)] = None,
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
    is_remote = use_slurm or hosts is not None
    _only_with("--hosts or --slurm", is_remote, min_hosts=min_hosts, spares=spares, workers=workers)
    _only_with("--restarts", restarts > 0, min_hosts=min_hosts, spares=spares)
    if workers and arguments[0] != "sweep":
        raise InputError("--workers take the trials of a sweep. Leave it out, or launch `sweep`.")
    if workers and (min_hosts or spares or coordinator):
        raise InputError(
            "Workers choose their own coordinators, and a sweep goes on without any that is lost. Leave out "
            "--min-hosts, --spares and --coordinator."
        )
    if coordinator:
        split_address(coordinator)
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
    remote = [] if hosts is None else ranks.read_hosts(hosts)
    most = len(remote) - (spares or 0) if remote else nodes or 1
    sizes = _sizes(arguments[0], min_hosts, most) if min_hosts or spares else None
    job = Job(program, environment, processes, restarts, remote, _ssh_command(ssh), coordinator, sizes=sizes)
    gpus = gpus if gpus is not None else 0 if devices else slurm.NODE_GPUS
    if is_remote and arguments[0] in _FETCHING:
        out = _get_ready(_options_of(context, arguments), arguments[0], most > 1, dry_run)
        # Compute nodes may be offline, and thousands should not ask at once. But hosts that write to a
        # bucket may not share this cache.
        environment |= {} if is_url(out) else {"HF_HUB_OFFLINE": "1"}
    jobs = share_hosts(job, workers) if workers and remote else [job]
    if is_remote and arguments[0] == "sweep":
        options = _options_of(context, arguments)
        if workers and remote and options["workers"] > 1:
            raise InputError("--workers is given twice. Keep the one before --, which counts all hosts.")
        configs = sweep.configure(**options)
        hosts_each = most // len(jobs)
        count, platform = _devices_of_trials(
            options, hosts_each, processes, devices, gpus if use_slurm else None
        )
        if use_slurm or dry_run:  # Over ssh there is no queue, and the workers refuse as soon as this would.
            from treadle.experiments.ablation import placing

            trunks = placing.trunks_of(configs, options["out"], options["trunk"], options["cooldowns"])
            place = placing.Place(hosts_each, count, platform)
            placing.check_sweep(configs, trunks, options["out"], place, fetch=not dry_run)
    stamp = f"{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}"
    logs = (logs or (Path() if use_slurm else cache_folder("launches") / stamp)).absolute()
    check_outside_checkpoints(logs, "--logs")

    if use_slurm:
        named = {"partition": partition, "account": account}
        allocation = slurm.Allocation(
            nodes=most,
            processes=processes,
            gpus=gpus,
            time=limit or slurm.Allocation.time,
            options=[f"--{name}={value}" for name, value in named.items() if value] + (sbatch or []),
            container=container,
            mounts=[str(Path.cwd()), cache, *(mount or [])],
            min_nodes=sizes[0] if sizes else None,
            spares=spares or 0,
            workers=workers,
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
        number = slurm.submit(script)
        log = f"logs are {logs}/treadle-{number}_*.log" if workers else f"log is {logs}/treadle-{number}.log"
        say(f"Submitted {script} as job {number}. Its {log}")
        print(number)
        return

    if dry_run:
        print(*(rank for job in jobs for rank in job.ranks(job.hosts[:most])), sep="\n")
        return
    if remote and not shutil.which(job.ssh[0]):
        raise InputError(f"There is no {job.ssh[0]} here. Install it, or name another with --ssh.")
    with _writing_in(logs):
        first = logs / "worker-0" if len(jobs) > 1 else logs
        first.mkdir(exist_ok=True)
        (first / "rank-0.log").touch()
    raise typer.Exit(supervise_workers(jobs, logs) if len(jobs) > 1 else supervise(jobs[0], logs))


def _sizes(verb: str, min_hosts: int | None, most: int) -> tuple[int, int]:
    """The fewest and the most hosts that the job runs on."""
    if most < 1:
        raise InputError(
            "--spares leaves no host to run on. Name the spares in --hosts too, after the others."
        )
    if (fewest := min_hosts or most) > most:
        raise InputError(f"--min-hosts {fewest} is more than the job's {plural(most, 'host')}. Lower it.")
    if fewest < most and verb in _VERBS and verb not in ("train", "branch"):
        other = "--workers" if verb == "sweep" else "--spares"
        raise InputError(
            f"Only train, branch and scripts can go on with fewer hosts. For {verb}, use {other}."
        )
    return fewest, most


def _options_of(context: typer.Context, arguments: list[str]) -> dict[str, Any]:
    """As the verb's own command would get them."""
    verb, *rest = arguments
    root: Any = context.find_root()
    return root.command.get_command(root, verb).make_context(verb, rest, parent=root).params


def _devices_of_trials(
    options: dict[str, Any], hosts: int, processes: int, devices: int | None, gpus: int | None
) -> tuple[int | None, str]:
    """How many devices each trial of a sweep gets, and their platform. Over ssh, `gpus` is not known."""
    size, sharers = hosts * processes, options["workers"]
    if size > 1 and sharers > 1:
        raise InputError("In a job of several ranks, each trial spans them all. Move --workers before --.")
    if simulated := options["devices"] or devices or int(gpus == 0):
        return size * simulated, "cpu"
    if gpus and gpus % sharers:
        raise InputError(f"{sharers} workers cannot share {plural(gpus, 'GPU')} evenly. Change one of them.")
    return gpus and hosts * gpus // sharers, "gpu"


def _get_ready(options: dict[str, Any], verb: str, several_hosts: bool, dry_run: bool) -> Any:
    """Meets a command's mistakes before the queue does, and downloads what it names. Returns its --out."""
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
            raise InputError(
                f"--{name.replace('_', '-')} applies only with {needed}. Add {needed}, or leave it out."
            )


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
