"""`eval.tasks` during training, and a job that follows a run."""

import json
import os
import shutil
import signal
from unittest.mock import Mock

import jobs
import models
import pytest
import quizzes
import runs
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import treadle
from treadle.cli.eval import command
from treadle.research.config.run import load_config
from treadle.research.evaluation import results
from treadle.research.inference.language_model import LanguageModel
from treadle.research.loop import following
from treadle.research.runs.folder import RunFolder

pytestmark = pytest.mark.slow

BITS = "eval_bits_per_byte/quiz"


@pytest.fixture(scope="module", autouse=True)
def one_device():
    with models.devices(1):
        yield


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("benchmarks")
    runs.write_text(folder / "text.txt")
    quizzes.write_quiz(folder)
    return folder


def settings(folder):
    return {"eval.tasks": [str(folder / "quiz.jsonl")], "eval.tasks_every": 8, "checkpoint.every": 8}


def train(folder, out, changes=None, steps=None, **options):
    config = runs.config(folder / "text.txt", settings(folder) | (changes or {}))
    with treadle.Trainer(config, out, **options) as trainer:
        return trainer.train(steps)


def losses(run):
    return [treadle.Metrics(run)[name] for name in ("loss", "eval_loss")]


def log_probs(folder):
    return [each[0] for item in results.read(folder, "quiz").items for each in item["responses"]]


def board(folder):
    return {each.step: each.value for each in EventAccumulator(str(folder)).Reload().Scalars(BITS)}


@pytest.fixture(scope="module")
def scored(folder):
    return train(folder, folder / "scored")


@pytest.fixture(scope="module")
def plain(folder):
    return train(folder, folder / "plain", {"eval.tasks": []})


def test_scoring_leaves_the_losses_as_they_were_and_reaches_tensorboard(scored, plain):
    assert losses(scored.run) == losses(plain.run)
    assert list(scored[BITS]) == list(scored["eval_acc_stderr/quiz"]) == [8, 16, 20]
    assert board(scored.run / "tensorboard") == pytest.approx(scored[BITS])


def test_the_command_gives_a_checkpoint_the_scores_that_it_had_live(scored, folder, tmp_path, capsys):
    command(str(scored.run / "checkpoints/8"), tasks=[str(folder / "quiz.jsonl")], out=tmp_path, json=True)
    found = json.loads(capsys.readouterr().out)["tasks"]["quiz"]
    assert (found["acc"], found["items"]) == (scored["eval_acc/quiz"][8], 12)
    assert log_probs(tmp_path) == pytest.approx(log_probs(scored.run / "tasks/8"), abs=1e-5)


def test_with_a_moving_average_it_is_the_average_that_is_scored(scored, folder, tmp_path):
    live = train(folder, tmp_path, {"optim.ema": 0.9})[BITS][20]
    found = treadle.evaluate_tasks(treadle.load(tmp_path), folder / "quiz.jsonl")
    assert live == pytest.approx(found["quiz"]["bits_per_byte"], rel=1e-5)
    assert live != pytest.approx(scored[BITS][20], rel=1e-3)


def test_two_processes_with_a_mesh_score_as_one_device_and_outlive_a_failure_on_one(scored, folder, tmp_path):
    changes = runs.SETTINGS | settings(folder) | {"data.train": str(folder / "text.txt")}
    code = f"""
        import treadle
        from treadle.research.inference.language_model import LanguageModel
        score = LanguageModel.score
        def failing(*arguments, **options):
            found = score(*arguments, **options)
            return 1 / 0 if rank == 1 and trainer and trainer.step == 16 else found
        LanguageModel.score, trainer = failing, None
        config = treadle.recipe("tiny").override({changes | {"mesh.fsdp": 2, "mesh.tensor": 2}})
        with treadle.Trainer(config, {str(tmp_path)!r}) as trainer:
            trainer.train()
    """
    done = jobs.run_ranks(code, env={"JAX_NUM_CPU_DEVICES": "2"})
    jobs.results(done)
    assert "no scores for step 16. ZeroDivisionError" in done[0].stderr
    assert list(treadle.Metrics(tmp_path)[BITS]) == [8, 20]
    assert log_probs(tmp_path / "tasks/20") == pytest.approx(log_probs(scored.run / "tasks/20"), abs=1e-4)


def test_a_mistake_stops_the_run_before_step_1(folder, tmp_path):
    (tmp_path / "broken.jsonl").write_text("{")
    with pytest.raises(treadle.InputError, match="line 1"):
        train(folder, tmp_path / "run", {"eval.tasks": [tmp_path / "broken.jsonl"]})
    with pytest.raises(treadle.InputError, match="line 1"):
        config = runs.config(folder / "text.txt", {"eval.tasks": [tmp_path / "broken.jsonl"]})
        treadle.sweep(config, {"optim.lr": [1e-3, 1e-2]}, out=tmp_path / "run")
    assert not list(tmp_path.glob("run/*"))
    long = quizzes.write_lines(tmp_path / "long.jsonl", [{"context": "", "choices": ["a" * 17], "answer": 0}])
    with pytest.raises(treadle.InputError, match="17 tokens"):
        train(folder, tmp_path / "run", {"eval.tasks": [long]})
    assert not treadle.Metrics(tmp_path / "run").rows


def test_later_failures_cost_only_their_scores_and_the_last_are_made_up(
    scored, folder, tmp_path, monkeypatch, capsys
):
    changes, out = {"eval.tasks": [quizzes.write_quiz(tmp_path)]}, tmp_path / "run"
    train(folder, out, changes, steps=4)
    with monkeypatch.context() as patch:
        patch.setattr(LanguageModel, "score", lambda *_, **__: bytearray(2**60))
        train(folder, out, changes, steps=6)
    assert "no scores for step 8. MemoryError" in capsys.readouterr().err
    (tmp_path / "quiz.jsonl").unlink()
    assert not train(folder, out, changes)[BITS]
    assert "goes on without eval.tasks" in capsys.readouterr().err
    quizzes.write_quiz(tmp_path)
    assert train(folder, out, changes)[BITS] == {20: scored[BITS][20]}
    assert losses(out) == losses(scored.run)


def test_a_resume_with_other_items_says_that_its_scores_do_not_compare(scored, folder, tmp_path, capsys):
    train(folder, shutil.copytree(scored.run, tmp_path / "run"), {"eval.limit": 4})
    assert "eval.limit changed at step 20" in capsys.readouterr().err
    assert len(results.read(tmp_path / "run/tasks/20", "quiz").items) == 4


def test_scoring_that_keeps_killing_the_job_is_left_to_the_last_step(folder, tmp_path, monkeypatch, capsys):
    train(folder, tmp_path, steps=4)
    with monkeypatch.context() as patch:
        patch.setattr(LanguageModel, "score", lambda *_, **__: exit())
        for _ in range(2):
            with pytest.raises(SystemExit):
                train(folder, tmp_path)
    assert list(train(folder, tmp_path)[BITS]) == [20]
    assert "2 jobs in a row ended while scoring" in capsys.readouterr().err


def test_a_signal_does_not_wait_for_scores_and_the_resume_gives_them(scored, folder, tmp_path):
    class Preempt(treadle.Callback):
        def on_step(self, trainer):
            if trainer.step == 8:
                os.kill(os.getpid(), signal.SIGTERM)

    with pytest.raises(treadle.Preempted):
        train(folder, tmp_path, callbacks=[Preempt()])
    assert not treadle.Metrics(tmp_path)[BITS]
    assert train(folder, tmp_path)[BITS] == scored[BITS]


def test_a_follower_scores_each_checkpoint_once_as_it_appears(
    scored, plain, folder, tmp_path, monkeypatch, capsys
):
    run, options = tmp_path / "run", {"tasks": [str(folder / "quiz.jsonl")], "follow": True, "json": True}
    shutil.copytree(plain.run, run)
    waiting = [(run / "checkpoints" / step).rename(tmp_path / step) for step in ("20", "16", "8")]

    def sleep(seconds):
        """Each time that the follower waits, the run saves."""
        saved = waiting.pop()
        saved.rename(run / "checkpoints" / saved.name)

    monkeypatch.setattr(following, "sleep", sleep)
    for _ in range(2):
        command(str(run), **options)
        assert list(json.loads(capsys.readouterr().out)["steps"]) == ["8", "16", "20"]
    assert [row["step"] for row in treadle.Metrics(run).rows if BITS in row] == [8, 16, 20]
    assert treadle.Metrics(run)[BITS] == pytest.approx(scored[BITS], rel=1e-5)
    assert board(run / "tasks/tensorboard") == pytest.approx(scored[BITS], rel=1e-5)
    assert (run / "metrics.jsonl").read_bytes() == (plain.run / "metrics.jsonl").read_bytes()
    assert treadle.compare(run, scored.run, metric="eval_acc/quiz").variants[1].note.startswith("identical")
    with pytest.raises(treadle.InputError, match="other items or settings"):
        command(str(run), **options, limit=3)


def test_a_follower_tells_of_what_it_missed_and_leaves_a_run_that_stopped(plain, folder, tmp_path, capsys):
    run = shutil.copytree(plain.run, tmp_path / "run")
    shutil.rmtree(run / "checkpoints/16")
    config = json.loads((run / "config.json").read_text())
    (run / "config.json").write_text(json.dumps(config | {"steps": 30}))
    command(str(run), tasks=[str(folder / "quiz.jsonl")], follow=True, wait=0)
    said = capsys.readouterr()
    assert "checkpoint of step 16" in said.err and "no checkpoint after step 20 of 30" in said.err
    assert "Step 20" in said.out and "±" in said.out


def test_a_follower_scores_again_what_a_rewind_undid(scored, plain, folder, tmp_path, monkeypatch):
    run = shutil.copytree(plain.run, tmp_path / "run")
    shutil.move(run / "checkpoints/20", tmp_path)
    shutil.move(run / "checkpoints/16", tmp_path)
    shutil.copytree(run / "checkpoints/8", run / "checkpoints/16")

    def rewind_and_finish(seconds):
        assert treadle.Metrics(run)[BITS][16] == pytest.approx(scored[BITS][8], rel=1e-5)
        shutil.rmtree(run / "checkpoints/16")
        RunFolder(run).amend({"rewinds": [[12, 1]]})
        treadle.Trainer(load_config(run / "config.json"), run).close()
        assert list(treadle.Metrics(run)[BITS]) == [8]
        for step in ("16", "20"):
            shutil.move(tmp_path / step, run / "checkpoints")

    monkeypatch.setattr(following, "sleep", rewind_and_finish)
    command(str(run), tasks=[str(folder / "quiz.jsonl")], follow=True)
    assert treadle.Metrics(run)[BITS] == pytest.approx(scored[BITS], rel=1e-5)


def test_wandb_gets_the_scores_of_a_run_and_of_its_follower(folder, tmp_path, monkeypatch):
    logged = {}

    def init(name, **_):
        rows = logged.setdefault(name, [])
        return Mock(log=rows.append)

    monkeypatch.setattr("wandb.init", init)
    metrics = train(folder, tmp_path / "run", {"wandb": "project", "eval.tasks_every": 0})
    command(str(metrics.run), tasks=[str(folder / "quiz.jsonl")], follow=True)
    found = {name: {row["step"]: row[BITS] for row in rows if BITS in row} for name, rows in logged.items()}
    assert found == {"run": {20: metrics[BITS][20]}, "run/tasks": {n: metrics[BITS][n] for n in (8, 16)}}
