import json
import math
import os
import subprocess
import sys

import jax
import numpy as np
import pytest
import small

import treadle
from treadle.cli.bench import step as command
from treadle.experiments.benchmarks import harness, speedrun, step

needs_torch = pytest.mark.skipif(
    "TREADLE_REFERENCE_PYTHON" not in os.environ, reason="needs PyTorch, which `make test-all` provides"
)
SAME_WEIGHTS = """
import runpy, sys, numpy, torch
twin, given = runpy.run_path(sys.argv[1]), dict(numpy.load(sys.argv[2]))
model = twin["GPT"](37, layers=2, width=32, heads=4, seq_len=16)
windows = torch.tensor(given.pop("windows")).long()
model.load_state_dict({name: torch.tensor(value) for name, value in given.items()})
step = twin["stepper"](model)
print([step(model, windows, 1e-3).item() for _ in range(3)])
"""


@pytest.mark.slow
@needs_torch
def test_the_twin_trains_the_same_model(tmp_path):
    flat = {"model.init_std": 0.1, "optim.lr": 1e-3, "schedule": {"warmup": 0, "final": 1}}
    program = small.Program(step.gpt(2, 32, 4, 8, 16, small.VOCAB).override(flat), jax.devices()[:1])
    state, batch = program.initialize(), small.batch(program.config)
    ours = jax.tree.map(np.array, state["weights"])
    given = {
        "embed.weight": ours["embed"],
        "positions.weight": ours["positions"],
        "norm.weight": ours["norm.scale"],
    }
    for layer in range(2):
        kernels = {name.split(".")[2]: x[layer].T for name, x in ours.items() if name.endswith("kernel")}
        kernels["qkv"] = np.concatenate([kernels.pop(name) for name in "qkv"])
        kernels |= {name: ours[f"layers.{name}.scale"][layer] for name in ("attention_norm", "mlp_norm")}
        given |= {f"layers.{layer}.{name}.weight": x for name, x in kernels.items()}
    np.savez(tmp_path / "given.npz", windows=np.hstack([batch["inputs"], batch["targets"][:, -1:]]), **given)
    python, _, file = harness.twin_command()
    expected = json.loads(subprocess.check_output([python, "-c", SAME_WEIGHTS, file, tmp_path / "given.npz"]))
    losses = []
    for done in range(3):
        state, metrics = program.step(state, jax.device_put(batch, program.batch_sharding), done)
        losses.append(float(metrics["loss"]))
    assert losses == pytest.approx(expected, abs=1e-4)
    assert program.network.parameters == sum(x.size for x in given.values())


@pytest.mark.slow
@needs_torch
def test_bench_step_reports_the_ratio_of_the_two_rates(monkeypatch):
    monkeypatch.setenv("TORCHDYNAMO_DISABLE", "1")  # PyTorch takes a minute to compile even this.
    report = step.measure(step.gpt(1, 32, 4, 8, 16), steps=2, turns=1)
    assert report["ratio"] == pytest.approx(report["tokens_per_second"] / report["twin"]["tokens_per_second"])
    assert report["peak_bytes"] > report["compiled_peak_bytes"] > 0


@pytest.mark.slow
def test_bench_step_can_do_without_pytorch_and_prints_only_what_it_measured(monkeypatch, capsys):
    monkeypatch.setenv("TREADLE_REFERENCE_PYTHON", "/no/such/python")
    report = step.measure(step.gpt(1, 32, 4, 8, 16), steps=2, turns=1, with_twin=False)
    monkeypatch.setattr(step, "bench", lambda *_, **__: {"device": "cpu", "shapes": {"small": report}})
    command(twin=False)
    table = capsys.readouterr().out
    assert f"| Tokens/s | {report['tokens_per_second']:,.0f} |" in table
    assert "PyTorch" not in table and "Ratio" not in table


def test_a_medians_interval_has_the_sign_tests_ends_and_needs_six_turns():
    assert step.interval(list(range(25, 0, -1))) == [8, 18]
    assert step.interval([3, 1, 4, 2, 6, 5]) == [1, 6]
    assert step.interval([3, 1, 4, 2, 5]) is None


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="XLA's GPU compiler is built for Linux only")
def test_bench_step_asks_plan_about_the_one_card_that_it_runs_on():
    config = step.gpt(1, 128, 2, 1, 64)
    state = 3 * 4 * small.Program(config, jax.devices()[:1]).network.parameters
    assert step.planned_peak(config, "NVIDIA H100 80GB HBM3") > state
    assert step.planned_peak(config, "cpu") is None


@pytest.mark.slow
@needs_torch
def test_bench_speedrun_scores_both_on_held_out_text(tmp_path, monkeypatch):
    monkeypatch.delenv("JAX_NUM_CPU_DEVICES")
    (tmp_path / "text").write_text("the quick brown fox jumps over the lazy dog. " * 200)
    report = speedrun.bench(
        tmp_path / "text", seeds=1, twin_steps=30, overrides=("steps=30", "model.layers=1")
    )
    assert max(report["twin"]["loss"], report["runs"][0]["loss"]) < math.log(28) - 1
    assert report["ratio"] == report["twin"]["seconds"] / report["runs"][0]["seconds"]


def test_a_python_without_pytorch_is_named(monkeypatch):
    monkeypatch.setenv("TREADLE_REFERENCE_PYTHON", "/no/such/python")
    with pytest.raises(treadle.InputError, match="needs PyTorch, which /no/such/python lacks"):
        harness.twin_command()


@pytest.mark.soak
@pytest.mark.slow
def test_the_experts_benchmark_compares_equal_active_weights(cli):
    report = json.loads(cli("bench", "experts", "--turns", 1, "--json").stdout)
    active, routers = report["active_parameters"], 2 * 256 * 64
    assert active["experts"] == active["dense"] + routers
    assert report["ratio"] == report["seconds"]["experts"] / report["seconds"]["dense"]
