"""Runs that start from a trained model, and what is done with them afterwards."""

import json
import shutil
from dataclasses import replace
from types import SimpleNamespace

import models
import numpy as np
import pytest
from typer.testing import CliRunner

import treadle
from treadle.cli import application
from treadle.research.inference.origin import inherit

CHAT = [{"role": "user", "content": "up"}, {"role": "assistant", "content": "down"}]
SETTINGS = models.LLAMA | {"max_position_embeddings": 100, "rope_theta": 500}


def treadle_(*arguments):
    return CliRunner().invoke(application(), list(map(str, arguments)), catch_exceptions=False)


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    """Fine-tuned on completions and chats, in two sittings, between which the source was deleted."""
    folder = tmp_path_factory.mktemp("tuning")
    paths = {name: str(folder / f"{name}.jsonl") for name in ("pairs", "chats")}
    pairs = [{"prompt": "2+2=", "completion": "four"}, {"prompt": "1+0=", "completion": "one"}]
    for name, records in (("pairs", pairs), ("chats", [{"messages": CHAT}])):
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    source = models.write_model(folder / "source", SETTINGS)
    data = {
        "train": {name: {"path": path} for name, path in paths.items()},
        "validation": paths,
        "score_leaked": True,
        "feed": "numpy",
    }
    changes = {"steps": 80, "batch_size": 8, "seq_len": 32, "optim.lr": 0.01, "checkpoint.keep": 0}
    config = treadle.Config().override({"init_from": str(source), "data": data} | changes)
    base = treadle.load(source)
    with treadle.Trainer(config, folder / "run") as trainer:
        before = trainer.evaluate()
        trainer.train(1)
    shutil.rmtree(source)
    with treadle.Trainer(config, folder / "run") as trainer:
        assert trainer.step == 1
        trainer.train()
        after = trainer.evaluate()
    return SimpleNamespace(run=folder / "run", base=base, before=before, after=after, paths=paths)


@pytest.mark.slow
def test_a_run_starts_from_the_source_s_weights_and_counts_only_completions(tuned):
    rows = [[*b"2+2=four", 256], [*b"1+0=one", 256, 256]]
    losses = models.losses(tuned.base, rows)
    expected = np.concatenate([losses[0, 3:], losses[1, 3:-1]]).mean()
    assert tuned.before["eval_loss/pairs"] == pytest.approx(expected, abs=1e-5)


@pytest.mark.slow
def test_fine_tuning_teaches_the_completions_and_not_the_prompts(tuned):
    lm = treadle.load(tuned.run)
    assert lm.generate(["2+2=", "1+0=", CHAT[:1]], temperature=0, max_tokens=9) == ["four", "one", "down"]
    assert tuned.after["eval_loss/chats"] < 0.2 and tuned.after["eval_loss/pairs"] < 0.2
    assert models.losses(lm, [list(b"2+2="), list(b"1+0=")]).min() > 2


def test_the_commands_take_a_run_whose_source_is_gone(tuned, tmp_path):
    found = json.loads(treadle_("eval", tuned.run, "--data", tuned.paths["pairs"], "--json").stdout)
    assert (found["loss"], found["tokens"]) == (pytest.approx(tuned.after["eval_loss/pairs"], abs=1e-5), 9)
    treadle_("export", tuned.run, "--out", tmp_path)
    assert json.loads((tmp_path / "config.json").read_text())["max_position_embeddings"] == 100
    assert treadle_("sample", tmp_path, "--chat", "--prompt", "up", "--temperature", 0).stdout == "down\n"


def test_an_earlier_checkpoint_loads_by_its_folder(tuned):
    early = treadle.load(tuned.run / "checkpoints" / "1").weights["embed"]
    assert 0 < np.abs(early - tuned.base.weights["embed"]).max() < 0.011


def test_the_source_gives_the_architecture_the_recipe_the_running_and_the_user_overrules_both(tuned):
    config = treadle.recipe("gpt2-124m").override({"init_from": str(tuned.run), "model.dropout": 0.1})
    origin = inherit(config.override({"model.rope_theta": 10_000, "model.rope_scaling.factor": 2}))
    model, source = origin.config.model, tuned.base.config.model
    assert model.rope_scaling.factor == 2 and origin.tokenizer.vocab_size == 257
    assert replace(model, rope_scaling=None) == replace(
        source, remat="light", scan=False, init_std=0.02, dropout=0.1, rope_theta=10_000
    )


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model.layers": 4}, r"do not fit the change to model\.layers"),
        ({"data.tokenizer": "other"}, "is not the tokenizer of"),
        ({"init_from": "absent"}, "no folder absent"),
    ],
)
def test_what_the_weights_cannot_serve_is_refused_and_nothing_is_written(
    tuned, changes, message, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    definition = json.loads((tuned.run / "tokenizer" / "tokenizer.json").read_text())
    definition["model"]["vocab"] |= {"a": 98, "b": 97}
    (tmp_path / "other").write_text(json.dumps(definition))
    with pytest.raises(treadle.InputError, match=message):
        treadle.Trainer(treadle.Config().override({"init_from": str(tuned.run)} | changes), "run")
    assert not (tmp_path / "run").exists()


def test_a_rate_for_random_weights_is_refused_unless_it_was_chosen_for_the_model(tmp_path):
    start = {"init_from": str(models.write_model(tmp_path / "model"))}
    for config in (treadle.Config(**start), treadle.recipe("tiny").override(start)):
        with pytest.raises(treadle.InputError, match=r"suits random weights.*finetune.*optim\.lr"):
            treadle.Trainer(config, tmp_path / "run")
        assert not (tmp_path / "run").exists()
        for changes in ({"optim.lr": 0.02}, {"optim": {"lr": 0.02}}):
            assert inherit(config.override(changes)).config.optim.lr == 0.02
    assert inherit(treadle.recipe("finetune").override(start)).config.optim.lr == 5e-5


def test_a_run_may_be_continued_at_its_own_rate_and_no_higher(tuned):
    start = {"init_from": str(tuned.run)}
    assert inherit(treadle.recipe("tiny").override(start)).config.optim.lr == 0.01
    with pytest.raises(treadle.InputError, match=r"optim\.lr=0\.04 suits random weights"):
        inherit(treadle.recipe("speedrun-cpu").override(start))
