"""The plain set of kernels, which runs anywhere and defines what the other sets must compute."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from treadle.errors import InputError, TreadleError
from treadle.parallel.regions.mask import Mask
from treadle.parallel.sharding import ways
from treadle.research.kernels.attention import portable_attention, tiled_largest
from treadle.terminal import say, warn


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
            actual = results(self.fast, self.dtype)
        except Exception as error:  # cuDNN, its bindings and XLA each fail in their own way.
            return f"does not run ({_reason(error)})"
        with jax.default_matmul_precision("highest"):
            expected = results(self.plain, np.float32)
        for number, (x, plain) in enumerate(zip(actual, expected, strict=True)):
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


FUSING_NEEDS = "an Ampere or later GPU, bf16, and head widths that are multiples of 8, up to 256"


class Kernels:
    def __init__(self) -> None:
        self.checks: dict[str, KernelCheck] = {}
        """One for each fused kernel that was traced, to run before anything that uses it is compiled."""
        self.warnings: set[str] = set()
        """Of fused kernels that had to decline."""
        self._settled: set[str] = set()

    def verify(self, options: Mapping[str, Any]) -> None:
        """Gives the warnings, and runs the checks, that tracing has left since the last call."""
        for warning in sorted(self.warnings - self._settled):
            warn(warning)
        checks = {name: check for name, check in self.checks.items() if name not in self._settled}
        require(checks, options)
        if checks:
            say(f"Checked against the plain computation: {'; '.join(checks)}.")
        self._settled |= self.warnings | checks.keys()

    def matmul(self, x: jax.Array, weight: jax.Array, *, fp8: bool = False) -> jax.Array:
        """[..., in] @ [in, out], in `x`'s precision."""
        # XLA is quicker on plain matrices, but sharded positions cannot merge with rows.
        flat = x.reshape(-1, x.shape[-1]) if ways(["context", "tensor"]) == 1 else x
        product = flat @ weight if x.dtype == weight.dtype and not fp8 else mixed(flat, weight, fp8, x.dtype)
        return product.reshape(*x.shape[:-1], -1)

    def expert_matmul(self, x: jax.Array, weight: jax.Array, *, fp8: bool = False) -> jax.Array:
        """[expert, ..., in] @ [expert, in, out]."""
        return jax.vmap(partial(self.matmul, fp8=fp8))(x, weight)

    def add_expert_bias(self, y: jax.Array, bias: jax.Array) -> jax.Array:
        """[expert, B, T, out] + [expert, out]."""
        return y + bias[:, None, None].astype(y.dtype)

    def grouped(self, dtype: Any, weight: jax.Array, fp8: bool) -> Callable[[jax.Array], "Kernels"] | None:
        """If there is a grouped matmul for experts like `weight`: from their loads, the set that uses it."""
        return None

    def apply_each(self, layers: Sequence[Callable[[jax.Array], jax.Array]], x: jax.Array) -> list[jax.Array]:
        """Each layer's output for the same `x`."""
        return [layer(x) for layer in layers]

    def project(self, x_NxD: jax.Array, table_VxD: jax.Array) -> jax.Array:
        """Logits in fp32, from a matmul in `x`'s precision."""
        if x_NxD.dtype == jnp.float32:
            return jnp.einsum("...d,vd->...v", x_NxD, table_VxD)
        return mixed(x_NxD, table_VxD.T, False, jnp.float32)

    def normalize(self, x: jax.Array, scale: jax.Array, eps: float, centred: bool) -> jax.Array:
        """In fp32: `x`, less its mean if `centred`, at a root mean square of `scale` on the last axis."""
        y, inverse = spread(x.astype(jnp.float32), eps, centred)
        return y * inverse * scale

    def attention(
        self, q: jax.Array, k: jax.Array, v: jax.Array, mask: Mask, *, asked: str, **scoring: Any
    ) -> jax.Array:
        """A `regions.attention.Kernel`. `asked` is `model.attention`."""
        self.check_attention(asked, q.dtype, q.shape[-1])
        return portable_attention(q, k, v, mask, **scoring)

    def largest_scores(
        self, q: jax.Array, k: jax.Array, v: jax.Array, mask: Mask, **scoring: Any
    ) -> jax.Array:
        """[B, T, H, 1]: the largest score of each query of `attention`, which no fused kernel gives."""
        return tiled_largest(q, k, v, mask, **scoring)

    def form_of(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """What carries out one of the model's larger functions, such as the routing to experts."""
        return function

    def fuses(self, dtype: Any, head_size: int) -> bool:
        return False

    def check_attention(self, asked: str, dtype: Any, head_size: int) -> None:
        if asked == "cudnn" and not self.fuses(dtype, head_size):
            raise InputError(f"model.attention=cudnn needs {FUSING_NEEDS}. Use model.attention=auto.")


class ExactKernels(Kernels):
    """For probes, which compare a model with itself. In fp8, each token would bear on the others' scale."""

    def matmul(self, x: jax.Array, weight: jax.Array, *, fp8: bool = False) -> jax.Array:
        return super().matmul(x, weight)

    def attention(
        self, q: jax.Array, k: jax.Array, v: jax.Array, mask: Mask, *, asked: str, **scoring: Any
    ) -> jax.Array:
        return portable_attention(q, k, v, mask, **scoring)


def spread(x: jax.Array, eps: float, centred: bool) -> tuple[jax.Array, jax.Array]:
    """`x`, less its mean if `centred`, and one over its root mean square."""
    y = x - x.mean(-1, keepdims=True) if centred else x
    return y, jax.lax.rsqrt(jnp.square(y).mean(-1, keepdims=True) + eps)


_in_use = ContextVar("kernels", default=Kernels())  # noqa: B039


def kernels() -> Kernels:
    """The set that the model being traced runs on."""
    return _in_use.get()


@contextmanager
def using(chosen: Kernels) -> Iterator[None]:
    token = _in_use.set(chosen)
    try:
        yield
    finally:
        _in_use.reset(token)


@partial(jax.custom_vjp, nondiff_argnums=(2, 3))
def mixed(x: jax.Array, weight: jax.Array, fp8: bool, dtype: Any) -> jax.Array:
    """[..., in] @ [in, out] in `x`'s precision, as `dtype`. The weight's gradient is summed in its own."""
    return _product("...i,io->...o", x, weight.astype(x.dtype), dtype, jnp.float8_e4m3fn if fp8 else None)


def _backward(fp8: bool, _: Any, saved: Any, gradient: jax.Array) -> tuple[jax.Array, jax.Array]:
    x, weight = saved
    gradient, narrow = gradient.astype(x.dtype), jnp.float8_e5m2 if fp8 else None  # Gradients need range.
    return (
        _product("...o,io->...i", gradient, weight.astype(x.dtype), x.dtype, narrow),
        _product("...o,...i->io", gradient, x, weight.dtype, narrow),
    )


mixed.defvjp(lambda x, weight, *rest: (mixed(x, weight, *rest), (x, weight)), _backward)


def _product(formula: str, a: jax.Array, b: jax.Array, dtype: Any, fp8: Any) -> jax.Array:
    """An einsum with a result of type `dtype`. Given an `fp8` type, `a` is cast to it and `b` to e4m3."""
    if fp8 is not None:
        a, b = _rounded(a, fp8), _rounded(b, jnp.float8_e4m3fn)
    return jnp.einsum(formula, a, b, preferred_element_type=dtype)


def _rounded(x: jax.Array, fp8: Any) -> jax.Array:
    """`x`, scaled into fp8 and back. XLA turns a matmul of two such values into one fp8 call.

    The scale is a power of two, so that splitting the batch another way barely changes the rounding.
    """
    largest = jnp.maximum(jnp.abs(x).max().astype(jnp.float32), 1e-20)
    scale = jnp.ldexp(1.0, jnp.frexp(largest / float(jnp.finfo(fp8).max))[1]).astype(x.dtype)
    return (x / scale).astype(fp8).astype(x.dtype) * scale
