"""Starts JAX's devices, and holds them against what the job was given."""

import contextlib
import socket
from typing import Any

import jax

from treadle import terminal
from treadle.errors import InputError, TreadleError
from treadle.parallel import compat
from treadle.parallel.cluster import gpus, limits
from treadle.parallel.cluster.environment import detect
from treadle.parallel.cluster.group import agree, collect, gather, rank, size

_ON_THE_CPU = "To run on the CPU, set JAX_PLATFORMS=cpu or pass --devices 1."


def cpu_asked_for() -> bool:
    settings = jax.config.values
    return (settings["jax_platforms"] or settings.get("jax_platform_name") or "").split(",")[0] == "cpu"


def start_devices(given: list[str]) -> None:
    """Takes this rank's share of the GPUs in `given`, and says so if a GPU or a node would idle.

    A job that holds GPUs and can use none is an error. So is any idle GPU, in a job of several ranks.
    """
    allocations = gather(given)
    chosen = (
        compat.backend_started() or cpu_asked_for() or jax.config.values["jax_cuda_visible_devices"] != "all"
    )
    if size() > 1 and not chosen and (share := gpus.share(allocations, rank())):
        jax.config.update("jax_cuda_visible_devices", ",".join(map(str, share)))
    devices = _local_devices(given)
    agree({"devices": f"{len(devices)} x {devices[0].device_kind}"})
    on_gpus = devices[0].platform == "gpu"
    if on_gpus:
        _refuse_unsafe_cublas(devices[0])
    _report_idle(len(set().union(*allocations)), used=jax.device_count() if on_gpus else 0)
    if on_gpus or detect().launcher in ("slurm", "mpirun"):
        shares = collect(limits.own_share(len(devices)))
        if problem := limits.too_few_cores(shares):
            terminal.warn(problem)


def _local_devices(given: list[str]) -> list[Any]:
    # A rank may wait here for the others, and must be able to say so.
    quiet = compat.quiet_without_a_gpu() if size() == 1 else contextlib.nullcontext()
    try:
        with quiet, compat.cuda_complaints() as complaints:
            devices = jax.local_devices()
    except (RuntimeError, AssertionError) as error:  # JAX asserts where JAX_PLATFORMS=cuda finds no driver.
        reasons = " ".join([*complaints, str(error)]).strip() or "It found no GPU."
        raise TreadleError(f"JAX could not start: {reasons}\nRun treadle doctor. {_ON_THE_CPU}") from None
    if devices[0].platform == "cpu" and not cpu_asked_for():
        _refuse_to_fall_back(given, complaints)
    return devices


def _refuse_to_fall_back(given: list[str], complaints: list[str]) -> None:
    host = socket.gethostname()
    if given:
        cause = f"JAX says: {complaints[0]}\n" if complaints else ""
        raise InputError(
            f"This job has {terminal.plural(len(given), 'NVIDIA GPU')} on {host}, and JAX can use none.\n"
            f'{cause}In Treadle\'s folder, run make install, or pip install ".[cuda13]" (".[cuda12]" with a '
            f"driver before 580, or a V100). Then run treadle doctor. {_ON_THE_CPU}"
        )
    if grant := gpus.granted():
        raise InputError(
            f"This job holds GPUs ({grant}), and sees none on {host}. Check CUDA_VISIBLE_DEVICES and srun's "
            "options. A container needs NVIDIA_VISIBLE_DEVICES=all and "
            f"NVIDIA_DRIVER_CAPABILITIES=compute,utility. {_ON_THE_CPU}"
        )


def _refuse_unsafe_cublas(device: Any) -> None:
    major, minor = compat.cublas_version()
    if gpus.cublas_corrupts((major, minor), gpus.generation_of(device.compute_capability)):
        raise InputError(
            f"cuBLAS {major}.{minor} can corrupt results in silence on {socket.gethostname()}'s "
            f"{device.device_kind}. It needs 13.2 or later. {gpus.CUBLAS_FIX}"
        )


def _report_idle(allocated: int, used: int) -> None:
    hosts = gather(socket.gethostname())
    if idle := gpus.idle_in_slurm_job(len(set(hosts)), allocated):
        terminal.warn(idle)
    if cpu_asked_for():
        if allocated:
            terminal.warn(f"Leaving {allocated} NVIDIA GPU(s) idle, as --devices or JAX_PLATFORMS=cpu asks.")
    elif used < allocated:
        problem = (
            f"JAX USES {used} OF THE {allocated} NVIDIA GPU(S) GIVEN TO THIS JOB ON {hosts[0]}. "
            "Unset JAX_LOCAL_DEVICE_IDS, or choose GPUs with CUDA_VISIBLE_DEVICES."
        )
        if size() > 1:
            raise InputError(problem)
        terminal.say(f"Warning: {problem}", "bold red")
    elif not used and gpus.driverless():
        terminal.say(
            "Warning: THIS MACHINE HAS AN NVIDIA GPU WITHOUT NVIDIA'S DRIVER, so JAX runs on the CPU.",
            "bold red",
        )
