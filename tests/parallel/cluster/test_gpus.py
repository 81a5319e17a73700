import os
import subprocess
import sys
from contextlib import nullcontext
from types import SimpleNamespace

import pytest

from treadle.errors import InputError
from treadle.parallel import compat
from treadle.parallel.cluster import gpus
from treadle.parallel.cluster import start as devices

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


@pytest.mark.parametrize(
    ("setting", "holds"),
    [
        ("SLURM_GPUS_ON_NODE=8", True),
        ("SLURM_GPUS=h100:16", True),
        ("SLURM_JOB_GPUS=0", True),
        ("CUDA_VISIBLE_DEVICES=0,1", True),
        ("NVIDIA_VISIBLE_DEVICES=GPU-aa", True),
        ("SLURM_GPUS_ON_NODE=0", False),
        ("SLURM_GPUS_PER_NODE=h100:0", False),
        ("CUDA_VISIBLE_DEVICES=", False),
        ("CUDA_VISIBLE_DEVICES=-1", False),
        ("CUDA_VISIBLE_DEVICES=NoDevFiles", False),
        ("NVIDIA_VISIBLE_DEVICES=all", False),
    ],
)
def test_a_grant_of_gpus_is_told_from_a_setting_that_gives_none(setting, holds):
    assert gpus.granted(dict([setting.split("=")])) == (setting if holds else None)


@pytest.mark.parametrize(
    ("cublas", "capability", "refused"),
    [(120901, "10.0", True), (130100, "11.0", True), (130200, "10.3", False), (120901, "9.0", False)],
)
def test_a_run_refuses_a_cublas_that_corrupts_results_on_its_gpu(cublas, capability, refused, monkeypatch):
    card = SimpleNamespace(platform="gpu", device_kind="NVIDIA GPU", compute_capability=capability)
    monkeypatch.setattr(devices, "_local_devices", lambda _: [card])
    monkeypatch.setattr(compat.lib, "cuda_versions", SimpleNamespace(cublas_get_version=lambda: cublas))
    with pytest.raises(InputError, match=r"13\.2 or later.*\[cuda13\]") if refused else nullcontext():
        devices.start_devices([])


def started(**settings):
    """`start` on a machine with the driver's device files and no usable GPU, such as a login node."""
    code = """if True:
        import os, resource
        from treadle.parallel.cluster.start import start, jax
        from jax._src import hardware_utils
        hardware_utils.has_visible_nvidia_gpu = lambda: True
        resource.setrlimit(resource.RLIMIT_MEMLOCK, (0, resource.getrlimit(resource.RLIMIT_MEMLOCK)[1]))
        start()
        soft, hard = resource.getrlimit(resource.RLIMIT_MEMLOCK)
        print(jax.default_backend(), os.environ["XLA_CLIENT_MEM_FRACTION"], soft == hard)
    """
    theirs = ("JAX_", "XLA_", "SLURM_", "NVIDIA_")
    env = {name: value for name, value in os.environ.items() if not name.startswith(theirs)}
    env |= {"CUDA_VISIBLE_DEVICES": ""} | settings
    return subprocess.run([sys.executable, "-c", code], env=env, capture_output=True, text=True)


def test_a_login_node_runs_on_its_cpu_with_no_traceback_and_all_the_locked_memory_it_may_have():
    done = started()
    assert done.stdout == "cpu 0.9 True\n", done.stderr
    assert "Traceback" not in done.stderr and "may be present" not in done.stderr


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ({"SLURM_GPUS_ON_NODE": "8"}, "holds GPUs (SLURM_GPUS_ON_NODE=8), and sees none"),
        ({"CUDA_VISIBLE_DEVICES": "GPU-aa,GPU-bb"}, "has 2 NVIDIA GPUs"),  # No real driver knows these.
        pytest.param({"JAX_PLATFORMS": "cuda"}, "JAX could not start", marks=pytest.mark.slow),
    ],
)
def test_a_job_that_holds_gpus_and_can_use_none_stops(four_gpus, settings, said):
    done = started(**settings)
    assert done.returncode and said in done.stderr and "JAX_PLATFORMS=cpu" in done.stderr


@pytest.mark.slow
def test_a_job_that_holds_gpus_may_ask_for_the_cpu(four_gpus):
    done = started(SLURM_GPUS_ON_NODE="2", CUDA_VISIBLE_DEVICES="0,1", JAX_PLATFORMS="cpu")
    assert done.stdout.startswith("cpu") and "Leaving 2 NVIDIA GPU(s) idle" in done.stderr
