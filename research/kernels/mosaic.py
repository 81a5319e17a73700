"""Grouped matmuls in Mosaic GPU, for Hopper and Blackwell. N rows, G groups, I inputs, O outputs.

JAX ships the products by rows for Hopper. Its other kernels ask the first device for its size as they are
traced, so they can be neither compiled nor interpreted without a GPU, and it has no weight gradient for
Blackwell. In those here, each block of threads writes one whole tile of the result, which no other touches.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from treadle.parallel.cluster.gpus import HOPPER

TILE = 128
DEPTH = 64  # Of one step along the axis that is summed.
STAGES = 4  # Steps whose blocks are in shared memory or on their way.

_SWIZZLED = (plgpu.TilingTransform((8, DEPTH)), plgpu.SwizzleTransform(128))


def grouped_matmul(
    a: jax.Array, b: jax.Array, sizes_G: jax.Array, formula: str, generation: int
) -> jax.Array:
    """An einsum in which `sizes` shares the rows n out among the groups g, in order.

    `formula` is "ni,gio->no", "no,gio->ni" or "ni,no->gio". The sizes sum to N, which is a multiple of 128,
    and the widths are multiples of 64.
    """
    bounds = jnp.pad(jnp.cumsum(sizes_G, dtype=jnp.int32), (1, 0))
    if formula == "ni,no->gio":
        missing = 0 if generation == HOPPER else -a.shape[1] % TILE  # Blackwell's tiles are 128 high.
        return _by_group(jnp.pad(a, [(0, 0), (0, missing)]), b, bounds, generation)[:, : a.shape[1]]
    transposed = formula == "no,gio->ni"
    if generation != HOPPER:
        return _by_row(a, b, bounds, transposed, generation)
    from jax.experimental.pallas.ops.gpu.ragged_dot_mgpu import ragged_dot

    return ragged_dot(
        a,
        b,
        group_sizes=sizes_G,
        block_m=TILE,
        block_n=math.gcd(b.shape[1 if transposed else 2], TILE),
        block_k=DEPTH,
        max_concurrent_steps=STAGES,
        grid_block_n=8,  # Tiles that run together then read the same rows, which stay in the cache.
        transpose_rhs=transposed,
    )


def _by_row(
    x: jax.Array, weight: jax.Array, bounds: jax.Array, transposed: bool, generation: int
) -> jax.Array:
    """Each row times its group's matrix. A tile whose rows are in several groups is multiplied for each."""
    (rows, inputs), outputs = x.shape, weight.shape[1 if transposed else 2]
    shape = (TILE, math.gcd(outputs, TILE))
    first_rows = jnp.arange(0, rows, TILE)
    owner = partial(jnp.searchsorted, bounds[1:], side="right", method="compare_all")

    def kernel(x: Any, weight: Any, bounds: Any, first: Any, last: Any, out: Any, tile: Any) -> None:
        down, across = jax.lax.axis_index("down"), jax.lax.axis_index("across")
        left = _blocks((TILE, DEPTH), lambda step: (down, step))
        if transposed:
            right = _blocks((shape[1], DEPTH), lambda step: (across, step))
        else:
            right = _blocks((DEPTH, shape[1]), lambda step: (step, across))

        def operands(_: jax.Array, x: Any, weight: Any) -> tuple[Any, Any]:
            return x, weight.transpose((1, 0)) if transposed else weight

        @pl.loop(first[down], last[down] + 1)
        def _(group: jax.Array) -> None:
            def keep(product: jax.Array) -> None:  # The next group writes over the rows that are its own.
                row = down * TILE + jax.lax.broadcasted_iota(jnp.int32, shape, 0)
                tile[...] = jnp.where(row >= bounds[group], product.astype(tile.dtype), tile[...])

            @pl.when(bounds[group] < bounds[group + 1])
            def _() -> None:
                sources = [(x, left), (weight.at[group], right)]
                _multiply(sources, inputs // DEPTH, operands, keep, shape, generation)

        _store(tile, out.at[pl.ds(down * TILE, TILE), pl.ds(across * shape[1], shape[1])])

    grid = {"down": rows // TILE, "across": outputs // shape[1]}
    launch = _launcher(kernel, jax.ShapeDtypeStruct((rows, outputs), x.dtype), shape, grid)
    return launch(x, weight, bounds, owner(first_rows), owner(first_rows + TILE - 1))


def _by_group(x_NxI: jax.Array, y_NxO: jax.Array, bounds: jax.Array, generation: int) -> jax.Array:
    """[G, I, O]: for each group, the sum of its rows' outer products."""
    groups, inputs, outputs = len(bounds) - 1, x_NxI.shape[1], y_NxO.shape[1]
    shape = (math.gcd(inputs, TILE), math.gcd(outputs, TILE))

    def kernel(x: Any, y: Any, bounds: Any, out: Any, tile: Any) -> None:
        group, down, across = map(jax.lax.axis_index, ("group", "down", "across"))
        start, stop = bounds[group], bounds[group + 1]
        skipped = jax.lax.div(start, DEPTH)
        steps = pl.cdiv(stop, DEPTH) - skipped

        def operands(step: jax.Array, x: Any, y: Any) -> tuple[Any, Any]:
            @pl.when((step == 0) | (step == steps - 1))  # Only these blocks can hold other groups' rows.
            def _() -> None:
                index = jax.lax.broadcasted_iota(jnp.int32, x.shape, 0)
                row = (skipped + step) * DEPTH + plgpu.layout_cast(index, plgpu.Layout.WGMMA)
                x[...] = jnp.where((start <= row) & (row < stop), x[...], 0)
                plgpu.commit_smem()

            return x.transpose((1, 0)), y

        def keep(product: jax.Array) -> None:
            tile[...] = product.astype(tile.dtype)

        @pl.when(start < stop)
        def _() -> None:
            left = _blocks((DEPTH, shape[0]), lambda step: (skipped + step, down))
            right = _blocks((DEPTH, shape[1]), lambda step: (skipped + step, across))
            _multiply([(x, left), (y, right)], steps, operands, keep, shape, generation)

        @pl.when(start == stop)
        def _() -> None:
            tile[...] = plgpu.layout_cast(jnp.zeros(shape, tile.dtype), plgpu.Layout.WGMMA)

        _store(tile, out.at[group, pl.ds(down * shape[0], shape[0]), pl.ds(across * shape[1], shape[1])])

    grid = {"group": groups, "down": inputs // shape[0], "across": outputs // shape[1]}
    launch = _launcher(kernel, jax.ShapeDtypeStruct((groups, inputs, outputs), x_NxI.dtype), shape, grid)
    return launch(x_NxI, y_NxO, bounds)


def _multiply(
    sources: list[tuple[Any, Any]],
    steps: Any,
    operands: Callable[..., tuple[Any, Any]],
    keep: Callable[[jax.Array], None],
    shape: tuple[int, int],
    generation: int,
) -> None:
    """Streams blocks of two arrays through the tensor cores, and gives `keep` the sum of their products.

    A step starts its product and waits only for the one before, so a block is released one step late.
    """
    arrays, specs = zip(*sources, strict=True)

    def stream(multiply: Callable[[jax.Array, Any, Any], None]) -> None:
        def body(index: tuple[jax.Array], *blocks: Any) -> None:
            multiply(index[0], *operands(index[0], *blocks))

        plgpu.emit_pipeline(body, grid=(steps,), in_specs=specs, max_concurrent_steps=STAGES)(*arrays)

    def in_registers(total: Any) -> None:
        def multiply(step: jax.Array, a: Any, b: Any) -> None:
            plgpu.wgmma(total, a, b)
            plgpu.wgmma_wait(1)

            @pl.when(step == steps - 1)
            def _() -> None:
                plgpu.wgmma_wait(0)

        stream(multiply)
        keep(total[...])

    def in_tensor_memory(total: Any, done: Any) -> None:
        def multiply(step: jax.Array, a: Any, b: Any) -> None:
            turn = jax.lax.rem(step, 2)
            plgpu.tcgen05_mma(total, a, b, done.at[turn], accumulate=step > 0)
            pl.when(step > 0)(lambda: plgpu.barrier_wait(done.at[1 - turn]))
            pl.when(step == steps - 1)(lambda: plgpu.barrier_wait(done.at[turn]))

        stream(multiply)
        product = plgpu.async_load_tmem(total)
        plgpu.wait_load_tmem()
        keep(product)

    if generation == HOPPER:
        pl.run_scoped(in_registers, plgpu.ACC(shape, jnp.float32))
    else:
        barriers = plgpu.Barrier(num_barriers=2, orders_tensor_core=True)
        pl.run_scoped(in_tensor_memory, plgpu.TMEM(shape, jnp.float32), barriers)


def _blocks(shape: tuple[int, int], place: Callable[[jax.Array], Any]) -> Any:
    return plgpu.BlockSpec(shape, place, delay_release=1, transforms=_SWIZZLED)


def _store(tile: Any, target: Any) -> None:
    plgpu.commit_smem()
    plgpu.copy_smem_to_gmem(tile, target)
    plgpu.wait_smem_to_gmem(0, wait_read_only=True)


def _launcher(kernel: Callable[..., None], result: Any, tile: tuple[int, int], grid: dict[str, int]) -> Any:
    """`kernel` gets its arguments, the result, and room for a tile of that in shared memory."""
    return plgpu.kernel(
        kernel,
        out_type=result,
        scratch_types=[plgpu.SMEM(tile, result.dtype, transforms=_SWIZZLED)],
        grid=tuple(grid.values()),
        grid_names=tuple(grid),
        compiler_params=plgpu.CompilerParams(lowering_semantics=plgpu.LoweringSemantics.Warpgroup),
    )
