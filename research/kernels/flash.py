"""What makes a kernel of flash attention's two passes. B batch, T queries, H heads, V value width.

The forward pass gives each query's log-sum-exp beside its output. With those, attention to some keys can be
joined with attention to others, and the backward pass can take each part alone.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jax.custom_batching import sequential_vmap

from treadle.parallel.regions.mask import Mask

NOTHING = -1e30  # The log of an empty sum. Minus infinity would give NaN when two of them meet.


class Attended(NamedTuple):
    out: jax.Array
    """[B, T, H, V]"""
    log_sums: jax.Array
    """[B, T, H], in fp32."""

    def join(self, other: "Attended") -> "Attended":
        """Attention to the keys of both."""
        total = jnp.logaddexp(self.log_sums, other.log_sums)
        ours, theirs = (part.out * jnp.exp(part.log_sums - total)[..., None] for part in (self, other))
        return Attended((ours + theirs).astype(self.out.dtype), total)


class FlashPasses(Protocol):
    def forward(self, q: jax.Array, k: jax.Array, v: jax.Array, mask: Any) -> Attended: ...

    def backward(
        self, q: jax.Array, k: jax.Array, v: jax.Array, mask: Any, whole: Attended, gradient: jax.Array
    ) -> tuple[jax.Array, ...]:
        """The gradients of q, k and v through these keys, where `whole` is the result over all keys."""


@dataclass(frozen=True)
class Paired:
    """The forward pass of one kernel, and the backward pass of another."""

    first: FlashPasses
    second: FlashPasses

    def forward(self, *arguments: Any) -> Attended:
        return self.first.forward(*arguments)

    def backward(self, *arguments: Any) -> tuple[jax.Array, ...]:
        return self.second.backward(*arguments)


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def flash(
    passes: FlashPasses, q: jax.Array, k: jax.Array, v: jax.Array, mask: Mask, sinks: jax.Array | None
) -> jax.Array:
    return _forward(passes, q, k, v, mask, sinks)[0]


def _forward(passes: FlashPasses, *arguments: Any) -> tuple[jax.Array, Any]:
    *given, sinks = arguments
    result = one_at_a_time(passes.forward)(*given)
    if sinks is not None:
        result = result.join(Attended(jnp.zeros(()), sinks.astype(jnp.float32)))
    result = Attended(*(checkpoint_name(x, "attention") for x in result))  # For rematerialization.
    return result.out, (given, sinks, result)


def _backward(passes: FlashPasses, saved: Any, gradient: jax.Array) -> tuple[Any, ...]:
    given, sinks, whole = saved
    if sinks is not None:
        sinks = -(jnp.exp(sinks - whole.log_sums) * aligned(whole, gradient)).sum((0, 1)).astype(sinks.dtype)
    return *one_at_a_time(passes.backward)(*given, whole, gradient), None, sinks


flash.defvjp(_forward, _backward)


def aligned(whole: Attended, gradient: jax.Array) -> jax.Array:
    """[B, T, H]: each output times its gradient, which the softmax takes from every score's gradient."""
    return (whole.out.astype(jnp.float32) * gradient).sum(-1)


def one_at_a_time(function: Callable[..., Any]) -> Callable[..., Any]:
    """Keeps vmap from the kernel. The step's vmaps run over mesh axes, so a device sees one trip."""
    return sequential_vmap(lambda *arguments: function(*arguments))
