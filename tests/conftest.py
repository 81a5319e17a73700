import os
import shutil
import subprocess
import sys

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=50)
settings.load_profile("seeded")

HAS_GPU = (
    bool(shutil.which("nvidia-smi"))
    and subprocess.run(["nvidia-smi", "-L"], capture_output=True).returncode == 0
)
# Tests see 8 simulated devices from jax.devices(). Those marked `gpu` start processes with `gpu_environment`.
USER_ENVIRONMENT = dict(os.environ)
os.environ.update(JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES="8")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not HAS_GPU:
        pytest.skip("needs an NVIDIA GPU")


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["TREADLE_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture
def gpu_environment():
    return USER_ENVIRONMENT | {"TREADLE_CACHE": os.environ["TREADLE_CACHE"]}


@pytest.fixture(scope="session")
def cli():
    """Runs `treadle ARGS` in a process of its own, on one CPU device unless asked, and checks its status."""

    def run(*args, status=0, env=None, **options):
        env = env or {key: value for key, value in os.environ.items() if key != "JAX_NUM_CPU_DEVICES"}
        command = [sys.executable, "-m", "treadle", *map(str, args)]
        done = subprocess.run(command, capture_output=True, text=True, env=env, timeout=500, **options)
        assert done.returncode == status, done.stdout + done.stderr
        assert status != 2 or "Traceback" not in done.stderr
        return done

    return run
