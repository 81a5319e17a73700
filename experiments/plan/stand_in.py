"""Opaque calls in place of the kernels that need CUDA's libraries or a driver to be built.

They take and return the same buffers, so memory and collectives are planned around them in the same way.
Each says how many FLOPs it stands for.
"""

import ctypes
from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from treadle.parallel.cluster.gpus import generation_of
from treadle.research.kernels.cudnn import Limits
from treadle.research.kernels.gpu import GpuKernels, Library

# The compiler insists that a call has a target. This one is never run.
_NOTHING = ctypes.CFUNCTYPE(None)(lambda: None)
for _name in ("attention_forward", "attention_backward", "grouped_matmul", "block_matmul"):
    jax.ffi.register_ffi_target(f"treadle_{_name}", jax.ffi.pycapsule(_NOTHING), "CUDA", api_version=0)


def planned_kernels(device: Any, deterministic: bool = False) -> GpuKernels:
    """The kernels that a run would choose on `device`, with a stand-in for each fused one."""
    generation = generation_of(device.compute_capability)
    library = Library(partial(_attention, Limits(generation, deterministic)), _grouped_matmul, _block_matmul)
    return GpuKernels(library, generation, deterministic)


def _attention(
    limits: Limits,
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    saved: Sequence[jax.Array] | None = None,
    *,
    causal: bool = False,
    window: int | None = None,
    sequences: Any = None,
    visible: jax.Array | None = None,
    cap: float | None = None,
    **_: Any,
) -> Sequence[jax.Array]:
    """A row counts as one document, which is the most work that it can be."""
    (rows, length, heads, size), keys, value_size = q.shape, k.shape[1], v.shape[3]
    if causal:
        pairs = (length**2 - (length - min(window or length, length)) ** 2) / 2
    else:  # A tile, or the keys before a chunk of queries: on average, half of the others.
        pairs = length * keys if sequences is None else length * (keys - length) / 2
    count = rows if sequences is None else len(sequences.query)
    given = [q, k, v, *(sequences or ())]
    if visible is not None:
        given.append(visible.astype(jnp.float32 if cap else q.dtype))
    per_width = 2 * rows * heads * pairs
    if saved is None:
        results = [((rows, length, heads, value_size), q.dtype), ((count, heads, length), jnp.float32)]
        return _call("attention_forward", per_width * (size + value_size), results, given)
    workspace = limits.workspace(q.shape, k.shape, v.shape, None if sequences is None else count)
    results = [*((x.shape, x.dtype) for x in (q, k, v)), ((workspace,), jnp.uint8)]
    return _call("attention_backward", per_width * (3 * size + 2 * value_size), results, [*given, *saved])[:3]


def _grouped_matmul(a: jax.Array, b: jax.Array, sizes: jax.Array, formula: str, **_: Any) -> jax.Array:
    left, right, result = formula.replace("->", ",").split(",")
    of = dict(zip(f"g{left}{right}", (*sizes.shape, *a.shape, *b.shape), strict=True))
    results = [(tuple(of[axis] for axis in result), a.dtype)]
    rows = of["n"] + 128 * (of["g"] - 1)  # A tile that two experts share is computed for each.
    return _call("grouped_matmul", 2 * rows * of["i"] * of["o"], results, [a, b, sizes])[0]


def _block_matmul(a: jax.Array, b: jax.Array, *scales: jax.Array, dtype: Any) -> jax.Array:
    return _call("block_matmul", 2 * a.size * len(b), [((len(a), len(b)), dtype)], [a, b, *scales])[0]


def _call(name: str, flops: float, results: list[Any], given: list[jax.Array]) -> Sequence[jax.Array]:
    return jax.ffi.ffi_call(
        f"treadle_{name}",
        [jax.ShapeDtypeStruct(*result) for result in results],
        custom_call_api_version=2,
        legacy_backend_config=f"flops={round(flops)}",
    )(*given)
