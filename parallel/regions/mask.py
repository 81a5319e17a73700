"""Which keys each query attends to, as a description. B batch, T queries, S keys."""

from dataclasses import dataclass, field

import jax
import jax.numpy as jnp


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Mask:
    """A query sees one stretch of keys, which holds its own position. The first key is at 0."""

    starts: jax.Array | None = None
    """[B, T]: where each query's document starts."""
    offset: jax.Array | None = None
    """The position of the first query. Without it, the queries are the last of the keys."""
    window: int | None = field(default=None, metadata={"static": True})
    """A query sees no key that is this far from it."""
    causal: bool = field(default=True, metadata={"static": True})
    """If not, a stretch goes on to the end of its document. There is then no `offset`."""
    prefix: jax.Array | None = None
    """[B, T], if not `causal`: the last key of each query's prefix. Only so far does it see ahead."""

    @property
    def sees_part_ahead(self) -> bool:
        """Whether a query sees later keys of its document, but not all of them."""
        return not self.causal and (self.prefix is not None or self.window is not None)

    def stretches(self, queries: int, keys: int) -> tuple[jax.Array, jax.Array]:
        """Each query's first and last key, [B or 1, T]."""
        own = (keys - queries if self.offset is None else self.offset) + jnp.arange(queries)[None]
        reach = (self.window or max(keys, queries)) - 1
        first = jnp.maximum(own - reach, 0 if self.starts is None else self.starts)
        if self.causal:
            return first, jnp.broadcast_to(own, first.shape)
        if self.prefix is not None:
            ends = jnp.maximum(own, self.prefix)
        else:
            ends = jnp.asarray(keys - 1) if self.starts is None else document_ends(self.starts)
        first, last = jnp.broadcast_arrays(first, jnp.minimum(own + reach, ends))
        return first, last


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


def document_ends(segments_BxT: jax.Array) -> jax.Array:
    """The last position of each token's run of equal `segments`."""
    return segments_BxT.shape[1] - 1 - document_starts(segments_BxT[:, ::-1])[:, ::-1]
