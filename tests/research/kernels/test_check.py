"""The check that a fused kernel passes before a GPU's first step, on kernels that a CPU can run."""

import jax
import jax.numpy as jnp
import pytest
import runs
import small
from gpu_library import EMULATED, attention

import treadle
from treadle.cli._kernels import verdict
from treadle.research.inference.passes import Passes
from treadle.research.inference.scoring import Scorer
from treadle.research.kernels.gpu import GpuKernels, Library, usual_checks
from treadle.research.training import placement


def wrong_backward(q, k, v, saved=None, **settings):
    return [x * (1.1 if saved else 1) for x in attention(q, k, v, saved, **settings)]


FAULTS = {
    "forward": Library(lambda *given, **settings: attention(*given, **settings | {"window": None})),
    "backward": Library(wrong_backward),
    "nan": Library(lambda *given, **settings: [x * jnp.nan for x in attention(*given, **settings)]),
    "does not run": Library(),
}


def checks_of(changes):
    config = small.program({"precision": "bf16", "model.layers": 1} | changes).config
    program = small.Program(config, jax.devices()[: config.mesh.context], kernels=GpuKernels(EMULATED))
    program.lower()
    return program.kernels.checks


@pytest.mark.slow
def test_a_step_leaves_a_check_for_each_way_that_it_calls_a_kernel_and_sound_ones_pass():
    changes = {
        "mesh.context": 2,
        "model": {"fp8": True, "layers": 2, "pattern": [{"kv_heads": 2}, {"attention": "xla"}]},
    }
    checks = checks_of(changes)
    assert set(checks) == {"fp8 matmul", "cuDNN attention with heads of 8, groups of 2, earlier keys"}
    assert verdict(checks).status == "pass"


@pytest.mark.slow
def test_sound_kernels_pass_doctor():
    checks = usual_checks(GpuKernels(EMULATED))
    del checks["Mosaic's grouped matmul"]  # test_grouped.py runs that one.
    assert len(checks) >= 5 and verdict(checks).status == "pass"


@pytest.mark.slow
@pytest.mark.parametrize("fault", FAULTS)
def test_a_faulty_kernel_fails_doctor(fault):
    masked = {
        name: check for name, check in usual_checks(GpuKernels(FAULTS[fault])).items() if "window" in name
    }
    found = verdict(masked)
    assert found.status == "fail" and fault in found.evidence and "model.attention=xla" in found.mend


@pytest.mark.slow
def test_a_faulty_kernel_gives_no_score():
    config = small.program({"precision": "bf16", "model.layers": 1}).config
    program = small.Program(config, jax.devices()[:1], kernels=GpuKernels(FAULTS["nan"]))
    weights, scorer = program.initialize()["weights"], Scorer(Passes(program.network, 16), small.VOCAB)
    with pytest.raises(treadle.TreadleError, match=r"forward pass.*Set model\.attention=xla"):
        scorer(weights, [([1, 2, 3], [4])], lambda _: False, lambda *_: None)


@pytest.mark.slow
@pytest.mark.parametrize(("fault", "said"), [("backward", "backward pass"), ("does not run", "does not run")])
def test_a_faulty_kernel_stops_a_run_before_its_first_step(fault, said, tmp_path, monkeypatch):
    monkeypatch.setattr(placement, "_kernels_for", lambda *_: GpuKernels(FAULTS[fault]))
    config = runs.config(runs.write_text(tmp_path / "text.txt"), {"precision": "bf16"})
    with treadle.Trainer(config, tmp_path / "run") as trainer:
        with pytest.raises(treadle.TreadleError, match=rf"{said}.*Set model\.attention=xla"):
            trainer.train()
        assert trainer.step == 0
