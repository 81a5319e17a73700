"""The supervisor with real ranks that do not import JAX, on hosts that a stand-in for ssh makes up."""

import sys

import pytest

from treadle.parallel.launch import supervisor
from treadle.parallel.launch.job import Job
from treadle.parallel.launch.supervisor import supervise
from treadle.parallel.launch.workers import share_hosts, supervise_workers

SSH = """#!/bin/sh
while [ $# -gt 2 ]; do shift; done
[ -e "down-$1" ] && exit 255
HOST=$1 exec setsid -w sh -c "$2"
"""
SRUN = """#!/bin/sh
case "$*" in *--nodelist=a\\ sh*) echo "srun: error: Node failure on a" >&2 ;; esac
"""
RANK = """
note() { echo "treadle-note: $1" >&2; }
[ $TREADLE_RANK = 0 ] && echo $TREADLE_JOB_SIZES $TREADLE_COORDINATOR >> starts
"""


@pytest.fixture
def run(tmp_path, monkeypatch, capfd):
    """Runs shell `code` as each rank. Gives the job's status, and the hosts of each start."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(supervisor, "_pause", lambda until, signals: None)
    (tmp_path / "ssh").write_text(SSH)
    (tmp_path / "ssh").chmod(0o755)

    def start(code, sizes, hosts="abc", restarts=3, **fields):
        job = Job(["sh", "-c", RANK + code], {}, 1, restarts, list(hosts), ["./ssh"], sizes=sizes, **fields)
        status, start.said = supervise(job, tmp_path), capfd.readouterr().err
        assert "treadle-note" not in start.said
        lines = [line for line in start.said.splitlines() if line.startswith("Starting on")]
        return status, ["".join(line.partition(": ")[2].strip(".").split(", ")) for line in lines]

    return start


pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="needs setsid"),
    pytest.mark.filterwarnings("ignore:os.fork"),  # Other tests have started JAX in this process.
]


def test_a_host_that_is_lost_is_left_out_and_the_coordinator_moves(run, tmp_path):
    code = "if [ $HOST = a ]; then touch down-a; exit 255; fi"
    assert run(code, (2, 3), coordinator="a-fast:2345") == (0, ["abc", "bc"])
    assert (tmp_path / "starts").read_text() == "2,3,3 a-fast:2345\n2,2,3 b:2345\n"


def test_a_spare_comes_in_at_the_first_failure_and_without_one_a_host_goes_at_its_second(run):
    code = "if [ $HOST = b ]; then kill -9 $$; fi"
    assert run(code, (2, 2)) == (0, ["ab", "ac"])
    assert run(code, (2, 3)) == (0, ["abc", "abc", "ac"])
    assert "Leaving out b: it keeps failing" in run.said


def test_a_failure_counts_against_the_suspect_and_not_the_first_to_exit(run):
    code = """
        if [ ! -e failed-$HOST -a $HOST != d ]; then
            touch failed-$HOST; note '{"suspects": [1]}'; [ $HOST = c ] || sleep 0.2; exit 1
        fi
    """
    assert run(code, (3, 3), "abcd") == (0, ["abc", "acd"])


def test_a_failure_that_every_rank_meets_counts_against_no_host(run):
    assert run("exit 1", (2, 3), "abcd") == (1, ["abc"] * 4)
    assert run("exit 2", (2, 3), "abcd") == (2, ["abc"])


def test_a_number_of_hosts_that_the_run_has_no_layout_for_is_passed_over_and_costs_no_restart(run, tmp_path):
    code = """note '{"fits": [2, 4]}'; [ $TREADLE_WORLD_SIZE = 2 ] || exit 2"""
    (tmp_path / "down-b").touch()
    assert run(code, (2, 4), "abcd", restarts=0) == (0, ["acd", "ac"])


def test_a_host_that_has_lost_a_gpu_is_replaced_if_it_can_be(run):
    code = (
        """if [ ! -e seen-$HOST -a $HOST != c ]; then touch seen-$HOST; note '{"unfit": [1]}'; exit 2; fi"""
    )
    assert run(code, (2, 2), restarts=0) == (0, ["ab", "ac"])
    assert run("""note '{"unfit": [1]}'; exit 2""", (2, 2), "ab") == (2, ["ab"])


def test_a_step_whose_node_failed_is_no_success_though_srun_exits_0(run, tmp_path):
    (tmp_path / "srun").write_text(SRUN)
    (tmp_path / "srun").chmod(0o755)
    assert run("", (1, 1), "ab", srun=["./srun"]) == (0, ["a", "b"])


def test_with_too_few_hosts_the_job_fails_and_says_why(run, tmp_path):
    for host in "bc":
        (tmp_path / f"down-{host}").touch()
    assert run("", (2, 3), restarts=1) == (1, [])
    assert "needs 2 hosts, and can reach 1" in run.said


def test_a_lock_that_outlives_a_crash_is_waited_for_and_another_jobs_is_not(run):
    code = """
        echo >> tries
        case $(wc -l < tries) in 1) exit 1 ;; 2 | 3 | 5) note '{"held": true}'; exit 2 ;; esac
    """
    assert run(code, (1, 1), "a", restarts=1) == (0, ["a"] * 4)
    assert run(code, (1, 1), "a", restarts=1) == (2, ["a"])


def test_workers_outlive_one_of_them_and_one_runs_last_and_gives_the_result(run, tmp_path, capfd):
    code = 'echo $HOST "$@" >> ran; echo result; [ $HOST != a ]'
    job = Job(["sh", "-c", code, "sweep", "--retry"], {}, 1, 1, list("abc"), ["./ssh"])
    assert supervise_workers(share_hosts(job, 3), tmp_path) == 0
    *together, last = (tmp_path / "ran").read_text().splitlines()
    assert (sorted(together), last) == ([f"{host} --retry" for host in "aabc"], "b")
    printed = capfd.readouterr()
    assert printed.out == "result\n"
    assert "The worker on a ended with status 1" in printed.err
