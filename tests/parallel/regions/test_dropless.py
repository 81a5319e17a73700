"""Dropless experts against the plain sum over all experts."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import small
from hypothesis import given
from hypothesis import strategies as st

from treadle.parallel.mesh import MeshConfig, build_mesh
from treadle.parallel.regions.experts import block_shape, dropless

slow = pytest.mark.slow


@given(st.lists(st.integers(0, 5000), min_size=1, max_size=70).filter(any))
def test_the_blocks_hold_any_load(loads):
    size, blocks = block_shape(sum(loads), len(loads))
    assert sum(-(-load // size) for load in loads) <= blocks


def test_the_work_follows_the_active_experts():
    assert math.prod(block_shape(4096 * 4, 64)) < 1.5 * 4096 * 4
    assert block_shape(2, 128)[1] == 2  # One token of generation reads two experts.


def apply(weights, x, gates=1):
    return gates * jnp.tanh(
        jnp.einsum("ebtd,edf->ebtf", x, weights["kernel"]) + weights["bias"][:, None, None]
    )


@pytest.mark.parametrize(
    ("sizes", "rows"),
    [
        ({}, 4),
        pytest.param({"expert": 4, "fsdp": 2}, 8, marks=slow),
        pytest.param({"expert": 2, "context": 2, "tensor": 2}, 4, marks=slow),
        pytest.param({"expert": 4}, 3, marks=slow),
    ],
    ids=str,
)
def test_values_and_gradients_are_exact_at_any_skew(sizes, rows):
    random, experts = np.random.default_rng(0), 12
    x, gates, kernel, bias = (
        random.normal(size=shape).astype("f")
        for shape in [(rows, 96, 3), (rows, 96, 2), (experts, 3, 3), (experts, 3)]
    )
    values = ({"kernel": kernel, "bias": bias}, x, gates)

    def ours(weights, x, gates, choices):
        return dropless(apply, weights, x, choices, gates)

    def plain(weights, x, gates, choices):
        every = apply(weights, jnp.broadcast_to(x, (experts, *x.shape)))
        return jnp.einsum("ebtd,btke,btk->btd", every, jax.nn.one_hot(choices, experts), gates)

    def with_gradients(layer):
        def run(values, choices):
            out, pullback = jax.vjp(lambda *each: layer(*each, choices), *values)
            return out, pullback(jnp.cos(out))

        return jax.jit(run)

    ours, plain = with_gradients(ours), with_gradients(plain)
    even, skewed = (
        np.argsort(random.normal(size=(rows, 96, experts)) + tilt * np.arange(experts))[..., -2:]
        for tilt in (0, 0.3)
    )
    for choices in (even, skewed, np.zeros_like(even), np.full_like(even, experts - 1)):
        with jax.set_mesh(build_mesh(MeshConfig(**sizes), jax.devices()[: math.prod(sizes.values())])):
            found = ours(values, choices)
        assert max(jax.tree.leaves(jax.tree.map(small.relative_error, found, plain(values, choices)))) < 1e-5
