"""The package as users get it."""

import os
import re
import runpy
import shutil
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import pytest
from packages import PROJECT, REQUIRED
from packaging.requirements import Requirement
from packaging.version import Version

import treadle
from treadle.parallel.cluster.gpus import BLACKWELL, cublas_corrupts

ROOT = Path(__file__).parent.parent
TRAIN = "train steps=3 model.layers=1 model.width=32 optim.name=adamw --data data --out run"


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture
def checkout(tmp_path):
    """A repository with the working tree's files, committed or not."""
    for name in run("git", "ls-files", "-co", "--exclude-standard", cwd=ROOT).splitlines():
        if os.path.lexists(ROOT / name):
            (tmp_path / "checkout" / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, tmp_path / "checkout" / name, follow_symlinks=False)
    for words in ("init", "add -A", "-c user.name=test -c user.email=test@example.invalid commit -m test"):
        run("git", *words.split(), cwd=tmp_path / "checkout")
    return tmp_path / "checkout"


@pytest.mark.slow
@pytest.mark.parametrize("way", ["wheel", "git"])
def test_an_installed_copy_trains_beside_the_users_own_data_module(way, checkout, tmp_path):
    source = f"git+file://{checkout}"
    if way == "wheel":  # By way of a source distribution.
        run(sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path / "dist", checkout)
        (source,) = (tmp_path / "dist").glob("*.whl")
    site, work = tmp_path / "site", tmp_path / "work"
    run(sys.executable, "-m", "pip", "install", "--no-deps", "--no-build-isolation", "--target", site, source)
    shutil.rmtree(checkout)
    (work / "data").mkdir(parents=True)
    (work / "data.py").write_text("raise SystemExit('this is the data.py of the user')")
    (work / "data" / "text.txt").write_text("All work and no play. " * 200)
    options = {"cwd": work, "env": os.environ | {"PYTHONPATH": str(site), "JAX_NUM_CPU_DEVICES": "1"}}
    where = run(sys.executable, "-c", "import treadle.data; print(treadle.data.__file__)", **options)
    assert where.startswith(str(site))
    run(
        *([site / "bin" / "treadle"] if way == "wheel" else [sys.executable, "-m", "treadle"]),
        *TRAIN.split(),
        **options,
    )
    assert (work / "run" / "checkpoints" / "3").is_dir()


def test_the_build_fails_when_a_link_is_not_a_link(checkout):
    link = checkout / "src" / "treadle" / "data"
    link.unlink()
    link.write_text("../../data")  # As git leaves it with core.symlinks=false.
    done = subprocess.run(
        [sys.executable, "setup.py", "--version"], cwd=checkout, capture_output=True, text=True
    )
    assert done.returncode == 1 and "core.symlinks=true" in done.stderr


def pins():
    lines = (ROOT / "constraints.txt").read_text().splitlines()
    return [Requirement(line) for line in lines if line and not line.startswith("#")]


def bound(requirement, operator):
    (version,) = (Version(each.version) for each in requirement.specifier if each.operator == operator)
    return version


def in_ci(name):
    """The versions that CI installs: one for each Python, and those that it names to `make test-jax`."""
    named = re.findall(
        rf"^make test-jax .*\b{name.upper()}=(\S+)", (ROOT / ".ci/run").read_text(), re.MULTILINE
    )
    return {bound(pin, "==") for pin in pins() if pin.name == name} | set(map(Version, named))


@pytest.mark.parametrize("name", ["jax", "flax"])
def test_ci_covers_both_ends_and_every_minor_version_of_what_is_allowed(name):
    oldest, newest = bound(REQUIRED[name], ">="), bound(REQUIRED[name], "<=")
    assert (min(in_ci(name)), max(in_ci(name))) == (oldest, newest)
    assert oldest.major == newest.major
    assert {each.minor for each in in_ci(name)} == set(range(oldest.minor, newest.minor + 1))


def test_no_extra_picks_a_cuda_plugin_apart_from_jax():
    extras = [Requirement(text) for each in PROJECT["optional-dependencies"].values() for text in each]
    assert not [each for each in extras if each.name.startswith("jax-")]


@pytest.mark.skipif(sys.platform != "linux", reason="the CUDA plugin is built for Linux only")
def test_the_cuda_plugin_is_pinned_with_jax_and_accepts_the_pinned_cudnn_and_nccl():
    here = {pin.name: bound(pin, "==") for pin in pins() if not pin.marker or pin.marker.evaluate()}
    for cuda in (12, 13):
        assert here[f"jax-cuda{cuda}-plugin"] == here[f"jax-cuda{cuda}-pjrt"] == here["jaxlib"] == here["jax"]
    assert not cublas_corrupts(here["nvidia-cublas"].release, BLACKWELL)
    wanted = {each.name: each.specifier for each in map(Requirement, metadata.requires("jax-cuda12-plugin"))}
    for name in ("nvidia-cudnn-cu12", "nvidia-nccl-cu12", "nvidia-cuda-nvcc-cu12"):
        assert here[name] in wanted[name]


@pytest.mark.parametrize(
    ("cards", "extras"),
    [
        ("7.0, 580.65.06", "cuda12,test"),
        ("7.5, 550.54.15", "cuda12,test"),
        ("9.0, 580.65.06", "cuda13,test"),
        ("10.0, 570.86.15", "cuda13,test"),
        ("12.0, 570.86.15", "cuda12,test"),
        ("8.6, 590.44.01\\n7.0, 590.44.01", "cuda12,test"),
    ],
)
def test_make_installs_the_one_cuda_that_the_cards_and_the_driver_call_for(cards, extras, tmp_path):
    tool = tmp_path / "nvidia-smi"
    tool.write_text(f"#!/bin/sh\n[ $1 = -L ] && echo 'GPU 0: NVIDIA' || printf '{cards}\\n'\n")
    tool.chmod(0o755)
    env = {"PATH": f"{tmp_path}{os.pathsep}{os.environ['PATH']}"}
    plan = run(
        "make", "--dry-run", "install", f"VENV={tmp_path}/venv", f"PYTHON={sys.executable}", cwd=ROOT, env=env
    )
    assert f'".[{extras}]"' in plan


def test_in_an_image_pip_is_asked_for_no_second_jax_or_dali_and_must_keep_the_images():
    wanted_and_held = runpy.run_path(str(ROOT / "install_in_image.py"))["wanted_and_held"]
    image = {
        "jax": "0.12.2.dev20261201",
        "jaxlib": "0.12.2.dev20261201",
        "jax-cuda13-plugin": "0.12.2.dev20261201",
    }
    image |= {"flax": "0.12.13", "nvidia-dali-cuda130": "2.3.0"}
    wanted, held = wanted_and_held(image | {"numpy": "1.26.4"}, ["plan", "s3"])
    names = {Requirement(each).name for each in wanted}
    assert names == (REQUIRED.keys() | {"s3fs"}) - {"jax", "flax", "nvidia-dali-cuda120"}
    assert set(held) == {f"{name}=={version}" for name, version in image.items()}
    del image["nvidia-dali-cuda130"]
    dalis = [each for each in wanted_and_held(image, [])[0] if "dali" in each]
    assert [Requirement(each).name for each in dalis] == ["nvidia-dali-cuda130"]


@pytest.mark.slow
def test_gpu_tests_start_processes_without_the_simulated_devices_under_xdist_too(tmp_path):
    for name in ("conftest.py", "support/seaweed.py"):
        shutil.copy(ROOT / "tests" / name, tmp_path)
    (tmp_path / "test_it.py").write_text(
        "def test_it(gpu_environment):\n    assert 'JAX_PLATFORMS' not in gpu_environment\n"
    )
    env = {name: value for name, value in os.environ.items() if not name.startswith(("JAX_", "PYTEST_"))}
    assert "1 passed" in run(sys.executable, "-m", "pytest", "-n", 1, cwd=tmp_path, env=env)


def test_every_public_name_exists_and_is_documented():
    reference = (ROOT / "docs/reference/api.md").read_text()
    for name in treadle.__all__:
        assert getattr(treadle, name).__doc__, name
        assert f"`{name}" in reference, name
