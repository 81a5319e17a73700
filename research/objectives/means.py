"""Means that are kept as a sum and a count, so that any split of the batch gives the same one."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from treadle.errors import InputError


class Mean(NamedTuple):
    total: jax.Array
    number: jax.Array

    @property
    def value(self) -> jax.Array:
        """Zero where nothing was counted."""
        return self.total / jnp.where(self.number > 0, self.number, 1)


def mean(values: jax.Array, weights: jax.Array | None = None) -> Mean:
    """The weighted mean of `values` over the global batch. They are [batch, ...], and `weights` alike."""
    weights = jnp.ones(jnp.shape(values)) if weights is None else weights
    if not jnp.ndim(values) or jnp.shape(values) != jnp.shape(weights):
        raise InputError(
            f"treadle.mean got values of shape {jnp.shape(values)} and weights of {jnp.shape(weights)}. "
            "Give both for each row or for each token, and take no mean of your own over the batch."
        )
    weights = jax.lax.stop_gradient(weights.astype(jnp.float32))
    return Mean((values.astype(jnp.float32) * weights).sum(), weights.sum())
