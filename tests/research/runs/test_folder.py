import errno
import json
import socket
import subprocess
import sys

import pytest
from jobs import run_ranks

from treadle.errors import InputError
from treadle.research.runs import lock
from treadle.research.runs.folder import RunFolder
from treadle.terminal import say


def begun(path):
    run = RunFolder(path)
    run.claim()
    run.begin({"seed": 1}, {"parameters": 7})
    return run


def contents(path):
    return {file: file.read_bytes() for file in path.rglob("*") if file.is_file()}


def test_each_attempt_is_recorded_with_what_it_said(tmp_path):
    for words in ("first", "second"):
        run = begun(tmp_path)
        say(words)
        run.release()
    assert (run.stored_config(), run.stored_facts()) == ({"seed": 1}, {"parameters": 7})
    assert (tmp_path / "attempts/1/rank-0.log").read_text().endswith(" first\n")
    assert (tmp_path / "attempts/2/rank-0.log").read_text().endswith(" second\n")
    attempt = json.loads((run.attempt / "attempt.json").read_text())
    assert attempt["ranks"][0]["host"] == socket.gethostname()
    assert {"jax", "python"} <= attempt["versions"].keys()


def test_a_claim_that_goes_no_further_changes_nothing(tmp_path):
    begun(tmp_path / "old").release()
    before = contents(tmp_path)
    for name in ("old", "new"):
        run = RunFolder(tmp_path / name)
        run.claim()
        run.release()
    assert contents(tmp_path) == before
    assert not (tmp_path / "new").exists()


@pytest.mark.parametrize(
    ("name", "text", "words"),
    [
        ("thesis.tex", "", "not a run"),
        ("config.json", '{"model_type": "gpt2"}', "did not write it"),
        ("config.json", '{"format": 99}', "Upgrade"),
    ],
)
def test_a_folder_that_is_not_our_run_is_left_alone(tmp_path, name, text, words):
    (tmp_path / name).write_text(text)
    with pytest.raises(InputError, match=words):
        RunFolder(tmp_path).claim()
    assert contents(tmp_path) == {tmp_path / name: text.encode()}


def test_a_live_job_keeps_others_out_and_a_killed_one_does_not(tmp_path):
    code = "from treadle.research.runs.folder import *; RunFolder('.').claim(); print(); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-u", "-c", code], cwd=tmp_path, **pipes) as job:
        job.stdout.readline()
        with pytest.raises(InputError, match=f"process {job.pid}"):
            RunFolder(tmp_path).claim()
        job.kill()
    assert (tmp_path / lock.NAME).exists()
    begun(tmp_path).release()


def test_without_flock_a_pulse_tells_the_living_from_the_dead(tmp_path, monkeypatch):
    def unsupported(*arguments):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(lock.fcntl, "flock", unsupported)
    monkeypatch.setattr(lock, "PULSE", 0.3)
    (tmp_path / lock.NAME).write_text("process 1 on a-dead-node\n41\n")
    holder = lock.Lock(tmp_path)
    with pytest.raises(InputError, match="Another job"):
        lock.Lock(tmp_path)
    holder.release()


def test_a_cell_run_twice_takes_over_and_the_first_holder_cannot_unlock_it(tmp_path):
    first, calls = begun(tmp_path), []
    first.on_takeover = lambda: calls.append("stopped")
    second = begun(tmp_path)
    first.release()
    assert calls == ["stopped"]
    with pytest.raises(InputError, match="Another job"):
        lock.Lock(tmp_path)
    second.release()


def test_a_folder_that_the_hosts_do_not_share_is_caught_at_the_start(tmp_path):
    code = """
        from treadle.research.runs import folder
        from treadle.parallel.cluster import sharing
        sharing.TIMEOUT = 0.5
        start()
        folder.RunFolder(f"disk-of-host-{rank}").claim()
    """
    done = run_ranks(code, cwd=tmp_path)
    assert [rank.returncode for rank in done] == [2, 2]
    assert "not shared: rank 1" in done[0].stderr
    assert list(tmp_path.iterdir()) == []
