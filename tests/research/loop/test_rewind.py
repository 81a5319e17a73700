"""The policy steps over a planted bad batch, and the config that it leaves gives the run."""

import math

import numpy as np
import pytest
from runs import config, losses, trained, write_text

import treadle
from treadle import Diverged, Trainer
from treadle.research.loop.rewind import USUAL, Watch

QUICK = {"steps": 30, "optim.lr": 0.03, "schedule.kind": "constant", "checkpoint.every": 10, "log_every": 10}


@pytest.fixture(scope="module")
def spiky(tmp_path_factory):
    """A config of words, in which one row of step 24 is digits."""
    folder = tmp_path_factory.mktemp("spiky")
    (folder / "digits.txt").write_text("".join(map(str, range(400))))
    sources = {
        "words": {"path": write_text(folder / "words.txt"), "weight": 8 * 24 - 5},
        "digits": {"path": folder / "digits.txt", "weight": 1},
    }
    return config("", QUICK).override({"data.train": sources})


@pytest.mark.slow
def test_a_spike_between_rows_is_skipped_as_by_hand_whatever_the_restarts(spiky, tmp_path):
    by_hand = trained(Trainer(spiky.override({"skip_batches.24": 1}), tmp_path / "by-hand"))
    guarded = spiky.override({"rewind.margin": 0.5})
    for steps in (23, 2, None):  # The same command, stopped just before the spike and after the rewind.
        with Trainer(guarded, tmp_path / "run") as trainer:
            trainer.train(steps)
    stored = treadle.recipe(tmp_path / "run/config.json")
    assert stored.rewinds == ((24, 1),)
    assert losses(tmp_path / "run") == losses(tmp_path / "by-hand")
    np.testing.assert_equal(trained(Trainer(stored, tmp_path / "again")), by_hand)
    with treadle.branch(tmp_path / "run/checkpoints/23", {"rewind": None}, out=tmp_path / "off") as branch:
        assert not branch.config.rewinds
    np.testing.assert_equal(
        trained(treadle.branch(tmp_path / "run/checkpoints/23", out=tmp_path / "on")), by_hand
    )


@pytest.mark.slow
def test_the_policy_can_begin_on_a_resume_and_says_when_it_cannot_go_back_far_enough(spiky, tmp_path):
    with Trainer(spiky.override({"checkpoint.keep": 1}), tmp_path / "run") as trainer:
        trainer.train(12)
    policy = {"rewind": {"margin": 0.5, "before": 5}, "checkpoint.keep": 1}
    with pytest.raises(Diverged, match="no checkpoint is left from before step 19"):
        trained(Trainer(spiky.override(policy), tmp_path / "run"))
    policy = {"rewind": {"margin": 0.5, "before": 2, "after": 1}, "checkpoint.every": 1}
    state = trained(Trainer(spiky.override(policy), tmp_path / "run"))
    stored = treadle.recipe(tmp_path / "run/config.json")
    assert stored.rewinds == ((22, 4),) and stored.at(11).rewind is None
    np.testing.assert_equal(
        trained(Trainer(stored.override({"checkpoint.every": 0}), tmp_path / "again")), state
    )


def test_a_step_that_is_not_finite_is_a_spike_until_the_rewinds_are_used_up(capsys):
    guarded = treadle.Config().override({"rewind.times": 1})
    spike = Watch(guarded, None).first_spike([(1, 2.0), (2, 2.9), (3, math.nan)])
    assert (spike.first, spike.batches) == (3, 1)
    used_up = guarded.override({"rewinds": [[3, 1]]})
    assert Watch(used_up, 2.0).first_spike([(3, math.nan), (4, 9.0)]) is None
    assert "step 4 was 9, against a recent 2. Training goes on" in capsys.readouterr().err


MIXTURE = {"old": {"path": "a"}, "new": {"path": "b", "weight": {0: 0, 20: 1}}}


@pytest.mark.parametrize(
    "planned",
    [
        {"data.train": MIXTURE},
        {"batch_size": {0: 16, 20: 8}},
        {"history": {20: {"model.dropout": 0.5}}},
        {"history": {20: {"optim.lr": 1e-5}}},
    ],
    ids=["mixture", "batch", "dropout", "rate"],
)
def test_a_planned_change_may_move_the_loss_and_a_spike_after_it_is_still_seen(planned):
    guarded = treadle.Config().override({"rewind.times": 1} | planned)
    curve = list(enumerate([2.0] * 20 + [3.5, 5.0] + [6.5] * 18 + [8.0], 1))
    assert Watch(guarded, None).first_spike(curve).step == 41
    for stop in range(1, 41):  # A restart changes nothing.
        before = Watch(guarded, None)
        assert before.first_spike(curve[:stop]) is None
        assert Watch(guarded, before.memory[USUAL]).first_spike(curve[stop:]).step == 41
    assert Watch(guarded, 2.0).first_spike([(21, math.nan)]).step == 21
    assert Watch(guarded.override({"rewind.settle": 0}), None).first_spike(curve).step == 21


def test_another_seed_or_policy_hides_no_spike():
    guarded = treadle.Config().override({"rewind.times": 1, "history": {20: {"seed": 1, "rewind.times": 2}}})
    assert Watch(guarded, 2.0).first_spike([(21, 4.0)]).step == 21
