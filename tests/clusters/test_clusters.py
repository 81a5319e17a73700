"""The scripts beside this file. They need root, and name the Debian packages that they lack."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = [
    pytest.mark.slow,
    pytest.mark.timeout(1200),
    pytest.mark.skipif(sys.platform != "linux" or os.geteuid() != 0, reason="namespaces need root on Linux"),
]


def script(name, *arguments):
    command = ["setpriv", "--pdeathsig", "KILL", sys.executable, Path(__file__).with_name(name), *arguments]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_a_run_moves_from_ssh_to_mpirun_to_slurm_and_survives_a_requeue():
    assert "requeue: trained on node1 and node2 up to step 300" in script("launchers.py")


def test_two_nodes_prepare_the_bytes_of_one_process_under_mpirun_and_srun():
    assert script("preparing.py").count("node1 and node2 made the same dataset") == 2


@pytest.mark.soak
@pytest.mark.parametrize("launcher", ["ssh", "slurm"])
def test_a_run_ends_by_itself_after_a_host_of_three_is_lost_for_good(launcher):
    assert script("shrinking.py", launcher).count("of the unbroken run's losses") == 2


@pytest.mark.soak
@pytest.mark.parametrize("workers", ["array", "pairs", "ssh"])
def test_a_pruned_sweep_gives_one_workers_result_on_workers_that_die(workers):
    assert "one worker's decisions" in script("sweeping.py", workers)


@pytest.mark.soak
def test_a_link_that_slows_down_in_a_run_is_named():
    assert "The network link of rank 2 (node3) is slow" in script("throttling.py")


@pytest.mark.soak
def test_a_run_survives_a_kill_in_a_save_a_freeze_a_sigterm_and_a_cut_link():
    assert "After 4 faults" in script("chaos.py", "--faults", "4")
