"""The recipes in experiments/examples that extend the model or the objective."""

import importlib
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import small
from soaks import in_ci

import treadle
from treadle.research.inference.generation import Generator, Sampling

pytestmark = pytest.mark.slow
NAMES = ["windows", "value_residual", "unet", "recurrent", "multi_token"]
SIZE = {"steps": 4, "model.layers": 4, "data.pack": True, "optim.lr": 1e-2}
MESH = {"mesh": {"stage": 2, "fsdp": 2, "tensor": 2}, "microbatches": 2}


def program(name, changes):
    recipe = importlib.import_module(f"treadle.experiments.examples.{name}").recipe()
    config = recipe.override(small.SETTINGS).override(SIZE | changes)
    return small.Program(config, jax.devices()[: 8 if "mesh" in changes else 1])


def losses(program):
    return [row["loss"] for row in small.train(program, masked=True)[2]]


@pytest.mark.parametrize("name", in_ci(NAMES, 0, 1))
def test_an_example_trains_alike_on_one_device_and_on_a_mesh_scanned_or_not(name):
    expected = losses(program(name, {}))
    assert np.abs(np.subtract(expected, losses(small.program(SIZE)))).max() > 1e-3
    for way in ({"model.scan": True, "model.remat": "full"}, {"model.scan": False}):
        assert losses(program(name, MESH | way)) == pytest.approx(expected, abs=1e-5)


def generated(program):
    """Greedy text for rows of uneven length, as the generator chooses to make it and by full passes."""
    weights, texts = program.initialize()["weights"], []
    generators = [Generator(program.network, context=32, vocab_size=small.VOCAB) for _ in range(2)]
    generators[1].cached = False
    for each in generators:
        prompts = [[3, 5], list(range(1, 13))]
        texts.append(each(weights, prompts, max_tokens=12, sampling=Sampling(0), stops=[], seed=0))
    assert texts[0] == texts[1] and len({*texts[0][0], *texts[0][1]}) > 3
    return generators[0].cached


@pytest.mark.parametrize("name", in_ci(NAMES[:4], 0, 1))
def test_an_example_generates_through_its_cache(name):
    assert generated(program(name, {"model.init_std": 0.3}))


class Smear(treadle.Block):
    def __call__(self, x, context):
        return super().__call__(x + jnp.pad(x, ((0, 0), (1, 0), (0, 0)))[:, :-1], context)


@dataclass(frozen=True)
class Smeared:
    def build(self, config, rngs):
        return Smear(config, rngs)


def test_a_block_that_mixes_tokens_without_state_generates_by_full_passes(capsys):
    assert not generated(small.program({"model.block": Smeared(), "model.init_std": 0.3}))
    assert "new_cache" in capsys.readouterr().err
