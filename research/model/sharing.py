"""Neighbouring rows that start alike, as a prompt's completions do, with that start worked out once.

B batch, T position, U units of G rows each. A unit's distinct tokens are packed into G shorter rows, without
the padding. Every layer works on those, and only attention sees the whole rows again.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp


class Sharing(NamedTuple):
    sources: jax.Array
    """[U, G × packed length]: each packed token's place among its unit's whole rows."""
    places: jax.Array
    """[U, G × T]: the reverse. In both, a number past the end stands for no token."""
    fits: jax.Array
    """Whether the packed rows had room for all."""

    @classmethod
    def of(cls, keys_BxTxN: jax.Array, needed_BxT: jax.Array, rows: int, packed: int) -> "Sharing":
        """A unit's `rows` share as long as their `keys` agree. A row ends with its last `needed`."""
        length = needed_BxT.shape[1]
        keys, at_T = keys_BxTxN.reshape(-1, rows, *keys_BxTxN.shape[1:]), jnp.arange(length)
        ends_UxGx1 = jnp.where(needed_BxT, at_T + 1, 0).max(1).reshape(-1, rows, 1)
        differs_UxT = (keys != keys[:, :1]).any((1, 3))
        alike_Ux1x1 = jnp.where(differs_UxT, at_T, length).min(1)[:, None, None]
        shared_Ux1x1 = jnp.minimum(alike_Ux1x1, ends_UxGx1.max(1, keepdims=True))
        own_UxGx1 = jnp.maximum(ends_UxGx1 - shared_Ux1x1, 0)
        before_UxGx1, room = own_UxGx1.cumsum(1) - own_UxGx1, rows * packed

        is_shared = at_T < shared_Ux1x1
        places = jnp.where(is_shared, at_T, jnp.where(at_T < ends_UxGx1, at_T + before_UxGx1, room))
        firsts = jnp.where(is_shared & (jnp.arange(rows)[:, None] > 0), room, places).reshape(len(keys), -1)
        empty, whole = jnp.full(room, rows * length), jnp.arange(rows * length)
        sources = jax.vmap(lambda own: empty.at[own].set(whole, mode="drop"))(firsts)
        fits = (shared_Ux1x1 + own_UxGx1.sum(1, keepdims=True) <= room).all()
        return cls(sources, places.reshape(len(keys), -1), fits)

    def pack(self, x_BxT: jax.Array) -> jax.Array:
        return _picked(x_BxT, self.sources)

    def unpack(self, x_BxT: jax.Array) -> jax.Array:
        """What follows a row's end is 0."""
        return _picked(x_BxT, self.places)


def _picked(x: jax.Array, numbers_UxN: jax.Array) -> jax.Array:
    def pick(own: jax.Array, numbers: jax.Array) -> Any:
        return own.at[numbers].get(mode="fill", fill_value=0)

    units = x.reshape(len(numbers_UxN), -1, *x.shape[2:])
    return jax.vmap(pick)(units, numbers_UxN).reshape(len(x), -1, *x.shape[2:])
