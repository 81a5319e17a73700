"""DiLoCo's step against plain training, a NumPy outer step and one device."""

import functools

import jax
import ml_dtypes
import numpy as np
import optax
import pytest
import small
from bigram import Bigram
from hypothesis import given
from hypothesis import strategies as st
from soaks import in_ci

from treadle.errors import InputError
from treadle.parallel.compiled.collectives import collectives
from treadle.research.training.diloco.config import DilocoConfig
from treadle.research.training.diloco.outer import divide

DILOCO = {"steps": 8, "diloco": {"workers": 2, "every": 3, "lr": 0.8, "momentum": 0.6}}


def train(changes, masked=False):
    """The last state on the host, and each step's metrics."""
    program = small.program(changes)
    state, rows = program.initialize(), []
    for done in range(program.config.steps):
        batch = jax.device_put(small.batch(program.config, done, masked), program.batch_sharding)
        state, metrics = program.step(state, batch, done)
        rows.append({name: x.item() for name, x in metrics.items()})
    return jax.device_get(state), rows


def losses(rows):
    return [row["loss"] for row in rows]


def assert_close(weights, expected, within):
    assert weights.keys() == expected.keys()
    for name, x in expected.items():
        assert np.abs(weights[name] - x).max() <= within, name


@pytest.mark.slow
def test_one_worker_at_a_rate_of_one_without_momentum_is_plain_training():
    model = {"model": Bigram(small.VOCAB), "steps": 8, "clip_norm": 0.5}  # It has dropout.
    plain, plain_rows = train(model)
    state, rows = train(model | {"diloco": {"workers": 1, "every": 3, "lr": 1.0, "momentum": 0.0}})
    assert rows == [pytest.approx(row, rel=1e-6) for row in plain_rows]
    assert_close(state["weights"], plain["weights"], 1e-6)


def by_hand(changes):
    """Each worker as a plain run on its own rows, and the outer step in NumPy, on one layer at a time."""
    config = small.program(changes).config
    diloco, rows = config.diloco, config.batch_size // config.diloco.workers
    plain = small.program(
        {key: x for key, x in changes.items() if "diloco" not in key} | {"batch_size": rows}
    )
    states = [plain.initialize() for _ in range(diloco.workers)]
    joined = jax.tree.map(np.array, states[0]["weights"])
    momentum, parts = jax.tree.map(np.zeros_like, joined), divide(plain.network.weights, diloco.parts)
    sent = np.float32 if diloco.precision == "fp32" else ml_dtypes.bfloat16
    seen = []
    for step in range(1, config.steps + 1):
        batch, own_losses = small.batch(config, step - 1, masked=True), []
        for worker, state in enumerate(states):
            own = {name: x[worker * rows : (worker + 1) * rows] for name, x in batch.items()}
            states[worker], metrics = plain.step(state, jax.device_put(own, plain.batch_sharding), step - 1)
            own_losses.append(metrics["loss"].item())
        seen.append(np.mean(own_losses))
        copies = [jax.tree.map(np.array, state["weights"]) for state in states]
        for number, part in enumerate(parts, 1):
            is_due = (
                step - number * diloco.every // diloco.parts
            ) % diloco.every == 0 or step == config.steps
            for name, layers in part.items() if is_due else ():
                for at in layers or [...]:
                    deltas = [(joined[name][at] - own[name][at]).astype(sent) for own in copies]
                    mean = np.mean(deltas, 0, dtype=np.float32).astype(sent).astype(np.float32)
                    momentum[name][at] = diloco.momentum * momentum[name][at] + mean
                    joined[name][at] -= diloco.lr * (mean + diloco.momentum * momentum[name][at])
                    for own in copies:
                        own[name][at] = joined[name][at]
        for state, own in zip(states, copies, strict=True):
            state["weights"] = jax.device_put(own, plain.replicated)
    return joined, seen


@pytest.mark.parametrize(
    ("changes", "within"),
    [
        pytest.param({"diloco.parts": 3}, 2e-5, marks=pytest.mark.slow),
        pytest.param({}, 2e-5, marks=pytest.mark.soak),
        # Rounding in fp32 may tip a change, of at most 0.01, over to the next bf16 number.
        pytest.param({"diloco.precision": "bf16", "diloco.workers": 4}, 2e-4, marks=pytest.mark.soak),
    ],
    ids=str,
)
def test_the_workers_and_the_outer_step_equal_a_numpy_reference(changes, within):
    state, rows = train(DILOCO | changes, masked=True)
    joined, expected = by_hand(DILOCO | changes)
    np.testing.assert_allclose(losses(rows), expected, rtol=1e-5)
    assert_close(state["weights"], joined, within)
    for name, copies in state["workers"].items():
        assert (copies == state["weights"][name]).all(), name


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_the_outer_step_is_optaxs_nesterov_on_the_mean_of_what_is_sent(precision):
    changes = {
        "model": Bigram(small.VOCAB),
        "mesh.data": 2,
        "diloco.workers": 4,
        "diloco.precision": precision,
    }
    program = small.program(DILOCO | changes)
    state, random = program.initialize(), np.random.default_rng(0)
    sent = {"fp32": np.float32, "bf16": ml_dtypes.bfloat16}[precision]
    optimizer, expected = optax.sgd(0.8, 0.6, nesterov=True), jax.device_get(state["weights"])
    moments = optimizer.init(expected)
    for _ in range(3):
        moved = {name: x + random.normal(size=x.shape).astype("f") for name, x in state["workers"].items()}
        before = jax.device_get(state["weights"])
        deltas = {name: np.asarray(before[name] - x).astype(sent).astype("f") for name, x in moved.items()}
        mean = {name: x.mean(0).astype(sent).astype("f") for name, x in deltas.items()}
        updates, moments = optimizer.update(mean, moments)
        expected = optax.apply_updates(expected, updates)
        given = {"weights": state["weights"], "workers": moved, "outer": state["outer"]}
        state = program._compiled_outer(0)(given, np.float32([0.8, 0.6]))
        assert_close(jax.device_get(state["weights"]), expected, 2e-6)


EXPERIMENTS = {
    "adamw": {"model.dropout": 0.1, "clip_norm": 0.5},
    "muon": {"optim.name": "muon", "data.pack": True, "diloco.parts": 2},
    "experts": {"model.experts": 4, "model.top_k": 2, "model.router.balance_rate": 0.01, "diloco.workers": 4},
    "lora": {"lora.rank": 2},
}


@functools.cache
def on_one_device(experiment):
    return train(DILOCO | EXPERIMENTS[experiment], masked=True)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("experiment", "layout"),
    in_ci(
        [
            ("muon", {"mesh.data": 4, "mesh.fsdp": 2, "mesh.shard_optimizer": True, "microbatches": 2}),
            ("adamw", {"mesh.data": 2}),
            ("adamw", {"mesh.data": 8}),
            ("adamw", {"mesh.data": 2, "mesh.stage": 2, "mesh.tensor": 2, "microbatches": 2}),
            ("muon", {"mesh.data": 2, "mesh.context": 2, "mesh.tensor": 2}),
            ("muon", {"mesh.fsdp": 4}),
            ("experts", {"mesh.data": 2, "mesh.expert": 2}),
            ("experts", {"mesh.data": 4, "mesh.expert": 2}),
            ("lora", {"mesh.data": 4, "mesh.fsdp": 2}),
        ],
        0,
    ),
    ids=str,
)
def test_a_mesh_gives_the_losses_of_one_device_and_only_metrics_cross_between_workers(experiment, layout):
    changes = DILOCO | EXPERIMENTS[experiment] | layout
    (state, rows), (expected, expected_rows) = train(changes, masked=True), on_one_device(experiment)
    np.testing.assert_allclose(losses(rows), losses(expected_rows), rtol=0, atol=1e-4)
    assert_close(state["weights"], expected["weights"], 5e-4)

    program = small.program(changes)
    batch = jax.device_put(small.batch(program.config, masked=True), program.batch_sharding)
    mesh = jax.tree.leaves(program.abstract_state["workers"])[0].sharding.mesh
    crossing = [sent for sent in collectives(program.compile(batch).as_text(), mesh) if "island" in sent.axes]
    if mesh.shape["island"] > 1:
        assert [sent.count for sent in crossing] == [1]
        assert crossing[0].bytes <= 4 * len(rows[0])


def test_bf16_halves_what_the_outer_step_sends():
    def sent(precision):
        changes = {"model": Bigram(64), "mesh.data": 4, "diloco.workers": 4, "diloco.precision": precision}
        program = small.program(DILOCO | changes)
        ((lowered, every),) = program.occasional()
        assert every == 3
        total = sum(one.sent_bytes for one in collectives(lowered.compile().as_text(), program.mesh))
        return total / program.network.parameters

    assert (sent("fp32"), sent("bf16")) == (2 * 4 * 3 / 4, 2 * 2 * 3 / 4)


def test_workers_drop_out_differently_and_a_worker_that_is_not_finite_skips_alone():
    program = small.program(DILOCO | {"model": Bigram(small.VOCAB)})
    twice = {name: np.tile(x[:8], (2, 1)) for name, x in small.batch(program.config).items()}
    batch = jax.device_put(twice, program.batch_sharding)
    state, metrics = program.step(program.initialize(), batch, 0)
    before = jax.tree.map(np.array, state["workers"]["embed"])
    assert not metrics["skipped"] and (before[0] != before[1]).any()

    state["workers"]["out.bias"] = state["workers"]["out.bias"].at[1].set(np.nan)
    state, metrics = program.step(state, batch, 1)
    assert metrics["skipped"]
    assert [(x != old).any() for x, old in zip(state["workers"]["embed"], before, strict=True)] == [
        True,
        False,
    ]


@given(st.integers(1, 40), st.integers(1, 40), st.integers(0, 100))
def test_each_part_is_joined_once_a_round_and_no_two_at_one_step(every, parts, start):
    diloco = DilocoConfig(2, every, parts=min(parts, every))
    due = [diloco.parts_due(step, 1000) for step in range(start + 1, start + every + 1)]
    assert sorted(part for at_step in due for part in at_step) == list(range(diloco.parts))
    assert max(map(len, due)) == 1


def test_parts_hold_each_entry_once_and_are_even():
    weights = small.program({"model.layers": 8}).network.weights
    held = {name: np.zeros(weight.shape, int) for name, weight in weights.items()}
    sizes = []
    for part in divide(weights, 4):
        for name, layers in part.items():
            held[name][... if layers is None else layers] += 1
        sizes.append(sum(x.sum() for x in held.values()) - sum(sizes))
    assert all((x == 1).all() for x in held.values())
    assert max(sizes) < 1.1 * min(sizes)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (
            {"diloco.workers": 3},
            "does not divide among diloco.workers=3.* Use batch_size=15 or batch_size=18",
        ),
        ({"diloco.parts": 4}, "diloco.parts=4 needs a step for each part"),
        ({"optim.ema": 0.9}, "diloco does not work with optim.ema"),
        ({"history": {4: {"model.layers": 1}}}, "diloco does not work with a model that grows"),
        ({"history": {4: {"diloco.workers": 4}}}, "cannot hold diloco.workers"),
    ],
    ids=str,
)
def test_what_cannot_work_is_refused_by_name(changes, message):
    with pytest.raises(InputError, match=message):
        small.program(DILOCO | changes)
