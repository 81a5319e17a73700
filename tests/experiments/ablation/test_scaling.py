import jax
import numpy as np
import pytest
import small
from ablations import written_run

import treadle
from treadle.experiments.ablation.variants import expand
from treadle.research.model.context import context_for


def test_a_ladder_keeps_the_head_size_and_scales_tokens_with_the_blocks():
    base = treadle.recipe("tiny").override({"steps": 400, "model.kv_heads": 2, "model.mlp_width": 320})
    narrow, wide = expand(base, ladder=[64, 256])[0].values()
    assert (narrow.steps, wide.steps) == (100, 1600)
    assert (wide.model.width, wide.model.heads, wide.model.kv_heads, wide.model.mlp_size) == (256, 8, 4, 640)
    assert narrow.optim.mup_width == wide.optim.mup_width == 128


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
@pytest.mark.parametrize("name", ["adamw", "muon"])
def test_mup_keeps_the_size_of_updates_at_eight_times_the_width(name):
    mup = {"optim.name": name, "optim.mup_width": 32}
    narrow = moved(32, mup)
    assert np.all(np.abs(np.log2(moved(256, mup) / narrow)) < 1)
    if name == "adamw":
        assert np.all(moved(256, {"optim.name": name}) / narrow > 2)
