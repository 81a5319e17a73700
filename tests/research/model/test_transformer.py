from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import small
from flax import nnx

from treadle.research.model.context import Compute, context_for
from treadle.research.model.kernels import matmul, normalize, xla_attention
from treadle.research.model.layers import Linear, apply_each
from treadle.research.model.prediction import logits_of


@pytest.mark.parametrize("positions", [None, 16])
def test_packed_documents_get_the_logits_that_they_would_alone(positions):
    program = small.program({"model.learned_positions": positions})
    network, weights = program.network, program.initialize()["weights"]
    documents = [[5, 9, 3, 0], [7, 7, 2, 8, 1, 0], [4, 6]]
    alone = np.array([each + [1] * (12 - len(each)) for each in documents])

    @jax.jit
    def logits(tokens, separator):
        return logits_of(network(weights, tokens, context_for(tokens, network.compute, separator)))

    rows = np.vstack([np.concatenate(documents), alone])
    unpacked = logits(rows, None)
    expected = np.concatenate([row[: len(each)] for row, each in zip(unpacked[1:], documents, strict=True)])
    np.testing.assert_allclose(logits(rows, 0)[0], expected, atol=1e-5)
    assert np.abs(unpacked[0, 4:] - expected[4:]).max() > 0.01


def test_dropout_drops_its_share_keeps_the_mean_and_differs_by_token_and_call():
    context = context_for(np.zeros((4, 8), int), Compute())
    ones = jnp.ones((4, 8, 256))
    assert context.dropout(ones, 0.25) is ones  # Outside training there are no keys.
    context = replace(context, keys=jax.random.split(jax.random.PRNGKey(0), (4, 8)))
    first, second = context.dropout(ones, 0.25), context.dropout(ones, 0.25)
    assert float((first == 0).mean()) == pytest.approx(0.25, abs=0.02)
    assert float(first.mean()) == pytest.approx(1, abs=0.03)
    assert len(np.unique(np.concatenate([first, second]).reshape(64, -1), axis=0)) == 64


def test_dropout_follows_the_step_and_the_seed():
    program = small.program({"model.dropout": 0.5, "model.layers": 1})
    other = small.program({"model.dropout": 0.5, "model.layers": 1, "seed": 1})
    weights, batch = (
        program.initialize()["weights"],
        jax.device_put(small.batch(program.config), program.batch_sharding),
    )
    losses = [
        float(each.gradients(weights, batch, done)[0])
        for each, done in [(program, 0)] * 2 + [(program, 1), (other, 0)]
    ]
    assert losses[0] == losses[1] and len(set(losses)) == 3


def test_the_balance_loss_evens_out_the_experts_and_stays_out_of_the_logged_loss():
    def metrics(weight):
        changes = {"model": {"layers": 1, "experts": 8, "top_k": 1, "balance_loss": weight, "init_std": 0.3}}
        return small.train(small.program(changes | {"steps": 40, "optim.lr": 1e-2}))[2]

    free, balanced = metrics(0), metrics(1)
    assert balanced[1]["loss"] == pytest.approx(free[1]["loss"], rel=1e-6)  # The first loads are zero.
    assert balanced[0]["expert_load_mean"] == pytest.approx(1) and balanced[0]["expert_drops_max"] == 0
    excess = [np.mean([row["expert_load_max"] - 1 for row in rows[-10:]]) for rows in (free, balanced)]
    assert excess[1] < excess[0] / 2


@pytest.mark.parametrize("size", [1e-6, 1.0, 1e4])
def test_fp8_matmuls_are_accurate_to_their_format_at_any_scale(size):
    x, weight, gradient = (
        np.random.default_rng(n).normal(size=(64, 64)).astype("f") * size for n in range(3)
    )
    found, pullback = jax.vjp(lambda *each: matmul(*each, fp8=True), x, weight)
    assert 0.01 < small.relative_error(found, x @ weight) < 0.05  # Three bits of mantissa in each operand.
    for each, expected in zip(pullback(gradient), (gradient @ weight.T, x.T @ gradient), strict=True):
        assert small.relative_error(each, expected) < 0.08  # Two bits in the gradient.


@pytest.mark.parametrize("length", [9, 257])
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
    for found, layer in zip(apply_each(layers, x), layers, strict=True):
        np.testing.assert_allclose(found, layer(x), atol=1e-6)


def assert_same_derivatives(ours, theirs, arguments, cotangent):
    """The value, the gradients and a forward-mode derivative."""

    def results(function):
        value, pullback = jax.vjp(function, *arguments)
        tangents = tuple(np.flip(each) for each in arguments)
        return value, *pullback(cotangent), jax.jvp(function, arguments, tangents)[1]

    found, expected = (jax.jit(partial(results, each))() for each in (ours, theirs))
    assert max(map(small.relative_error, found, expected)) < 1e-5
