import sys

import pytest

import treadle
from treadle.parallel.compiled.devices import cluster_devices
from treadle.research.training.program import Program

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="XLA's GPU compiler is built for Linux only")


@pytest.mark.parametrize(("feed", "graphs"), [("auto", False), ("dali", False), ("numpy", True)])
def test_the_step_captures_no_cuda_graph_beside_dali(feed, graphs):
    config = treadle.recipe("gpt2-124m").override({"data.feed": feed, "model.layers": 1})
    options = Program(config, cluster_devices("dgx-h100", 1)).options
    assert (options.get("xla_gpu_enable_command_buffer") != "") == graphs
