"""Each layer's sizes, against NumPy on one device and against one device on a mesh."""

import functools
from dataclasses import dataclass

import jax
import numpy as np
import pytest
import small
from flax import nnx
from hypothesis import given, settings
from hypothesis import strategies as st
from soaks import in_ci

from treadle.experiments.benchmarks.features import measure
from treadle.parallel.regions.attention import attend
from treadle.research.kernels.cpu import CpuKernels
from treadle.research.kernels.plain import Kernels
from treadle.research.model import attention
from treadle.research.model.context import context_for
from treadle.research.model.runtime import watch
from treadle.research.training import diagnostics

EXPERIMENT = {
    "steps": 1,
    "data.pack": True,
    "diagnostics_every": 1,
    "model": {"layers": 4, "kv_heads": 2, "pattern": [{"window": 3}, {}]},
    "model.qk_norm": False,
}


def largest_by_numpy(q, k, segments, window):
    scores = np.einsum("bthk,bshk->bhts", q, np.repeat(k, q.shape[2] // k.shape[2], 2)) / q.shape[-1] ** 0.5
    found = np.empty(q.shape[:2])
    for row, at in np.ndindex(found.shape):
        first = max(0 if segments is None else segments[row, at], at + 1 - (window or at + 1))
        found[row, at] = scores[row, :, at, first : at + 1].max()
    return found


def largest(kernels, q, k, segments=None, window=None, cap=None):
    return attend(q, k, k, segments, window, kernels.largest_scores, cap=cap).max((2, 3))


@pytest.mark.slow
@pytest.mark.parametrize("kernels", [Kernels(), CpuKernels()], ids=["tiled", "shared"])
@settings(max_examples=6)
@given(st.integers(100, 1200), st.sampled_from([None, 1, 150]), st.booleans(), st.sampled_from([None, 3]))
def test_the_largest_logit_is_over_the_keys_that_a_query_sees(kernels, length, window, packed, cap):
    random = np.random.default_rng(length)
    q, k = (random.normal(size=(2, length, heads, 4)).astype("f") for heads in (4, 2))
    starts = np.maximum.accumulate(np.arange(length) * (random.random((2, length)) < 0.02), 1)
    segments = starts if packed else None
    found = jax.jit(functools.partial(largest, kernels, window=window, cap=cap))(q, k, segments)
    expected = largest_by_numpy(q, k, segments, window)
    np.testing.assert_allclose(found, cap * np.tanh(expected / cap) if cap else expected, atol=1e-5)


def test_the_largest_logit_takes_no_square_of_the_length():
    q = jax.ShapeDtypeStruct((1, 8192, 1, 8), "float32")
    compiled = jax.jit(functools.partial(largest, CpuKernels())).lower(q, q).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 8192**2 / 4


def first_step(program):
    state, batch = program.initialize(), small.batch(program.config)
    before = jax.tree.map(np.array, state["weights"])
    state, metrics = program.step(state, jax.device_put(batch, program.batch_sharding), 0)
    return before, batch, state, diagnostics.numbers(metrics)


@functools.cache
def on_one_device():
    program = small.program(EXPERIMENT)
    return program, *first_step(program)


@pytest.mark.slow
def test_the_sizes_are_those_of_each_layers_arrays(monkeypatch):
    program, before, batch, state, row = on_one_device()
    unrolled = small.program(EXPERIMENT | {"model.scan": False}).network
    logits, usual = [], attention.Attention.attend

    def spy(self, q, k, v, context, *more):
        logits.append(((q, k, context.segments), self.config.window))
        return usual(self, q, k, v, context, *more)

    def forward(weights):
        context = context_for(batch["inputs"], unrolled.compute, 0)
        context.activations = []
        unrolled(weights, batch["inputs"], context)
        return context.activations, [arrays for arrays, _ in logits]

    with monkeypatch.context() as patch, unrolled.tracing():
        patch.setattr(attention.Attention, "attend", spy)
        activations, heads = jax.device_get(jax.jit(forward)(before))
    # After one step without clipping, Adam's first moment is a tenth of the gradient.
    gradients = {name: 10 * np.array(state["optimizer"][f"adam.mu.{name}"]) for name in before}
    updates = jax.tree.map(np.subtract, state["weights"], before)
    expected = {}
    for layer in range(4):
        expected[f"activation_rms/layers.{layer}"] = np.mean(activations[layer] ** 2) ** 0.5
        expected[f"attention_logit_max/layers.{layer}"] = largest_by_numpy(
            *heads[layer], logits[layer][1]
        ).max()
    for kind, arrays in (("grad_norm", gradients), ("update_norm", updates)):
        for name, x in arrays.items():
            layers = program.network.weights[name].layers
            for part, piece in (
                zip([f"layers.{each}" for each in layers], x, strict=True) if layers else [(name, x)]
            ):
                key = f"{kind}/{part}"
                expected[key] = np.hypot(expected.get(key, 0), np.linalg.norm(piece))
    assert {name: value for name, value in row.items() if "/" in name} == pytest.approx(expected, rel=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    "layout",
    in_ci(
        [
            {"mesh": {"stage": 2, "data": 2, "tensor": 2}, "microbatches": 2, "model.remat": "full"},
            {"mesh": {"data": 2, "fsdp": 2, "context": 2, "shard_optimizer": True}, "microbatches": 2},
        ],
        0,
    ),
    ids=str,
)
def test_a_mesh_gives_the_sizes_of_one_device(layout):
    assert first_step(small.program(EXPERIMENT | layout))[-1] == pytest.approx(on_one_device()[-1], rel=1e-4)


@pytest.mark.slow
def test_padding_counts_in_no_size():
    program = small.program({"model.layers": 1, "diagnostics_every": 1})
    weights, rows = program.initialize()["weights"], small.batch(program.config)
    rows = {name: x.clip(1) for name, x in rows.items()} | {"weights": np.ones((16, 16), "f")}
    padded = {name: x * (np.arange(16) < 3) for name, x in rows.items()}

    @jax.jit
    def sizes(batch):
        key = jax.random.PRNGKey(0)
        found = diagnostics.watching(program.objective, 16, weights, {}, batch, np.arange(16), 0, key).metrics
        return found[diagnostics.ACTIVATIONS].value, found[diagnostics.LOGITS].total

    with program.network.tracing():
        found, expected = sizes(padded), sizes({name: x[:, :3] for name, x in rows.items()})
    for ours, theirs in zip(found, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-6)


@pytest.mark.slow
def test_the_other_steps_are_those_of_a_treadle_without_diagnostics(monkeypatch):
    between = small.program({"diagnostics_every": 2})
    usual, diagnosed = (between.lower(diagnosed=each).as_text() for each in (False, True))
    for module, name in ((watch, "output"), (watch, "attention"), (diagnostics, "norms")):
        monkeypatch.setattr(module, name, lambda *_, **__: {})
    assert usual == small.program().lower().as_text() != diagnosed


class Bigrams(nnx.Module):
    def __init__(self, vocab_size, rngs):
        self.table, self.out = nnx.Embed(vocab_size, 8, rngs=rngs), nnx.Linear(8, vocab_size, rngs=rngs)

    def __call__(self, tokens, context):
        x = self.table(tokens)
        if context.activations is not None:
            context.activations.append(x)
        return self.out(x)


@dataclass(frozen=True)
class Own:
    vocab_size: int = small.VOCAB

    def build(self, rngs):
        return Bigrams(self.vocab_size, rngs)


def test_a_model_without_the_stack_has_sizes_by_weight_and_for_the_activations_that_it_lists():
    before, batch, _, row = first_step(small.program({"model": Own(), "diagnostics_every": 1}))
    looked_up = before["table.embedding"][batch["inputs"]]
    assert row["activation_rms/layers.0"] == pytest.approx(np.mean(looked_up**2) ** 0.5, rel=1e-5)
    assert np.linalg.norm([row[f"grad_norm/{name}"] for name in before]) == pytest.approx(row["grad_norm"])


@pytest.mark.slow
def test_the_benchmark_runs_both_steps_and_brackets_its_median():
    found = measure(small.program({"model": Own()}).config, 7)
    assert found["batch"] == [16, 16] and found["interval"][0] <= found["cost"] <= found["interval"][1]
