"""Whole runs of a very small model. They share one shape, so a test session compiles their step once."""

import random

import jax

import treadle
from treadle.research.runs.metrics import read_metrics

SETTINGS = {
    "steps": 20,
    "batch_size": 8,
    "seq_len": 16,
    "log_every": 1,
    "model.layers": 1,
    "model.width": 32,
    "optim.name": "adamw",
    "optim.lr": 3e-3,
    "data.feed": "numpy",
}


def write_text(path, seed=0):
    """About 1,400 bytes, so that an epoch ends near step 10."""
    path.write_text(" ".join(random.Random(seed).choices(["the", "cat", "sat", "on", "a", "mat"], k=400)))
    return path


def config(text, changes=None):
    return treadle.recipe("tiny").override(SETTINGS | {"data.train": str(text)}).override(changes or {})


def arguments(text, out, *more):
    """The same run on the command line."""
    return [
        "train",
        "--data",
        text,
        "--out",
        out,
        *(f"{key}={value}" for key, value in SETTINGS.items()),
        *more,
    ]


def trained(trainer):
    """Trains to the end and closes. Returns the state, on the host."""
    with trainer:
        trainer.train()
    return jax.device_get(trainer.state)


def losses(run):
    """(step, loss) for each row, the validation loss among them."""
    return [(row["step"], row.get("loss", row.get("eval_loss"))) for row in read_metrics(run)]


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}
