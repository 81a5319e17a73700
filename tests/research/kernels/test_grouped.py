"""The grouped matmul: Mosaic's real kernels in interpret mode, and the path around them on a mesh."""

from contextlib import contextmanager
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import small

from treadle.research.kernels.gpu import GpuKernels, Library
from treadle.research.kernels.grouped import GroupedKernels

pytestmark = pytest.mark.slow
MODEL = {"layers": 1, "experts": 8, "top_k": 2, "bias": "all", "attention": "xla", "init_std": 0.1}
GENERATIONS = pytest.mark.parametrize("generation", [9, 10], ids=["hopper", "blackwell"])


@contextmanager
def interpreted():
    """Runs Mosaic's kernels on the CPU, and fails at a race. Memory that nothing wrote is NaN."""
    from jax._src.pallas.mosaic_gpu.interpret import gpu_callbacks
    from jax.experimental.pallas import mosaic_gpu

    try:
        with mosaic_gpu.force_gpu_interpret_mode(mosaic_gpu.InterpretGPUParams(detect_races=True)):
            yield
        jax.effects_barrier()
        assert not gpu_callbacks.get_races().races_found
    finally:
        gpu_callbacks.reset_gpu_interpret_mode_state()


@GENERATIONS
@pytest.mark.parametrize("formula", ["ni,gio->no", "no,gio->ni", "ni,no->gio"])
@pytest.mark.parametrize(
    ("sizes", "inputs", "outputs"),
    [([0, 3, 0, 200, 1, 52, 0], 192, 128), ([0, 384], 384, 64), ([64, 64, 128], 64, 192)],
    ids=["empty and skewed", "all in one", "on the tiles' edges"],
)
def test_the_real_kernels_give_numpys_products_without_a_race(generation, formula, sizes, inputs, outputs):
    lengths = {"n": sum(sizes), "g": len(sizes), "i": inputs, "o": outputs}
    random = np.random.default_rng(0)
    a, b = (
        random.normal(size=[lengths[axis] for axis in axes]).astype(jnp.bfloat16)
        for axes in formula.partition("->")[0].split(",")
    )
    with interpreted():
        product = jax.jit(partial(Library().grouped_matmul, formula=formula, generation=generation))
        found = np.asarray(product(a, b, np.array(sizes)), np.float32)
    owners = np.repeat(np.eye(len(sizes)), sizes, axis=0)
    expected = np.einsum(f"ng,{formula}", owners, a.astype(float), b.astype(float), optimize=True)
    np.testing.assert_allclose(found, expected, rtol=2**-8, atol=1e-4)  # One rounding to bf16.


def by_ragged_dot(a, b, sizes, formula):
    if formula == "ni,no->gio":
        axes = jax.lax.RaggedDotDimensionNumbers((([0], [0]), ([], [])), [0], [])
        return jax.lax.ragged_dot_general(a, b, sizes, axes)
    return jax.lax.ragged_dot(a, b if formula == "ni,gio->no" else b.mT, sizes)


class InAnyPrecision(GpuKernels):
    def grouped(self, *_):
        return partial(GroupedKernels, by_ragged_dot)


def test_a_steps_gradients_on_a_mesh_are_those_of_the_blocks_on_one_device():
    def gradients(mesh, devices, kernels):
        config = small.program({"model": MODEL, "mesh": mesh}).config
        program = small.Program(config, jax.devices()[:devices], kernels=kernels)
        weights = jax.tree.map(lambda x: x + 0.1 * jnp.sin(9 * x + 1), program.initialize()["weights"])
        return program.gradients(weights, jax.device_put(small.batch(config), program.batch_sharding))

    found, expected = gradients({"data": 2, "expert": 2}, 4, InAnyPrecision()), gradients({}, 1, None)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-6), found, expected)


def traced_kernels(generation, changes):
    wide = {"precision": "bf16", "reduce_precision": "bf16", "model": MODEL | {"width": 64, "mlp_width": 128}}
    config = small.program(wide).config.override(changes)
    program = small.Program(config, jax.devices()[:1], kernels=GpuKernels(generation=generation))
    with program.network.tracing():
        jax.eval_shape(
            program._gradients, program.network.abstract, {}, program.abstract_batch(), np.zeros(4, "I")
        )
    return program.kernels


@GENERATIONS
def test_a_step_leaves_a_check_that_the_real_kernels_pass_forward_and_backward(generation):
    kernels = traced_kernels(generation, {"model.experts": 4})
    with interpreted():
        assert [check.fault() for check in kernels.checks.values()] == [None]
    assert not kernels.warnings


@pytest.mark.parametrize(
    ("generation", "changes", "said"),
    [
        (9, {"model.expert_kernel": "xla"}, None),
        (9, {"reduce_precision": "fp32"}, "needs reduce_precision=bf16."),
        (10, {"model.mlp_width": 72}, "multiples of 64"),
        (8, {}, "compute capability 9 or 10"),
        (12, {}, "compute capability 9 or 10"),
    ],
    ids=str,
)
def test_auto_says_why_it_takes_no_grouped_matmul(generation, changes, said):
    kernels = traced_kernels(generation, changes)
    assert not kernels.checks and [said in each for each in kernels.warnings] == ([True] if said else [])
