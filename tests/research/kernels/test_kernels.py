from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import small
from flax import nnx

from treadle import Linear
from treadle.research.kernels.attention import xla_attention
from treadle.research.kernels.cpu import CpuKernels
from treadle.research.kernels.plain import using

cpu = CpuKernels()
matmul, normalize = cpu.matmul, cpu.normalize


@pytest.mark.parametrize("size", [1e-6, 1.0, 1e4])
def test_fp8_matmuls_are_accurate_to_their_format_at_any_scale(size):
    x, weight, gradient = (
        np.random.default_rng(n).normal(size=(64, 64)).astype("f") * size for n in range(3)
    )
    found, pullback = jax.vjp(lambda *each: matmul(*each, fp8=True), x, weight)
    assert 0.01 < small.relative_error(found, x @ weight) < 0.05  # Three bits of mantissa in each operand.
    for each, expected in zip(pullback(gradient), (gradient @ weight.T, x.T @ gradient), strict=True):
        assert small.relative_error(each, expected) < 0.08  # Two bits in the gradient.


@pytest.mark.parametrize("length", [9, pytest.param(257, marks=pytest.mark.slow)])
@pytest.mark.parametrize("masked", [False, True])
def test_plain_attention_has_the_values_and_gradients_of_jaxs_own(length, masked):
    random = np.random.default_rng(0)
    q, k, v, out = (random.normal(size=(2, length, heads, 8)).astype(np.float32) for heads in (4, 2, 2, 4))
    mask = (np.tri(length, dtype=bool) & ~np.tri(length, k=-5, dtype=bool))[None, None] if masked else None

    theirs = partial(jax.nn.dot_product_attention, mask=mask, is_causal=True)
    assert_same_derivatives(lambda *qkv: xla_attention(*qkv, mask, True), theirs, (q, k, v), out)


def test_plain_attention_in_bf16_keeps_no_scores_in_fp32():
    q = jnp.ones((2, 24, 4, 8), jnp.bfloat16)
    kept = jax.tree.leaves(jax.vjp(lambda *qkv: xla_attention(*qkv, None, True), q, q, q)[1])
    assert {x.dtype.name for x in kept if x.shape[-2:] == (24, 24)} == {"bfloat16"}


@pytest.mark.parametrize("centred", [False, True])
def test_norms_have_the_values_and_derivatives_of_their_formula(centred):
    random = np.random.default_rng(0)
    x, scale, out = (random.normal(1, size=shape).astype("f") for shape in [(2, 5, 16), 16, (2, 5, 16)])

    def formula(x, scale):
        y = x - centred * x.mean(-1, keepdims=True)
        return y / jnp.sqrt((y * y).mean(-1, keepdims=True) + 0.1) * scale

    assert_same_derivatives(lambda *each: normalize(*each, 0.1, centred), formula, (x, scale), out)


@pytest.mark.parametrize("outputs", [4, 32])
def test_a_matmul_has_plain_derivatives_whichever_side_is_narrow(outputs):
    random = np.random.default_rng(0)
    x, weight, out = (random.normal(size=s).astype("f") for s in [(2, 5, 16), (16, outputs), (2, 5, outputs)])
    assert_same_derivatives(matmul, jnp.matmul, (x, weight), out)


@pytest.mark.parametrize("replaced", [False, True])
def test_layers_that_share_a_matmul_give_their_own_outputs_and_a_users_layer_is_still_called(replaced):
    class Doubled(Linear):
        def __call__(self, x):
            return 2 * super().__call__(x)

    kinds, rngs = [Linear, Doubled if replaced else Linear, Linear], nnx.Rngs(0)
    layers = [
        kind(8, size, ("embed", "heads"), rngs, bias=True)
        for kind, size in zip(kinds, (8, 2, 4), strict=True)
    ]
    layers[2].bias[...] += 1
    x = jax.random.normal(rngs.params(), (2, 3, 8))
    with using(cpu):
        together = jax.jit(lambda x: cpu.apply_each(layers, x))
        assert together.lower(x).as_text().count("dot_general") == 1
    for found, layer in zip(together(x), layers, strict=True):
        np.testing.assert_allclose(found, layer(x), atol=1e-6)


def assert_same_derivatives(ours, theirs, arguments, cotangent):
    """The value, the gradients and a forward-mode derivative."""

    def results(function):
        value, pullback = jax.vjp(function, *arguments)
        tangents = tuple(np.flip(each) for each in arguments)
        return value, *pullback(cotangent), jax.jvp(function, arguments, tangents)[1]

    found, expected = (jax.jit(partial(results, each))() for each in (ours, theirs))
    assert max(map(small.relative_error, found, expected)) < 1e-5
