"""Real ranks that do not import JAX, started through `treadle launch`."""

import json
import signal
import subprocess
import sys
import textwrap
import time

import psutil
import pytest

PREAMBLE = """
import json, os, pathlib, signal, subprocess, sys, time
rank = int(os.environ["TREADLE_RANK"])
"""
AWKWARD = ["a b", "it's", '"$HOME"', "`id`; exit 9", "*", "", "line\nbreak", "é\\"]


@pytest.fixture
def launch(tmp_path):
    """Starts `code` on two ranks. With `ssh`, a stand-in hands each command to a shell, as sshd does."""
    (tmp_path / "ssh").write_text(
        f"#!{sys.executable}\nimport subprocess, sys\n"
        "sys.exit(subprocess.call(sys.argv[-1], shell=True, cwd='/', start_new_session=True))"
    )
    (tmp_path / "ssh").chmod(0o755)
    started = []

    def start(code, *options, ssh=False, arguments=()):
        (tmp_path / "job.py").write_text(PREAMBLE + textwrap.dedent(code))
        where = ["--hosts", "a,b", "--ssh", tmp_path / "ssh"] if ssh else ["--processes", "2"]
        command = [sys.executable, "-m", "treadle", "launch", *where, "--logs", "logs", *options]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        started.append(subprocess.Popen([*command, "--", "job.py", *arguments], cwd=tmp_path, **pipes))
        return started[-1]

    yield start
    for launcher in started:
        launcher.kill()
        launcher.communicate()


def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


either_way = pytest.mark.parametrize("ssh", [False, True], ids=["here", "ssh"])


@either_way
def test_arguments_arrive_intact_rank_0_speaks_and_every_rank_has_a_log(launch, tmp_path, ssh):
    launcher = launch("print(json.dumps([rank, os.getcwd(), *sys.argv[1:]]))", ssh=ssh, arguments=AWKWARD)
    assert json.loads(launcher.communicate()[0]) == [0, str(tmp_path), *AWKWARD]
    assert json.loads((tmp_path / "logs/rank-1.log").read_text()) == [1, str(tmp_path), *AWKWARD]
    assert launcher.returncode == 0


def test_variables_and_the_jobs_key_arrive_intact_over_ssh(launch, tmp_path, monkeypatch):
    ssh = tmp_path / "ssh"
    ssh.write_text(ssh.read_text().replace("cwd='/'", "cwd='/', env={'PATH': '/usr/bin:/bin'}"))
    for number, value in enumerate([*AWKWARD, "two\n\nbreaks\n"]):
        monkeypatch.setenv(f"TREADLE_{number}", value)
    launcher = launch("print(json.dumps(dict(os.environ)))", ssh=True)
    arrived = json.loads(launcher.communicate()[0])
    assert [arrived[f"TREADLE_{number}"] for number in range(9)] == [*AWKWARD, "two\n\nbreaks\n"]
    assert len(arrived["TREADLE_JOB_KEY"]) == 64


def test_the_first_real_error_is_shown_and_bad_input_is_not_retried(launch):
    launcher = launch(
        "time.sleep(1000) if rank == 0 else (print('no such file'), sys.exit(2))", "--restarts", "3"
    )
    said = launcher.communicate()[1]
    assert launcher.returncode == 2
    assert "Rank 1 exited with status 2" in said
    assert said.count("no such file") == 1


@either_way
def test_a_killed_rank_is_named_and_the_job_restarts_until_it_ends_well(launch, tmp_path, ssh):
    code = """
        if rank == 1:
            print("x", file=open("tries", "a"), flush=True)
            if os.path.getsize("tries") == 2:
                os.kill(os.getpid(), signal.SIGKILL)
    """
    launcher = launch(code, "--restarts", "5", ssh=ssh)
    said = launcher.communicate()[1]
    assert (launcher.returncode, (tmp_path / "tries").read_text()) == (0, "x\nx\n")
    assert f"Rank 1{' on b' * ssh} was killed by signal 9" in said


@either_way
@pytest.mark.parametrize(("kind", "status"), [(signal.SIGINT, 75), (signal.SIGKILL, -9)])
def test_a_signal_to_the_launcher_reaches_the_ranks_and_leaves_no_process(
    launch, tmp_path, ssh, kind, status
):
    code = f"""
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(75))
        if {kind != signal.SIGKILL or ssh}:
            subprocess.Popen(["sleep", "1000"])
        pathlib.Path(f"ready-{{rank}}").touch()
        time.sleep(1000)
    """
    launcher = launch(code, "--restarts", "1", ssh=ssh)
    until(lambda: len(list(tmp_path.glob("ready-*"))) == 2)
    family = psutil.Process(launcher.pid).children(recursive=True)
    launcher.send_signal(kind)
    assert launcher.wait() == status
    until(lambda: not any(map(alive, family)))
