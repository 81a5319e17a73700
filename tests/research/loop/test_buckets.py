"""Runs in a bucket, on a real server, against the same runs on a disk."""

import contextlib
import json
import os
import subprocess
import sys
import threading

import bigram
import jax
import numpy as np
import pytest
from models import write_model
from proxy import Proxy
from quizzes import write_quiz
from runs import losses, trained, write_text
from seaweed import BUCKET, KEYS, READER, endpoint

import treadle
from treadle.cli import main
from treadle.errors import InputError
from treadle.parallel.launch.ranks import here
from treadle.research.runs import lock
from treadle.research.runs.index import saved_steps
from treadle.storage import copy_tree, locate

SETTINGS = {"steps": 12, "batch_size": 8, "seq_len": 8, "log_every": 1, "model.type": "bigram:Bigram"}
SETTINGS |= {"optim.name": "adamw", "optim.lr": 0.05, "data.feed": "numpy", "checkpoint.every": 4}
slow = pytest.mark.slow


def config(data, changes=None):
    return treadle.recipe("tiny").override(SETTINGS | {"data.train": str(data)} | (changes or {}))


@pytest.fixture(autouse=True)
def nothing_local_is_made(tmp_path, monkeypatch):
    (work := tmp_path / "work").mkdir()
    monkeypatch.chdir(work)
    yield
    assert not list(work.iterdir())


@pytest.fixture
def command(monkeypatch, capsys):
    def run(*words, status=0):
        monkeypatch.setattr(sys, "argv", ["treadle", *map(str, words)])
        with pytest.raises(SystemExit) as end:
            main()
        said = capsys.readouterr()
        assert end.value.code == status, said.err
        return said.err if status else said.out

    return run


@pytest.fixture(scope="module")
def twins(s3_server, tmp_path_factory):
    """The text, and one run of it on a disk and in the bucket, where it was stopped once."""
    home, run = tmp_path_factory.mktemp("twins"), f"s3://{BUCKET}/twins/lr=0.05"
    text = write_text(home / "text.txt")
    state = trained(treadle.Trainer(config(text), home / "run"))
    with endpoint(s3_server):
        with treadle.Trainer(config(text, {"profile": [2, 2]}), run) as trainer:
            trainer.train(5)
        jax.tree.map(np.testing.assert_array_equal, trained(treadle.Trainer(config(text), run)), state)
    return text, home / "run", locate(run)


@slow
def test_a_run_in_a_bucket_has_the_files_and_losses_of_one_on_a_disk_and_no_key(twins, bucket):
    _, local, run = twins
    assert losses(run) == losses(local) and saved_steps(run) == [5, 8, 12]
    files = {str(file.relative_to(run)): file.read_bytes() for file in run.files()}
    kept = [file for file in local.rglob("*") if file.is_file() and "checkpoints" not in file.parts]
    assert {str(file.relative_to(local)) for file in kept if "tfevents" not in file.name} <= files.keys()
    assert sum("tfevents" in name for name in files) == 2 and any("profile/rank-0" in name for name in files)
    assert b"Resuming from step 5" in files["attempts/2/rank-0.log"]
    assert not any(key.encode() in content for key in KEYS.values() for content in files.values())


@slow
def test_a_key_that_only_reads_serves_every_reader_and_cannot_train(twins, s3_server, command):
    text, local, run = twins
    with endpoint(s3_server, **READER):
        assert "step 12 of 12" in repr(metrics := treadle.Metrics(str(run))) and metrics.plot()
        assert metrics["eval_loss"] == treadle.Metrics(local)["eval_loss"]
        assert command("inspect", run, "--step", 3) == command("inspect", local, "--step", 3)
        (variant,) = json.loads(command("compare", run.parent, "--json"))["variants"]
        assert variant["mean"] == metrics["eval_loss"][12]
        assert treadle.recipe(f"{run}/config.json") == treadle.recipe(local / "config.json")
        weights = [treadle.load(f"{each}/checkpoints/8").weights for each in (run, local)]
        jax.tree.map(np.testing.assert_array_equal, *weights)
        with pytest.raises(InputError, match="access is denied"):
            treadle.Trainer(config(text), run)


@slow
def test_branches_go_between_disks_and_buckets(twins, bucket, tmp_path):
    _, local, run = twins
    other = {"data.train": str(write_text(tmp_path / "other.txt", 1))}
    with pytest.raises(InputError, match="not the same content"):
        treadle.branch(f"{run}/checkpoints/8", other, out=f"{bucket}/a")
    for trunk, out in ((run, f"{bucket}/a"), (local, f"{bucket}/b"), (run, tmp_path / "c")):
        trained(treadle.branch(f"{trunk}/checkpoints/8", out=out))
        assert losses(out) == losses(local)


@slow
def test_a_sweep_in_a_bucket_runs_only_what_is_missing(twins, bucket):
    text, local, _ = twins
    for _ in range(2):
        (trial,) = treadle.sweep(config(text), {"optim.lr": [0.05]}, seeds=1, out=bucket)
    assert trial.status == "done" and losses(trial) == losses(local)
    assert [each.name for each in (trial.path / "attempts").iterdir()] == ["1"]
    treadle.compare(bucket).save(f"{bucket}/report.html")
    assert b"<table" in (locate(bucket) / "report.html").read_bytes()


@pytest.mark.soak
def test_a_sweep_in_a_bucket_is_pruned_and_watched(twins, bucket):
    text, local, _ = twins
    trials = treadle.sweep(config(text), {"optim.lr": [1e-4, 1e-3, 0.05]}, seeds=1, out=bucket, prune=True)
    assert [trial.status for trial in trials] == ["pruned", "done", "done"]
    assert losses(trials[-1]) == losses(local)
    assert [treadle.status(path)["steps_trained"] for path in (bucket, trials[0])] == [3 * 2 + 2 * 11, 2]


@slow
def test_metrics_reach_the_bucket_between_saves_and_a_second_job_is_refused(twins, bucket, monkeypatch):
    monkeypatch.setattr(lock, "EVERY", 0.05)
    arrived = threading.Event()

    class Watch(treadle.Callback):
        def on_step(self, trainer):
            if trainer.step == 3:
                while b'"step": 1' not in (trainer.path / "metrics.jsonl").read_bytes():
                    arrived.wait(0.05)
                assert not saved_steps(bucket) and "not running" not in repr(trainer.metrics)
                with pytest.raises(InputError, match="Another job is writing"):
                    lock.take(trainer.path)
                arrived.set()

    with treadle.Trainer(config(twins[0]), bucket, callbacks=[Watch()]) as trainer:
        trainer.train(3)
    assert arrived.is_set() and "not running" in repr(trainer.metrics)


@slow
def test_what_is_no_run_and_a_store_without_conditions_are_refused(twins, bucket, s3_server):
    (locate(bucket) / "notes.txt").write_bytes(b"mine")
    with pytest.raises(InputError, match=r"holds notes\.txt"):
        treadle.Trainer(config(twins[0]), bucket)
    with pytest.raises(InputError, match="it is a file"):
        treadle.Trainer(config(twins[0]), f"{bucket}/notes.txt")
    with pytest.raises(InputError, match="no such bucket"):
        treadle.Trainer(config(twins[0]), "s3://absent/run")
    with Proxy(s3_server) as proxy, endpoint(proxy.url), pytest.raises(InputError, match="ignores condition"):
        proxy.ignore_conditions = True
        treadle.Trainer(config(twins[0]), f"{bucket}/run")


@slow
def test_a_follower_scores_a_run_in_a_bucket_on_a_task_from_one(twins, bucket, tmp_path, command):
    _, local, original = twins
    copy_tree(original, run := locate(bucket) / "run")
    (task := locate(bucket) / "quiz.jsonl").upload(quiz := write_quiz(tmp_path, 4))
    expected = json.loads(command("eval", local, "--tasks", quiz, "--json"))["tasks"]
    assert json.loads(command("eval", run, "--tasks", task, "--follow", "--json"))["tasks"] == expected
    scores = treadle.Metrics(run)["eval_bits_per_byte/quiz"]
    assert list(scores) == [5, 8, 12] and scores[12] == expected["quiz"]["bits_per_byte"]


@slow
def test_a_model_is_read_from_a_bucket_and_exported_to_one(twins, bucket, tmp_path, command):
    copy_tree(local := write_model(tmp_path / "model"), model := locate(bucket) / "model")
    command("export", model, "--out", out := locate(bucket) / "out")
    command("export", local, "--out", tmp_path / "out")
    assert {file.name: file.read_bytes() for file in out.files()} == {
        file.name: file.read_bytes() for file in (tmp_path / "out").iterdir()
    }
    assert "not an empty folder" in command("export", model, "--out", out, status=2)
    changes = {"data.train": str(twins[0]), "init_from": str(out), "lora.rank": 2, "optim.name": "adamw"}
    changes["optim.ema"] = 0.9
    tuned = treadle.recipe("tiny").override(changes | {"seq_len": 8, "batch_size": 8, "data.feed": "numpy"})
    with treadle.Trainer(tuned, run := f"{bucket}/tuned") as trainer:
        trainer.train(2)
    np.testing.assert_array_equal(*(treadle.load(each).weights["embed"] for each in (run, local)))
    raw, name = treadle.load(f"{run}/checkpoints/2/weights").weights, "layers.mlp.down.kernel"
    assert (raw[name] != treadle.load(run).weights[name]).any()
    command("export", run, "--adapter", "--out", f"{bucket}/adapter")
    assert (locate(bucket) / "adapter/adapter_model.safetensors").is_file()
    (weights := out / "model.safetensors").write_bytes(weights.read_bytes()[:-4])
    with pytest.raises(InputError, match="cut short"):
        treadle.load(out)


@slow
def test_two_processes_with_no_common_folder_are_killed_and_one_resumes(twins, bucket, tmp_path, command):
    text, local, _ = twins
    (locate(bucket) / "raw/text.txt").write_bytes(text.read_bytes())
    command("prepare", f"{bucket}/raw/*.txt", "--out", data := f"{bucket}/prepared", "--workers", 1)
    line = [sys.executable, "-m", "treadle", "train", "--data", data, "--out", run := f"{bucket}/run"]
    line += ["--code", bigram.__file__, "mesh.fsdp=2", *(f"{key}={x}" for key, x in SETTINGS.items())]
    with contextlib.ExitStack() as held:
        ranks, proxies = [], []

        def kill_in_second_save(request):
            if "/checkpoints/8/" in request.path:
                for each in ranks:
                    each.kill()

        for number, rank in enumerate(here(line, {"JAX_NUM_CPU_DEVICES": "1"}, 2)):
            (home := tmp_path / str(number)).mkdir()
            proxies.append(proxy := held.enter_context(Proxy(os.environ["AWS_ENDPOINT_URL"])))
            proxy.rule = kill_in_second_save
            own = {"AWS_ENDPOINT_URL": proxy.url, "TREADLE_CACHE": str(home), "TMPDIR": str(home)}
            ranks.append(
                held.enter_context(subprocess.Popen(line, cwd=home, env=os.environ | rank.environment | own))
            )
            held.callback(ranks[-1].kill)
        assert [rank.wait(300) for rank in ranks] == [-9, -9]
    for number, proxy in enumerate(proxies):
        sent = [each.path for each in proxy.requests if each.method == "PUT" and each.path.endswith(".bin")]
        assert {path.rpartition("/")[2][0] for path in sent} == {str(number)}
    assert saved_steps(run) == [4]
    trainer = treadle.Trainer(config(data), run)
    assert trainer.step == 4
    trained(trainer)
    np.testing.assert_allclose(losses(run), losses(local), rtol=1e-5)


@pytest.mark.parametrize(
    "words",
    ["launch --logs s3://b/logs -- train", "coordcheck --out s3://b/a.png", "train --code s3://b/a.py"],
)
def test_an_option_that_needs_a_disk_refuses_a_url_by_name(words, command):
    assert f"{words.split()[1]} takes a local path" in command(*words.split(), status=2)


@pytest.mark.parametrize("url", ["s3://key:hunter2@b/run", "s3://b/run?X-Amz-Signature=hunter2"])
def test_a_url_with_a_credential_is_refused_without_repeating_it(url, command):
    assert "hunter2" not in command("train", "--out", url, status=2)


def test_launch_gives_hosts_the_endpoint_and_never_a_key(command):
    words = ["launch", "--hosts", "a,b", "--dry-run", "--", "train", "--out", "s3://b/run"]
    said = command(*words)
    assert "--out s3://b/run" in said and os.environ["AWS_ENDPOINT_URL"] in said
    assert not any(key in said for key in KEYS.values())
    assert "holds a key" in command(*words, "--data", "https://h/f?sig=abc", status=2)
