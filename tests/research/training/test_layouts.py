"""The hardware never changes the experiment: each layout against one device."""

import dataclasses
import functools
import itertools

import jax
import numpy as np
import pytest
import small
from flax import nnx
from soaks import in_ci

import treadle
from treadle.parallel.mesh import AXES
from treadle.research.model.layers import MLP
from treadle.research.training import placement

# Experiments, which the layouts take in turn. Each is (changes, whether batches have a mask).
EXPERIMENTS = {
    "adamw": ({}, False),
    "muon-packed-masked": ({"optim.name": "muon", "data.pack": True, "model.window": 11}, True),
    "gpt2-dropout-masked": (
        {
            "model": {"dropout": 0.1, "learned_positions": 16, "tie_embeddings": True, "qk_norm": False},
            "model.norm": "layer",
            "model.activation": "gelu",
            "loss.z_loss": 1e-3,
            "data.pack": True,
        },
        True,
    ),
}
# Ways to run the same experiment, also taken in turn.
MEANS = [
    {"microbatches": 2, "model.remat": "full"},
    {"microbatches": 1, "mesh.shard_optimizer": True},
    {"microbatches": 2, "model.remat": "light", "mesh.shard_optimizer": True},
    {"microbatches": 2, "model.remat": "mlp"},
]
MESHES = [
    *({axis: 8} for axis in AXES),
    *({a: 2 + 2 * (n % 2), b: 4 - 2 * (n % 2)} for n, (a, b) in enumerate(itertools.combinations(AXES, 2))),
    {"data": 2, "fsdp": 2, "tensor": 2},
    {"stage": 2, "data": 2, "context": 2},
    {"expert": 2, "context": 2, "tensor": 2},
    {"stage": 2, "expert": 2, "tensor": 2},
]
EIGHT_HEADS = {"model.heads": 8, "model.head_width": 4}


@functools.cache
def one_device(config, masked):
    return small.train(small.Program(config, small.jax.devices()[:1]), masked)


def assert_matches_one_device(experiment, layout, masked=False):
    weights, moments, rows = small.train(small.program(experiment | layout), masked)
    expected_weights, expected_moments, expected_rows = one_device(small.program(experiment).config, masked)
    for name, expected in expected_weights.items():
        np.testing.assert_array_equal(weights[name], expected, name)
    # After one step, momentum is a fixed multiple of the gradient that the real step used.
    gradients = [name for name in expected_moments if ".mu." in name or ".trace." in name]
    assert len(gradients) == sum("expert_" not in name for name in weights)
    for name in gradients:
        assert small.relative_error(moments[name], expected_moments[name]) < 1e-5, name
    losses, expected_losses = ([row["loss"] for row in each] for each in (rows, expected_rows))
    assert losses[0] == pytest.approx(expected_losses[0], rel=1e-5)
    np.testing.assert_allclose(losses, expected_losses, rtol=0, atol=1e-4)
    assert losses[-1] < losses[0] - 0.1
    return rows, expected_rows


@pytest.mark.parametrize(
    "layout",
    [
        {"mesh.fsdp": 4},
        *(pytest.param({key: 4}, marks=pytest.mark.slow) for key in ("mesh.data", "microbatches")),
    ],
    ids=str,
)
def test_data_parallelism_fsdp_and_microbatches_match_one_device(layout):
    assert_matches_one_device({}, layout)


@pytest.mark.slow
@pytest.mark.parametrize("mesh", [{"stage": 2, "data": 2, "tensor": 2}, {"expert": 2, "context": 2}], ids=str)
def test_the_other_axes_match_one_device(mesh):
    experiment = {"model.experts": 4, "optim.name": "muon", "data.pack": True, "model.dropout": 0.1}
    assert_matches_one_device(experiment, {"mesh": mesh, "microbatches": 2}, masked=True)


@pytest.mark.slow
@pytest.mark.parametrize(("turn", "mesh"), in_ci(list(enumerate(MESHES)), 21, 22, 24), ids=str)
def test_every_axis_and_pair_of_axes_matches_one_device(turn, mesh):
    experiment, masked = list(EXPERIMENTS.values())[turn % len(EXPERIMENTS)]
    sizes = {"model.layers": max(4, mesh.get("stage", 1)), "model.experts": 8 * ("expert" in mesh)}
    assert_matches_one_device(
        experiment | EIGHT_HEADS | sizes, {"mesh": mesh} | MEANS[turn % len(MEANS)], masked
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    "mesh", in_ci([{"fsdp": 3}, {"data": 2, "context": 3}, {"data": 3, "tensor": 2}], 2), ids=str
)
def test_odd_sizes_match_one_device(mesh):
    experiment = {"batch_size": 12, "seq_len": 12, "optim.name": "muon", "model.kv_heads": 2}
    assert_matches_one_device(experiment, {"mesh": mesh, "model.scan": False, "mesh.shard_optimizer": True})


@pytest.mark.slow
def test_a_capacity_factor_drops_the_same_tokens_on_any_mesh():
    experiment = {"model.experts": 4, "model.capacity_factor": 1.0}
    rows, expected = assert_matches_one_device(
        experiment, {"mesh": {"fsdp": 2, "expert": 4}, "microbatches": 2}
    )
    assert 0.02 < rows[0]["expert_drops_mean"] < 0.5
    for name in ("expert_drops_mean", "expert_load_max"):
        assert [row[name] for row in rows] == pytest.approx([row[name] for row in expected], abs=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize(
    "mesh", in_ci([{"stage": 2, "fsdp": 2, "tensor": 2}, {"data": 2, "expert": 2, "context": 2}], 1), ids=str
)
def test_in_bf16_a_layout_is_as_near_to_fp32_as_one_device_is(mesh):
    """Each token visits every expert, since rounding may rightly change a choice."""
    experiment = {
        "model": {"layers": 3, "prefix": [{"experts": 0}], "experts": 2},
        "steps": 5,
        "data.pack": True,
    }
    exact, alone, laid_out = (
        small.train(small.program(experiment | changes), masked=True)
        for changes in ({}, {"precision": "bf16"}, {"precision": "bf16", "mesh": mesh, "microbatches": 2})
    )
    for name in (name for name in exact[1] if ".mu." in name):
        found, rounding = (small.relative_error(each[1][name], exact[1][name]) for each in (laid_out, alone))
        assert 0 < found < 2 * rounding < 0.1, name
    assert [row["loss"] for row in laid_out[2]] == pytest.approx([row["loss"] for row in alone[2]], abs=0.01)


@dataclasses.dataclass(frozen=True)
class Awkward:
    """Calls the model twice, once without a gradient, and reads one layer's weights itself."""

    def build(self):
        def objective(model, batch):
            rows = batch["inputs"], batch["targets"]
            scale = jax.lax.stop_gradient(model(*rows).cross_entropy)
            second_layer = (model.module.layers.mlp.up.kernel[1] ** 2).mean()
            return treadle.mean(model(*rows).cross_entropy * scale + second_layer, batch["weights"])

        return objective


class Scaled(nnx.Module):
    def __init__(self, config, rngs):
        self.mlp = MLP(config, rngs)

    def __call__(self, x, context):
        return x + self.mlp(x) / context.layer


@dataclasses.dataclass(frozen=True)
class Numbered:
    """A block that depends on its index."""

    def build(self, config, rngs):
        return Scaled(config, rngs)


_gradients = {}


def gradients_of(config):
    if repr(config) not in _gradients:
        program = small.Program(config, jax.devices()[: np.prod([*config.mesh.sizes().values()])])
        random, places = np.random.default_rng(0), program.network.abstract
        weights = {
            name: jax.device_put(random.normal(0.02, 0.15, each.shape).astype(each.dtype), each.sharding)
            for name, each in places.items()
        }
        batch = jax.device_put(small.batch(config, masked=True), program.batch_sharding)
        _gradients[repr(config)] = program, *jax.device_get(program.gradients(weights, batch))
    return _gradients[repr(config)]


def assert_gradients_match_one_device(experiment, layout):
    """Gives the program that has the layout."""
    config = treadle.recipe("tiny").override(small.SETTINGS).override(experiment)
    (_, expected_loss, expected), (program, loss, found) = map(
        gradients_of, (config, config.override(layout))
    )
    assert loss == pytest.approx(expected_loss, rel=1e-5)
    for name in expected:
        assert small.relative_error(found[name], expected[name]) < 1e-5, name
    return program


DEEP = {"model.layers": 12, "model.qk_norm": False, "data.pack": True, "freeze": ["layers.attention.k"]}
EXPERTS = {"model": {"layers": 4, "qk_norm": False, "experts": 4, "capacity_factor": 1.0}}
PATTERN = {"model": {"layers": 9, "qk_norm": False, "prefix": [{}], "pattern": [{"block": Numbered()}, {}]}}
AWKWARD = {"model.layers": 4, "model.qk_norm": False, "objective": Awkward()}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("experiment", "mesh", "microbatches", "schedule"),
    in_ci(
        [
            (
                DEEP,
                {"stage": 2, "data": 2, "shard_optimizer": True, "in_flight": 4},
                8,
                (2, 3, 4, 2),
            ),  # Lanes.
            (DEEP, {"stage": 3, "fsdp": 2}, 8, (3, 2, 4, 2)),  # Microbatches queue for the first stage.
            (EXPERTS, {"stage": 2, "expert": 2}, 4, (2, 2, 2, 2)),
            (PATTERN, {"stage": 2}, 1, (2, 2, 1, 1)),  # A stage is idle between laps.
            (AWKWARD, {"stage": 2}, 4, (2, 2, 2, 2)),
        ],
        0,
        2,
    ),
)
def test_interleaved_stages_match_one_device(experiment, mesh, microbatches, schedule):
    program = assert_gradients_match_one_device(
        experiment, {"mesh": mesh | {"interleave": 3}, "microbatches": microbatches}
    )
    assert program.schedule == schedule


@pytest.mark.slow
@pytest.mark.parametrize(
    ("experiment", "layout"),
    [
        (DEEP, {"mesh": {"data": 2, "fsdp": 2, "shard_optimizer": True}, "model.remat": "light"}),
        (AWKWARD, {"mesh.data": 2, "model.scan": False}),
    ],
)
def test_gradients_that_are_sent_during_the_last_microbatch_match_one_device(monkeypatch, experiment, layout):
    monkeypatch.setattr(placement, "network_axes", lambda *_: ["data"])
    program = assert_gradients_match_one_device(experiment, layout | {"microbatches": 4})
    assert program.network.compute.reduce_early
