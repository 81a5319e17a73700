"""Which keys each query attends to, as a description. B batch, T queries, S keys."""

from dataclasses import dataclass, field

import jax
import jax.numpy as jnp


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Mask:
    """A query sees one stretch of keys, which ends at its own position. The first key is at 0."""

    starts: jax.Array | None = None
    """[B, T]: where each query's document starts."""
    offset: jax.Array | None = None
    """The position of the first query. Without it, the queries are the last of the keys."""
    window: int | None = field(default=None, metadata={"static": True})
    """The longest stretch."""
    causal: bool = field(default=True, metadata={"static": True})
    """If not, every query sees every key, and the other fields are unset."""

    def stretches(self, queries: int, keys: int) -> tuple[jax.Array, jax.Array]:
        """Each query's first and last key, [B or 1, T]."""
        if not self.causal:
            return jnp.zeros((1, queries), int), jnp.full((1, queries), keys - 1)
        last = (keys - queries if self.offset is None else self.offset) + jnp.arange(queries)[None]
        first = jnp.maximum(last + 1 - (self.window or keys), 0 if self.starts is None else self.starts)
        return first, jnp.broadcast_to(last, first.shape)


def visible(first_BxT: jax.Array, last_BxT: jax.Array, keys_S: jax.Array) -> jax.Array:
    """[B, 1, T, S]: whether each of the positions `keys` is in each stretch."""
    return ((first_BxT[..., None] <= keys_S) & (keys_S <= last_BxT[..., None]))[:, None]


def ancestors(positions_BxT: jax.Array, window: int | None) -> jax.Array:
    """[B, 1, T, T], for short rows of trees. Each is written depth first, and a position is a depth.

    So a key is seen until a token comes whose position is no later than its own.
    """
    index = jnp.arange(length := positions_BxT.shape[1])
    query, distance_BxTxS = index[:, None], positions_BxT[:, :, None] - positions_BxT[:, None]
    ends_Bx1xS = jnp.where((query > index) & (distance_BxTxS <= 0), query, length).min(1, keepdims=True)
    return ((index <= query) & (query < ends_Bx1xS) & (distance_BxTxS < (window or length)))[:, None]


def document_starts(segments_BxT: jax.Array) -> jax.Array:
    """Where each token's run of equal `segments` starts."""
    changes = segments_BxT != jnp.roll(segments_BxT, 1, axis=1)
    return jax.lax.cummax(jnp.where(changes, jnp.arange(segments_BxT.shape[1]), 0), axis=1)
