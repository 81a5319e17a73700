"""Random histories. However a run came about, its config.json trained from step 0 gives it."""

import itertools
import random
import re
import shutil

import numpy as np
import pytest
from bigram import Bigram
from hypothesis import given, settings
from hypothesis import strategies as st
from runs import config, losses, trained, write_text

import treadle
from treadle import Callback, InputError, Trainer
from treadle.research.config.run import stored_form, unstored
from treadle.research.loop.changes import changes_to_past, continued
from treadle.research.loop.corpus import open_data
from treadle.research.runs.index import saved_steps

KINDS = ("cosine", "wsd", "linear", "sqrt", "inverse_sqrt", "constant")


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    folder = tmp_path_factory.mktemp("texts")
    a, b, _ = (write_text(folder / f"{name}.txt", seed) for seed, name in enumerate("abc"))
    settings = {"model": Bigram(), "steps": 9, "checkpoint": {"every": 2, "keep": 0}, "data.holdout": 0}
    return config(a).override(settings | {"data.train": {"a": {"path": a}, "b": {"path": b}}})


def some_changes(chance, base, step):
    soon = step + chance.randint(1, 3)
    choices = [
        {"batch_size": {0: chance.choice([8, 16]), soon: chance.choice([8, 16])}},
        {f"skip_batches.{soon}": chance.randint(1, 12)},
        {"data.train.b.weight": chance.choice([0, 3, {0: 0.5, soon: 2}])},
        {"data.train.c": {"path": base.data.train["a"].path.replace("a.txt", "c.txt")}},
        {"schedule.kind": chance.choice(KINDS), "schedule.warmup": 0.3},
        {"optim.lr": chance.choice([1e-3, 1e-2]), "optim.beta1": 0.8, "clip_norm": 0.1},
        {"seed": chance.randint(0, 3)},
    ]
    chosen = itertools.chain(*(each.items() for each in chance.sample(choices, chance.randint(1, 3))))
    return dict(chosen) | {"steps": step + chance.randint(4, 7)}


class Killed(Exception):
    pass


class Kill(Callback):
    """Loses every step since the last checkpoint."""

    def __init__(self, step):
        self.step = step

    def on_step(self, trainer):
        if trainer.step == self.step:
            raise Killed


@pytest.mark.slow
@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.soak) for seed in (1, 2))])
def test_a_history_of_branches_and_kills_is_given_by_its_last_config(base, tmp_path, seed):
    chance = random.Random(seed)
    run = tmp_path / "0"
    trained(Trainer(base.override(some_changes(chance, base, 2)), run))
    for depth in "123":
        step = chance.choice(saved_steps(run)[-3:])
        trunk, checkpoint, run = run, run / "checkpoints" / str(step), tmp_path / depth
        changes, kill = some_changes(chance, base, step), Kill(step + chance.randint(1, 4))
        with pytest.raises(Killed):
            trained(treadle.branch(checkpoint, changes, out=run, callbacks=[kill]))
        shutil.rmtree(trunk)
        by_config = chance.random() < 0.5
        state = trained(
            Trainer(treadle.recipe(run / "config.json"), run)
            if by_config
            else treadle.branch(checkpoint, changes, out=run)
        )
    again = tmp_path / "again"
    np.testing.assert_equal(trained(Trainer(treadle.recipe(run / "config.json"), again)), state)
    assert losses(again) == losses(run)
    for name in ("lr", "tokens"):
        assert treadle.Metrics(again)[name] == treadle.Metrics(run)[name]


def course(config, steps):
    """Each step's rate and rows."""
    train = open_data(config).train
    return [(config.learning_rate(done), train.host_batch(done)["inputs"].tolist()) for done in range(steps)]


@pytest.mark.slow
@settings(max_examples=12)
@given(st.integers(0, 10**6))
def test_a_branch_keeps_its_trunks_rates_and_batches_and_a_resume_can_tell(base, seed):
    chance, trunk = random.Random(seed), base
    for _ in range(3):
        step = chance.randint(1, trunk.steps)
        branch = continued(trunk, step, some_changes(chance, base, step))
        stored = stored_form(branch, branch)
        del stored["format"]
        assert unstored(stored) == branch
        steps = min(trunk.steps, branch.steps - 1)
        same = [a == b for a, b in zip(course(trunk, steps), course(branch, steps), strict=True)]
        assert all(same[:step]) and not changes_to_past(trunk.to_dict(), branch, step)
        if not all(same):
            assert changes_to_past(trunk.to_dict(), branch, same.index(False) + 1)
        trunk = branch


@pytest.mark.parametrize(
    ("changes", "refused"),
    [
        ({"data.train.b.weight": {0: 1, 5: 3}}, []),
        ({"data.train.b.weight": {0: 1, 4: 3}}, ["data.train.b.weight"]),
        ({"data.train.c": {"path": "c", "weight": {0: 0, 5: 1}}}, []),
        ({"batch_size": {0: 8, 5: 16}, "skip_batches.6": 1}, []),
        ({"batch_size": {0: 8, 4: 16}, "skip_batches.6": 1}, ["batch_size"]),
        ({"skip_batches.5": 1}, ["skip_batches"]),
        ({"steps": 8, "schedule.decay_steps": 3}, []),
        ({"steps": 8, "schedule.decay_steps": 5}, ["steps", "schedule.decay_steps"]),
        ({"steps": 5, "schedule.decay_steps": 0}, ["steps"]),
        ({"optim.beta2": 0.5, "history": {5: {"optim.beta2": 0.95}}}, []),
        ({"optim.beta2": 0.5, "history": {4: {"optim.beta2": 0.95}}}, ["optim.beta2"]),
    ],
)
def test_a_resume_at_step_5_refuses_just_what_would_alter_the_past(base, changes, refused):
    stored = base.override({"steps": 20, "schedule.decay_steps": 2})
    found = changes_to_past(stored.to_dict(), stored.override(changes), 5)
    assert sorted({re.sub(r"\.\d+$", "", key) for key in found}) == sorted(refused)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"history": {5: {"model.width": 64}}}, "history.5 cannot hold model.width"),
        ({"history": {5: {"optim.lrr": 1}}}, "In history.5: Unknown key optim.lrr"),
        ({"history": {5: {"steps": 3}}}, "Make that 5 or more"),
        ({"history": {5: {"optim.lr": 1}}, "steps": 5}, "history=none"),
        ({"batch_size": {5: 8}}, "no size for step 0"),
        ({"batch_size": {0: 8, 5: 0}}, "batch_size.5 cannot be 0"),
        ({"skip_batches": {0: 1}}, "skip_batches cannot be"),
    ],
)
def test_a_history_that_cannot_be_is_refused(changes, words):
    with pytest.raises(InputError, match=words):
        treadle.Config().override(changes)
