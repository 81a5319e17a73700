"""Whole runs with an environment, and on-policy distillation."""

import itertools
import json
import os
import re
import signal
import threading
from pathlib import Path

import jax
import jobs
import models
import numpy as np
import pytest
import reference
import rollouts
import small
from scipy.special import log_softmax

import treadle
from treadle.experiments.examples import calculator
from treadle.research.objectives.grpo import rollouts as groups
from treadle.research.runs.index import saved_steps
from treadle.research.training.program import Program

pytestmark = pytest.mark.slow


def other_model(folder):
    def shifted(tensors):
        tensors["lm_head.weight"] *= 2

    return str(models.write_model(folder / "other", rollouts.MODEL, edit=shifted))


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    return rollouts.with_turns(tmp_path_factory.mktemp("turns"))


def test_on_the_same_episodes_the_loss_and_its_gradient_are_trls(files, tmp_path, monkeypatch):
    other, played, rows_of = other_model(tmp_path), [], groups.rows_of
    monkeypatch.setattr(
        groups, "rows_of", lambda episodes, play: played.extend(episodes) or rows_of(episodes, play)
    )
    config = rollouts.config(files, {"batch_size": 16, "objective": {"beta": 0.1, "reference": other}})
    with models.devices(1), treadle.Trainer(config, tmp_path / "run") as trainer:
        batch, weights = trainer.batch(), trainer.state["weights"]
    assert {*batch["turns"]} == {1, 2, 3} and 0 < batch["truncated"].mean() < 1
    assert 0 < np.isnan(batch["reward/odd"]).mean() < 1
    episodes = [
        {"record": x.prompt.record, "messages": x.messages, "replies": [reply.tokens for reply in x.replies]}
        for x in played
    ]
    options = {"num_generations": 4, "temperature": 0.8, "beta": 0.1, "mask_truncated_completions": True}
    job = {"model": files["init_from"], "reference": other, "episodes": episodes, "options": options}
    job |= {"rewards": files["objective.rewards"].partition(":")[0], "losses": ["dapo", "grpo"]}
    (tmp_path / "job.json").write_text(json.dumps(job))
    script = Path(rollouts.__file__).with_name("reference_episodes.py")
    reference.reference(
        "import contextlib, runpy\n"
        f"with contextlib.redirect_stdout(sys.stderr): runpy.run_path({str(script)!r})\nprint(0)",
        str(tmp_path),
    )

    for name, expected in json.loads((tmp_path / "results.json").read_text()).items():
        config = trainer.config.override({"objective.normalize": name})
        program = Program(config, jax.devices()[:1], frozen={"reference": config.model})
        with program.network.tracing():
            metrics, actual = jax.jit(program._gradients)(
                weights, trainer.program.frozen, batch, program._settings(0)[0]
            )
        assert {key: float(metrics[key]) for key in expected} == pytest.approx(expected, rel=1e-4, abs=1e-6)
        with models.devices(1):
            gradients = treadle.load(tmp_path / name).weights
        assert max(small.relative_error(actual[key], x) for key, x in gradients.items()) < 1e-4


@pytest.mark.parametrize("ranks", [2, pytest.param(1, marks=pytest.mark.soak)])
def test_losses_are_the_same_across_a_kill_though_answers_come_at_other_times(files, ranks, tmp_path):
    """There are fewer rows of the cache than episodes. Step 4 uses episodes that the checkpoint holds."""
    keys = rollouts.SETTINGS | files | {"steps": 6, "checkpoint.every": 3, "eval.every": 0, "data.holdout": 0}
    keys |= {"objective.iterations": 2, "objective.cache_tokens": 3 * 96}
    start = f"""
        import treadle
        config = treadle.recipe("grpo").override({keys!r})
    """
    killed = """
        class Kill(treadle.Callback):
            def on_step(self, trainer):
                if trainer.step == 5:
                    trainer.attempt.checkpoints.wait()
                    group.barrier()
                    os.kill(os.getpid(), signal.SIGKILL)
        treadle.Trainer(config, "run", callbacks=[Kill()]).train()
    """
    finished = """
        for name in ("run", "whole"):
            with treadle.Trainer(config, name) as trainer:
                trainer.train()
    """
    for rank in jobs.run_ranks(start + killed, ranks, cwd=tmp_path):
        assert rank.returncode in (-signal.SIGKILL, 1) and saved_steps(tmp_path / "run") == [3], rank.stderr
    jobs.results(jobs.run_ranks(start + finished, 1, cwd=tmp_path))
    resumed, whole = (rollouts.numbers(tmp_path / name) for name in ("run", "whole"))
    assert (
        len(whole) == 6
        and min(row["turns"] for row in whole) > 1
        and min(row["grad_norm"] for row in whole) > 0
    )
    assert resumed == (whole if ranks == 1 else [pytest.approx(row, rel=1e-4, abs=1e-5) for row in whole])
    [sample, *_] = json.loads((tmp_path / "whole/completions/1.json").read_text())["samples"]
    assert [message["role"] for message in sample["messages"][:3]] == ["system", "user", "assistant"]


@pytest.mark.parametrize("turns", [False, pytest.param(True, marks=pytest.mark.soak)])
def test_a_student_learns_its_teachers_logits_on_what_it_wrote_itself(files, turns, tmp_path):
    other = other_model(tmp_path)
    objective = {"name": "distill", "teacher": other, "on_policy": True, "kl": "reverse", "max_tokens": 9}
    objective |= {"chat": True, "environment": files["objective.environment"] if turns else None}
    keys = {key: x for key, x in (rollouts.SETTINGS | files).items() if not key.startswith("objective")}
    keys |= {"objective": objective, "data.holdout": 0.3, "optim.lr": 5e-3, "steps": 40, "eval.every": 0}
    config = treadle.recipe("finetune").override(keys)
    with models.devices(1):
        with treadle.Trainer(config, tmp_path / "run") as trainer:
            batch, before = trainer.batch(), trainer.evaluate()
            trainer.train(3)
        student, teacher = (
            log_softmax(treadle.load(name).logits(batch["inputs"]).astype(float), -1)
            for name in (files["init_from"], other)
        )
        for name in ("run", "whole"):
            with treadle.Trainer(config, tmp_path / name) as trainer:
                metrics = trainer.train()
    kl = (np.exp(student) * (student - teacher)).sum(-1)
    assert metrics["loss"][1] == pytest.approx(kl[batch["weights"] > 0].mean(), rel=1e-4)
    stretches = [sum(weight for weight, _ in itertools.groupby(row.tolist())) for row in batch["weights"]]
    assert (max(stretches) > 1) == turns and (batch["length"] == batch["weights"].sum(1)).all()
    assert metrics["eval_loss"][40] < 0.9 * before["eval_loss"] and 1 < before["eval_length"] <= 27
    assert rollouts.numbers(tmp_path / "run") == rollouts.numbers(tmp_path / "whole")


@pytest.mark.soak
def test_the_example_learns_to_call_its_calculator(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    with models.devices(1):
        calculator.main({})
    before, after = map(float, re.findall(r"([\d.]+)%", capsys.readouterr().out))
    assert before < 30 and after > 90 and treadle.Metrics("runs/calculator/grpo")["eval_turns"][40] > 1.9


@pytest.mark.soak
def test_a_signal_during_a_slow_reward_saves_the_steps_so_far_and_no_score_is_made_up(tmp_path):
    over, calls = threading.Event(), itertools.count(1)

    def judge(completion, record):
        if next(calls) == 9:  # The first of the second step.
            os.kill(os.getpid(), signal.SIGTERM)
            over.wait(60)
        return len(completion)

    files = {key: x for key, x in rollouts.prepare(tmp_path).items() if "reward" not in key}
    config = rollouts.config(files, {"objective.rewards": [judge]})
    with models.devices(1), treadle.Trainer(config, tmp_path / "run") as trainer:
        with pytest.raises(treadle.Preempted, match="saved step 1"):
            trainer.train()
        over.set()
    assert saved_steps(tmp_path / "run") == [1]

    config = config.override(
        {"objective.rewards": [lambda text, record: None], "objective.skip_unscored": True}
    )
    with (
        models.devices(1),
        treadle.Trainer(config, tmp_path / "unscored") as trainer,
        pytest.raises(treadle.InputError, match="None for all 8 held-out prompts"),
    ):
        trainer.evaluate()
