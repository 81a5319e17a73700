"""Muon: momentum, orthogonalized by a Newton-Schulz iteration (Jordan and others, 2024).

optax has one too, but every device would repeat its iteration or share each of its matmuls.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
import optax

from treadle.parallel.regions.matrices import on_whole_matrices
from treadle.parallel.sharding import STORAGE, spec
from treadle.research.model.weights import Weight

COEFFICIENTS = (3.4445, -4.7750, 2.0315)
ITERATIONS = 5
ADAM_RMS = 0.2  # The typical size of Adam's update, so that the two can share a learning rate.


def orthogonalize(x_NxRxC: jax.Array) -> jax.Array:
    """Moves each matrix's singular values close to 1."""
    if x_NxRxC.shape[1] > x_NxRxC.shape[2]:
        return orthogonalize(x_NxRxC.mT).mT
    a, b, c = COEFFICIENTS

    def iterate(_: int, x: jax.Array) -> jax.Array:
        gram = x @ x.mT
        return a * x + (b * gram + c * gram @ gram) @ x

    x = x_NxRxC.astype(jnp.float32)
    x /= jnp.sqrt(jnp.square(x).sum((1, 2), keepdims=True)) + 1e-8
    return jax.lax.fori_loop(0, ITERATIONS, iterate, x.astype(x_NxRxC.dtype))


def scale_by_muon(momentum: float, weights: dict[str, Weight]) -> optax.GradientTransformation:
    def direction(path: Any, x: jax.Array) -> jax.Array:
        weight = weights[path[-1].key]
        shape, layout = x.shape, weight.sharding.spec
        if weight.matrix_axes != (1, 1):  # Such as [width, heads, head width], which is one matrix.
            stacked, outputs = x.ndim - sum(weight.matrix_axes), weight.matrix_axes[1]
            x = x.reshape(*shape[:stacked], -1, math.prod(shape[-outputs:]))
            layout = spec((*weight.axes[:stacked], None, None), x.shape, STORAGE)
        whole = on_whole_matrices(orthogonalize, x.astype(weight.compute_dtype), layout)
        return whole.astype(x.dtype).reshape(shape) * ADAM_RMS * max(x.shape[-2:]) ** 0.5

    return optax.chain(
        optax.trace(momentum, nesterov=True),
        optax.stateless(lambda updates, _: jax.tree.map_with_path(direction, updates)),
    )
