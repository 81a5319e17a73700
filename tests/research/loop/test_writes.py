"""What is written into a trainer is saved, or refused."""

import json

import jax
import numpy as np
import pytest
from bigram import Bigram
from runs import config, trained, write_text
from soaks import in_ci

import treadle
from treadle import Callback, InputError, Trainer

ONES = np.ones((257, 8))


@pytest.fixture
def settings(tmp_path):
    return config(write_text(tmp_path / "text.txt"), {"steps": 4}).override({"model": Bigram()})


class Fail(Callback):
    armed = False

    def on_step(self, trainer):
        if self.armed:
            self.armed = False
            raise ZeroDivisionError


@pytest.mark.slow
@pytest.mark.parametrize("step", in_ci([2, 0], 0))
def test_a_write_outlasts_an_exception_and_the_trained_checkpoint_is_kept(settings, tmp_path, step):
    run, fail = tmp_path / "run", Fail()
    with Trainer(settings, run, callbacks=[fail]) as trainer:
        trainer.train(step)
        trainer.state["weights"]["embed"], fail.armed = ONES, True
        with pytest.raises(ZeroDivisionError):
            trainer.train()
        trainer.state["weights"]["embed"] = 2 * ONES
        with pytest.raises(InputError, match="after an error"):
            trainer.train()
        trainer.train(0)
        assert trainer.step == step
        np.testing.assert_array_equal(trainer.state["weights"]["embed"], ONES)
        trainer.train()
    assert np.abs(treadle.load(run).weights["embed"] - 1).max() < 0.1
    assert len(list(run.glob(f"checkpoints/kept-{step}-*"))) == bool(step)
    assert [change["step"] for change in json.loads((run / "facts.json").read_text())["changes"]] == [step]


@pytest.mark.soak
@pytest.mark.parametrize("place", ["disk", "bucket"])
def test_closing_saves_a_write_and_the_average_follows_it(settings, tmp_path, request, place):
    run = tmp_path / "run" if place == "disk" else f"{request.getfixturevalue('bucket')}/run"
    with Trainer(settings.override({"optim.ema": 0.9}), run) as trainer:
        trainer.train()
        for factor in (2, 1):
            trainer.train(0)
            trainer.lm.weights["embed"] = factor * ONES
    np.testing.assert_array_equal(treadle.load(run).weights["embed"], ONES)


@pytest.mark.soak
def test_a_write_that_cannot_be_saved_is_refused_and_undone(settings, tmp_path):
    expected = trained(Trainer(settings, tmp_path / "plain"))
    with Trainer(settings, tmp_path / "run") as trainer:
        trainer.train(2)
        for name, x, words in (("embed", ONES[1:], r"embed as \(256, 8\)"), ("more", ONES, "to be absent")):
            trainer.state["weights"][name] = x
            with pytest.raises(InputError, match=f"{words}.*surgery"):
                trainer.train()
        trainer.train()
    np.testing.assert_equal(jax.device_get(trainer.state), expected)
    branch = treadle.branch(tmp_path / "run", {"steps": 6, "model.vocab_size": 300}, out=tmp_path / "branch")
    branch.state["weights"]["embed"] *= 2
    with pytest.raises(InputError, match="before it grew"):
        branch.close()
