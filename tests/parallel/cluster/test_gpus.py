import os
import subprocess
import sys

import pytest

from treadle.errors import InputError
from treadle.parallel.cluster import gpus

NODE = [f"GPU-{letter}{letter}-0" for letter in "abcd"]


@pytest.fixture
def four_gpus(tmp_path, monkeypatch):
    """An nvidia-smi that lists four GPUs."""
    lines = "".join(f"echo 'GPU {i}: NVIDIA H100 80GB HBM3 (UUID: {uuid})'\n" for i, uuid in enumerate(NODE))
    (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\n{lines}")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)


@pytest.mark.parametrize(
    ("visible", "expected"),
    [("3,1", [3, 1]), ("", []), ("-1", []), ("0,9,1", [0]), ("GPU-cc", [2]), ("NoDevFiles", [])],
)
def test_visible_devices_are_read_as_cuda_reads_them(four_gpus, monkeypatch, visible, expected):
    assert gpus.allocated() == NODE
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert gpus.allocated() == [NODE[i] for i in expected]


@pytest.mark.parametrize(
    ("allocations", "shares"),
    [
        ([NODE, ["GPU-x", "GPU-y"]], [[0, 1, 2, 3], [0, 1]]),  # A process per node.
        ([NODE] * 4, [[0], [1], [2], [3]]),  # A process per GPU.
        ([NODE, ["GPU-x"], NODE], [[0, 1], [0], [2, 3]]),  # Ranks dealt to hosts in turn.
        ([[uuid] for uuid in NODE], [[0]] * 4),  # --gpus-per-task, where each sees its own as device 0.
        ([[], []], [[], []]),
    ],
)
def test_every_allocated_gpu_goes_to_exactly_one_rank(allocations, shares):
    assert [gpus.share(allocations, rank) for rank in range(len(allocations))] == shares


@pytest.mark.parametrize("allocations", [[NODE] * 3, [NODE] * 8, [NODE[:2], NODE[1:3]]])
def test_a_split_that_would_idle_or_double_book_a_gpu_is_refused(allocations):
    with pytest.raises(InputError):
        gpus.share(allocations, 0)


def test_what_slurm_holds_and_no_rank_sees_is_reported():
    job = {"SLURM_JOB_NUM_NODES": "2", "SLURM_GPUS_PER_NODE": "h100:8"}
    assert gpus.idle_in_slurm_job(2, 16, job) is None
    assert "16 GPUs and its ranks see 2" in gpus.idle_in_slurm_job(2, 2, job)
    assert "2 nodes and runs on 1" in gpus.idle_in_slurm_job(1, 8, job)


def test_a_gpu_without_its_driver_is_counted(tmp_path):
    for slot, (vendor, kind, driver) in enumerate(
        [("0x10de", "0x030200", "nouveau"), ("0x10de", "0x030200", "nvidia"), ("0x10de", "0x068000", "x")]
    ):
        (device := tmp_path / str(slot)).mkdir()
        (device / "vendor").write_text(vendor + "\n")
        (device / "class").write_text(kind + "\n")
        (device / "driver").symlink_to(f"../drivers/{driver}")
    assert gpus.driverless(tmp_path) == 1


def test_start_is_loud_about_gpus_that_jax_cannot_use_and_asks_for_their_memory(four_gpus):
    env = {name: value for name, value in os.environ.items() if not name.startswith(("JAX_", "XLA_"))}
    env["CUDA_VISIBLE_DEVICES"] = "GPU-aa,GPU-bb"  # Names that no real driver knows.
    code = "import os; from treadle.parallel.cluster.start import start; start(); print(dict(os.environ))"
    done = subprocess.run([sys.executable, "-c", code], env=env, capture_output=True, text=True, check=True)
    assert "JAX USES 0 OF THE 2 NVIDIA GPU" in done.stderr
    assert "'XLA_CLIENT_MEM_FRACTION': '0.9'" in done.stdout
