"""Each way to compute attention, on each kind of mask, against the formula."""

import math
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gpu_library import EMULATED

from treadle.parallel.mesh import MeshConfig, build_mesh
from treadle.parallel.regions.attention import attend
from treadle.research.kernels import attention, cudnn, gpu
from treadle.research.kernels.attention import portable_attention

LENGTH = 24
SEGMENTS = np.array([[0] * 7 + [1] * 11 + [0] * 6, [*range(12), *[12] * 12]])
slow = partial(pytest.param, marks=pytest.mark.slow)
soak = partial(pytest.param, marks=[pytest.mark.slow, pytest.mark.soak])
PREFIX = np.array([[3] * 7 + [17] * 11 + [18] * 6, [*range(12), *[20] * 12]])  # Where each one's ends.


def formula(q, k, v, sinks, segments, window, cap, causal=True, prefix=None):
    k, v = (jnp.repeat(x, q.shape[2] // x.shape[2], axis=2) for x in (k, v))
    scores = jnp.einsum("bthk,bshk->bhts", q, k) * 0.7
    scores = cap * jnp.tanh(scores / cap) if cap else scores
    length = q.shape[1]
    seen = np.tri(length, dtype=bool) & ~np.tri(length, k=-(window or length), dtype=bool)
    if not causal:
        seen = seen | seen.T & (True if prefix is None else np.arange(length) <= prefix[:, None, :, None])
    if segments is not None:
        documents = np.cumsum(np.diff(segments, prepend=0) != 0, axis=1)
        seen = seen & (documents[:, :, None] == documents[:, None])[:, None]
    sinks = -jnp.inf if sinks is None else sinks[:, None, None]
    scores = jnp.append(jnp.where(seen, scores, -jnp.inf), jnp.broadcast_to(sinks, scores[..., :1].shape), -1)
    return jnp.einsum("bhts,bshv->bthv", jax.nn.softmax(scores)[..., :-1], v)


@pytest.fixture
def kernel(request, monkeypatch):
    if request.param != "whole":
        monkeypatch.setattr(attention, "MOST_SCORES", 0)
    for module in (attention, gpu):
        monkeypatch.setattr(module, "TILE", 5)
    monkeypatch.setattr(cudnn, "MOST_SEQUENCES", 2)
    card, _, deterministic = request.param.partition(" ")
    if not (generation := {"ampere": 8, "hopper": 9, "blackwell": 10}.get(card)):
        return portable_attention
    kernels = gpu.GpuKernels(EMULATED, generation, bool(deterministic))

    def fused(q, k, v, mask, **scoring):  # Whatever the precision and the widths.
        return kernels.fused(kernels.route(q, k, v, mask, scoring["cap"]), q, k, v, mask, **scoring)

    return fused


@pytest.mark.parametrize(
    ("kernel", "mesh", "options"),
    [
        ("whole", {}, "packed window=5 cap sinks"),
        ("tiles", {}, "packed window=7 cap sinks odd"),
        ("hopper", {}, "packed window=5 sinks odd"),
        slow("whole", {"context": 4}, "packed"),
        slow("whole", {"context": 4, "tensor": 2}, "window=9 sinks"),
        slow("tiles", {}, "window=6"),
        slow("tiles", {"context": 2}, "packed"),
        slow("hopper", {}, "window=5"),
        slow("hopper", {}, "cap packed"),
        slow("hopper", {}, "cap window=7 sinks"),
        slow("hopper deterministic", {}, "packed window=5 sinks odd"),
        slow("hopper deterministic", {"context": 2}, "packed"),
        slow("blackwell deterministic", {}, "cap packed"),
        slow("hopper", {"context": 2}, ""),
        slow("hopper", {"context": 4}, "packed sinks"),
        slow("hopper", {"context": 2}, "window=5"),
        slow("hopper", {"context": 4}, "packed window=5"),
        slow("hopper", {"context": 4}, "packed window=20"),
        slow("ampere", {"context": 2}, "packed"),
        slow("whole", {}, "packed prefix window=5"),
        slow("hopper", {}, "packed ahead odd"),
        slow("hopper", {}, "packed prefix sinks"),
        soak("tiles", {}, "ahead window=4 cap"),
        soak("tiles", {"tensor": 2}, "prefix odd"),
        soak("whole", {"context": 2, "fsdp": 2}, "packed prefix"),
        soak("hopper", {}, "ahead"),
        soak("hopper", {}, "ahead window=5"),
        soak("hopper deterministic", {}, "packed ahead"),
        soak("ampere", {}, "packed ahead"),
    ],
    indirect=["kernel"],
    ids=str,
)
def test_values_and_gradients_are_the_formulas(kernel, mesh, options):
    length, random = LENGTH - ("odd" in options), np.random.default_rng(0)
    window = int(options.partition("window=")[2].partition(" ")[0] or 0)
    segments = SEGMENTS[:, :length] if "packed" in options else None
    cap = 1.5 if "cap" in options else None
    *arguments, gradient = (
        random.normal(size=(2, length, *shape)).astype("f") for shape in [(4, 6), (2, 6), (2, 3), (4, 3)]
    )
    arguments.append(random.normal(size=4).astype("f") if "sinks" in options else None)
    seen = {"causal": "ahead" not in options}
    if "prefix" in options:
        seen = {"causal": False, "prefix": PREFIX[:, :length]}

    def ours(q, k, v, sinks):
        return attend(q, k, v, segments, window, kernel, scale=0.7, cap=cap, sinks=sinks, **seen)

    def results(function):
        def both_ways(*arguments):
            out, pullback = jax.vjp(function, *arguments)
            return out, pullback(gradient)

        return jax.jit(both_ways)(*arguments)

    expected = results(partial(formula, segments=segments, window=window, cap=cap, **seen))
    with jax.set_mesh(build_mesh(MeshConfig(**mesh), jax.devices()[: math.prod(mesh.values())])):
        found = results(ours)
    jax.tree.map(partial(np.testing.assert_allclose, atol=2e-5), found, expected)


@pytest.mark.slow
@pytest.mark.parametrize("kernel", ["tiles", "hopper"], indirect=True)
def test_gradients_hold_under_vmap_and_rematerialization(kernel):
    qkv = list(np.random.default_rng(0).normal(size=(3, 2, 2, LENGTH, 2, 4)).astype("f"))

    def gradients(function):
        policy = jax.checkpoint_policies.save_only_these_names("attention")
        batched = jax.checkpoint(jax.vmap(function), policy=policy)
        return jax.jit(jax.grad(lambda qkv: jnp.sin(batched(*qkv)).sum()))(qkv)

    found = gradients(lambda *qkv: attend(*qkv, SEGMENTS, None, kernel, scale=0.7))
    np.testing.assert_allclose(found, gradients(lambda *qkv: formula(*qkv, None, SEGMENTS, 0, 0)), atol=2e-5)


@pytest.mark.parametrize(("window", "tiles"), [(None, 21), (4, 11)])
def test_hidden_tiles_are_not_computed(window, tiles, monkeypatch):
    counted, forward = [], attention.PlainTile.forward

    def counting(*arguments):
        jax.debug.callback(lambda: counted.append(1))
        return forward(*arguments)

    monkeypatch.setattr(attention.PlainTile, "forward", counting)
    monkeypatch.setattr(attention, "MOST_SCORES", 0)
    monkeypatch.setattr(attention, "TILE", 4)
    x = np.ones((1, LENGTH, 1, 2), "f")
    for segments, expected in ((None, tiles), (np.arange(LENGTH)[None] // 8, 9)):
        counted.clear()
        jax.jit(lambda x, segments=segments: attend(x, x, x, segments, window, portable_attention))(x)
        jax.effects_barrier()
        assert len(counted) == expected


@pytest.mark.slow
def test_a_long_sequence_needs_memory_in_proportion_on_a_cpu():
    def temporaries(length):
        x = jax.ShapeDtypeStruct((1, length, 4, 16), "f")
        loss = jax.grad(lambda x: attend(x, x, x, None, None, portable_attention).sum())
        return jax.jit(loss).lower(x).compile().memory_analysis().temp_size_in_bytes

    assert temporaries(32_768) < 4 * temporaries(8192) < 4 * 8192**2
