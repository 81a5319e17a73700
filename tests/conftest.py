import json
import os
import shutil
import subprocess
import sys
import tempfile

import pytest
from hypothesis import settings
from seaweed import bucket, s3_server  # noqa: F401

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=50)
settings.load_profile("seeded")

HAS_GPU = (
    bool(shutil.which("nvidia-smi"))
    and subprocess.run(["nvidia-smi", "-L"], capture_output=True).returncode == 0
)
# Tests see 8 simulated devices from jax.devices(). Those marked `gpu` start processes with `gpu_environment`.
SIMULATED = {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "8"}
SIMULATED["XLA_FLAGS"] = "--xla_backend_optimization_level=1"  # As Treadle's own steps. It compiles sooner.
if "JAX_BEFORE_PYTEST" not in os.environ:  # All workers, and the processes that they start, compile once.
    COMPILED = tempfile.TemporaryDirectory(prefix="treadle-tests-", ignore_cleanup_errors=True)
    SIMULATED["JAX_COMPILATION_CACHE_DIR"] = COMPILED.name
    SIMULATED["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
# xdist's workers inherit the change, so the user's own values travel beside it.
os.environ.setdefault("JAX_BEFORE_PYTEST", json.dumps({name: os.environ.get(name) for name in SIMULATED}))
USER_ENVIRONMENT = {
    name: value
    for name, value in (dict(os.environ) | json.loads(os.environ["JAX_BEFORE_PYTEST"])).items()
    if value is not None
}
os.environ.update(SIMULATED)


def pytest_addoption(parser):
    parser.addoption("--rehearse-gpu", action="store_true", help="Run the tests marked gpu on the CPU.")
    parser.addoption("--require-gpu", action="store_true", help="Stop, rather than skip, without a GPU.")


def pytest_configure(config):
    if config.getoption("--require-gpu") and not HAS_GPU:
        raise pytest.UsageError("nvidia-smi shows no GPU. To rehearse on the CPU: make gpu REHEARSE=1")


def pytest_itemcollected(item):
    if item.get_closest_marker("soak"):
        item.add_marker("slow")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not (HAS_GPU or item.config.getoption("--rehearse-gpu")):
        pytest.skip("needs an NVIDIA GPU")


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["TREADLE_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture
def gpu_platform(request):
    """What the processes of a test marked `gpu` must run on: "gpu", or "cpu" in a rehearsal."""
    return "cpu" if request.config.getoption("--rehearse-gpu") else "gpu"


@pytest.fixture
def gpu_environment(gpu_platform):
    rehearsal = {"JAX_PLATFORMS": "cpu"} if gpu_platform == "cpu" else {}
    return USER_ENVIRONMENT | rehearsal | {"TREADLE_CACHE": os.environ["TREADLE_CACHE"]}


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
