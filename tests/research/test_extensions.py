"""The examples in docs/guides/extending.md, run as they stand."""

import json

import numpy as np
import pytest
from ablations import SETTINGS, example, small_arguments, text_in
from soaks import in_ci

import treadle

slow = pytest.mark.slow


def cell(*headings, folder):
    """Runs the examples as a notebook runs a cell, which makes new classes each time. Gives the config."""
    names = {"__name__": "__main__"}
    config = treadle.recipe("tiny").override(SETTINGS | {"data.train": text_in(folder), "steps": 6})
    for heading in headings:
        exec(example("extending.md", heading), names)
        key = {"A block": "model.block", "A model": "model", "An optimizer": "optim", "A loss": "loss"}[
            heading
        ]
        part = names["config"].model.block if key == "model.block" else getattr(names["config"], key)
        config = config.override({key: part})
    return config


@pytest.mark.parametrize(
    ("parts", "weight", "field"),
    in_ci(
        [
            (("A block",), "layers.mlp.up.kernel", "model.block.scale"),
            (("A model", "An optimizer", "A loss"), "up.kernel", "optim.weight_decay"),
        ],
        0,
    ),
)
@slow
def test_an_extension_trains_sharded_resumes_in_a_new_cell_and_sweeps(tmp_path, parts, weight, field):
    mesh = {"mesh.fsdp": 2, "mesh.tensor": 2, field: 0.5}
    first = treadle.Trainer(cell(*parts, folder=tmp_path).override(mesh), tmp_path / "run")
    first.train(3)
    stored = first.state["weights"][weight]
    assert stored.addressable_shards[0].data.size == stored.size / 4

    config = cell(*parts, folder=tmp_path)
    with treadle.Trainer(config.override(mesh), tmp_path / "run") as second:
        assert second.step == 3
        resumed = second.train()
    with pytest.raises(treadle.InputError, match=f"{field}: 0.5 → 0.25"):
        treadle.Trainer(config.override({field: 0.25}), tmp_path / "run")

    replicated, other = treadle.sweep(config, {field: [0.5, 0.0]}, seeds=1, out=tmp_path / "sweep")
    assert resumed["loss"][6] < resumed["loss"][1]
    assert resumed["eval_loss"] == pytest.approx(replicated.metrics["eval_loss"], abs=1e-5)
    assert other.metrics["eval_loss"][6] != replicated.metrics["eval_loss"][6]


@pytest.mark.slow
def test_the_block_in_the_docs_trains_with_the_callback_in_the_docs(tmp_path):
    names = {}
    exec(example("extending.md", "A callback"), names)
    with treadle.Trainer(
        cell("A block", folder=tmp_path), tmp_path / "run", callbacks=names["callbacks"]
    ) as trainer:
        metrics = trainer.train()
    weights = {name: np.asarray(x) for name, x in trainer.state["weights"].items()}
    assert metrics["loss"][6] < metrics["loss"][1]
    assert "layers.mlp_norm.scale" not in weights
    assert metrics["weight_norm"][6] == pytest.approx(
        sum((x**2).sum() for x in weights.values()) ** 0.5, 1e-5
    )


@slow
@pytest.mark.parametrize(
    ("page", "heading", "logged"),
    [
        ("layers.md", "Passing values to later layers", "loss"),
        ("layers.md", "State that a rule updates", "centre_max"),
        ("objectives.md", "An objective", "gap"),
    ],
)
def test_the_other_pages_examples_train(tmp_path, page, heading, logged):
    names = {"__name__": "__main__"}
    exec(example(page, heading), names)
    config = names["config"].override(SETTINGS | {"data.train": text_in(tmp_path), "steps": 6})
    with treadle.Trainer(config, tmp_path / "run") as trainer:
        metrics = trainer.train()
    assert metrics["loss"][6] < metrics["loss"][1] and metrics[logged][6] > 0


@slow
def test_a_file_is_imported_only_when_it_is_named(tmp_path, cli):
    (tmp_path / "mine.py").write_text(example("extending.md", "A block"))
    block = ["model.block.type=mine:Parallel", "--code", "mine.py"]
    cli("train", *small_arguments(tmp_path), *block, "--out", "run", cwd=tmp_path)
    assert json.loads((tmp_path / "run/config.json").read_text())["model"]["block"]["scale"] == 1
    assert "--code" in cli("sample", "run", "--prompt", "1", cwd=tmp_path, status=2).stderr
    assert cli("sample", "run", "--prompt", "1", "--code", "mine.py", cwd=tmp_path).stdout
