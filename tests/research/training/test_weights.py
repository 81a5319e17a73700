"""Roles, freezing, and the names that optimizer state is stored under."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import models
import numpy as np
import optax
import pytest
import runs
import small
from flax import nnx

import treadle
from treadle.research.training.optimizer import mup_width_of
from treadle.research.training.state import own_names

slow = pytest.mark.slow


def trained(changes):
    return {name for name, each in small.program(changes).network.weights.items() if each.trained}


def test_freeze_picks_by_name_family_or_module_and_refuses_what_matches_nothing():
    assert trained({"freeze": "layers,embed"}) == {"head", "norm.scale"}
    patterned = {"model.pattern": [{}, {}], "freeze": ["*", "!layers.mlp.up.*", "layers.0"]}
    assert trained(patterned) == {"layers.1.mlp.up.kernel"}
    for freeze, message in (
        (["embd"], "Did you mean embed"),
        (["*"], "No weight is left"),
        (["!head"], "takes nothing out"),
    ):
        with pytest.raises(treadle.InputError, match=message):
            small.program({"freeze": freeze})


@slow
def test_frozen_weights_stay_and_cost_no_gradient_and_no_state():
    base = {"model.scan": False, "optim.name": "muon"}
    whole, part = small.program(base), small.program(base | {"freeze": ["embed", "layers.attention.*"]})
    batch, state = jax.device_put(small.batch(part.config), part.batch_sharding), part.initialize()
    assert not [name for name in state["optimizer"] if "embed" in name or ".attention." in name]
    found, expected = (each.gradients(state["weights"], batch)[1] for each in (part, whole))
    assert max(small.relative_error(found[name], expected[name]) for name in found) < 1e-5
    before, after = jax.device_get(state["weights"]), part.step(state, batch, 0)[0]["weights"]
    assert {name for name in before if not np.array_equal(before[name], after[name])} == found.keys()
    assert part.lower().as_text().count("dot_general") < whole.lower().as_text().count("dot_general")


class Roles(treadle.Block):
    def __init__(self, config, rngs):
        super().__init__(config, rngs)
        self.plain = nnx.Linear(32, 32, rngs=rngs)
        self.declared = nnx.Linear(32, 32, rngs=rngs, kernel_metadata={"role": "matrix"})
        self.gains = nnx.Param(jnp.ones((4, 8)), role="gain")
        self.memory = nnx.Param(jnp.ones((64, 32)), role="table")


@dataclass(frozen=True)
class WithRoles:
    def build(self, config, rngs):
        return Roles(config, rngs)


def test_muon_decay_mup_and_sharding_go_by_the_role():
    program = small.program({"model.block": WithRoles(), "optim.name": "muon", "mesh.fsdp": 2})
    weights, state = program.moments.trained, program.abstract_state["optimizer"]
    assert {"muon.trace.layers.declared.kernel", "adam.mu.layers.gains", "adam.mu.layers.memory"} <= {*state}
    assert not weights["layers.gains"].matrix and weights["layers.gains"].sharding.is_fully_replicated
    widths = [
        mup_width_of(weights, f"layers.{name}") for name in ("declared.kernel", "plain.kernel", "memory")
    ]
    assert widths == [32, 32, None]


def test_optimizer_state_keeps_its_names_when_a_chain_is_rearranged():
    def names(*chain):
        leaves = jax.tree.leaves_with_path(
            optax.chain(*chain).init({"blocks.0.w": np.zeros(2), "count": np.zeros(1)})
        )
        paths = [jax.tree_util.keystr(path, simple=True, separator=".") for path, _ in leaves]
        return sorted(own_names(paths, ["blocks.0.w"]).values())

    adam, schedule = optax.scale_by_adam(), optax.scale_by_schedule(lambda _: 1)
    found = names(adam, schedule)
    assert found == names(optax.identity(), optax.chain(adam), schedule)
    assert found == ["count", "count~2", "mu.blocks.0.w", "mu.count", "nu.blocks.0.w", "nu.count"]
    assert own_names(found, ["blocks.0.w"]) == {name: name for name in found}


@dataclass(frozen=True)
class Halved(treadle.OptimConfig):
    def build(self, weights):
        return optax.chain(super().build(weights), optax.scale(0.5))


@dataclass(frozen=True)
class Doubled(treadle.ScheduleConfig):
    by: float = 2.0

    def factor(self, done, steps):
        return self.by * super().factor(done, steps)


@slow
def test_the_optimizer_and_the_schedule_can_be_subclassed_and_resumed(tmp_path, monkeypatch):
    base = runs.config(runs.write_text(tmp_path / "text.txt"), {"steps": 4})
    config = base.override({"optim": Halved(**vars(base.optim)), "schedule": Doubled(**vars(base.schedule))})
    for cls in (Halved, Doubled):
        monkeypatch.setattr(f"__main__.{cls.__name__}", cls, raising=False)
    with treadle.Trainer(config, tmp_path / "own") as trainer:
        trainer.train(2)
    with treadle.Trainer(treadle.recipe(tmp_path / "own/config.json"), tmp_path / "own") as trainer:
        found = trainer.train()
    with treadle.Trainer(base, tmp_path / "base") as trainer:
        assert found["loss"] == pytest.approx(trainer.train()["loss"], rel=1e-6)


@slow
def test_init_from_takes_a_model_with_added_weights_and_lists_them(tmp_path, capsys):
    source = models.write_model(tmp_path / "source")
    changes = {"init_from": str(source), "model.pattern": [{}, {"qk_norm": True}], "mesh.fsdp": 2}
    text = str(runs.write_text(tmp_path / "text.txt"))
    with treadle.Trainer(
        treadle.Config().override(changes | {"data.train": text, "seq_len": 16, "optim.lr": 1e-4}),
        tmp_path / "run",
    ) as trainer:
        weights = jax.device_get(trainer.state["weights"])
    said = " ".join(capsys.readouterr().err.split())
    assert "start anew: layers.attention.k_norm.scale, layers.attention.q_norm.scale." in said
    assert (weights["layers.1.attention.q_norm.scale"] == 1).all()
    expected = treadle.load(source).weights["layers.mlp.up.kernel"]
    for layer in (0, 1):
        np.testing.assert_array_equal(weights[f"layers.{layer}.mlp.up.kernel"][0], expected[layer])
    with pytest.raises(treadle.InputError, match="absent there"):
        treadle.load(source, {"model.qk_norm": True})
