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
def test_a_run_survives_a_kill_in_a_save_a_freeze_a_sigterm_and_a_cut_link():
    assert "After 4 faults" in script("chaos.py", "--faults", "4")
