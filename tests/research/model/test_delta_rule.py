import jax
import numpy as np
import pytest

from treadle.research.model.delta import CHUNK, FORGET, delta_rule


def inputs(length, alike=False):
    random = np.random.default_rng(length)
    q, k, v = (random.normal(size=(2, length, 3, size)) for size in (4, 4, 5))
    k = k * 0.01 + 1 if alike else k
    strength = np.ones((2, length, 3)) if alike else random.random((2, length, 3))
    log_decay = np.where(
        random.random((2, length, 1)) < 0.02, FORGET, -random.random((2, length, 3)) * [0, 0.1, 20]
    )
    return (
        q,
        k / np.linalg.norm(k, axis=-1, keepdims=True),
        v,
        strength,
        log_decay,
        random.normal(size=(2, 3, 4, 5)),
    )


def token_by_token(q, k, v, strength, log_decay, state):
    outputs = []
    for at in range(q.shape[1]):
        state = state * np.exp(log_decay[:, at, :, None, None])
        change = strength[:, at, :, None] * (v[:, at] - np.einsum("bhk,bhkv->bhv", k[:, at], state))
        state = state + k[:, at, :, :, None] * change[:, :, None]
        outputs.append(np.einsum("bhk,bhkv->bhv", q[:, at], state))
    return np.stack(outputs, 1), state


@pytest.mark.parametrize("alike", [False, True], ids=["any keys", "nearly one key"])
def test_chunks_give_what_the_recurrence_does(alike):
    given = inputs(2 * CHUNK + 7, alike)
    for found, expected in zip(jax.jit(delta_rule)(*given), token_by_token(*given), strict=True):
        np.testing.assert_allclose(found, expected, atol=2e-5)


@pytest.mark.slow
def test_the_gradient_across_chunks_is_the_recurrences_slope():
    given = inputs(2 * CHUNK + 7)
    found = jax.jit(jax.grad(lambda given: delta_rule(*given)[0].sum()))(given)
    for at, gradient in enumerate(found):
        step = np.random.default_rng(at).normal(size=gradient.shape)
        above, below = (
            token_by_token(*given[:at], given[at] + size * step, *given[at + 1 :])[0].sum()
            for size in (1e-6, -1e-6)
        )
        assert (gradient * step).sum() == pytest.approx((above - below) / 2e-6, rel=1e-3)


@pytest.mark.slow
def test_memory_is_linear_in_the_length():
    gradient = jax.jit(jax.grad(lambda given: delta_rule(*given)[0].sum()))
    short, long = (
        gradient.lower(inputs(n * CHUNK)).compile().memory_analysis().temp_size_in_bytes for n in (8, 64)
    )
    assert 4 * short < long < 10 * short
