"""The package as users get it."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import treadle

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


def test_every_public_name_exists_and_is_documented():
    reference = (ROOT / "docs" / "api.md").read_text()
    for name in treadle.__all__:
        assert getattr(treadle, name).__doc__, name
        assert f"`{name}" in reference, name
