import json
import os
import shutil
import signal
import subprocess
import sys
import time

import bigram
import pytest
from ablations import small_arguments

import treadle
from treadle.experiments.ablation.folder import SweepFolder, Trial
from treadle.experiments.ablation.workers import environments

FATAL = """
import dataclasses, os, signal

@dataclasses.dataclass(frozen=True)
class Fatal:
    def build(self):
        os.kill(os.getpid(), signal.SIGUSR1)
"""


def test_each_worker_gets_gpus_of_its_own():
    given = [f"GPU-{letter}" for letter in "abcd"]
    assert [each["CUDA_VISIBLE_DEVICES"] for each in environments(2, given)] == ["GPU-a,GPU-b", "GPU-c,GPU-d"]
    with pytest.raises(treadle.InputError, match="3 workers cannot share 4"):
        environments(3, given)


def test_a_death_in_a_trial_is_known_though_another_worker_took_over_first(tmp_path, monkeypatch):
    trial = Trial("variant", 0, tmp_path / "seed-0")
    for pid in (101, 102):
        with monkeypatch.context() as patch:
            patch.setattr(os, "getpid", lambda pid=pid: pid)
            trial.record("started")
    assert [(trial.started_by(pid), trial.was_taken_from(pid)) for pid in (101, 102)] == [
        (False, True),
        (True, False),
    ]


def test_the_command_refuses_a_misspelt_key(tmp_path, cli):
    done = cli(
        "sweep", "tiny", "optim.lr=1,2", "--variant", "a model.widht=8", "--out", tmp_path / "out", status=2
    )
    assert "Did you mean model.width" in done.stderr
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
def test_two_workers_run_each_trial_once_as_train_would_and_outlive_a_killed_one(tmp_path, cli):
    (tmp_path / "mine.py").write_text(FATAL)
    (tmp_path / "sweep").mkdir()
    common = small_arguments(tmp_path)
    variants = ["--variant=slow optim.lr=1e-6", "--variant=fatal loss.type=mine:Fatal", "--code=mine.py"]
    done = cli(
        "sweep", *common, *variants, "--seeds", 2, "--workers", 2, "--out", "sweep", "--json", cwd=tmp_path
    )
    assert [each["verdict"] == "failed" for each in json.loads(done.stdout)["variants"]] == [
        False,
        False,
        True,
    ]
    trials = SweepFolder(tmp_path / "sweep").trials()
    assert [trial.status for trial in trials] == ["done"] * 4 + ["crashed"] * 2
    assert f"signal {signal.SIGUSR1:d}" in trials[-1].error
    assert all(len(list((trial.path / "attempts").iterdir())) == 1 for trial in trials[:4])
    assert (tmp_path / "sweep/report.html").exists()

    cli("train", *common, "optim.lr=1e-6", "seed=1", "--out", "alone", cwd=tmp_path)
    for name in ("loss", "eval_loss"):
        assert treadle.Metrics(tmp_path / "alone")[name] == trials[3].metrics[name]


@pytest.mark.soak
def test_ctrl_c_saves_the_trial_and_exits_with_75(tmp_path):
    arguments = [
        "sweep",
        "steps=100000",
        *small_arguments(tmp_path, ["steps"]),
        "--devices",
        "1",
        "--out",
        "out",
    ]
    run = tmp_path / "out/baseline/seed-0"
    with subprocess.Popen([sys.executable, "-m", "treadle", *arguments], cwd=tmp_path) as sweep:
        try:
            deadline = time.monotonic() + 300
            while not treadle.Metrics(run).rows and sweep.poll() is None and time.monotonic() < deadline:
                time.sleep(0.2)
            sweep.send_signal(signal.SIGINT)
            assert sweep.wait(120) == 75
        finally:
            sweep.kill()
    assert [trial.status for trial in SweepFolder(tmp_path / "out").trials()] == ["waiting"] * 3
    assert list((run / "checkpoints").glob("[0-9]*"))


KILLED = """
import dataclasses, os, pathlib, signal
import bigram

@dataclasses.dataclass(frozen=True)
class Killed(bigram.Bigram):
    times: int = 0

    def build(self, rngs):
        count = pathlib.Path(f"killed-{self.times}")
        started = any('"started"' in file.read_text() for file in pathlib.Path("out").glob("*/*.json"))
        count.touch()
        if started and len(count.read_text()) < self.times and count.write_text(count.read_text() + "x"):
            os.kill(os.getpid(), signal.SIGKILL)
        return super().build(rngs)
"""


@pytest.mark.soak
def test_sigkill_fails_a_trial_only_if_it_comes_every_time(tmp_path, cli):
    (tmp_path / "mine.py").write_text(KILLED)
    shutil.copy(bigram.__file__, tmp_path)
    arguments = small_arguments(tmp_path, ["model.layers", "model.width"])
    killed = ["model.type=mine:Killed", "model.times=1,9", "--code=bigram.py", "--code=mine.py"]
    cli("sweep", *arguments, *killed, "--seeds", 1, "--devices", 1, "--out", "out", cwd=tmp_path)
    once, always = SweepFolder(tmp_path / "out").trials()
    assert (once.status, always.status, "signal 9" in always.error) == ("done", "crashed", True)
    assert [(tmp_path / f"killed-{times}").read_text() for times in (1, 9)] == ["x", "xxx"]
