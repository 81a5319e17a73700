import signal
import socket
import subprocess
import sys
import time

import pytest
from runs import arguments, losses, write_text

from treadle.research.runs.index import saved_steps


@pytest.fixture
def text(tmp_path):
    return write_text(tmp_path / "text.txt")


@pytest.mark.slow
def test_ctrl_c_saves_and_exits_75(text, tmp_path):
    out = tmp_path / "run"
    command = [sys.executable, "-m", "treadle", *arguments(text, out, "steps=100000", "--devices=1")]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as job:
        while not losses(out) and job.poll() is None:
            time.sleep(0.1)
        job.send_signal(signal.SIGINT)
        said = job.communicate()[1]
    assert job.returncode == 75, said
    assert saved_steps(out) == [losses(out)[-1][0]]


@pytest.mark.slow
def test_a_file_that_a_recipe_leaves_open_is_still_written(cli, text, tmp_path):
    recipe = (
        "import treadle\nnotes = open('notes', 'w')\nnotes.write('kept')\nmine = lambda: treadle.recipe()\n"
    )
    (tmp_path / "own.py").write_text(recipe)
    cli("train", "own.py:mine", *arguments(text, "run", "steps=1")[1:], cwd=tmp_path)
    assert (tmp_path / "notes").read_text() == "kept"


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["stepz=3"], "Did you mean steps"),
        (["--data=a.txt", "data.train.extra.path=b.txt"], "both set"),
        (["--data=a.txt", "data.train=b.txt"], "Drop one"),
        (["--rank=1"], "together"),
        (["--coordinator=a:1", "--rank=2", "--world-size=2"], "counted from 0"),
    ],
)
def test_bad_arguments_exit_2(cli, tmp_path, flags, words):
    assert words in cli("train", *flags, status=2, cwd=tmp_path).stderr
    assert list(tmp_path.iterdir()) == []


@pytest.mark.slow
def test_a_window_too_long_for_memory_is_a_short_error(cli, text, tmp_path):
    cli(*arguments(text, tmp_path / "run", "steps=1", "model.head_width=16384"))  # Terabytes of heads.
    (long := tmp_path / "long.txt").write_text("word " * 800_000)
    said = cli("eval", tmp_path / "run", "--data", long, "--seq-len", 4_000_000, status=1).stderr
    assert "Out of memory" in said and "Traceback" not in said


@pytest.mark.slow
def test_ranks_started_by_hand_all_exit_3_when_the_run_diverges(text, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        flags = [f"--coordinator=127.0.0.1:{probe.getsockname()[1]}", "--world-size=2", "--devices=1"]
    command = [sys.executable, "-m", "treadle", *arguments(text, tmp_path / "run", "optim.lr=1e30", *flags)]
    ranks = [
        subprocess.Popen([*command, f"--rank={rank}"], stderr=subprocess.PIPE, text=True) for rank in (0, 1)
    ]
    try:
        said = [rank.communicate(timeout=300)[1] for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
    assert [rank.returncode for rank in ranks] == [3, 3], said
    assert ["Diverged" in words for words in said] == [True, False]
