"""The check that a fused kernel passes before a GPU's first step, on kernels that a CPU can run."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import runs
import small

import treadle
from treadle.cli._kernels import verdict
from treadle.research.kernels.attention import xla_attention
from treadle.research.kernels.fused import cudnn_attention, fused
from treadle.research.kernels.gpu import GpuKernels, usual_checks
from treadle.research.training import placement

FAULTS = {
    "forward": lambda q, k, v, mask, causal: xla_attention(q, k, v, None, causal),
    "backward": lambda q, k, v, *mask: xla_attention(q, jax.lax.stop_gradient(k), v, *mask),
    "nan": lambda *arguments: xla_attention(*arguments) * jnp.nan,
    "does not run": cudnn_attention,
}


def checks_of(changes, kernel):
    config = small.program({"precision": "bf16", "model.layers": 1} | changes).config
    program = small.Program(config, jax.devices()[: config.mesh.context], kernels=GpuKernels(kernel))
    program.lower()
    return program.kernels.checks


@pytest.mark.slow
def test_a_step_leaves_a_check_for_each_way_that_it_calls_a_kernel_and_sound_ones_pass():
    changes = {
        "mesh.context": 2,
        "model": {"fp8": True, "layers": 2, "pattern": [{"kv_heads": 2}, {"attention": "xla"}]},
    }
    checks = checks_of(changes, fused(xla_attention))
    grouped = "cuDNN attention with heads of 8, groups of 2"
    assert set(checks) == {"fp8 matmul", grouped, f"{grouped}, a mask, an offset"}
    assert verdict(checks).status == verdict(usual_checks(fused(xla_attention))).status == "pass"


@pytest.mark.slow
@pytest.mark.parametrize("fault", FAULTS)
def test_a_faulty_kernel_fails_doctor(fault):
    masked = {name: check for name, check in usual_checks(FAULTS[fault]).items() if "mask" in name}
    found = verdict(masked)
    assert found.status == "fail" and fault in found.evidence and "model.attention=xla" in found.mend


@pytest.mark.slow
def test_a_faulty_kernel_stops_a_run_before_its_first_step(tmp_path, monkeypatch):
    monkeypatch.setattr(placement, "_kernels_for", lambda *_: GpuKernels(FAULTS["backward"]))
    config = runs.config(runs.write_text(tmp_path / "text.txt"), {"precision": "bf16"})
    with treadle.Trainer(config, tmp_path / "run") as trainer:
        with pytest.raises(treadle.TreadleError, match=r"backward pass.*Set model\.attention=xla"):
            trainer.train()
        assert trainer.step == 0


@pytest.mark.parametrize(("queries", "keys"), [(7, 7), (3, 6), (3, 9)])
@pytest.mark.slow
def test_a_fused_kernel_is_given_even_lengths_with_a_mask(queries, keys):
    def even_only(q, k, *rest):
        assert q.shape[1] % 2 == k.shape[1] % 2 == 0
        return xla_attention(q, k, *rest)

    random = np.random.default_rng(0)
    qkv = [random.normal(size=(1, length, 2, 4)).astype("f") for length in (queries, keys, keys)]
    mask = np.tri(queries, keys, keys - queries, dtype=bool)[None, None]

    def results(kernel):
        return jax.jit(jax.value_and_grad(lambda qkv: jnp.sin(kernel(*qkv, mask, queries == keys)).sum()))(
            qkv
        )

    jax.tree.map(
        lambda a, b: np.testing.assert_allclose(a, b, atol=1e-5),
        results(fused(even_only)),
        results(xla_attention),
    )
