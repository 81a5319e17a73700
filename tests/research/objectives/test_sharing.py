"""A group's prompt is worked out once, and the loss is what whole rows give."""

import jax
import models
import numpy as np
import pytest
import small
from hypothesis import given, settings
from hypothesis import strategies as st
from soaks import in_ci

import treadle
from treadle.research.model.sharing import Sharing
from treadle.research.training.program import Program

LENGTH, MOST = 32, 6


def groups(seed, count, size):
    """Rows of prompts and completions, of which some begin alike and some are left out of the loss."""
    draw, shape = np.random.default_rng(seed), (count * size, LENGTH)
    tokens, weights = np.zeros((shape[0], LENGTH + 1), np.int32), np.zeros(shape, np.uint8)
    for first in range(0, shape[0], size):
        prompt = draw.integers(1, 30, draw.choice([1, 9, LENGTH + 1 - MOST]))
        for row in range(first, first + size):
            text = [*prompt, *draw.integers(1, 4, draw.choice([1, 3, MOST, MOST]))]
            tokens[row, : len(text)] = text
            weights[row, len(prompt) - 1 : len(text) - 1] = draw.random() < 0.8
    return {"inputs": tokens[:, :-1], "targets": tokens[:, 1:], "weights": weights}


@jax.jit
def there_and_back(keys, needed):
    sharing = Sharing.of(keys, needed, 4, -(-(LENGTH + 3 * MOST) // 4))
    return sharing.unpack(sharing.pack(keys)), sharing.fits


@settings(max_examples=25)
@given(st.integers(0, 10**6))
def test_packed_rows_hold_all_that_the_loss_depends_on(seed):
    batch = groups(seed, 3, 4)
    keys = np.stack([batch["inputs"], batch["targets"]], -1)
    back, fits = there_and_back(keys, batch["weights"] > 0)
    needed = batch["weights"][:, ::-1].cumsum(1)[:, ::-1] > 0
    assert fits and (np.asarray(back)[needed] == keys[needed]).all()


def test_rows_that_are_no_group_are_known_not_to_fit():
    keys = np.random.default_rng(0).integers(30, size=(12, LENGTH, 2)).astype(np.int32)
    assert not there_and_back(keys, np.ones((12, LENGTH), bool))[1]


CASES = [
    ({"model.window": 5, "mesh": {"data": 2, "fsdp": 2}, "microbatches": 2}, 4),
    ({"model.mixer": "latent", "mesh.tensor": 2, "model.scan": True, "model.remat": "light"}, 2),
    ({"model": {"experts": 4, "top_k": 2, "capacity_factor": 1.0}, "mesh.expert": 2}, 2),
    ({"model": {"learned_positions": LENGTH, "dropout": 0.5, "multi_token": {}}, "microbatches": 4}, 1),
]


@pytest.mark.slow
@pytest.mark.parametrize(("changes", "devices"), in_ci(CASES, 0))
def test_the_gradient_is_that_of_whole_rows(changes, devices, monkeypatch):
    model = {"vocab_size": 30, "layers": 2, "width": 32, "heads": 2, "mlp_width": 32}
    keys = {
        "objective": {"name": "grpo", "rewards": [len], "max_tokens": MOST, "group_size": 4},
        "model": model,
    }
    config = treadle.recipe("tiny").override(keys | {"seq_len": LENGTH, "batch_size": 16}).override(changes)
    shared, of, gradients, draw = [], Sharing.of, [], np.random.default_rng(0)
    monkeypatch.setattr(Sharing, "of", lambda *given: shared.append(given[2:]) or of(*given))
    batch = groups(0, 4, 4) | {"advantages": draw.normal(size=16).astype(np.float32)}
    for share in (False, True):
        with models.devices(devices):
            program = Program(config.override({"objective.share_prompts": share}), jax.devices())
        like, draw = program.abstract_batch(), np.random.default_rng(0)
        weights = {
            name: jax.device_put(draw.normal(x.role == "gain", 0.2, x.shape).astype(x.dtype), x.sharding)
            for name, x in program.network.weights.items()
        }
        whole = {
            name: jax.device_put(batch.get(name, np.zeros(x.shape, x.dtype)), x.sharding)
            for name, x in like.items()
        }
        gradients.append(jax.device_get(program.gradients(weights, whole)))
        assert bool(shared) == share
    (loss, expected), (shared_loss, actual) = gradients
    assert shared_loss == pytest.approx(loss, rel=1e-5)
    assert max(small.relative_error(actual[name], x) for name, x in expected.items() if x.any()) < 1e-4
