"""The plain set of kernels, which runs anywhere and defines what the other sets must compute."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec

from treadle.errors import InputError, TreadleError
from treadle.parallel.regions.mask import Mask
from treadle.parallel.sharding import region, spec, ways
from treadle.research.kernels import narrow
from treadle.research.kernels.attention import portable_attention, tiled_largest
from treadle.terminal import say, warn

Fp8 = bool | Literal["mx", "shared"]
"""As `model.fp8`. With "shared", the devices agree on one scale for `x`, whose rows are not the batch's.
That is for experts, which have one scale for each tensor even under "mx"."""
# A check runs once. Tuning its matmuls would take a GPU over a minute.
_UNTUNED = {"xla_gpu_autotune_level": 0, "xla_gpu_enable_triton_gemm": False}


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

            compiled = jax.jit(both_ways, compiler_options={**(options or {}), **_UNTUNED})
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

    def matmul(self, x: jax.Array, weight: jax.Array, *, fp8: Fp8 = False) -> jax.Array:
        """[..., in] @ [in, out], in `x`'s precision."""
        # XLA is quicker on plain matrices, but sharded positions cannot merge with rows.
        by_rows = ways(["context", "tensor"]) == 1
        flat = x.reshape(-1, x.shape[-1]) if by_rows else x
        rows = spec(("batch",), x.shape[:1])[0]
        if fp8 == "mx":  # `check_model` has refused the meshes that split more than the rows.
            local = partial(narrow.scaled_by_block, self.block_product)
            product = region(local, (PartitionSpec(rows), PartitionSpec()), PartitionSpec(rows))(flat, weight)
        elif fp8:
            product = narrow.scaled_by_tensor(flat, weight, rows if by_rows and fp8 != "shared" else None)
        else:
            product = flat @ weight if x.dtype == weight.dtype else narrow.mixed(flat, weight, x.dtype)
        return product.reshape(*x.shape[:-1], -1)

    def expert_matmul(self, x: jax.Array, weight: jax.Array, *, fp8: Fp8 = False) -> jax.Array:
        """[expert, ..., in] @ [expert, in, out]."""
        return jax.vmap(partial(self.matmul, fp8="shared" if fp8 else False))(x, weight)

    def block_product(self, *operands: jax.Array, dtype: Any) -> jax.Array:
        return narrow.block_product(*operands, dtype=dtype)

    def add_expert_bias(self, y: jax.Array, bias: jax.Array) -> jax.Array:
        """[expert, B, T, out] + [expert, out]."""
        return y + bias[:, None, None].astype(y.dtype)

    def grouped(self, dtype: Any, weight: jax.Array, fp8: Fp8) -> Callable[[jax.Array], "Kernels"] | None:
        """If there is a grouped matmul for experts like `weight`: from their loads, the set that uses it."""
        return None

    def apply_each(self, layers: Sequence[Callable[[jax.Array], jax.Array]], x: jax.Array) -> list[jax.Array]:
        """Each layer's output for the same `x`."""
        return [layer(x) for layer in layers]

    def project(self, x_NxD: jax.Array, table_VxD: jax.Array) -> jax.Array:
        """Logits in fp32, from a matmul in `x`'s precision."""
        if x_NxD.dtype == jnp.float32:
            return jnp.einsum("...d,vd->...v", x_NxD, table_VxD)
        return narrow.mixed(x_NxD, table_VxD.T, jnp.float32)

    def normalize(self, x: jax.Array, scale: jax.Array, eps: float, centred: bool) -> jax.Array:
        """In fp32: `x`, less its mean if `centred`, at a root mean square of `scale` on the last axis."""
        y, inverse = spread(x.astype(jnp.float32), eps, centred)
        return y * inverse * scale

    def gelu(self, x: jax.Array, approximate: bool) -> jax.Array:
        return jax.nn.gelu(x, approximate)

    def exact_matmul(self, x: jax.Array, weight: jax.Array) -> jax.Array:
        """`x` times an fp32 `weight` that is not rounded, in fp32."""
        return jnp.matmul(x.astype(jnp.float32), weight, precision="highest")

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

    def matmul(self, x: jax.Array, weight: jax.Array, *, fp8: Fp8 = False) -> jax.Array:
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
