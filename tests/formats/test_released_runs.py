"""Runs and extensions of release 0.1.0 train to the losses that it recorded. Never rewrite the archive.

make.py            the script that wrote the rest
examples/          the Python in that release's docs/extending.md
runs/NAME/         a run of several layers, stopped after four of its eight steps
unbroken/NAME      the metrics of the same run, unbroken
trained/EXAMPLE    the metrics of an example, from step 0
"""

import json
import runpy
import tarfile
from pathlib import Path

import pytest

import treadle

pytestmark = pytest.mark.slow
SMALL = {"steps": 8, "batch_size": 8, "seq_len": 16, "log_every": 1, "eval.every": 0, "schedule.warmup": 0.25}
SMALL |= {"data.train": "text.txt", "data.feed": "numpy"}
RUNS = ["adamw", "muon", "experts", "scanned", "gpt2", "mup", "own-parts"]


@pytest.fixture(autouse=True)
def unpacked(tmp_path, monkeypatch):
    with tarfile.open(Path(__file__).with_name("runs-0.1.0.tar.gz")) as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)


def example(name):
    return runpy.run_path(f"examples/{name}.py", run_name="__main__")


@pytest.fixture
def own_classes(monkeypatch):
    """Defines them as a notebook's cell would."""
    for name, cls in (("block", "Parallel"), ("optimizer", "Lion"), ("loss", "Smoothed")):
        monkeypatch.setattr(f"__main__.{cls}", example(name)[cls], raising=False)


def assert_as_recorded(metrics, file):
    rows = [json.loads(line) for line in Path(file).read_text().splitlines()]
    for name in ("loss", "lr", "grad_norm", "update_norm", "eval_loss", "weight_norm"):
        expected = {row["step"]: row[name] for row in rows if name in row}
        assert expected or name == "weight_norm"
        assert not expected or metrics[name] == pytest.approx(expected, rel=1e-5), name


@pytest.mark.parametrize("name", [*RUNS, "one-expert"])
def test_a_released_run_resumes_to_its_recorded_losses(name, own_classes):
    with treadle.Trainer(treadle.recipe(f"runs/{name}/config.json"), f"runs/{name}") as trainer:
        assert trainer.step == 4
        assert_as_recorded(trainer.train(), f"unbroken/{name}.jsonl")


@pytest.mark.parametrize("name", RUNS)
def test_a_released_config_trains_to_its_recorded_losses_from_step_0(name, own_classes):
    with treadle.Trainer(treadle.recipe(f"runs/{name}/config.json"), "new") as trainer:
        assert_as_recorded(trainer.train(), f"unbroken/{name}.jsonl")


@pytest.mark.parametrize("name", ["block", "model", "optimizer", "loss", "callback"])
def test_a_released_example_trains_unchanged(name):
    names = example(name)
    config = names.get("config", treadle.recipe("tiny")).override(SMALL)
    if name == "model":  # The release took the nnx.Linear that is its head for a hidden matrix.
        config = config.override({"optimizer_view": "stored"})
    with treadle.Trainer(config, "new", callbacks=names.get("callbacks", ())) as trainer:
        assert_as_recorded(trainer.train(), f"trained/{name}.jsonl")
