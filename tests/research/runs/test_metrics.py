import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator

from treadle.research.runs.metrics import MetricsWriter, read_metrics


def write(path, after, until, loss):
    writer = MetricsWriter(path, after)
    for step in range(after + 1, until + 1):
        writer.write({"step": step, "loss": loss})
    writer.close()


def test_a_resume_leaves_no_step_twice_in_the_file_or_in_tensorboard(tmp_path):
    write(tmp_path, 0, 5, loss=1.0)
    write(tmp_path, 2, 4, loss=2.0)
    expected = [(1, 1.0), (2, 1.0), (3, 2.0), (4, 2.0)]
    assert [(row["step"], row["loss"]) for row in read_metrics(tmp_path)] == expected
    board = EventAccumulator(str(tmp_path / "tensorboard"), size_guidance={"tensors": 0}).Reload()
    assert [(event.step, event.tensor_proto.float_val[0]) for event in board.Tensors("loss")] == expected


def test_rows_are_strict_json(tmp_path):
    writer = MetricsWriter(tmp_path, 0)
    writer.write({"step": np.int32(1), "loss": np.float32("nan"), "loads": np.array([1.0, np.inf])})
    assert (tmp_path / "metrics.jsonl").read_text() == '{"step": 1, "loss": null, "loads": [1.0, null]}\n'
    writer.close()


@given(st.integers(0, 72), st.sampled_from([b"", b"\0" * 40, b"\xff"]))
def test_a_file_cut_at_any_byte_resumes_with_its_whole_rows(tmp_path_factory, cut, litter):
    run = tmp_path_factory.mktemp("run")
    lines = [b'{"step": %d, "loss": 1.5}' % step for step in (1, 2, 3)]
    kept = b"\n".join(lines)[:cut] + litter
    (run / "metrics.jsonl").write_bytes(kept)
    write(run, 3, 4, loss=1.5)
    steps = [json.loads(line)["step"] for line in (run / "metrics.jsonl").read_text().splitlines()]
    assert steps == [step for step, line in enumerate(lines, 1) if line in kept.split(b"\n")] + [4]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_by_an_editor_reads_the_same(tmp_path, encoding):
    (tmp_path / "metrics.jsonl").write_bytes('{"step": 1}\r\n\r\n{"step": 2}'.encode(encoding))
    assert read_metrics(tmp_path) == [{"step": 1}, {"step": 2}]


def test_a_damaged_line_in_the_middle_is_reported(tmp_path, capsys):
    (tmp_path / "metrics.jsonl").write_text('{"step": 1}\n{"ste\n{"step": 3}\n')
    assert [row["step"] for row in read_metrics(tmp_path)] == [1, 3]
    assert "line 2" in capsys.readouterr().err
