"""What each released format wrote still opens. An archive is never rewritten: a new format adds its own.

Each holds text.jsonl, the dataset prepared from it, a run on that stopped after two of its four steps, and
the metrics of the same run unbroken.
"""

import json
import tarfile
from pathlib import Path

import pytest

import treadle


@pytest.fixture(
    params=sorted(Path(__file__).parent.glob("[0-9].tar.gz")), ids=lambda path: path.name, autouse=True
)
def unpacked(request, tmp_path, monkeypatch):
    with tarfile.open(request.param) as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)


def lines(text):
    return [json.loads(line) for line in text.splitlines()]


def test_a_released_dataset_gives_back_its_documents(cli):
    cli("inspect", "dataset", "--verify")
    expected = [record["text"] for record in lines(Path("text.jsonl").read_text())]
    assert lines(cli("inspect", "dataset", "--documents").stdout) == expected


@pytest.mark.slow
def test_a_released_run_resumes_to_the_losses_of_its_own_release(cli):
    said = cli("train", "run/config.json", "--out", "run").stderr
    assert "step 2" in said
    unbroken, resumed = lines(Path("unbroken.jsonl").read_text()), treadle.Metrics("run")
    for name in ("loss", "update_norm", "eval_loss"):
        expected = {row["step"]: row[name] for row in unbroken if name in row}
        assert resumed[name] == pytest.approx(expected, rel=1e-5)
