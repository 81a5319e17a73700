"""A run on pictures, from the tar to `treadle sample`."""

import json

import models
import numpy as np
import pytest
from captioned import encoded, write_tar
from PIL import Image
from typer.testing import CliRunner

import treadle
from treadle.cli import application

COLOURS = ("red", "blue")
SETTINGS = {
    "steps": 40,
    "batch_size": 8,
    "seq_len": 8,
    "data": {"holdout": 0, "feed": "numpy"},
    "model": {"layers": 1, "width": 16, "vision": {"size": 4, "patch": 2, "layers": 1, "width": 8}},
    "optim": {"name": "adamw", "lr": 0.03},
    "freeze": ["vision"],
}


@pytest.mark.slow
def test_a_resumed_run_with_a_frozen_encoder_learns_to_name_colours(tmp_path):
    members = {}
    for number, colour in enumerate(COLOURS * 8):
        members[f"{number}.png"], members[f"{number}.txt"] = encoded(Image.new("RGB", (5, 7), colour)), colour
    tar, run = write_tar(tmp_path / "colours.tar", members), tmp_path / "run"
    config = treadle.recipe("vision-tiny").override(SETTINGS | {"data": SETTINGS["data"] | {"train": tar}})
    with models.devices(1):
        with treadle.Trainer(config, run) as trainer:
            first = {name: np.array(x) for name, x in trainer.state["weights"].items()}
            trainer.train(20)
        with treadle.Trainer(config, run) as trainer:
            assert trainer.step == 20
            trainer.train()
            kept = {name for name, x in trainer.state["weights"].items() if np.array_equal(x, first[name])}
            assert kept == {name for name in first if name.startswith("vision.")}
            pictures = [Image.new("RGB", (9, 6), colour) for colour in COLOURS]
            assert (
                tuple(trainer.lm.generate(["", ""], images=pictures, temperature=0, max_tokens=5)) == COLOURS
            )
            assert (
                trainer.lm.evaluate(tar)["loss"] < np.log(2) / 5
            )  # What guessing the colour would cost, at best.
        pictures[1].save(file := tmp_path / "new.jpg")
        words = [
            "sample",
            run,
            "--image",
            file,
            "--prompt",
            "b",
            "--temperature=0",
            "--max-tokens=5",
            "--json",
        ]
        said = CliRunner().invoke(
            application("treadle.cli", ""), list(map(str, words)), catch_exceptions=False
        )
    assert json.loads(said.stdout)["samples"] == [{"prompt": "b", "completion": "lue"}]
