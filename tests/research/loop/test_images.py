"""A run on images, from their files to the stored model. captions.py has the longer checks."""

import json

import models
import numpy as np
import pytest
from PIL import Image

import treadle

SETTINGS = {
    "steps": 4,
    "batch_size": 4,
    "seq_len": 16,
    "log_every": 1,
    "freeze": ["vision"],
    "model": {"layers": 1, "width": 32, "init_std": 0.1, "vision": {"size": 16, "layers": 1, "width": 32}},
    "optim.name": "adamw",
    "data.images": {"crop": 0.5, "flip": 0.5},
}


def write_captions(file, seed):
    """The same texts for any seed, which draws the pictures."""
    random, lines = np.random.default_rng(seed), []
    for number in range(8):
        Image.fromarray(random.integers(256, size=(20, 24, 3), dtype=np.uint8)).save(
            file.with_name(name := f"{seed}-{number}.png")
        )
        lines.append(json.dumps({"image": name, "text": f"noise {number}"}))
    file.write_text("\n".join(lines))
    return str(file)


@pytest.mark.slow
def test_a_run_with_a_frozen_encoder_resumes_exactly_and_is_evaluated_with_its_pictures(tmp_path):
    train, held, other = (write_captions(tmp_path / f"{seed}.jsonl", seed) for seed in range(3))
    config = treadle.recipe("vision-tiny").override(SETTINGS | {"data.train": train, "data.validation": held})
    with models.devices(1):
        with treadle.Trainer(config, tmp_path / "whole") as whole:
            before = {name: np.array(x) for name, x in whole.state["weights"].items()}
            whole.train()
            moved = {name for name, x in whole.state["weights"].items() if (x != before[name]).any()}
        for _ in range(2):
            with treadle.Trainer(config, tmp_path / "halves") as halves:
                halves.train(2)
        lm = treadle.load(tmp_path / "halves")
        own, swapped = (lm.evaluate(each)["loss"] for each in (held, other))
    assert moved == {name for name in before if not name.startswith("vision.")} != set(before)
    assert len(whole.metrics["loss"]) == 4 and dict(halves.metrics["loss"]) == dict(whole.metrics["loss"])
    assert own == pytest.approx(whole.metrics["eval_loss"][4], rel=1e-5)
    assert own != pytest.approx(swapped, rel=1e-4)
