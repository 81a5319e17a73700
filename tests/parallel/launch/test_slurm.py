"""The script under a real bash, with stand-ins for Slurm. tests/clusters runs it under Slurm itself."""

import os
import subprocess
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from treadle.errors import InputError
from treadle.parallel.launch.slurm import Allocation, script, seconds

STAND_INS = """
srun() { while [[ $1 == --* ]]; do shift; done; "$@"; }
scontrol() { echo "scontrol $*"; }
SLURM_CPUS_ON_NODE=224 SLURM_JOB_ID=7
ulimit -Sl 0  # As a login node may hand down.
"""


def run(command, restarts=0, **fields):
    text = script(command, {"TREADLE_CACHE": "/a b"}, Allocation(**fields), Path("/logs"), restarts)
    assert "\r" not in text
    return subprocess.run(["bash"], input=os.fsencode(STAND_INS + text), capture_output=True)


@settings(max_examples=25)
@given(st.lists(st.text("a '\"$`\\\n\r;*{}#é", max_size=8), min_size=1, max_size=4))
def test_arguments_survive_the_script(arguments):
    assert run(["printf", "%s\\0", *arguments]).stdout.decode().split("\0")[:-1] == arguments


@pytest.mark.parametrize(
    ("status", "said"),
    [(0, "ran\n"), (2, "ran\n"), (3, "ran\n"), (75, "ran\nscontrol requeue 7\n"), (137, "ran\n" * 3)],
)
def test_a_crash_restarts_a_stop_requeues_and_the_rest_end(status, said):
    done = run(["sh", "-c", f"echo ran; exit {status}"], restarts=2)
    assert (done.returncode, done.stdout.decode()) == (status, said)


def test_the_script_asks_for_whole_nodes_and_a_warning():
    allocation = Allocation(nodes=4, processes=8, container="image.sqsh", mounts=["/data", "/a:/b"])
    text = script(["true"], {}, allocation, Path("/my logs/100%"))
    for words in (
        "--nodes=4",
        "--gpus-per-node=8",
        "--exclusive",
        "--mem=0",
        "--signal=TERM@300",
        "--requeue",
    ):
        assert f"#SBATCH {words}\n" in text
    assert '#SBATCH --output="/my logs/100%%/treadle-%j.log"' in text
    assert "--container-image=image.sqsh --container-mounts=/data:/data,/a:/b" in text


def test_the_ranks_may_lock_as_much_memory_as_the_node_allows():
    done = run(["bash", "-c", "ulimit -Sl; ulimit -Hl"])
    soft, hard = done.stdout.split()
    assert (soft, done.stderr) == (hard, b"")


@pytest.mark.parametrize(("gpus", "devices"), [(8, b"all"), (0, b"void")])
def test_a_container_asks_enroot_for_the_gpus_that_the_job_holds_and_for_cuda(gpus, devices):
    command = ["printenv", "NVIDIA_VISIBLE_DEVICES", "NVIDIA_DRIVER_CAPABILITIES"]
    assert run(command, container="image.sqsh", gpus=gpus).stdout.split() == [devices, b"compute,utility"]


def test_time_limits_are_read_as_slurm_reads_them():
    spellings = {"90": 5400, "1:30": 90, "2:00:01": 7201, "1-2": 93600, "1-0:1": 86460, "1-0:0:1": 86401}
    assert {text: seconds(text) for text in spellings} == spellings


@pytest.mark.parametrize(
    "fields", [{"time": "4h"}, {"time": "0"}, {"processes": 3}, {"options": ["--qos=a\necho b"]}]
)
def test_an_allocation_that_cannot_work_is_refused(fields):
    with pytest.raises(InputError):
        script(["true"], {}, Allocation(**fields), Path("/logs"))


def test_each_start_draws_a_key_that_the_script_does_not_hold():
    keys = run(["sh", "-c", "printenv TREADLE_JOB_KEY; exit 1"], restarts=1).stdout.split()
    assert [len(key) for key in set(keys)] == [64, 64]
