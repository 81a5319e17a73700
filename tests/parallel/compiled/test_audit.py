import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from treadle.errors import TreadleError
from treadle.parallel.compiled.audit import memory_advice, record_audit
from treadle.parallel.compiled.clusters import CLUSTERS, cluster_devices
from treadle.parallel.compiled.options import compiler_options
from treadle.parallel.compiled.parts import part


@pytest.mark.parametrize("cluster", [name for name in CLUSTERS if name.startswith("dgx")])
def test_the_audit_of_a_sharded_matmul_on_every_cluster_is_as_derived_by_hand(tmp_path, cluster):
    mesh = Mesh(np.array(cluster_devices(cluster, 2)), ("data",))
    x = jax.ShapeDtypeStruct(
        (16 * 4096, 256), jnp.bfloat16, sharding=NamedSharding(mesh, PartitionSpec("data"))
    )
    lowered = jax.jit(lambda x: x.T @ x).trace(x).lower(lowering_platforms=("cuda",))
    record_audit(lowered.compile(compiler_options("gpu", deterministic=True)), mesh, tmp_path)
    found = json.loads((tmp_path / "audit.json").read_text())
    assert found["matmul_flops"] == 2 * 4096 * 256 * 256
    assert found["peak_bytes"] >= 2 * (4096 + 256) * 256
    assert [(each["op"], each["link"]) for each in found["collectives"]] == [("all-reduce", "network")]
    assert found["network_bytes"] == 256 * 256 * 2 * (2 * 15 / 16) / 8


def test_running_out_of_memory_names_the_steps_largest_buffers(tmp_path):
    def step(state):
        with part("layers.mlp"):
            wide = jnp.tanh(state["weights"] @ state["weights"].T)
        return wide @ state["weights"]

    compiled = jax.jit(step).lower({"weights": jax.ShapeDtypeStruct((1 << 16, 64), "f")}).compile()
    named = r"(?s)GiB of layers\.mlp: \d × f32\[65536,65536\].*0.02 GiB of weights.*microbatches=2"
    with pytest.raises(TreadleError, match=named), memory_advice(tmp_path, 1, lambda: compiled):
        jax.jit(lambda x: jnp.full((1 << 25, 1 << 25), x))(1.0).block_until_ready()


def test_a_real_allocation_failure_becomes_advice_and_other_errors_pass(tmp_path):
    advice = memory_advice(tmp_path / "config.json", 4)
    with pytest.raises(TreadleError, match=r"(?s)microbatches=8.*treadle plan .*config\.json"), advice:
        jax.jit(lambda x: jnp.full((1 << 25, 1 << 25), x))(1.0).block_until_ready()
    with pytest.raises(RuntimeError, match="other"), memory_advice(tmp_path, 1):
        raise RuntimeError("other")
