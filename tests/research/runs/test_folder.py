import errno
import fcntl
import json
import socket
import subprocess
import sys
from contextlib import suppress

import pytest
from jobs import run_ranks

from treadle.errors import InputError, Lost, TreadleError
from treadle.research.runs import lock
from treadle.research.runs.folder import RunFolder
from treadle.research.runs.index import index_of
from treadle.storage.lease import Lease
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


@pytest.fixture
def without_flock(monkeypatch):
    def unsupported(*arguments):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(fcntl, "flock", unsupported)
    monkeypatch.setenv("TREADLE_LEASE_SECONDS", "0.5")


def test_without_flock_a_pulse_tells_the_living_from_the_dead(tmp_path, without_flock, monkeypatch):
    (tmp_path / lock.NAME).write_text("process 1 on a-dead-node\n41\n")
    holder = lock.take(tmp_path)
    holder.release()
    monkeypatch.setenv("TREADLE_LEASE_SECONDS", "5")
    holder = lock.take(tmp_path)
    with pytest.raises(InputError, match="Another job"):
        lock.take(tmp_path)
    holder.release()
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("stalls", ["before it looks at its lease", "after it has looked"])
def test_a_holder_that_stalled_on_a_disk_changes_nothing_once_another_has_taken_over(
    tmp_path, without_flock, monkeypatch, stalls
):
    index = index_of(tmp_path)
    for folder in (index.folder / "1", index.partial(2, "stalled"), index.partial(2, "later")):
        folder.mkdir(parents=True)
        (folder / "weights").write_text(folder.name)
    with monkeypatch.context() as patch:
        patch.setattr(Lease, "_pulse", lambda self: None)
        stalled = lock.take(tmp_path)
    with Lease(tmp_path / lock.NAME) as later:
        later.write(tmp_path / "config.json", b"later")
        if stalls == "after it has looked":
            monkeypatch.setattr(stalled.lease, "confirm", lambda: None)
        before = contents(index.folder)
        for change in (
            lambda: index.commit(2, index.partial(2, "stalled")),
            lambda: index.delete([1], "stalled"),
            lambda: index.set_aside(1, "stalled"),
            lambda: lock.write(tmp_path / "config.json", b"stalled"),
        ):
            with pytest.raises(Lost if stalls.startswith("before") else (TreadleError, FileNotFoundError)):
                change()
        with suppress(Lost):
            index.take_over()
        stalled.release()
        later.confirm()
        assert contents(index.folder) == before and (tmp_path / "config.json").read_text() == "later"


def test_a_cell_run_twice_takes_over_and_the_first_holder_cannot_unlock_it(tmp_path):
    first, calls = begun(tmp_path), []
    first.on_takeover = lambda: calls.append("stopped")
    second = begun(tmp_path)
    first.release()
    assert calls == ["stopped"]
    with pytest.raises(InputError, match="Another job"):
        lock.take(tmp_path)
    second.release()


def test_a_folder_that_the_hosts_do_not_share_is_caught_at_the_start(tmp_path):
    code = """
        from treadle.research.runs import folder
        from treadle.parallel.cluster import group
        group.TIMEOUT = 0.5
        start()
        folder.RunFolder(f"disk-of-host-{rank}").claim()
    """
    done = run_ranks(code, cwd=tmp_path)
    assert [rank.returncode for rank in done] == [2, 2]
    assert "not shared: rank 1" in done[0].stderr
    assert list(tmp_path.iterdir()) == []
