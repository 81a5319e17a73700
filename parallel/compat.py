"""Every use of private JAX API and every workaround for a JAX version, each with its reason.

Those for cuDNN are in `compat_gpu`.
"""

import contextlib
import functools
import importlib
import logging
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

# DALI's clean-up thread synchronizes the device, which invalidates a CUDA graph in mid-capture.
NO_CUDA_GRAPHS = {"xla_gpu_enable_command_buffer": ""}


@contextlib.contextmanager
def quiet_without_a_gpu() -> Iterator[None]:
    """JAX 0.10's CUDA plugin, which `plan` installs, complains as it loads, and obeys no log level."""
    if Path("/dev/nvidiactl").exists():
        yield
        return
    with Path(os.devnull).open("w") as nowhere:
        saved = os.dup(2)
        os.dup2(nowhere.fileno(), 2)
        try:
            yield
        finally:
            os.dup2(saved, 2)
            os.close(saved)


with quiet_without_a_gpu():
    import jax
    from jax._src import compiler, distributed, lib, xla_bridge
    from jax._src.lib import _jax
    from jax._src.lib import version as jaxlib_version

# Before this, XLA multiplies the gradient of a convolution's kernel by the copies that the mesh holds, if
# the positions are split over its other axes.
SPLITS_CONVOLUTIONS = jaxlib_version >= (0, 12, 1)


def backend_started() -> bool:
    """Whether JAX has chosen its devices. Every public way to ask would make it choose."""
    return xla_bridge.backends_are_initialized()


def cublas_version() -> tuple[int, int]:
    """Of the library that JAX's CUDA plugin has loaded, wherever that came from."""
    number = lib.cuda_versions.cublas_get_version()  # type: ignore[union-attr]
    return number // 10000, number // 100 % 100


def hoisted_constants(lowered: Any) -> list[Any]:
    """JAX 0.12 leaves large constants out of a lowering's text, and hands them to its executable."""
    return lowered._lowering.const_args


def coordination_client() -> Any:
    """The key-value store and barriers of jax.distributed, or None. They work without touching a device."""
    return distributed.global_state.client


def rank_and_size() -> tuple[int, int]:
    """Like jax.process_index() and jax.process_count(), which would start the backend."""
    return distributed.global_state.process_id, distributed.global_state.num_processes


def bind_cpu_collectives(address: str) -> None:
    """Makes Gloo listen on `address`. It would take whatever the host's name resolves to, with no setting."""

    def client() -> Any:
        gloo = _jax.make_gloo_tcp_collectives(coordination_client(), hostname=address)
        return xla_bridge.make_cpu_client(gloo)

    if jax.config.values["jax_cpu_collectives_implementation"] == "gloo":
        xla_bridge.register_backend_factory("cpu", client, priority=0, fail_quietly=False)


def forget_source_locations() -> None:
    """JAX 0.12 tags Gloo's messages with a hash of the program that covers its callers' files and lines.

    Ranks would wait for ever where those differ, as they do between notebook kernels or two installs.
    """
    jax.config.update("jax_traceback_in_locations_limit", 0)


def pipelining_options() -> dict[str, Any]:
    """XLA options that move a loop's collectives into the next or last trip. jaxlib 0.11.1 renamed them."""
    kinds = ("all_gather", "reduce_scatter", "all_reduce")
    if jaxlib_version >= (0, 11, 1):
        return {f"xla_gpu_pipeline_{kind}": "COLLECTIVE_PIPELINING_MODE_ON" for kind in kinds}
    return {f"xla_gpu_enable_pipelined_{kind}": True for kind in kinds}


@functools.cache
def turn_cuda_graphs_off() -> None:
    """From now on, nothing that this process compiles captures a CUDA graph. Call it before DALI uses a GPU.

    That covers eager operations and users' own functions, which take no options from us. XLA_FLAGS would
    too, but only before JAX starts. It is never undone, since DALI frees a batch when its last user does.
    """
    original = compiler.get_compile_options

    def without_graphs(*args: Any, **kwargs: Any) -> Any:
        kwargs["env_options_overrides"] = NO_CUDA_GRAPHS | dict(kwargs.get("env_options_overrides") or {})
        return original(*args, **kwargs)

    compiler.get_compile_options = without_graphs  # type: ignore[assignment]
    jax.clear_caches()  # Functions that have already run compile again.


@contextlib.contextmanager
def cuda_complaints() -> Iterator[list[str]]:
    """Keeps back, and gives, the reasons why the CUDA plugin did not load as JAX started.

    JAX prints each with a traceback and goes on without it, even on a machine that needs no GPU.
    """
    reasons: list[str] = []

    def worth_printing(record: logging.LogRecord) -> bool:
        text = record.getMessage()
        if record.exc_info and "xla_cuda" in text:
            reasons.append(" ".join(str(record.exc_info[1]).split()))
            return False
        return not text.startswith("An NVIDIA GPU may be present")

    logger = logging.getLogger(xla_bridge.__name__)
    logger.addFilter(worth_printing)
    try:
        yield reasons
    finally:
        logger.removeFilter(worth_printing)


def load_gpu_compiler(cuda: int) -> None:
    """Registers the CUDA compiler. Unless JAX_PLATFORMS=cpu, JAX drops a plugin that finds no GPU."""
    with quiet_without_a_gpu(), cuda_complaints():
        jax.devices()  # From here on, registering a plugin starts no backend.
        if "cuda" not in xla_bridge._topology_factories:
            with mock.patch.dict(os.environ, JAX_SKIP_CUDA_CONSTRAINTS_CHECK="1"):
                importlib.import_module(f"jax_plugins.xla_cuda{cuda}").initialize()
