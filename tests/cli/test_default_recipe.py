"""A command that starts from a trained model, and names no recipe, fine-tunes."""

import json

import pytest

import treadle
from treadle.cli._shared import config_from
from treadle.cli.train import configure
from treadle.research.config.run import stored_form


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def asked(*arguments, init_from=None, out=None):
    config, folder = configure(list(arguments), None, None, init_from, None, out)
    return config.optim.lr, str(folder)


def store(folder, recipe, changes):
    config = treadle.recipe(recipe).override(changes)
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(stored_form(config, config)))


@pytest.mark.parametrize(
    ("arguments", "flag", "expected"),
    [
        ([], None, "tiny"),
        (["init_from=none"], None, "tiny"),
        ([], "model", "finetune"),
        (["init_from=model"], None, "finetune"),
        (["lora.rank=4"], "model", "lora"),
        (["objective.name=dpo"], "model", "dpo"),
        (["objective.name=grpo"], "model", "grpo"),
        (["dpo-tiny"], "model", "dpo-tiny"),
    ],
)
def test_the_rate_and_the_folder_are_those_of_the_recipe_that_suits(arguments, flag, expected):
    assert asked(*arguments, init_from=flag) == (treadle.recipe(expected).optim.lr, f"runs/{expected}")


def test_a_run_that_began_as_tiny_goes_on_so_and_no_other_does(tmp_path):
    store(tmp_path / "runs/tiny", "tiny", {"init_from": "model", "steps": 9})
    store(tmp_path / "tuned", "finetune", {"init_from": "model", "steps": 9})
    assert asked("steps=9", init_from="model") == (1e-2, "runs/tiny")
    assert asked("steps=12", init_from="model", out="runs/tiny") == (1e-2, "runs/tiny")
    assert asked("steps=9", init_from="other") == (5e-5, "runs/finetune")
    assert asked("steps=9", init_from="model", out="tuned") == (5e-5, "tuned")


def test_a_sweep_of_models_fine_tunes_unless_it_began_as_tiny():
    swept = {"init_from": "a", "optim.weight_decay": "0.3"}
    assert config_from([], swept=swept)[0] == "finetune"
    begun = treadle.recipe("tiny").override(swept).to_dict()
    assert config_from([], swept=swept, stored=lambda: [begun])[0] == "tiny"
