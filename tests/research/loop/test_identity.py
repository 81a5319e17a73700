"""A run, a branch and a sweep notice what has changed under them."""

import json
import random
import shutil
import sys
from pathlib import Path

import models
import numpy as np
import pytest
import quizzes
import rollouts
from runs import config, contents, losses, trained, write_text

import treadle
from treadle import imports
from treadle.errors import InputError
from treadle.research.huggingface import stored

pytestmark = pytest.mark.slow

CODE = """
from dataclasses import dataclass
import treadle

def damp(x):
    return 0.5 * x  # Half.

class Damping(treadle.Block):
    def __call__(self, x, context):
        return damp(super().__call__(x, context))

@dataclass(frozen=True)
class Damped:
    def build(self, config, rngs):
        return Damping(config, rngs)
"""


@pytest.fixture(autouse=True)
def fresh_imports(monkeypatch):
    monkeypatch.setattr(sys, "dont_write_bytecode", True)


def rerun(path):
    """The file as a new process would import it."""
    imports.named_files.pop(path, None)
    sys.modules.pop(path.stem, None)
    return imports.import_file(path)


def block(folder, old="Half", new="Half"):
    (folder / "damped.py").write_text(CODE.replace(old, new))
    return {"model.block": rerun(folder / "damped.py").Damped(), "steps": 4}


def facts(run):
    return json.loads((run / "facts.json").read_text())


def said(capsys):
    return " ".join(capsys.readouterr().err.split())


@pytest.fixture
def text(tmp_path):
    return write_text(tmp_path / "text.txt")


def test_an_edit_is_refused_until_it_is_accepted_and_then_keeps_the_run_apart(tmp_path, text):
    run = tmp_path / "runs/a"
    with treadle.Trainer(config(text, block(tmp_path)), run) as trainer:
        trainer.train(1)
    with treadle.Trainer(config(text, block(tmp_path, "Half", "A comment")), run) as trainer:
        trainer.train(1)
    before, edited = contents(run), config(text, block(tmp_path, "0.5", "0.7"))
    with pytest.raises(InputError, match=r"step 2, this has changed: the code of damp\. .*--accept-changes"):
        treadle.Trainer(edited, run)
    with pytest.raises(InputError, match="the code of damp"):
        treadle.branch(run, out=tmp_path / "branch")
    assert contents(run) == before and not (tmp_path / "branch").exists()
    with pytest.raises(InputError, match="later ones"):
        treadle.Trainer(config(text, block(tmp_path, "0.5 * x", "x[:, ::-1]")), run, accept_changes=True)
    assert "changes" not in facts(run)

    edited = config(text, block(tmp_path, "0.5", "0.7"))
    treadle.Trainer(edited, run, accept_changes=True).close()
    trained(treadle.Trainer(edited, run))
    assert facts(run)["changes"] == [{"step": 2, "what": ["the code of damp"]}]
    trained(treadle.Trainer(edited.override({"seed": 1}), tmp_path / "runs/b"))
    assert "b differs from a in a change after step 2 to the code of damp." in repr(
        treadle.compare(run.parent)
    )


def test_a_trainer_notices_a_cell_that_ran_again_and_stays_open(tmp_path, text):
    with treadle.Trainer(config(text, block(tmp_path)), tmp_path / "run") as trainer:
        trainer.train(1)
        module = sys.modules["damped"]
        kept, module.damp = module.damp, lambda x: x
        with pytest.raises(InputError, match=r"the code of Damping\.__call__"):
            trainer.train(1)
        module.damp = kept
        assert trainer.train(1).rows[-1]["step"] == 2


def test_a_run_that_recorded_no_identity_resumes_and_compares_and_says_so(tmp_path, text, capsys):
    asked = config(text, block(tmp_path))
    for seed in (0, 1):
        with treadle.Trainer(asked.override({"seed": seed}), tmp_path / f"runs/{seed}") as trainer:
            trainer.train(2 if seed else None)
    old = tmp_path / "runs/1"
    (old / "facts.json").write_text(
        json.dumps({k: v for k, v in facts(old).items() if k not in ("code", "tasks")})
    )
    trained(treadle.Trainer(asked.override({"seed": 1}), old))
    assert "did not record its code" in said(capsys)
    comparison = treadle.compare(old.parent)
    assert [len(x.values) for x in comparison.variants] == [2] and "is unknown" in comparison.warnings[0]


def test_a_reward_that_raised_is_mended_with_the_same_command_and_no_other_edit_is(tmp_path):
    files, run, code = rollouts.prepare(tmp_path), tmp_path / "run", tmp_path / "rewards.py"

    def opened(source):
        code.write_text(source)
        rerun(code)
        return treadle.Trainer(rollouts.config(files, {"steps": 6, "data.holdout": 0}), run)

    fragile = "CALLS = []\n" + rollouts.REWARDS.replace("< 4", "< 4 // (CALLS.append(0) or len(CALLS) < 20)")
    with pytest.raises(InputError, match=r"ZeroDivisionError.*Step 2 is saved"), opened(fragile) as trainer:
        trainer.train()
    with opened(rollouts.REWARDS) as trainer:
        trainer.train(1)
    assert facts(run)["changes"] == [{"step": 2, "what": ["the code of short"]}]
    with pytest.raises(InputError, match="the code of short"):
        opened(rollouts.REWARDS.replace("< 4", "< 5"))


def test_a_run_goes_on_after_the_rows_of_its_base_and_knows_that_base(tmp_path, text, capsys):
    base, run = tmp_path / "base", tmp_path / "run"
    tuning = config(text, {"steps": 3, "init_from": str(base), "lora.rank": 2})
    with treadle.Trainer(config(text, {"steps": 8, "checkpoint.keep": 1}), base) as trainer:
        trainer.train(3)
        first, following = trainer.batch(1)["inputs"], [trainer.batch(step)["inputs"] for step in (4, 5)]
        with treadle.Trainer(tuning, run) as tuned:
            np.testing.assert_array_equal(tuned.batch()["inputs"], following[0])
            tuned.train(1)
        with treadle.Trainer(tuning.override({"init_replays": True}), tmp_path / "again") as tuned:
            np.testing.assert_array_equal(tuned.batch()["inputs"], first)
        whole = tuning.override({"lora": None})
        trained(treadle.Trainer(whole, tmp_path / "whole"))
        trainer.train()
    start = facts(run)["start"]
    assert (start["step"], start["rows"]) == (3, 24)
    with treadle.Trainer(tuning, run) as tuned:
        np.testing.assert_array_equal(tuned.batch()["inputs"], following[1])
    assert "has trained on" in said(capsys) and facts(run)["start"] == start

    shutil.rmtree(base)
    treadle.Trainer(tuning, run).close()
    trained(treadle.Trainer(config(text, {"steps": 8, "seed": 1}), base))
    treadle.Trainer(tuning, run).close()
    assert "keeps its own copy" in said(capsys)
    with pytest.raises(InputError, match=f"has changed: the weights of {base}"):
        treadle.Trainer(whole, tmp_path / "whole")


def test_a_hugging_face_base_is_read_once_and_is_known_by_its_content(tmp_path, text, monkeypatch):
    model, reads, read = models.write_model(tmp_path / "model"), [], stored._Entry.read
    monkeypatch.setattr(stored._Entry, "read", lambda entry: reads.append(entry.key) or read(entry))
    asked = config(text, {"steps": 2}).override({"init_from": str(model), "optim.lr": 1e-4})
    with treadle.Trainer(asked, tmp_path / "run") as trainer:
        trainer.train(1)
    treadle.Trainer(asked, tmp_path / "run").close()
    assert reads and len(reads) == len(set(reads))
    models.write_model(model)
    treadle.Trainer(asked, tmp_path / "run").close()
    models.write_model(model, edit=lambda tensors: tensors["model.norm.weight"].put(3, 0))
    with pytest.raises(InputError, match="the weights of"):
        treadle.Trainer(asked, tmp_path / "run")


def test_a_repeated_branch_notices_another_trunk(tmp_path, text):
    trunk, out = tmp_path / "trunk", tmp_path / "branch"
    trained(treadle.Trainer(config(text, {"steps": 2}), trunk))
    trained(treadle.branch(trunk, {"steps": 4}, out=out))
    treadle.sweep(trunk, changes={"steps": 3}, seeds=1, out=tmp_path / "sweep")
    shutil.rmtree(trunk)
    trained(treadle.Trainer(config(text, {"steps": 2, "optim.lr": 1e-2}), trunk))
    with pytest.raises(InputError, match="it was trained again since"):
        treadle.branch(trunk, {"steps": 4}, out=out)
    with pytest.raises(InputError, match="branched from"):
        treadle.sweep(trunk, changes={"steps": 3}, seeds=2, out=tmp_path / "sweep")


def test_a_sweep_keeps_its_base_however_far_that_trains_on(tmp_path, text):
    base, out = tmp_path / "base", tmp_path / "sweep"
    tuning = config(text, {"steps": 2, "init_from": str(base)})
    with treadle.Trainer(config(text, {"steps": 30, "checkpoint.keep": 1}), base) as trainer:
        trainer.train(2)
        treadle.sweep(tuning, {"optim.lr": [3e-3]}, seeds=2, out=out)
        trainer.train()
    trials = treadle.sweep(tuning, {"optim.lr": [3e-3, 1e-9]}, seeds=2, out=out)
    assert {facts(trial.path)["start"]["step"] for trial in trials} == {2}
    assert treadle.compare(out).variants[1].difference > 0

    trained(treadle.Trainer(tuning.override({"optim.lr": 1e-9}), tmp_path / "loose"))
    assert treadle.compare(out, tmp_path / "loose")["loose"].other_changes == [
        "the starting weights (step 30, not 2)"
    ]


def test_no_stale_trial_reaches_a_verdict_whatever_changes_under_a_finished_sweep(tmp_path):
    """After each change the sweep is repeated, and then grown without its baseline being named."""
    draw = random.Random(0)
    text, quiz, model = tmp_path / "text.txt", tmp_path / "quiz.jsonl", tmp_path / "model"
    settings = models.LLAMA | {"num_hidden_layers": 1}

    def write(change=None):
        def edit(tensors):
            if change == "weight":
                tensor = tensors[draw.choice(sorted(tensors))]
                tensor.put(draw.randrange(tensor.size), 1.5)

        write_text(text, draw.randrange(1, 99) if change == "text" else 0)
        items = quizzes.items(4)
        items[draw.randrange(4)]["answer"] ^= change == "task"
        quizzes.write_lines(quiz, items)
        models.write_model(model, settings, edit=edit)
        edits = {"code": ("0.5", f"0.{draw.randrange(6, 10)}"), "comment": ("Half", f"{draw.random()}")}
        own = block(tmp_path, *edits.get(change, ())) | {
            "steps": 2,
            "eval.tasks": [str(quiz)],
            "eval.delimiter": "",
        }
        return config(text).override({"init_from": str(model), "optim.lr": 1e-4} | own)

    finished = tmp_path / "finished"
    treadle.sweep(write(), {"optim.lr": [1e-4]}, seeds=2, out=finished)
    for change in draw.sample(["text", "task", "weight", "code", "comment"], 5):
        out, asked = Path(shutil.copytree(finished, tmp_path / change)), write(change)
        if change == "comment":
            trials = treadle.sweep(asked, {"optim.lr": [1e-4, 1e-2]}, seeds=2, out=out)
            assert losses(trials[0].path) == losses(finished / "optim.lr=0.0001/seed-0")
            assert treadle.compare(out).variants[1].interval
            continue
        with pytest.raises(InputError, match=r"holds a different experiment|has other weights"):
            treadle.sweep(asked, {"optim.lr": [1e-4, 1e-2]}, seeds=2, out=out)
        if change != "weight":
            treadle.sweep(asked, {"optim.lr": [1e-2]}, seeds=2, out=out)
            grown = treadle.compare(
                out, metric="eval_acc/quiz" if change == "task" else "eval_loss"
            ).variants[1]
            assert (grown.verdict, grown.interval) == ("inconclusive", None), change
            assert "no verdict" in grown.note or "other items" in grown.note
