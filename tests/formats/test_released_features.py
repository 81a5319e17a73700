"""What release d40eeb3 stored goes on, by the same command, to what that release recorded.

Never rewrite the archive. Several of its runs are ones that today's defaults would refuse or change, and no
run's tokens are in the cache.

make.py          the script that wrote the rest
expected.json    each run's and each sweep's command, its metrics once finished, and its batches' hashes
runs/NAME/       a run that was stopped part of the way
bucket/          the objects of another, which was in a bucket
sweeps/NAME/     a sweep with one of its two seeds
"""

import hashlib
import json
import shlex
import sys
import tarfile
from pathlib import Path

import models
import pytest
from seaweed import upload

import treadle
from treadle.cli import main
from treadle.experiments.ablation.workers import WORKER
from treadle.research.evaluation import results
from treadle.research.loop.experiment import resolve_stored, stored_config
from treadle.research.runs.index import saved_steps
from treadle.research.runs.metrics import read_metrics
from treadle.storage import locate

pytestmark = pytest.mark.slow
ARCHIVE = Path(__file__).with_name("features-d40eeb3.tar.xz")
with tarfile.open(ARCHIVE) as archive:
    RUNS, SWEEPS = json.load(archive.extractfile("expected.json")).values()


@pytest.fixture(autouse=True)
def unpacked(tmp_path, monkeypatch):
    here = tmp_path.resolve() / "here"
    with tarfile.open(ARCHIVE) as archive:
        archive.extractall(here, filter="data")
    for file in (*here.rglob("branch.json"), *here.rglob("sweep.json")):
        file.write_text(file.read_text().replace("@HERE@", str(here)))
    monkeypatch.chdir(here)
    monkeypatch.setenv("TREADLE_CACHE", str(tmp_path / "cache"))
    with models.devices(1):
        yield


@pytest.fixture
def repeat(monkeypatch):
    def run(command, status=0):
        monkeypatch.setattr(sys, "argv", ["treadle", *shlex.split(command)])
        with pytest.raises(SystemExit) as end:
            main()
        assert (end.value.code or 0) == status

    return run


def assert_as_recorded(run, expected):
    rows = read_metrics(locate(run))
    assert len(rows) == len(expected)
    for row, recorded in zip(rows, expected, strict=True):
        assert {name: row[name] for name in recorded} == pytest.approx(recorded, rel=1e-4, abs=1e-6)


def batch_hashes(run):
    config = stored_config(run)
    batches, hashes = resolve_stored(run, config).corpus.train, []
    for step in range(config.steps):
        arrays = batches.read_arrays(step, range(config.batch_size))
        exact = [arrays[name].astype("<i8").tobytes() for name in sorted(arrays) if name != "images"]
        hashes.append(hashlib.sha256(b"".join(exact)).hexdigest()[:16])
    return hashes


@pytest.mark.parametrize("name", [name for name in RUNS if name != "bucket"])
def test_the_command_that_began_a_run_finishes_it_as_its_release_did(name, repeat, capsys):
    run, folder = RUNS[name], Path(RUNS[name]["folder"]).absolute()
    repeat(run["command"])
    assert f"Resuming from step {run['stopped']}" in capsys.readouterr().err
    assert_as_recorded(folder, run["metrics"])
    assert stored_config(folder).to_dict()["rewinds"] == run["rewinds"]
    if "batches" in run:
        assert batch_hashes(folder) == run["batches"]
    repeat(run["command"])  # Its config.json is today's by now.
    assert "Nothing to do" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["long-chats", "tiny"])
def test_a_runs_config_gives_it_again_from_step_0(name):
    with treadle.Trainer(treadle.recipe(f"runs/{name}/config.json"), "again") as trainer:
        found = trainer.train()["loss"]
    expected = {row["step"]: row["loss"] for row in RUNS[name]["metrics"] if "loss" in row}
    assert found == pytest.approx(expected, rel=1e-5)


def test_a_run_in_a_bucket_goes_on(bucket, repeat):
    run = upload(Path("bucket"), bucket)
    assert saved_steps(run) == [RUNS["bucket"]["stopped"]]
    repeat(RUNS["bucket"]["command"].replace("@BUCKET@", bucket))
    assert_as_recorded(run, RUNS["bucket"]["metrics"])
    assert batch_hashes(run) == RUNS["bucket"]["batches"]


@pytest.mark.parametrize("name", SWEEPS)
def test_a_sweep_gains_a_seed_that_compares_with_its_first(name, repeat, monkeypatch):
    monkeypatch.setenv(WORKER, "0")  # So that it trains in this process.
    for _ in range(2):
        repeat(f"{SWEEPS[name]['command']} --seeds 2")
    for run, expected in SWEEPS[name]["metrics"].items():
        assert_as_recorded(run, expected)
    comparison = treadle.compare(f"sweeps/{name}")
    has_base = "init_from" in SWEEPS[name]["command"]  # Which weights that gave, the release did not record.
    assert ["is unknown" in warning for warning in comparison.warnings] == ([True] if has_base else [])
    assert [len(each.values) for each in comparison.variants] == [2] * (len(SWEEPS[name]["metrics"]) // 2)


def test_a_tasks_results_have_their_items_and_the_scores_that_were_logged():
    result = results.read(Path("runs/tasks/tasks/2"), "quiz")
    [logged] = (row for row in RUNS["tasks"]["metrics"] if row["step"] == 2 and "eval_acc/quiz" in row)
    assert len(result.items) == 4
    assert {"step": 2} | results.row_of([result]) == logged


@pytest.mark.parametrize("name", ["chats", "images"])
def test_a_dataset_passes_its_checksums_until_it_is_damaged(name, repeat):
    repeat(f"inspect datasets/{name} --verify")
    shard = Path("datasets", name, "shards/00000.tokens")
    shard.write_bytes(shard.read_bytes()[::-1])
    repeat(f"inspect datasets/{name} --verify", status=2)
