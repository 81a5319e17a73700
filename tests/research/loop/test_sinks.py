import gzip
import json
import sys

import pytest
from ablations import small_config

import treadle


def test_a_trace_holds_just_the_steps_asked_for(tmp_path):
    with treadle.Trainer(small_config(tmp_path, {"profile": (3, 5)}), tmp_path / "run") as trainer:
        trainer.train(7)
    (trace,) = (tmp_path / "run/profile/rank-0").rglob("*.trace.json.gz")
    events = json.loads(gzip.decompress(trace.read_bytes()))["traceEvents"]
    assert sorted(int(each["args"]["step_num"]) for each in events if "step_num" in each.get("args", {})) == [
        3,
        4,
        5,
    ]


def test_wandb_without_its_package_is_refused_before_anything_is_written(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    with pytest.raises(treadle.InputError, match="pip install"):
        treadle.Trainer(small_config(tmp_path, {"wandb": "project"}), tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
def test_wandb_gets_every_row_under_one_id_across_a_resume(tmp_path, monkeypatch):
    settings = {"MODE": "offline", "ERROR_REPORTING": "false", "CACHE_DIR": tmp_path, "CONFIG_DIR": tmp_path}
    for name, value in settings.items():
        monkeypatch.setenv(f"WANDB_{name}", str(value))
    monkeypatch.setattr(sys, "argv", ["mine.py", "--judge", "made-up-7f3k9Q2x"])
    import wandb
    from wandb.proto.wandb_internal_pb2 import Record

    try:
        for steps in (4, None):
            with treadle.Trainer(small_config(tmp_path, {"wandb": "project"}), tmp_path / "run") as trainer:
                trainer.train(steps)
    finally:
        wandb.teardown()

    files = [file for file in (tmp_path / "run").rglob("*") if file.is_file()]
    assert not [file for file in files if b"made-up-7f3k9Q2x" in file.read_bytes()]
    runs, rows = [], []
    for file in sorted((tmp_path / "run/wandb").glob("offline-run-*/*.wandb")):
        for record in map(Record.FromString, leveldb_records(file.read_bytes())):
            if record.HasField("run"):
                runs.append((record.run.run_id, record.run.project, record.run.display_name))
            if record.HasField("history"):
                rows.append(
                    {
                        each.key or each.nested_key[0]: json.loads(each.value_json)
                        for each in record.history.item
                    }
                )
    assert {run[1:] for run in runs} == {("project", "run")}
    assert len(set(runs)) == 1 < len(runs)
    for name in ("loss", "eval_loss"):
        assert {row["step"]: row[name] for row in rows if name in row} == trainer.metrics[name]


def leveldb_records(content):
    """W&B's file is a LevelDB log after a 7-byte header: pieces of records, in blocks of 32 KiB."""
    at, record = 7, b""
    while at + 7 <= len(content):
        size, kind = int.from_bytes(content[at + 4 : at + 6], "little"), content[at + 6]
        record += content[at + 7 : at + 7 + size]
        at += 7 + size
        at += -at % 32768 if -at % 32768 < 7 else 0
        if kind in (1, 4):
            yield record
            record = b""
