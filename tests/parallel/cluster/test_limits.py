import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from treadle.parallel.cluster.limits import CoreShare, too_few_cores


def bound(first, count, devices, host="a", host_cores=224):
    return CoreShare(host, (2**count - 1) << first, host_cores, devices)


@pytest.mark.parametrize(
    ("shares", "said"),
    [
        ([bound(0, 224, 8), bound(0, 1, 8, "b")], "On b, this job drives 8 devices with 1 of the 224"),
        ([bound(rank, 1, 1) for rank in range(8)], "1 device with 1 of"),
        ([bound(0, 8, 1)] * 8, "8 devices with 8 of"),
        ([bound(28 * rank, 28, 1) for rank in range(8)], None),
        ([bound(0, 16, 8, host) for host in "ab"], None),
        ([bound(0, 2, 4, host_cores=2)], None),  # There are no more to ask for.
    ],
)
def test_cores_are_counted_against_the_devices_that_share_them(shares, said):
    found = too_few_cores(shares)
    assert said in found if said else found is None


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("mpirun") or os.cpu_count() < 2, reason="needs Open MPI and two cores")
@pytest.mark.parametrize(("binding", "warns"), [("hwthread", True), ("none", False)])
def test_a_rank_that_mpirun_binds_to_one_core_says_so(binding, warns):
    mpirun = ["mpirun", "--allow-run-as-root", "--mca", "oob_tcp_if_include", "lo", "--bind-to", binding]
    code = "from treadle.parallel.cluster.start import start; start()"
    env = os.environ | {"JAX_NUM_CPU_DEVICES": "1"}
    command = [*mpirun, "-n", "1", sys.executable, "-c", code]
    done = subprocess.run(command, env=env, capture_output=True, text=True, check=True, timeout=120)
    assert ("mpirun --bind-to none" in done.stderr) == warns


def test_every_documented_srun_and_mpirun_gives_its_ranks_cores():
    text = "".join(page.read_text() for page in (Path(__file__).parents[3] / "docs").glob("*/*.md"))
    found = re.findall(r"\b(srun|mpirun) ([^`\n]*)\btreadle ", text.replace("\\\n", " "))
    assert {launcher for launcher, _ in found} == {"srun", "mpirun"}
    for launcher, options in found:
        assert ("--cpus-per-task" if launcher == "srun" else "--bind-to none") in options
