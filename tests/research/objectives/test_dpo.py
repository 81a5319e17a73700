import functools
import math
import shutil

import jax
import models
import numpy as np
import pytest
import runs
import small
from texts import prose, write_jsonl

import treadle
from treadle.research.model.context import context_for
from treadle.research.objectives.config import Dpo
from treadle.research.training import diagnostics

slow = pytest.mark.slow


class Crash(treadle.Callback):
    def on_step(self, trainer):
        if trainer.step == 3:
            raise KeyError("killed")


@slow
def test_the_reference_outlasts_a_crash_a_branch_and_the_loss_of_its_source(tmp_path):
    source = models.write_model(tmp_path / "source", models.LLAMA | {"num_hidden_layers": 1})
    pairs = [{"prompt": f"{n}:", "chosen": "a" * (n % 7), "rejected": prose(1, n)} for n in range(50)]
    changes = {"steps": 5, "batch_size": 4, "seq_len": 24, "log_every": 1, "optim.lr": 1e-3}
    changes |= {"init_from": str(source), "data.train": str(write_jsonl(tmp_path / "pairs.jsonl", pairs))}
    config = treadle.recipe("dpo-tiny").override(changes | {"checkpoint.keep_every": 2})
    with models.devices(1):
        runs.trained(treadle.Trainer(config, tmp_path / "whole"))
        with pytest.raises(KeyError, match="killed"):
            runs.trained(treadle.Trainer(config, tmp_path / "cut", callbacks=[Crash()]))
        with pytest.raises(treadle.InputError, match="reference cannot be set or unset"):
            treadle.Trainer(config.override({"objective.reference": str(source)}), tmp_path / "cut")
        shutil.rmtree(source)
        runs.trained(treadle.Trainer(config, tmp_path / "cut"))
        runs.trained(treadle.branch(tmp_path / "cut/checkpoints/2", out=tmp_path / "branch"))
    assert (
        runs.losses(tmp_path / "whole") == runs.losses(tmp_path / "cut") == runs.losses(tmp_path / "branch")
    )
    metrics = treadle.Metrics(tmp_path / "whole")
    assert metrics["loss"][1] == pytest.approx(math.log(2), abs=1e-5) and metrics["eval_margin"][5] > 0.1
    assert metrics["eval_accuracy"][5] == 1  # Five pairs, so three rows of the last batch are padding.


@slow
def test_with_lora_the_reference_is_the_base_and_is_not_held_twice():
    lora = {"rank": 2, "targets": ["layers.mlp.down"]}
    program = small.program({"model.layers": 1, "objective.name": "dpo", "lora": lora})
    first, random = jax.device_get(program.initialize()["weights"]), np.random.default_rng(0)
    assert program.frozen == {}
    moved = first | {
        name: random.normal(0, 0.1, x.shape).astype(x.dtype) for name, x in first.items() if "lora_b" in name
    }
    chosen, rejected = (small.batch(program.config, index, masked=True) for index in (0, 1))
    batch = chosen | {f"rejected_{name}": x for name, x in rejected.items()}

    @jax.jit
    def margins(weights):
        def log_p(side):
            logits = program.network(
                weights, side["inputs"], context_for(side["inputs"], program.network.compute)
            ).logits
            return (
                jax.nn.log_softmax(logits)
                * jax.nn.one_hot(side["targets"], small.VOCAB)
                * side["weights"][..., None]
            ).sum((1, 2))

        return log_p(chosen) - log_p(rejected)

    expected = -jax.nn.log_sigmoid(0.1 * (margins(moved) - margins(first)))[chosen["weights"].any(1)].mean()
    with program.network.tracing():
        terms = jax.jit(program.objective.__call__)(moved, {}, batch, np.arange(16), 0, None)
    assert abs(terms.losses[0].value - expected) < 1e-5 and abs(expected - math.log(2)) > 1e-3
    with program.network.tracing():  # A step with diagnostics has the same reference.
        watched = functools.partial(diagnostics.watching, program.objective, 16)
        terms = jax.jit(watched)(moved, {}, batch, np.arange(16), 0, None)
    assert abs(terms.losses[0].value - expected) < 1e-5


def test_options_that_would_be_ignored_are_refused():
    for options in ({"loss": "simpo", "reference": "runs/base"}, {"gamma": 0.5}):
        with pytest.raises(treadle.InputError, match="simpo"):
            treadle.Config().override({"objective": Dpo(**options)})
