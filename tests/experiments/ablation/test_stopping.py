import signal

import pytest
from ablations import small_config

import treadle
from treadle.experiments.ablation import taking
from treadle.experiments.ablation.folder import SweepFolder


def test_a_signal_that_a_native_import_turns_into_an_error_is_no_crash(tmp_path, monkeypatch):
    def importing(*arguments, **options):
        try:
            signal.raise_signal(signal.SIGTERM)
        except BaseException as error:
            raise ImportError("initialization failed") from error

    monkeypatch.setattr(taking, "Trainer", importing)
    with pytest.raises(treadle.Preempted):
        treadle.sweep(small_config(tmp_path), {"optim.lr": [1e-3]}, seeds=1, out=tmp_path / "out")
    assert [trial.status for trial in SweepFolder(tmp_path / "out").trials()] == ["waiting"]
