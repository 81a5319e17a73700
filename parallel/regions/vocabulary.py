"""Embedding and logits with the vocabulary split over `tensor`. No device holds all the logits."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec

from treadle.parallel.compiled import parts
from treadle.parallel.mesh import divisors
from treadle.parallel.sharding import STORAGE, place, region, spec, ways

CHUNK_LOGITS = 2**28  # The most logits that a device holds at once: 1 GiB of them in fp32.


@parts.part("embed")
def lookup(
    table_VxD: jax.Array, tokens_BxT: jax.Array, dtype: jax.typing.DTypeLike, stored: bool = False
) -> jax.Array:
    """The tokens' rows of the table, [batch, position, width].

    A `stored` table's columns are still split. Each device then looks its columns up for all the devices that
    share the table, and an all-to-all puts the rows together.
    """
    columns = place(("vocab", "embed"), table_VxD.shape, STORAGE)[1] if stored else ()
    if tokens_BxT.shape[1] > 1 or len(table_VxD) % ways(["tensor"]):  # One token is not worth a copy.
        table_VxD = _pad(table_VxD)
    split_by = {
        axis: at for at, axes in enumerate(place(("scored", "length"), tokens_BxT.shape)) for axis in axes
    }
    given = spec(("scored", "length"), tokens_BxT.shape)
    scatter = tokens_BxT.shape[1] % ways(["context", "tensor"]) == 0
    layout = spec(("scored", "sequence" if scatter else "length"), tokens_BxT.shape)

    def local(table: jax.Array, tokens: jax.Array) -> jax.Array:
        table = table.astype(jnp.float32)  # A frequent token's gradient is a long sum, too long for bf16.
        for axis in columns:
            if axis in split_by:
                tokens = jax.lax.all_gather(tokens, axis, axis=split_by[axis], tiled=True)
        rows = tokens - _first_id(table)
        x = jnp.where(((rows >= 0) & (rows < len(table)))[..., None], table[rows], 0).astype(dtype)
        for axis in reversed(columns):
            if axis in split_by:
                x = jax.lax.all_to_all(x, axis, split_by[axis], 2, tiled=True)
            else:
                x = jax.lax.all_gather(x, axis, axis=2, tiled=True)
        if ways(["tensor"]) == 1:
            return x
        if scatter:
            return jax.lax.psum_scatter(x, "tensor", scatter_dimension=1, tiled=True)
        return jax.lax.psum(x, "tensor")

    table = PartitionSpec(spec(("vocab", None), table_VxD.shape)[0], columns or None)
    return region(local, (table, given), layout)(table_VxD, tokens_BxT)


def score(
    x_BxTxD: jax.Array,
    table_VxD: jax.Array,
    targets_BxT: jax.Array,
    project: Callable[[jax.Array, jax.Array], jax.Array],
) -> tuple[jax.Array, jax.Array]:
    """Each target's logit and the log of the softmax's denominator, both fp32 [batch, position].

    `project(x_NxD, table_VxD)` gives fp32 logits.
    """
    picked, log_z = by_slices(
        lambda logits, targets, first_id: _pick(logits, targets, first_id, len(table_VxD)),
        [(x_BxTxD, table_VxD, project)],
        targets_BxT,
    )
    return picked.sum(-1), jax.nn.logsumexp(log_z, -1) if ways(["tensor"]) > 1 else log_z[..., 0]


@parts.part("head")
def by_slices(
    function: Callable[..., Any], heads: Sequence[tuple[jax.Array, jax.Array, Any]], targets_BxT: jax.Array
) -> Any:
    """What `function` makes of each device's slice of the vocabulary, as arrays [batch, position, slice].

    Each head is `score`'s vectors, table and `project`. `function(*each head's logits, targets, first id)`
    sees a chunk of tokens, and gives a few numbers for each. Logits past a table's end are padding.
    """
    xs, tables, projections = zip(*heads, strict=True)
    tables = tuple(_pad(table, max(map(len, tables))) for table in tables)
    rows = spec(("scored", "length"), targets_BxT.shape)

    def local(xs: Any, tables: Any, targets: jax.Array) -> Any:
        def chunk(part: Sequence[jax.Array]) -> Any:
            logits = (project(x, table) for project, x, table in zip(projections, part, tables, strict=False))
            return function(*logits, part[-1], _first_id(tables[0]))

        chunks = _chunks(sum(map(len, tables)), *xs, targets)
        if len(chunks[0]) == 1:
            results = chunk([part[0] for part in chunks])
        else:
            results = jax.lax.map(jax.checkpoint(chunk), chunks)
        return jax.tree.map(lambda result: result.reshape(*targets.shape, 1), results)

    slices = PartitionSpec(*rows, "tensor" if ways(["tensor"]) > 1 else None)
    inputs = (rows, spec(("vocab", None), tables[0].shape), rows)
    return region(local, inputs, slices)(xs, tables, targets_BxT)


@parts.part("head")
def weighted_sums(
    x_BxTxD: jax.Array,
    table_VxD: jax.Array,
    targets_BxT: jax.Array,
    shares_BxT: jax.Array,
    project: Callable[[jax.Array, jax.Array], jax.Array],
    terms: Callable[[jax.Array, jax.Array], tuple[jax.Array, jax.Array]],
) -> tuple[jax.Array, jax.Array]:
    """The sums, weighted by `shares`, of two `terms` of what `score` gives. Only the first has a gradient.

    The terms must treat each token alone. A chunk's gradient is then found while its logits are at hand,
    where `score` has to multiply them out again. The vocabulary must not be split.
    """
    vocab_size, table_VxD = len(table_VxD), _pad(table_VxD)
    rows = spec(("scored", "length"), targets_BxT.shape)

    def chunk(x: jax.Array, table: jax.Array, targets: jax.Array, shares: jax.Array) -> tuple[jax.Array, Any]:
        sums = [(term * shares).sum() for term in terms(*_pick(project(x, table), targets, 0, vocab_size))]
        return sums[0], jnp.stack(sums)

    def forward(x: jax.Array, table: jax.Array, *rest: jax.Array) -> tuple[jax.Array, Any]:
        def add(for_table: jax.Array, part: Any) -> tuple[jax.Array, Any]:
            (for_x, more), sums = jax.grad(chunk, (0, 1), has_aux=True)(part[0], table, *part[1:])
            return for_table + more, (for_x, sums)

        for_table, (for_x, sums) = jax.lax.scan(add, jnp.zeros_like(table), _chunks(len(table), x, *rest))
        return sums.sum(0)[None, None], (for_x.reshape(x.shape), for_table)

    def backward(saved: Any, gradient: jax.Array) -> tuple[Any, ...]:
        return *((x * gradient[0, 0, 0]).astype(x.dtype) for x in saved), None, None

    local = jax.custom_vjp(lambda x, table, targets, shares: forward(x, table, targets, shares)[0])
    local.defvjp(forward, backward)
    inputs = (rows, PartitionSpec(), rows, rows)
    sums = region(local, inputs, rows)(x_BxTxD, table_VxD, targets_BxT, shares_BxT).sum((0, 1))
    return sums[0], jax.lax.stop_gradient(sums[1])


def _pick(
    logits_NxV: jax.Array, targets_N: jax.Array, first_id: jax.Array | int, vocab_size: int
) -> tuple[jax.Array, jax.Array]:
    ids = first_id + jnp.arange(logits_NxV.shape[-1])
    if len(ids) * ways(["tensor"]) > vocab_size:
        logits_NxV = jnp.where(ids < vocab_size, logits_NxV, jnp.finfo(jnp.float32).min)
    # A GPU is bound by the passes over the logits, and a CPU by the arithmetic.
    log_z_N = jax.lax.platform_dependent(
        logits_NxV, cuda=log_sum_exp, default=partial(jax.nn.logsumexp, axis=-1)
    )
    return jnp.where(ids == targets_N[:, None], logits_NxV, 0).sum(-1), log_z_N


@jax.custom_jvp
def log_sum_exp(logits_NxV: jax.Array) -> jax.Array:
    """Over the last axis, in one pass: the sum is kept relative to the largest logit so far."""

    def join(one: Any, other: Any) -> tuple[jax.Array, jax.Array]:
        shrink = jnp.exp(-jnp.abs(one[0] - other[0]))
        total = jnp.where(one[0] > other[0], one[1] + shrink * other[1], other[1] + shrink * one[1])
        return jnp.maximum(one[0], other[0]), total

    empty = (jnp.finfo(jnp.float32).min, np.float32(0))
    finite = jnp.maximum(logits_NxV, empty[0])
    top, total = jax.lax.reduce((finite, jnp.ones_like(finite)), empty, join, [finite.ndim - 1])
    return top + jnp.log(total)


log_sum_exp.defjvps(lambda change, log_z, logits: (change * jnp.exp(logits - log_z[..., None])).sum(-1))


def _chunks(columns: int, *arrays: jax.Array) -> tuple[jax.Array, ...]:
    """Each [batch, position, ...] as [chunk, token, ...], in the fewest chunks whose logits may be held."""
    tokens = math.prod(arrays[0].shape[:2])
    count = next(n for n in divisors(tokens) if tokens // n * columns <= CHUNK_LOGITS or n == tokens)
    return tuple(array.reshape(count, -1, *array.shape[2:]) for array in arrays)


def _pad(table: jax.Array, least: int = 0) -> jax.Array:
    """Zero rows that make the vocabulary divide, and a large one suit tensor cores. They are never stored."""
    size = max(len(table), least)
    multiple = ways(["tensor"]) * (8 if size > 4096 else 1)
    return jnp.pad(table, ((0, size - len(table) + -size % multiple), (0, 0)))


def _first_id(table: jax.Array) -> jax.Array | int:
    return jax.lax.axis_index("tensor") * len(table) if ways(["tensor"]) > 1 else 0
