"""What only a real GPU can show. Each run is a process of its own, on the first GPU.

`make gpu` sorts them into parts by the words in their names: cudnn, fp8 or kernel; dali or feed; the rest.
"""

import json
import math
import subprocess
import sys
from pathlib import Path

import pytest

import treadle
from treadle.parallel.cluster import gpus

pytestmark = pytest.mark.gpu
EXAMPLES = Path(__file__).parents[1] / "experiments" / "examples"
SMALL = ["steps=20", "log_every=1", "model.init_std=0.02", "optim.name=adamw", "optim.lr=1e-3", "seq_len=128"]
SMALL += ["data.holdout=0.005"]  # The last evaluation reads all of it.


@pytest.fixture
def one_gpu(gpu_environment):
    return gpu_environment | {"CUDA_VISIBLE_DEVICES": ",".join(gpus.allocated()[:1])}


@pytest.fixture
def train(cli, one_gpu, tmp_path):
    def losses(name, *arguments):
        cli("train", *SMALL, *arguments, "--out", tmp_path / name, env=one_gpu)
        found = list(treadle.Metrics(tmp_path / name)["loss"].values())
        assert all(map(math.isfinite, found))
        return found

    return losses


def test_fp32_on_a_gpu_is_fp32(train, tmp_path, gpu_platform):
    assert train("gpu", "precision=fp32") == pytest.approx(train("cpu", "--devices", 1), abs=1e-4)
    attempt = json.loads((tmp_path / "gpu" / "attempts" / "1" / "attempt.json").read_text())
    assert (attempt["ranks"][0]["device_kind"] == "cpu") == (gpu_platform == "cpu")


@pytest.mark.parametrize(
    "recipe",
    ["gemma-tiny", "gpt-oss-tiny", "deepseek-tiny", "hybrid-tiny", f"{EXAMPLES}/diffusion.py:recipe"],
    ids=lambda recipe: Path(recipe).stem,
)
def test_each_family_in_bf16_on_a_gpu_follows_fp32_on_a_cpu(cli, one_gpu, tmp_path, recipe):
    for name, more in (("gpu", ["precision=bf16"]), ("cpu", ["--devices", 1])):
        cli("train", recipe, *SMALL, "steps=10", *more, "--out", tmp_path / name, env=one_gpu)
    found, expected = (treadle.Metrics(tmp_path / name) for name in ("gpu", "cpu"))
    for name in ("loss", "eval_loss"):
        assert found[name] == pytest.approx(expected[name], rel=0.005)


def test_diloco_on_a_gpu_follows_a_cpu(train):
    diloco = ["diloco.workers=2", "diloco.every=4", "diloco.parts=2", "diloco.precision=bf16"]
    assert train("gpu", "precision=bf16", *diloco) == pytest.approx(
        train("cpu", "--devices", 2, *diloco), rel=0.005
    )


@pytest.mark.parametrize("more", [[], ["data.pack=true", "model.remat=light", "model.scan=true"]], ids=str)
def test_cudnn_attention_follows_plain_attention(train, more, gpu_platform):
    plain = train("plain", "model.attention=xla", *more)
    if gpu_platform == "cpu":
        pytest.skip("the cuDNN half needs an NVIDIA GPU")
    assert train("fused", "model.attention=cudnn", *more) == pytest.approx(plain, abs=0.02)


def test_the_grouped_matmul_kernel_follows_the_experts_blocks(train, gpu_platform):
    experts = ["precision=bf16", "reduce_precision=bf16", "model.experts=8", "model.mlp_width=192"]
    plain = train("plain", "model.expert_kernel=xla", *experts)
    if gpu_platform == "cpu":
        pytest.skip("Mosaic's half needs an NVIDIA GPU")
    assert train("grouped", *experts) == pytest.approx(plain, abs=0.02)


RARER_WAYS = """
import jax, jax.numpy as jnp
from treadle.parallel.cluster.gpus import generation_of
from treadle.parallel.regions.mask import Mask
from treadle.research.kernels.plain import require
from treadle.research.kernels.gpu import GpuKernels

kernels = GpuKernels(generation=generation_of(jax.devices()[0].compute_capability))
starts = jnp.zeros((1, 64), int)
for keys, key_size, value_size, mask, sinks, cap in [
    (64, 256, 256, Mask(), None, None),
    (64, 64, 64, Mask(causal=False), None, None),
    (64, 64, 64, Mask(starts, causal=False), None, None),
    (64, 64, 64, Mask(window=8, causal=False), None, None),
    (64, 64, 64, Mask(starts, causal=False, prefix=starts), None, None),
    (64, 192, 128, Mask(), None, None),
    (64, 192, 128, Mask(starts), None, None),
    (64, 64, 64, Mask(starts, window=8), jnp.zeros(4), None),
    (64, 128, 128, Mask(), None, 50),
    (72, 128, 128, Mask(starts, window=8), None, None),
    (256, 128, 128, Mask(starts, window=200), None, None),
    (256, 128, 128, Mask(offset=jnp.array(0)), None, None),
]:
    shapes = [(1, 64, 4, key_size), (1, keys, 2, key_size), (1, keys, 2, value_size)]
    attend = lambda *qkv: kernels.attention(*qkv, mask, asked="auto", sinks=sinks, scale=1, cap=cap)
    jax.eval_shape(attend, *(jnp.zeros(each, jnp.bfloat16) for each in shapes))
require(kernels.checks)
print(len(kernels.checks))
"""


def test_cudnn_takes_wide_heads_sinks_caps_and_the_masks_of_context_parallelism(one_gpu, gpu_platform):
    if gpu_platform == "cpu":
        pytest.skip("needs an NVIDIA GPU. test_attention.py has the same masks on a CPU")
    assert int(subprocess.check_output([sys.executable, "-c", RARER_WAYS], env=one_gpu, timeout=280)) >= 4


def test_fp8_and_offloading_follow_bf16(train):
    narrow = train("fp8", "precision=bf16", "model.fp8=true", "model.remat=offload", "model.scan=true")
    assert narrow == pytest.approx(train("bf16", "precision=bf16"), abs=0.05)


def test_a_deterministic_run_resumes_bit_for_bit_on_either_feed(train):
    train("broken", "deterministic=true", "--stop-at", 7)
    assert train("broken", "deterministic=true", "data.feed=numpy") == train("whole", "deterministic=true")


A_LONG_RUN = """
import sys
import jax, jax.numpy as jnp
import treadle

@jax.jit
def products(x):  # XLA would capture this many library calls in a CUDA graph.
    for _ in range(8):
        x = jnp.tanh(x @ x)
    return x

class Busy(treadle.Callback):
    def on_step(self, trainer):
        products(jnp.ones((64 + trainer.step // 50 * 8,) * 2))  # It compiles anew now and then.

feed, out, *changes = sys.argv[1:]
config = treadle.recipe("tiny").override(dict(each.split("=") for each in changes) | {"data.feed": feed})
with treadle.Trainer(config, out, callbacks=[Busy()]) as trainer:
    trainer.train()
print(jax.default_backend())
"""


def test_a_long_run_through_dali_beside_evaluation_saves_and_a_callback_equals_numpys(
    one_gpu, gpu_platform, tmp_path
):
    """The first 22 batches are made ahead of the first step. Only later ones meet the running step."""
    pytest.importorskip("nvidia.dali", reason="DALI is not installed")
    changes = [
        *SMALL,
        "steps=300",
        "deterministic=true",
        "eval.every=50",
        "eval.batches=2",
        "checkpoint.every=100",
    ]
    changes += ["model.layers=1", "batch_size=4"]  # Short steps meet DALI's threads more often.
    for feed in ("dali", "numpy"):
        command = [sys.executable, "-c", A_LONG_RUN, feed, tmp_path / feed, *changes]
        done = subprocess.run(command, env=one_gpu, capture_output=True, text=True, timeout=500)
        assert (done.returncode, done.stdout.strip()) == (0, gpu_platform), done.stderr
    dali, numpy = (treadle.Metrics(tmp_path / feed) for feed in ("dali", "numpy"))
    assert len(dali["loss"]) == 300
    assert (dali["loss"], dali["eval_loss"]) == (numpy["loss"], numpy["eval_loss"])


def test_every_fused_kernel_passes_doctors_check_and_a_runs_own(cli, one_gpu, gpu_platform, tmp_path):
    odd = ["precision=bf16", "steps=2", "seq_len=127", "data.pack=true"]
    said = cli("train", *SMALL, *odd, "--out", tmp_path, env=one_gpu).stderr
    command = [sys.executable, "-m", "treadle.cli._kernels"]
    status, evidence, _ = json.loads(subprocess.check_output(command, env=one_gpu, timeout=300))
    expected = ("unknown", False) if gpu_platform == "cpu" else ("pass", True)
    assert (status, "Checked against the plain computation" in said) == expected, evidence
