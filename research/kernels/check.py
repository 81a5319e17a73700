"""Holds a fused kernel to its plain form, forward and backward, at a small size."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from treadle.errors import TreadleError


@dataclass(frozen=True)
class KernelCheck:
    fast: Callable[..., jax.Array]
    plain: Callable[..., jax.Array]
    """It is given the same numbers, in fp32."""
    shapes: Sequence[tuple[int, ...]]
    """Of the arguments."""
    dtype: Any
    tolerance: float
    """On the norm of the difference, as a share of the plain result's."""
    off: str
    """The override that turns the kernel off."""

    def fault(self, options: Mapping[str, Any] | None = None) -> str | None:
        """What is wrong with the kernel on this process's first device, if anything is."""
        random = np.random.default_rng(0)
        arguments = [random.normal(size=shape).astype(self.dtype) for shape in self.shapes]
        gradient = random.normal(size=jax.eval_shape(self.plain, *arguments).shape).astype(self.dtype)

        def results(function: Any, dtype: Any) -> list[np.ndarray]:
            def both_ways(gradient: jax.Array, *arguments: jax.Array) -> list[jax.Array]:
                out, pullback = jax.vjp(function, *arguments)
                return [out, *pullback(gradient)]

            compiled = jax.jit(both_ways, compiler_options=dict(options or {}))
            return [
                np.asarray(x, np.float32)
                for x in compiled(*(x.astype(dtype) for x in (gradient, *arguments)))
            ]

        try:
            found = results(self.fast, self.dtype)
        except Exception as error:  # cuDNN, its bindings and XLA each fail in their own way.
            return f"does not run ({_reason(error)})"
        with jax.default_matmul_precision("highest"):
            expected = results(self.plain, np.float32)
        for number, (x, plain) in enumerate(zip(found, expected, strict=True)):
            if not (off_by := np.linalg.norm(x - plain) / np.linalg.norm(plain)) <= self.tolerance:
                way = "backward" if number else "forward"
                return f"is {off_by:.1%} off the plain {way} pass, and the limit is {self.tolerance:.0%}"
        return None


def require(checks: Mapping[str, KernelCheck], options: Mapping[str, Any] | None = None) -> None:
    """Stops at the first kernel that fails its check."""
    for name, check in checks.items():
        if fault := check.fault(options):
            raise TreadleError(f"On this GPU, {name} {fault}. Set {check.off} to run without it.")


@contextmanager
def naming_refusals() -> Iterator[None]:
    """Gives a short error if cuDNN refuses a call at its real size, though it built that of the check."""
    try:
        yield
    except jax.errors.JaxRuntimeError as error:
        if not re.search("cudnn_frontend|cuda_dnn|fmha", str(error)):
            raise
        raise TreadleError(
            f"On this GPU, cuDNN refuses the model's attention ({_reason(error)}). "
            "Set model.attention=xla to run without it."
        ) from None


def _reason(error: Exception) -> str:
    """The first line of an error, without XLA's status and its place in XLA's source."""
    line = str(error).strip().partition("\n")[0]
    return re.sub(r"^[A-Z_]+: |\.? in external/.*", "", line)[:200]
