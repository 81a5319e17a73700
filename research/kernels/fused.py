"""cuDNN's flash attention, and what any fused kernel needs to run inside the step."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jax.custom_batching import sequential_vmap

from treadle.parallel.regions.attention import Kernel


def fused(kernel: Callable[..., jax.Array]) -> Kernel:
    """Wraps a fused kernel so that rematerialization can keep its results, and vmap never reaches it.

    cuDNN's own vmap rule fails on a mask that the heads share. The step's vmaps run over mesh axes, so each
    device sees a loop of one trip.
    """

    def linearize(causal: bool, *arrays: Any) -> tuple[jax.Array, list[Any], Any, list[int]]:
        """The output, the backward pass's residuals and their tree, and which of them are worth keeping."""
        q, k, v, mask = arrays
        out, pullback = jax.vjp(lambda *qkv: kernel(*qkv, mask, causal), q, k, v)
        residuals, tree = jax.tree.flatten(pullback)
        mask_shape = None if mask is None else mask.shape
        kept = [at for at, each in enumerate(residuals) if each is not out and each.shape != mask_shape]
        return out, residuals, tree, kept

    @partial(jax.custom_vjp, nondiff_argnums=(0,))
    def attention(causal: bool, *arrays: Any) -> jax.Array:
        return sequential_vmap(lambda *each: kernel(*each, causal))(*arrays)

    def forward(causal: bool, *arrays: Any) -> tuple[jax.Array, Any]:
        def run(*arrays: Any) -> list[jax.Array]:
            out, residuals, _, kept = linearize(causal, *arrays)
            return [out, *(residuals[at] for at in kept)]

        saved = [checkpoint_name(each, "attention") for each in sequential_vmap(run)(*arrays)]
        return saved[0], (saved, arrays)

    def backward(causal: bool, stored: Any, gradient: jax.Array) -> tuple[Any, ...]:
        def run(saved: list[jax.Array], arrays: Any, gradient: jax.Array) -> Any:
            # Only the mask is built again. The kernel's second call is dead code, which XLA removes.
            out, residuals, tree, kept = linearize(causal, *arrays)
            known = dict(zip(kept, saved[1:], strict=True))
            residuals = [
                saved[0] if each is out else known.get(at, each) for at, each in enumerate(residuals)
            ]
            return jax.tree.unflatten(tree, residuals)(gradient)

        return (*sequential_vmap(run)(*stored, gradient), None)

    attention.defvjp(forward, backward)
    return partial(_at_even_lengths, attention)


def _at_even_lengths(
    attention: Any, q: jax.Array, k: jax.Array, v: jax.Array, mask: jax.Array | None, causal: bool
) -> jax.Array:
    """With a mask, cuDNN refuses odd lengths. No query sees an added key, and an added query is cut off."""
    queries, keys = q.shape[1], k.shape[1]
    if mask is None or queries % 2 == keys % 2 == 0:
        return attention(causal, q, k, v, mask)
    q, k, v = (jnp.pad(x, ((0, 0), (0, x.shape[1] % 2), (0, 0), (0, 0))) for x in (q, k, v))
    mask = jnp.pad(mask, ((0, 0), (0, 0), (0, 0), (0, keys % 2)))
    mask = jnp.pad(mask, ((0, 0), (0, 0), (0, queries % 2), (0, 0)), mode="edge")
    return attention(causal, q, k, v, mask)[:, :queries]


@fused
def cudnn_attention(
    q: jax.Array, k: jax.Array, v: jax.Array, mask: jax.Array | None, causal: bool
) -> jax.Array:
    """Flash attention. Its only buffer of sequence × sequence is a given mask, which the heads share."""
    return jax.nn.dot_product_attention(q, k, v, mask=mask, is_causal=causal, implementation="cudnn")
