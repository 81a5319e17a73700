"""The arithmetic that differs by hardware: attention kernels, and matmuls in mixed precision or fp8."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jax.custom_batching import sequential_vmap

from treadle.parallel.regions.attention import Kernel
from treadle.parallel.sharding import ways


def xla_attention(
    q: jax.Array, k: jax.Array, v: jax.Array, mask: jax.Array | None, causal: bool
) -> jax.Array:
    """Plain attention, which holds every head's scores. A given mask is already causal."""
    length = q.shape[1]
    mask = jnp.tri(length, dtype=bool) if mask is None else mask
    # Unlike a select, a sum costs the gradient nothing.
    bias = jnp.where(mask, 0, jnp.finfo(jnp.float32).min)
    q, k, v = (each.swapaxes(1, 2) for each in (q * q.shape[-1] ** -0.5, k, v))
    if causal and length >= 256:  # The first half of the queries needs only the first half of the keys.
        half = length // 2
        early = _attend(q[:, :, :half], k[:, :, :half], v[:, :, :half], bias[..., :half, :half])
        return jnp.concatenate([early, _attend(q[:, :, half:], k, v, bias[..., half:, :])], axis=1)
    return _attend(q, k, v, bias)


def _attend(q_BxHxTxK: jax.Array, k_BxGxSxK: jax.Array, v_BxGxSxK: jax.Array, bias: jax.Array) -> jax.Array:
    """[B, T, H, K]. As in flash attention, the softmax divides last, so that no gradient sums over scores."""
    (batch, heads, _, size), groups = q_BxHxTxK.shape, k_BxGxSxK.shape[1]
    wide = partial(jnp.einsum, preferred_element_type=jnp.float32)
    q_BxGxRxK = q_BxHxTxK.reshape(batch, groups, -1, size)  # A group's heads are more rows of one matmul.
    scores = wide("bgrk,bgsk->bgrs", q_BxGxRxK, k_BxGxSxK) + jnp.tile(bias, (heads // groups, 1))
    weights = _exp(scores - jax.lax.stop_gradient(scores).max(-1, keepdims=True), v_BxGxSxK.dtype)
    out = wide("bgrs,bgsk->bgrk", weights, v_BxGxSxK) / weights.sum(-1, jnp.float32, keepdims=True)
    return out.astype(v_BxGxSxK.dtype).reshape(q_BxHxTxK.shape).swapaxes(1, 2)


@partial(jax.custom_jvp, nondiff_argnums=(1,))
def _exp(x: jax.Array, dtype: Any) -> jax.Array:
    """The exponential as `dtype`. Its gradient keeps only that result, and no fp32 copy beside it."""
    return jnp.exp(x).astype(dtype)


@_exp.defjvp
def _exp_tangent(dtype: Any, values: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    result = _exp(*values, dtype)
    return result, result * tangents[0].astype(dtype)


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
    return lambda q, k, v, mask, causal: attention(causal, q, k, v, mask)


@fused
def cudnn_attention(
    q: jax.Array, k: jax.Array, v: jax.Array, mask: jax.Array | None, causal: bool
) -> jax.Array:
    """Flash attention. Its only buffer of sequence × sequence is a given mask, which the heads share."""
    return jax.nn.dot_product_attention(q, k, v, mask=mask, is_causal=causal, implementation="cudnn")


def normalize(x: jax.Array, scale: jax.Array, eps: float, centred: bool) -> jax.Array:
    """In fp32: `x`, less its mean if `centred`, brought to a root mean square of `scale` on the last axis."""
    # A GPU fuses the plain gradient's sums, and would make separate matmuls of the ones that suit a CPU.
    function = _normalize_by_products if x.dtype == jnp.float32 else _normalize
    return function(x.astype(jnp.float32), scale, eps, centred)


def _normalize(x: jax.Array, scale: jax.Array, eps: float, centred: bool) -> jax.Array:
    y, inverse = _spread(x, eps, centred)
    return y * inverse * scale


_normalize_by_products = jax.custom_jvp(_normalize, nondiff_argnums=(2, 3))


@_normalize_by_products.defjvp
def _normalize_tangent(eps: float, centred: bool, values: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    """Written so that, in the gradient, each sum over a row is a product with `scale` that stores nothing."""
    (x, scale), (dx, dscale) = values, tangents
    y, inverse = _spread(x, eps, centred)
    unit = y * inverse

    def scaled(each_row: jax.Array) -> jax.Array:
        return jnp.tensordot(each_row[..., 0], scale, 0)

    change = inverse * dx * scale
    if centred:
        change += scaled(-inverse * dx.mean(-1, keepdims=True))
    change += unit * (scaled(-inverse * (unit * dx).mean(-1, keepdims=True)) + dscale)
    return unit * scale, change


def _spread(x: jax.Array, eps: float, centred: bool) -> tuple[jax.Array, jax.Array]:
    y = x - x.mean(-1, keepdims=True) if centred else x
    return y, jax.lax.rsqrt(jnp.square(y).mean(-1, keepdims=True) + eps)


def matmul(x: jax.Array, weight: jax.Array, *, fp8: bool = False) -> jax.Array:
    """[..., in] @ [in, out], in `x`'s precision. The weight's gradient is summed in the weight's own."""
    # XLA's CPU back end is far quicker on plain matrices, but sharded positions cannot merge with rows.
    flat = x.reshape(-1, x.shape[-1]) if ways(["context", "tensor"]) == 1 else x
    if x.dtype == jnp.float32 and weight.shape[0] > weight.shape[1]:
        weight = _gradient_by_output(weight)
    product = flat @ weight if x.dtype == weight.dtype and not fp8 else _mixed(flat, weight, fp8, x.dtype)
    return product.reshape(*x.shape[:-1], -1)


@jax.custom_jvp
def _gradient_by_output(weight: jax.Array) -> jax.Array:
    """Has its gradient found as [out, in]. A CPU transposes the first factor, so that should be narrow."""
    return weight


_gradient_by_output.defjvps(lambda change, *_: jax.lax.optimization_barrier(change.T).T)


def project(x_NxD: jax.Array, table_VxD: jax.Array) -> jax.Array:
    """Logits in fp32, from a matmul in `x`'s precision."""
    if x_NxD.dtype == jnp.float32:
        return jnp.einsum("...d,vd->...v", x_NxD, table_VxD)
    return _mixed(x_NxD, table_VxD.T, False, jnp.float32)


@partial(jax.custom_vjp, nondiff_argnums=(2, 3))
def _mixed(x: jax.Array, weight: jax.Array, fp8: bool, dtype: Any) -> jax.Array:
    return _product("...i,io->...o", x, weight.astype(x.dtype), dtype, jnp.float8_e4m3fn if fp8 else None)


def _mixed_backward(fp8: bool, _: Any, saved: Any, gradient: jax.Array) -> tuple[jax.Array, jax.Array]:
    x, weight = saved
    gradient, narrow = gradient.astype(x.dtype), jnp.float8_e5m2 if fp8 else None  # Gradients need range.
    return (
        _product("...o,io->...i", gradient, weight.astype(x.dtype), x.dtype, narrow),
        _product("...o,...i->io", gradient, x, weight.dtype, narrow),
    )


_mixed.defvjp(lambda x, weight, *rest: (_mixed(x, weight, *rest), (x, weight)), _mixed_backward)


def _product(formula: str, a: jax.Array, b: jax.Array, dtype: Any, fp8: Any) -> jax.Array:
    """An einsum with a result of type `dtype`. Given an `fp8` type, `a` is cast to it and `b` to e4m3."""
    if fp8 is not None:
        a, b = _rounded(a, fp8), _rounded(b, jnp.float8_e4m3fn)
    return jnp.einsum(formula, a, b, preferred_element_type=dtype)


def _rounded(x: jax.Array, fp8: Any) -> jax.Array:
    """`x`, scaled into fp8 and back. XLA turns a matmul of two such values into one fp8 call.

    The scale is a power of two, so that splitting the batch another way barely changes the rounding.
    """
    largest = jnp.maximum(jnp.abs(x).max().astype(jnp.float32), 1e-20)
    scale = jnp.ldexp(1.0, jnp.frexp(largest / float(jnp.finfo(fp8).max))[1]).astype(x.dtype)
    return (x / scale).astype(fp8).astype(x.dtype) * scale
