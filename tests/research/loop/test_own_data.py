"""Whole runs on a user's rows, with models that take no tokens."""

from dataclasses import dataclass

import jax
import models
import numpy as np
import pytest
import runs
from bigram import Bigram
from own_rows import Points, config, drawn, given

import treadle
from treadle.errors import InputError

pytestmark = pytest.mark.slow
soak = pytest.mark.soak


def test_a_mean_without_weights_is_numpys_over_the_real_rows_and_the_run_has_no_tokenizer(tmp_path):
    held = Points(11, first=100)
    with treadle.Trainer(
        config(given(Points()), {"data.validation": given(held, "held")}), tmp_path
    ) as trainer:
        metrics, weights = trainer.train(), jax.device_get(trainer.state["weights"])
        assert trainer.program.flops_per_token == round(4 * 3 / trainer.config.seq_len)
    x = np.stack([held[at]["x"] for at in range(11)])
    expected = np.mean((x @ weights["kernel"][:, 0] + weights["bias"] - x.sum(1)) ** 2)
    assert metrics["eval_loss"][12] == pytest.approx(expected, rel=1e-5)
    assert not (tmp_path / "tokenizer").exists()
    np.testing.assert_array_equal(treadle.load(tmp_path).weights["kernel"], weights["kernel"])


@dataclass(frozen=True)
class RowsLast:
    def build(self):
        return lambda model, batch: treadle.mean(jax.numpy.stack([model.module(batch["x"])[:, 0]] * 8))


def test_an_axis_as_long_as_the_batch_does_not_pass_for_its_rows(tmp_path):
    changes = {"objective": RowsLast(), "data.validation": given(Points(11, first=100), "held")}
    with models.devices(1), pytest.raises(InputError, match="first axis is not the batch's"):
        treadle.Trainer(config(given(Points()), changes), tmp_path)


def test_two_runs_in_one_process_may_differ_only_in_the_type_of_an_array_that_nothing_reads(tmp_path):
    for name, first in (("whole", 0), ("real", 0.0)):
        with treadle.Trainer(config(given(Points(first=first)), {"steps": 1}), tmp_path / name) as trainer:
            trainer.train()
    assert runs.losses(tmp_path / "whole") == runs.losses(tmp_path / "real")


def test_a_bad_row_stops_a_run_that_then_goes_on_as_if_it_had_not(tmp_path):
    with treadle.Trainer(config(given(Points())), tmp_path / "whole") as trainer:
        place = drawn(trainer.corpus.train, 4)[-1]
        trainer.train()
    broken = config(given(Points(faults={place: KeyError("gone")})))
    for _ in range(2):
        with pytest.raises(InputError, match=rf"Row {place} of .* KeyError.* Step 3 is saved"):
            runs.trained(treadle.Trainer(broken, tmp_path / "run"))
    with pytest.raises(InputError, match=r"data\.train: not the same content"):
        treadle.Trainer(config(given(Points(first=1))), tmp_path / "run", accept_changes=True)
    runs.trained(treadle.Trainer(config(given(Points())), tmp_path / "run", accept_changes=True))
    assert runs.losses(tmp_path / "run") == runs.losses(tmp_path / "whole")


@dataclass(frozen=True)
class Shifted:
    first: int = 0

    def build(self):
        return Points(first=self.first)


@soak
def test_a_branch_adds_a_source_and_a_sweep_varies_one(tmp_path):
    runs.trained(treadle.Trainer(config(Shifted(), {"checkpoint.every": 6}), tmp_path / "trunk"))
    mixture = {"data.train": {"old": Shifted(), "new": Shifted(100)}}
    with treadle.branch(tmp_path / "trunk/checkpoints/6", mixture, out=tmp_path / "branch") as branch:
        branch.train()
        ids = np.array(drawn(branch.corpus.train, 12)).reshape(2, -1)
        assert (ids >= 100).sum(1).tolist() == [0, 24]
    runs.trained(treadle.Trainer(treadle.recipe(str(tmp_path / "branch/config.json")), tmp_path / "again"))
    assert treadle.Metrics(tmp_path / "again")["loss"] == treadle.Metrics(tmp_path / "branch")["loss"]
    base = config(Shifted(), {"data.validation": Shifted(200)})
    swept = treadle.sweep(base, {"data.train.first": [0, 100]}, seeds=2, out=tmp_path / "sweep")
    assert "first=100" in str(treadle.compare(swept))


@soak
def test_a_run_starts_from_one_that_has_no_tokenizer(tmp_path):
    first = runs.trained(treadle.Trainer(config(Shifted()), tmp_path / "first"))
    later = config(Shifted(100), {"init_from": tmp_path / "first", "optim.lr": 1e-3})
    with treadle.Trainer(later, tmp_path / "later") as trainer:
        np.testing.assert_array_equal(trainer.state["weights"]["kernel"], first["weights"]["kernel"])
        trainer.train(2)
    runs.trained(treadle.Trainer(later, tmp_path / "later"))


@dataclass(frozen=True)
class Centred:
    def build(self):
        def objective(model, batch):
            return treadle.mean((model.module(batch["x"] - batch["x"].mean(0))[:, 0] - batch["y"]) ** 2)

        return objective


@dataclass(frozen=True)
class Mark:
    def build(self):
        return lambda row, rng: {"x": row["x"], "y": row["y"], "mark": 1.0}


@dataclass(frozen=True)
class ReadsMark:
    def build(self):
        return lambda model, batch: treadle.mean(model.module(batch["x"])[:, 0] * batch["mark"])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"objective": Centred()}, "mixes the rows of a batch"),
        ({"objective": None}, "For one that takes no tokens, give an objective"),
        ({"objective": ReadsMark(), "data.transform": Mark()}, "which validation rows lack"),
        ({"objective": None, "model": Bigram()}, "next-token prediction needs inputs and targets"),
    ],
)
def test_what_would_go_wrong_later_is_refused_before_the_first_step(changes, message, tmp_path):
    with pytest.raises(InputError, match=message):
        treadle.Trainer(config(given(Points()), changes), tmp_path)


@soak
def test_rows_of_tokens_train_a_language_model_with_a_vocabulary_of_their_own(tmp_path):
    tokens = (np.arange(30)[:, None] + np.arange(9)) % 5
    changes = {"objective": None, "model": Bigram(vocab_size=5), "seq_len": 8, "optim.lr": 0.1}
    with treadle.Trainer(
        config(given({"inputs": tokens[:, :-1], "targets": tokens[:, 1:]}), changes), tmp_path
    ) as run:
        assert run.train()["eval_loss"][12] < 0.2
    assert treadle.load(tmp_path).logits([[0, 1, 2]]).argmax(-1).tolist() == [[1, 2, 3]]


@soak
def test_a_plan_counts_the_rows_own_arrays():
    plan = treadle.plan(config(Shifted(), {"seq_len": 1}))
    assert plan.fits and plan.flops_per_token == 4 * 3
