import json
import shlex

import numpy as np
import pytest
from runs import SETTINGS, arguments, losses, write_text

from treadle.parallel.cluster import gpus
from treadle.research.runs.index import saved_steps
from treadle.research.runs.metrics import read_metrics


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    return write_text(tmp_path_factory.mktemp("text") / "text.txt")


@pytest.fixture(scope="module")
def alone(cli, text, tmp_path_factory):
    """The losses of one process with four devices."""
    out = tmp_path_factory.mktemp("alone")
    cli(*arguments(text, out, "--devices=4"))
    return losses(out)


def test_a_dry_run_prints_each_ranks_command_and_starts_nothing(cli, tmp_path):
    done = cli("launch", "--processes=2", "--dry-run", "--", "train", "--data", "it's here", cwd=tmp_path)
    assert [shlex.split(line)[-3:] for line in done.stdout.splitlines()] == [
        ["train", "--data", "it's here"]
    ] * 2
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ("--nodes=2 -- train", "only with --slurm"),
        ("--processes=2 -- trian", "Did you mean train"),
        ("--slurm -- train stepz=3", "Did you mean steps"),
        ("--slurm -- train --data missing.txt", "missing.txt"),
    ],
)
@pytest.mark.slow
def test_a_mistake_is_met_before_anything_is_queued(cli, tmp_path, words, said):
    assert said in cli("launch", *words.split(), status=2, cwd=tmp_path).stderr
    assert list(tmp_path.iterdir()) == []


@pytest.mark.slow
def test_two_processes_of_two_devices_through_dali_match_one_of_four(cli, text, alone, tmp_path):
    cli(
        "launch",
        "--processes=2",
        "--devices=2",
        "--",
        *arguments(text, tmp_path, "data.feed=dali", "mesh.fsdp=2"),
    )
    np.testing.assert_allclose(losses(tmp_path), alone, rtol=0, atol=1e-4)


@pytest.mark.soak
@pytest.mark.slow
def test_a_run_begun_on_four_processes_and_finished_on_two_and_one_matches(cli, text, alone, tmp_path):
    for processes, more in (
        (4, ["mesh.fsdp=4", "--stop-at=7"]),
        (2, ["microbatches=2", "--stop-at=14"]),
        (1, []),
    ):
        cli("launch", f"--processes={processes}", "--devices=1", "--", *arguments(text, tmp_path, *more))
    np.testing.assert_allclose(losses(tmp_path), alone, rtol=0, atol=1e-4)
    assert "already at step 20" in cli(*arguments(text, tmp_path, "--stop-at=3")).stderr


SCRIPT = """
import json, sys, time
import jax, treadle
from treadle.research.training import evaluation

class Dawdle(treadle.Callback):
    def on_step(self, trainer):
        time.sleep(0.3 * jax.process_index())

config = treadle.recipe("tiny").override(json.loads(sys.argv[1]))
timed = config.override({"checkpoint.minutes": 0.01, "checkpoint.keep": 0})
with treadle.Trainer(timed, "timed", callbacks=[Dawdle()]) as trainer:
    trainer.train()
with treadle.Trainer(config, "run", callbacks=[Dawdle()]) as trainer:  # Saves would shorten its windows.
    trainer.train()
    held = trainer.corpus.validation[""]
    program, weights = trainer.program, trainer.state["weights"]
    print(evaluation.score(program, program.objective, weights, held, trainer.tokenizer).tokens)
"""


@pytest.mark.slow
def test_in_a_launched_script_a_slow_rank_shows_saves_are_timed_and_each_token_counts_once(
    cli, text, tmp_path
):
    (tmp_path / "script.py").write_text(SCRIPT)
    (tmp_path / "held.txt").write_text("x" * 149)  # A batch of 128 targets, then rows for rank 0 alone.
    settings = SETTINGS | {
        "data.train": str(text),
        "data.validation": "held.txt",
        "steps": 10,
        "log_every": 5,
    }
    done = cli(
        "launch", "--processes=2", "--devices=1", "--", "script.py", json.dumps(settings), cwd=tmp_path
    )
    assert done.stdout.split()[-1] == "149"  # Each byte after the first, and the end of the text.
    rows = [row for row in read_metrics(tmp_path / "run") if "loss" in row and row["step"] > 1]
    assert [(row["slowest_rank"], row["slowest_rank_lag"] > 0.1) for row in rows] == [(1, True)] * 2
    assert len(saved_steps(tmp_path / "timed")) > 1


@pytest.mark.gpu
def test_a_process_for_each_gpu_matches_one_process_with_them_all(
    cli, text, tmp_path, gpu_environment, gpu_platform
):
    count = len(gpus.allocated()) if gpu_platform == "gpu" else 2
    if count < 2:
        pytest.skip("needs two NVIDIA GPUs")
    for name, processes in (("one", 1), ("each", count)):
        simulated = [f"--devices={count // processes}"] if gpu_platform == "cpu" else []
        run = arguments(text, tmp_path / name, "precision=fp32")
        cli("launch", f"--processes={processes}", *simulated, "--", *run, env=gpu_environment)
    np.testing.assert_allclose(losses(tmp_path / "each"), losses(tmp_path / "one"), rtol=0, atol=1e-4)
