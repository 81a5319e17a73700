"""GPU images bring their own packages, and lack some of ours. Only what uses one may need it."""

import gzip
import sys

import pyarrow
import pytest

from treadle.data.read.raw import Blocks, Damaged, Piece
from treadle.errors import InputError
from treadle.research.runs.metrics import MetricsWriter, read_metrics


def hide(monkeypatch, *packages):
    for name in [*packages, *(name for name in sys.modules if name.startswith(packages))]:
        monkeypatch.setitem(sys.modules, name, None)


def read(path, content):
    path.write_bytes(content)
    return b"".join(Blocks(Piece(path, len(content), 0, None)))


def test_only_a_zstd_file_needs_zstd(monkeypatch, tmp_path):
    hide(monkeypatch, "backports.zstd", "compression.zstd")
    with pytest.raises(Damaged):
        read(tmp_path / "cut.gz", gzip.compress(b"text")[:-4])
    with pytest.raises(InputError, match=r"pip install backports\.zstd"):
        read(tmp_path / "a.zst", pyarrow.compress(b"text", "zstd", asbytes=True))


def test_metrics_are_kept_without_tensorboardx(monkeypatch, tmp_path, capsys):
    hide(monkeypatch, "tensorboardX")
    writer = MetricsWriter(tmp_path, 0)
    writer.write({"step": 1, "loss": 2.0})
    writer.close()
    assert read_metrics(tmp_path) == [{"step": 1, "loss": 2.0}]
    assert "pip install tensorboardX" in capsys.readouterr().err
