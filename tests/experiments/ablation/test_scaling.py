from dataclasses import dataclass, replace

import jax
import numpy as np
import pytest
import small
from ablations import written_run
from soaks import in_ci

import treadle
from treadle.experiments.ablation.variants import expand
from treadle.research.model.context import context_for


def test_a_ladder_keeps_the_head_size_and_scales_tokens_with_the_blocks():
    base = treadle.recipe("tiny").override({"steps": 400, "model.kv_heads": 2, "model.mlp_width": 320})
    narrow, wide = expand(base, ladder=[64, 256])[0].values()
    assert (narrow.steps, wide.steps) == (100, 1600)
    assert (wide.model.width, wide.model.heads, wide.model.kv_heads, wide.model.mlp_size) == (256, 8, 4, 640)
    assert narrow.optim.mup_width == wide.optim.mup_width == 128


def test_a_ladder_scales_every_width_and_every_key_that_counts_steps():
    settings = {
        "steps": 400,
        "schedule": {"warmup_steps": 40, "decay_steps": 80},
        "batch_size": {"0": 8, "100": 16},
        "eval.every": 50,
        "data.train": {"a": {"path": "a"}, "b": {"path": "b", "weight": {"0": 0, "200": 1}}},
        "model": {"experts": 4, "shared.width": 96, "latent": {"rank": 48, "rope_width": 8}},
        "model.pattern": [{"mixer": "latent"}, {"mixer": "delta", "delta": {"heads": 4, "key_heads": 2}}],
    }
    [wide] = expand(treadle.recipe("tiny").override(settings), ladder=[256])[0].values()
    assert (wide.schedule.warmup_steps, wide.schedule.decay_steps, wide.eval.every) == (160, 320, 200)
    assert wide.batch_sizes == {0: 8, 400: 16} and wide.data.train["b"].weights() == {0: 0, 800: 1}
    latent, delta = wide.model.latent, wide.model.pattern[1]["delta"]
    assert (wide.model.shared.width, latent.rank, latent.rope_width) == (192, 96, 8)
    assert (delta.heads, delta.key_heads) == (8, 4)


@dataclass(frozen=True)
class Narrow:
    rank: int = 8

    def build(self, config, rngs):
        return treadle.Block(config, rngs)


@dataclass(frozen=True)
class Scaling(Narrow):
    def scaled(self, width, steps):
        return replace(self, rank=round(self.rank * width))


def test_a_ladder_refuses_what_it_cannot_scale_and_lets_a_part_scale_itself():
    base = treadle.recipe("tiny")
    for changes, cause in (
        ({"model.block": Narrow()}, "model.block.rank is a width"),
        ({"model.pattern": [{"block": Narrow()}, {}]}, "model.pattern.0.block.rank"),
        ({"skip_batches": {"3": 1}}, "no rule for skip_batches"),
        ({"model.vision.size": 32}, "no rule for model.vision"),
    ):
        with pytest.raises(treadle.InputError, match=cause):
            expand(base.override(changes), ladder=[256])
    [wide] = expand(base.override({"model.pattern": [{"block": Scaling()}, {}]}), ladder=[256])[0].values()
    assert wide.model.pattern[0]["block"] == Scaling(16)


def test_the_fit_recovers_a_known_law_from_the_best_variant_of_each_size(tmp_path):
    def law(parameters):
        return 1.7 + 40 * parameters**-0.3

    random = np.random.default_rng(0)
    for size in (10**4, 10**5, 10**6, 10**7, 10**8):
        for seed in range(4):
            for lr, handicap in ((1, 0.5), (2, 0), (3, 0.2)):
                value = law(size) + handicap + random.normal(0, 0.003)
                changes = {"model.width": size // 10, "model.heads": 1, "optim.lr": lr}
                written_run(tmp_path / f"{size}-{lr}-{seed}", value, seed, changes, parameters=size)
    result = treadle.compare(tmp_path)
    fit = result.fit("parameters")
    assert fit.interval[0] < 0.3 < fit.interval[1] < fit.interval[0] + 0.01
    assert fit(1e10) == pytest.approx(law(1e10), abs=0.01)
    assert result.fit("flops")(6e10 * 10240) == pytest.approx(fit(1e10))
    assert len(fit.plot().axes[0].lines[0].get_xdata()) == 20


def moved(width, changes):
    """How far five steps move the block's output and the logits, as root mean squares."""
    shape = {"layers": 1, "width": width, "heads": width // 8, "mlp_width": width, "init_std": None}
    settings = {"model": shape, "batch_size": 4, "steps": 1000, "schedule.warmup": 0, "optim.lr": 1e-2}
    program = small.program(settings | changes)
    tokens = small.batch(program.config, 9)["inputs"]

    @jax.jit
    def outputs(weights):
        context = context_for(tokens, program.network.compute)
        context.activations = []
        readout = program.network(weights, tokens, context)
        return context.activations[0] - weights["embed"][tokens], readout.logits

    state = program.initialize()
    for step in range(5):
        state, _ = program.step(state, small.batch(program.config, step), step)
    with program.network.tracing():  # Both begin at zero.
        return np.array([np.std(x) for x in outputs(state["weights"])])


@pytest.mark.slow
@pytest.mark.parametrize("name", in_ci(["adamw", "muon"], 0))  # test_coordinates.py checks Muon too.
def test_mup_keeps_the_size_of_updates_at_eight_times_the_width(name):
    mup = {"optim.name": name, "optim.mup_width": 32}
    narrow = moved(32, mup)
    assert np.all(np.abs(np.log2(moved(256, mup) / narrow)) < 1)
    if name == "adamw":
        assert np.all(moved(256, {"optim.name": name}) / narrow > 2)
