"""The grouped matmul's path, with a product that a CPU can run, and the real kernel compiled for an H100."""

import sys
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import small
from gpu_library import EMULATED

import treadle
from treadle.parallel.compat_gpu import CUDNN_CAPS_SCORES, mosaic_grouped_matmul
from treadle.parallel.compiled.devices import cluster_devices
from treadle.research.kernels.gpu import GpuKernels
from treadle.research.kernels.grouped import GroupedKernels

pytestmark = pytest.mark.slow
MODEL = {"layers": 1, "experts": 8, "top_k": 2, "bias": "all", "attention": "xla", "init_std": 0.1}


class InAnyPrecision(GpuKernels):
    def grouped(self, *_):
        return lambda sizes: GroupedKernels(EMULATED.grouped_matmul, sizes)


def test_a_steps_gradients_on_a_mesh_are_those_of_the_blocks_on_one_device():
    def gradients(mesh, devices, kernels):
        config = small.program({"model": MODEL, "mesh": mesh}).config
        program = small.Program(config, jax.devices()[:devices], kernels=kernels)
        weights = jax.tree.map(lambda x: x + 0.1 * jnp.sin(9 * x + 1), program.initialize()["weights"])
        return program.gradients(weights, jax.device_put(small.batch(config), program.batch_sharding))

    found, expected = gradients({"data": 2, "expert": 2}, 4, InAnyPrecision()), gradients({}, 1, None)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-6), found, expected)


@pytest.mark.parametrize(
    ("changes", "used", "warned"),
    [
        ({}, True, False),
        ({"model.expert_kernel": "xla"}, False, False),
        ({"reduce_precision": "fp32"}, False, True),
        ({"model.mlp_width": 72}, False, True),
    ],
    ids=str,
)
def test_auto_checks_the_kernel_that_it_takes_and_says_why_it_takes_none(changes, used, warned):
    wide = {"precision": "bf16", "reduce_precision": "bf16", "model": MODEL | {"width": 64, "mlp_width": 128}}
    config = small.program(wide).config.override(changes)
    program = small.Program(config, jax.devices()[:1], kernels=GpuKernels(EMULATED))
    program.lower()
    assert [check.fault() for check in program.kernels.checks.values()] == [None] * used
    assert any("grouped matmul" in each for each in program.kernels.warnings) == warned


@pytest.fixture
def h100s(monkeypatch):
    if sys.platform != "linux":
        pytest.skip("XLA's GPU compiler is built for Linux only")
    devices = cluster_devices("dgx-h100", 1)
    from jax.experimental.pallas.ops.gpu import transposed_ragged_dot_mgpu as kernel

    class WithAnH100:  # The kernel asks the first device how many multiprocessors it has.
        def __getattr__(self, name):
            return (lambda: [SimpleNamespace(core_count=132)]) if name == "devices" else getattr(jax, name)

    monkeypatch.setattr(kernel, "jax", WithAnH100())
    return devices


def test_a_step_on_a_mesh_lowers_with_the_real_kernels_and_a_soft_cap(h100s):
    changes = {"batch_size": 16, "model": {"layers": 1, "score_cap": 50}, "mesh.expert": 4}
    text = small.Program(treadle.recipe("qwen3-30b-a3b").override(changes), h100s).lower().as_text()
    assert "mosaic_gpu" in text and ("soft_cap_bwd" in text) == CUDNN_CAPS_SCORES


def test_the_real_kernel_compiles_for_an_h100_forward_and_backward(h100s):
    device, shape = h100s[0], jax.ShapeDtypeStruct
    on_it = jax.sharding.NamedSharding(jax.sharding.Mesh([device], "gpu"), jax.P())

    def gradients(x, weight, sizes):
        product = GroupedKernels(mosaic_grouped_matmul, sizes).expert_matmul
        out, pullback = jax.vjp(product, x, weight)
        return pullback(out)

    arguments = [((1, 1, 4096, 2048), jnp.bfloat16), ((16, 2048, 2880), jnp.bfloat16), ((16,), jnp.int32)]
    traced = jax.jit(gradients).trace(*(shape(*each, sharding=on_it) for each in arguments))
    compiled = traced.lower(lowering_platforms=("cuda",)).compile()
    assert compiled.as_text().count('custom_call_target="mosaic_gpu') == 3
    assert compiled.memory_analysis().temp_size_in_bytes < 2 * 4096 * 2880 * 2
