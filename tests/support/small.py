"""A small model, batches for it, and a way to train it without a run folder."""

import math

import jax
import numpy as np

import treadle
from treadle.research.training.diloco.program import program_for
from treadle.research.training.program import Program  # noqa: F401 (Tests take it from here.)

VOCAB = 37  # Prime, so that no mesh divides it.
SETTINGS = {
    "steps": 20,
    "batch_size": 16,
    "seq_len": 16,
    "clip_norm": 0,
    "model": {"vocab_size": VOCAB, "layers": 2, "width": 32, "mlp_width": 48, "init_std": 0.1, "scan": True},
    "optim": {"name": "adamw", "lr": 3e-3},
}


def program(changes=None):
    """On as many devices as the mesh names."""
    config = treadle.recipe("tiny").override(SETTINGS).override(changes or {})
    return program_for(config, jax.devices()[: math.prod(config.mesh.sizes().values())])


def batch(config, index=0, masked=False):
    """Rows that count up from random starts, so that there is something to learn. Token 0 ends documents."""
    random = np.random.default_rng(index)
    shape = (config.batch_size, config.seq_len + 1)
    tokens = (random.integers(1, 3, shape).cumsum(1) + random.integers(VOCAB, size=(shape[0], 1))) % VOCAB
    tokens = np.where(random.random(shape) < 0.15, 0, tokens).astype(np.int32)
    rows = {"inputs": tokens[:, :-1], "targets": tokens[:, 1:]}
    if masked:  # From nearly empty rows to full ones, so that no two microbatches count alike.
        kept = random.random(rows["inputs"].shape) < np.linspace(0.05, 1, shape[0])[:, None]
        rows["weights"] = kept.astype(np.uint8)
    return rows


def train(program, masked=False):
    """The first weights, the optimizer's state after one step, and every step's metrics."""
    state, rows = program.initialize(), []
    weights = jax.tree.map(np.array, state["weights"])
    for index in range(program.config.steps):
        rows_on_mesh = jax.device_put(batch(program.config, index, masked), program.batch_sharding)
        state, metrics = program.step(state, rows_on_mesh, index)
        rows.append({name: value.item() for name, value in metrics.items()})
        if index == 0:
            moments = jax.tree.map(np.array, state["optimizer"])
    return weights, moments, rows


def relative_error(found, expected):
    found, expected = np.asarray(found, np.float64), np.asarray(expected, np.float64)
    assert np.any(expected), "a comparison with zeros proves nothing"
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)
