import subprocess
import sys

import pytest

import treadle
from treadle.parallel.compiled.clusters import cluster_devices
from treadle.research.training.program import Program

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="XLA's GPU compiler is built for Linux only")


@pytest.mark.parametrize(("feed", "graphs"), [("auto", False), ("dali", False), ("numpy", True)])
def test_the_step_captures_no_cuda_graph_beside_dali(feed, graphs):
    config = treadle.recipe("gpt2-124m").override({"data.feed": feed, "model.layers": 1})
    options = Program(config, cluster_devices("dgx-h100", 1)).options
    assert (options.get("xla_gpu_enable_command_buffer") != "") == graphs


ANY_FUNCTION = """
import jax, jax.numpy as jnp
from treadle.parallel.compat import turn_cuda_graphs_off
from treadle.parallel.compiled.clusters import cluster_devices

@jax.jit
def callback(x):
    for _ in range(8):
        x = jax.lax.optimization_barrier(jnp.tanh(x).T + x)
    return x

mesh = jax.sharding.Mesh(cluster_devices("dgx-h100", 1)[:1], "data")
x = jax.ShapeDtypeStruct((256, 256), jnp.bfloat16, sharding=jax.NamedSharding(mesh, jax.P()))
for folder in ("before", "after"):
    callback.trace(x).lower(lowering_platforms=("cuda",)).compile({"xla_dump_to": folder})
    turn_cuda_graphs_off()
assert callback(jnp.zeros((2, 2))).sum() == 0  # The CPU's compiler takes the option too.
"""


@pytest.mark.slow
def test_nor_does_a_users_own_function_once_dali_is_live(tmp_path):
    subprocess.run([sys.executable, "-c", ANY_FUNCTION], cwd=tmp_path, check=True)

    def has_a_graph(folder):
        return any("kCommandBuffer" in dump.read_text() for dump in (tmp_path / folder).glob("*thunk*.txt"))

    assert has_a_graph("before") and not has_a_graph("after")
