"""Process start-up: the settings that come before JAX chooses its devices, and joining the other ranks."""

import contextlib
import functools
import os
import platform
import socket
from importlib import metadata
from pathlib import Path
from typing import Any

import jax

from treadle import terminal
from treadle.errors import InputError, TreadleError
from treadle.parallel import compat  # First, since it imports JAX quietly.
from treadle.parallel.allocator import keep_freed_memory
from treadle.parallel.cluster import failure, gpus, limits, notes, tls
from treadle.parallel.cluster.config import ClusterConfig
from treadle.parallel.cluster.environment import Launch, detect, split_address
from treadle.parallel.cluster.group import agree, blind_ranks, collect, gather, name_ranks, rank, size
from treadle.parallel.cluster.rollcall import is_loopback, roll_call
from treadle.storage import cache_folder

_PACKAGES = ("treadle", "jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "numpy", "tokenizers")
_GPU_PACKAGES = tuple(
    name.format(cuda)
    for cuda in (12, 13)
    for name in ("nvidia-dali-cuda{}0", "jax-cuda{}-plugin", "nvidia-nccl-cu{}", "nvidia-cudnn-cu{}")
)
# NCCL otherwise chooses among algorithms that add in different orders, and cuBLAS among workspaces.
_DETERMINISTIC = {"NCCL_ALGO": "Ring", "NCCL_NVLS_ENABLE": "0", "CUBLAS_WORKSPACE_CONFIG": ":4096:8"}

_started = False


def simulate_devices(n: int) -> None:
    """Makes this process see `n` CPU devices and no GPU. Call it before anything computes with JAX."""
    if n < 1:
        raise InputError(f"Cannot simulate {n} devices. Ask for 1 or more.")
    if not compat.backend_started():
        jax.config.update("jax_platforms", "cpu")
        jax.config.update("jax_num_cpu_devices", n)
    elif (jax.default_backend(), jax.local_device_count()) != ("cpu", n):
        raise InputError(
            f"JAX has already started with {jax.local_device_count()} {jax.default_backend()} device(s), "
            f"so it cannot simulate {n}. Restart Python or the kernel, and call simulate_devices({n}) first."
        )


def start(config: ClusterConfig | None = None, *, deterministic: bool = False) -> None:
    """Readies JAX, joining the other ranks if a launcher started this process. Later calls do nothing."""
    global _started
    if deterministic:
        _ask_for_determinism()
    if _started:
        return
    config = config or ClusterConfig()
    late = compat.backend_started()
    fraction_given = {"XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION"} & os.environ.keys()
    if not (late or fraction_given):
        os.environ["XLA_CLIENT_MEM_FRACTION"] = str(config.memory_fraction)
    join(config)
    if size() > 1:
        agree({"versions": versions()})
    given = gpus.allocated()
    if cpu_asked_for() or not given:
        keep_freed_memory()
    limits.raise_memlock()
    start_devices(given)
    _use_compilation_cache()
    if size() > 1 and jax.default_backend() == "cpu":
        compat.forget_source_locations()
    _started = True
    if late and not fraction_given and jax.default_backend() == "gpu":
        terminal.warn(
            "JAX started before Treadle, so cluster.memory_fraction has no effect. Make the Trainer first, "
            "or set XLA_CLIENT_MEM_FRACTION."
        )


def join(config: ClusterConfig | None = None) -> None:
    """The part of `start` after which `gather` works. It checks nothing, and touches no device."""
    config = config or ClusterConfig()
    job = detect()
    if job.size > 1 and not jax.distributed.is_initialized():
        _initialize(job, config)
    if size() > 1:
        failure.listen(config.hang_timeout)
        terminal.console.quiet = terminal.results.quiet = rank() > 0
    elif job.launcher:
        failure.exit_by_status()


@functools.cache
def versions() -> dict[str, str]:
    """The versions of Python and of the installed packages that can change a result."""
    versions = {"python": platform.python_version()}
    for name in _PACKAGES + _GPU_PACKAGES:
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return versions


def _ask_for_determinism() -> None:
    missing = {name: value for name, value in _DETERMINISTIC.items() if name not in os.environ}
    if missing and compat.backend_started() and jax.default_backend() == "gpu" and jax.device_count() > 1:
        raise InputError(
            "JAX has already started, so deterministic=true cannot fix the order in which NCCL adds. Restart "
            "Python and make this Trainer first, or start Python with "
            + " ".join(f"{name}={value}" for name, value in missing.items())
        )
    os.environ.update(missing)


def _initialize(job: Launch, config: ClusterConfig) -> None:
    if not job.coordinator:
        raise InputError(
            "This job has several ranks and no coordinator. Set TREADLE_COORDINATOR=HOST:PORT on every rank, "
            "with rank 0's host and a free port (under mpirun, with -x)."
        )
    if compat.backend_started():
        raise InputError(
            f"This is rank {job.rank} of {job.size}, but JAX has already started alone. Make the Trainer "
            "before anything computes with JAX, or call jax.distributed.initialize() first."
        )
    host, _ = split_address(job.coordinator)
    # gRPC would send the coordinator's traffic to http_proxy. Downloads still use the proxy.
    exempt = "no_grpc_proxy"
    os.environ[exempt] = f"{host},{os.environ.get(exempt, '')}".rstrip(",")
    jax.config.update("jax_check_proxy_envs", False)
    jax.config.update("jax_enable_preemption_service", False)  # It would swallow SIGTERM outside training.
    credentials = tls.Credentials(os.environ[tls.KEY]) if tls.KEY in os.environ else None
    exposure = _protect_coordinator(credentials)
    if exposure and job.rank == 0 and not is_loopback(host):
        terminal.warn(f"Anyone who can reach {job.coordinator} can read and disturb this job. {exposure}")
    address = roll_call(job, config.join_timeout, credentials)
    jax.distributed.initialize(
        job.coordinator,
        job.size,
        job.rank,
        cluster_detection_method="deactivate",
        coordinator_bind_address=job.coordinator if is_loopback(host) else None,
        initialization_timeout=config.join_timeout,
        heartbeat_timeout_seconds=config.heartbeat_timeout,
    )
    compat.bind_cpu_collectives(address)


def _protect_coordinator(credentials: tls.Credentials | None) -> str | None:
    """Has jax.distributed use mutual TLS. Where it cannot, this returns what the user must do."""
    if "jax_mtls_cert_file" not in jax.config.values:
        return f"JAX {jax.__version__} has no mutual TLS: install JAX 0.12.1, which needs Python 3.12."
    if jax.config.values["jax_mtls_cert_file"]:  # The user has certificates of their own.
        return None
    if not credentials:
        return f"Start it with `treadle launch`, or give every rank the same {tls.KEY}."
    jax.config.update("jax_mtls_cert_file", credentials.certificate)
    jax.config.update("jax_mtls_key_file", credentials.key)
    jax.config.update("jax_mtls_ca_file", credentials.authority)
    jax.config.update("jax_mtls_peer_uri_prefix", tls.PEER)
    return None


def _use_compilation_cache() -> None:
    """Only rank 0 writes the cache, and a job can deadlock if it loads a step that other ranks compile."""
    folder = jax.config.values["jax_compilation_cache_dir"] or str(cache_folder("xla"))
    jax.config.update("jax_compilation_cache_dir", folder)
    if size() == 1 or "://" in folder:
        return
    if jax.default_backend() == "cpu":  # There, the other ranks look under keys of their own.
        jax.config.update("jax_enable_compilation_cache", False)
    elif blind := blind_ranks(Path(folder)):
        jax.config.update("jax_enable_compilation_cache", False)
        terminal.warn(
            f"Every start will compile anew, as {name_ranks(blind)} cannot see {folder}. "
            "Set TREADLE_CACHE to a folder that every host mounts."
        )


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
    try:
        devices = _local_devices(given)
    except TreadleError:
        notes.tell(unfit=[rank()])
        raise
    _require_same_devices(devices)
    on_gpus = devices[0].platform == "gpu"
    if on_gpus:
        _refuse_unsafe_cublas(devices[0])
    _report_idle(len(set().union(*allocations)), used=jax.device_count() if on_gpus else 0)
    if on_gpus or detect().launcher in ("slurm", "mpirun"):
        shares = collect(limits.own_share(len(devices)))
        if problem := limits.too_few_cores(shares):
            terminal.warn(problem)


def _require_same_devices(devices: list[Any]) -> None:
    """A host that has lost a GPU, or holds another kind than most, is one for the launcher to leave out."""
    kinds = list(map(tuple, gather([len(devices), devices[0].device_kind])))
    usual = max(set(kinds), key=lambda kind: (kinds.count(kind), kind))
    if odd := [number for number, kind in enumerate(kinds) if kind != usual]:
        notes.tell(unfit=odd)
        agree({"devices": f"{len(devices)} x {devices[0].device_kind}"})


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
    has_spares = notes.HOSTS in os.environ
    if not has_spares and (idle := gpus.idle_in_slurm_job(len(set(hosts)), allocated)):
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
