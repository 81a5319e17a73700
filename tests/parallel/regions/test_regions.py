"""Each shard_map region against plain NumPy or unsharded JAX."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import small

from treadle.parallel.mesh import MeshConfig, build_mesh
from treadle.parallel.regions import vocabulary
from treadle.parallel.regions.attention import attend
from treadle.parallel.regions.experts import through_experts
from treadle.parallel.regions.matrices import on_whole_matrices
from treadle.research.kernels.plain import Kernels

project = Kernels().project


def on(**sizes):
    return jax.set_mesh(build_mesh(MeshConfig(**sizes), jax.devices()[: math.prod(sizes.values())]))


def noise(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype("f")


def test_every_context_shard_attends_to_as_many_pairs():
    def counting(q, k, v, mask, **_):
        first, last = mask.stretches(q.shape[1], k.shape[1])
        pairs.append((last - first + 1).sum())
        return jnp.full(q.shape, sum(pairs) * (len(pairs) == 2))

    pairs = []
    with on(context=4):
        found = jax.jit(lambda x: attend(x, x, x, None, None, counting))(noise(1, 32, 1, 4))
    assert found[0, ::8, 0, 0].tolist() == [32 * 33 / 2 / 4] * 4


@pytest.mark.parametrize("sizes", [{}, {"fsdp": 2, "tensor": 4}], ids=str)
def test_chunks_and_padding_leave_the_loss_and_its_gradients_alone(sizes, monkeypatch):
    monkeypatch.setattr(vocabulary, "CHUNK_LOGITS", 40)
    table, tokens = noise(37, 8), np.arange(64).reshape(4, 16) * 7 % 37

    def ours(table):
        picked, log_z = vocabulary.score(vocabulary.lookup(table, tokens, "f"), table, tokens[::-1], project)
        return (log_z - picked).mean()

    def plain(table):
        return optax.softmax_cross_entropy_with_integer_labels(table[tokens] @ table.T, tokens[::-1]).mean()

    expected = jax.jit(jax.value_and_grad(plain))(table)
    with on(**sizes):
        found = jax.jit(jax.value_and_grad(ours))(table)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-5, atol=1e-6), found, expected)


@pytest.mark.parametrize("sizes", [{}, {"fsdp": 2, "context": 4}, {"fsdp": 8}], ids=str)
def test_sums_that_find_their_gradient_chunk_by_chunk_equal_the_plain_ones(sizes, monkeypatch):
    monkeypatch.setattr(vocabulary, "CHUNK_LOGITS", 4 * 4104)
    x, table, shares = noise(4, 16, 8), noise(4099, 8), np.abs(noise(4, 16))  # The table is padded.
    targets = np.arange(64).reshape(4, 16) * 701 % 4099

    def terms(picked, log_z):
        return log_z - picked + 0.1 * log_z**2, log_z - picked

    def ours(x, table):
        total, entropy = vocabulary.weighted_sums(x, table, targets, shares, project, terms)
        return 3 * total, entropy

    def plain(x, table):
        logits = x @ table.T
        total, entropy = terms(
            jnp.take_along_axis(logits, targets[..., None], -1)[..., 0], jax.nn.logsumexp(logits, -1)
        )
        return 3 * (total * shares).sum(), (entropy * shares).sum()

    expected = jax.jit(jax.value_and_grad(plain, (0, 1), has_aux=True))(x, table)
    with on(**sizes):
        found = jax.jit(jax.value_and_grad(ours, (0, 1), has_aux=True))(x, table)
    assert max(jax.tree.leaves(jax.tree.map(small.relative_error, found, expected))) < 1e-5


@pytest.mark.parametrize("sizes", [{}, {"expert": 2, "fsdp": 2, "tensor": 2}], ids=str)
def test_experts_get_their_tokens_and_the_latest_are_dropped_when_full(sizes):
    x, gates, kernels = noise(4, 8, 3), noise(4, 8, 2), noise(4, 3, 3)
    choices = np.argsort(noise(4, 8, 4) + np.arange(4), -1)[..., 2:]  # Far from balanced.
    expected, drops = np.zeros_like(x), np.zeros(choices.shape, bool)
    for row, at, rank in np.ndindex(choices.shape):
        expert = choices[row, at, rank]
        earlier = (choices[row, at - at % 4 : at] == expert).sum()
        drops[row, at, rank] = earlier >= 2
        expected[row, at] += ~drops[row, at, rank] * gates[row, at, rank] * x[row, at] @ kernels[expert]

    def run(*tokens):
        experts = lambda sent: jnp.einsum("ebtd,edf->ebtf", sent, kernels)  # noqa: E731
        return through_experts(experts, *tokens, count=4, group=4, capacity_factor=1.0)

    with on(**sizes):
        found, dropped = jax.jit(run)(x, choices, gates)
    assert drops.any()
    np.testing.assert_array_equal(dropped, drops)
    np.testing.assert_allclose(found, expected, atol=1e-5)


def test_each_device_gets_its_share_of_whole_matrices():
    x, shapes = noise(7, 4, 6), []

    def transform(stack):
        shapes.append(stack.shape)
        return stack @ stack.mT @ stack

    with on(data=2, fsdp=2, tensor=2):
        found = jax.jit(lambda x: on_whole_matrices(transform, x, jax.P(None, "fsdp", "tensor")))(x)
    assert shapes == [(1, 4, 6)]
    np.testing.assert_allclose(found, x @ x.mT @ x, atol=1e-4)
