from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import small
from flax import nnx

from treadle import Linear
from treadle.parallel.regions.vocabulary import log_sum_exp
from treadle.research.kernels.attention import xla_attention
from treadle.research.kernels.cpu import CpuKernels
from treadle.research.kernels.gpu import GpuKernels
from treadle.research.kernels.plain import Kernels, using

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


def test_block_scaled_matmuls_round_each_32_numbers_by_their_own_size_in_all_three_products():
    random = np.random.default_rng(0)
    x, weight, gradient = (random.normal(size=shape).astype("f") for shape in [(40, 64), (64, 48), (40, 48)])
    x[:, :32] *= 1e-7  # Under one scale for the tensor, these would be zeros.
    weight[:32] *= 1e7

    def in_mx(a):
        """By the OCP's format: along the rows, a power of two for each 32 numbers in e4m3."""
        blocks = np.split(a, range(32, a.shape[1], 32), 1)
        scales = [2 ** np.ceil(np.log2(np.abs(block).max(1, keepdims=True) / 448)) for block in blocks]
        return np.hstack(
            [(b / s).astype(jnp.float8_e4m3fn).astype(float) * s for b, s in zip(blocks, scales, strict=True)]
        )

    found, pullback = jax.vjp(jax.jit(partial(matmul, fp8="mx")), x, weight)
    products = [(x, weight.T), (gradient, weight), (x.T, gradient.T)]
    for each, (a, b) in zip((found, *pullback(gradient)), products, strict=True):
        assert small.relative_error(each, in_mx(a) @ in_mx(b).T) < 1e-6
    assert small.relative_error(found, x @ weight) < 0.05


def test_the_routers_matmul_on_tensor_cores_loses_nothing_of_its_weights():
    random = np.random.default_rng(0)
    x, weight = random.normal(size=(2, 8, 64)).astype(jnp.bfloat16), random.normal(size=(64, 16)).astype("f")
    found, pullback = jax.vjp(jax.jit(GpuKernels().exact_matmul), x, weight)
    assert small.relative_error(found, x.astype(float) @ weight) < 2e-7
    plain = jax.vjp(cpu.exact_matmul, x, weight)[1]
    assert max(map(small.relative_error, pullback(found), plain(found))) < 0.005


@pytest.mark.parametrize("centred", [False, True])
def test_a_gpus_norm_has_the_plain_gradients(centred):
    random = np.random.default_rng(0)
    x, gradient = (random.normal(1, size=(2, 5, 16)).astype(jnp.bfloat16) for _ in range(2))
    scale = random.normal(1, size=16).astype("f")
    found, expected = (
        jax.vjp(jax.jit(partial(each.normalize, eps=0.1, centred=centred)), *given)[1](gradient.astype("f"))
        for each, given in ((GpuKernels(), (x, scale)), (Kernels(), (x.astype("f"), scale)))
    )
    assert small.relative_error(found[0], expected[0]) < 2**-8  # One rounding to bf16.
    assert small.relative_error(found[1], expected[1]) < 1e-6


@pytest.mark.parametrize("shift", [-1e4, 0, 1e4])
def test_the_log_sum_exp_of_one_pass_is_jaxs_own(shift):
    logits = (30 * np.random.default_rng(0).normal(size=(4, 300)) + shift).astype("f")
    logits[0, :200], logits[1, 100:] = -np.inf, np.finfo("f").min
    found, expected = (jax.vjp(jax.jit(f), logits) for f in (log_sum_exp, partial(jax.nn.logsumexp, axis=-1)))
    np.testing.assert_allclose(found[0], expected[0], rtol=1e-6)
    np.testing.assert_allclose(
        found[1](np.ones(4, "f")), expected[1](np.ones(4, "f")), atol=1e-5 + 1e-7 * abs(shift)
    )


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
