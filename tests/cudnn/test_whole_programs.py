"""Whole steps, generation and scoring, compiled with the real cuDNN and Mosaic."""

import math
import re
from dataclasses import replace

import absent_gpus
import jax
import numpy as np
import pytest

import treadle
from treadle.experiments.recipes import RECIPES
from treadle.parallel.compiled.audit import audit
from treadle.research.inference.generation import Continuation, Generator
from treadle.research.inference.passes import Passes
from treadle.research.inference.sampling import Sampling
from treadle.research.inference.scoring import Scorer
from treadle.research.training.diloco.program import program_for
from treadle.research.training.placement import Placement
from treadle.research.training.program import Program

TWO_KINDS = {"model.layers": 2}
HYBRID = TWO_KINDS | {"model.pattern": [{"mixer": "delta"}, {}]}
# One layer of each kind. A recipe that starts from a trained model gets the default one.
CUTS = {
    "gemma-tiny": TWO_KINDS,
    "gpt-oss-tiny": TWO_KINDS,
    "gpt-oss-20b": TWO_KINDS,
    "deepseek-tiny": TWO_KINDS,
    "deepseek-v3": TWO_KINDS | {"model.prefix": [{"experts": 0, "mlp_width": 18_432}]},
    "hybrid-tiny": HYBRID,
    "qwen3-next-80b-a3b": HYBRID,
    "vision-tiny": {"model.vision.layers": 1},
    "vision-join": {"model.vision": {"layers": 1, "width": 768, "heads": 12}},
    "distill-tiny": {"objective.teacher": "runs/teacher"},
    "grpo": {"objective.rewards": [len]},
}
QUICK = [("gemma-tiny", "h100"), ("qwen3-30b-a3b", "h100"), ("qwen3-30b-a3b", "b200")]


def cut(name, changes=()):
    config = replace(RECIPES[name](), init_from=None, encoder_from=None)
    vocabulary = {"model.vocab_size": config.model.vocab_size or 512}
    return config.override({"model.layers": 1} | vocabulary | CUTS.get(name, {}) | dict(changes))


def compiled_step(config, card):
    """The program, on as many GPUs as the recipe's mesh names, and the targets of its custom calls."""
    count = math.prod(config.mesh.sizes().values())
    devices = absent_gpus.gpus(card, max(1, count // 8), min(count, 8))
    teachers = {"teacher": config.model} if getattr(config.objective, "name", "") == "distill" else {}
    program = program_for(config, devices, frozen=teachers)
    with absent_gpus.lowering_for(devices):
        lowered = program.lower()
    return program, targets(absent_gpus.compiled(lowered, program.options))


def targets(executable):
    return " ".join(set(re.findall(r'custom_call_target="(.*?)"', executable.as_text())))


@pytest.mark.parametrize(
    ("name", "card"),
    [
        pytest.param(name, card, marks=() if (name, card) in QUICK else pytest.mark.soak)
        for name in RECIPES
        for card in ("h100", "b200")
    ],
)
def test_a_recipes_step_compiles_with_its_fused_kernels(name, card):
    program, called = compiled_step(cut(name), card)
    model = program.config.model
    assert "__cudnn$fmha" in called
    assert ("Backward" in called) == (card == "h100" or model.key_size <= 192)
    dropless = model.experts and not model.capacity_factor
    assert ("mosaic_gpu" in called) == bool(dropless and program.config.reduce_precision == "bf16")
    if (name, card) in QUICK:
        assert not program.kernels.warnings
        for check in program.kernels.checks.values():
            absent_gpus.compiled_check(check, card, program.options)


@pytest.mark.parametrize("card", ["t4", pytest.param("v100", marks=pytest.mark.soak)])
def test_the_default_run_compiles_in_fp32_for_a_card_without_bf16(card):
    program, called = compiled_step(cut("tiny"), card)
    assert program.config.precision == "fp32" and "cudnn" not in called and not program.kernels.checks


@pytest.mark.soak
@pytest.mark.parametrize(
    ("card", "name", "changes"),
    [
        ("t4", "moe-tiny", {"precision": "bf16", "data.pack": True}),
        ("a100", "gemma-tiny", {"data.pack": True}),
        ("l4", "tiny", {"model.fp8": True}),
        ("rtx5090", "moe-tiny", {"data.pack": True, "deterministic": True}),
        ("h100", "llama3-8b", {"data.pack": True, "deterministic": True}),
        ("h100", "llama3-8b", {"data.pack": True, "mesh.context": 2, "mesh.tensor": 2, "mesh.fsdp": 2}),
        ("h100", "llama3-8b", {"model.score_cap": 50, "model.layers": 2, "mesh.stage": 2, "mesh.fsdp": 4}),
        ("h100", "qwen3-30b-a3b", {"lora.rank": 8, "diagnostics_every": 1}),
        ("h100", "llama3-8b", {"diloco.workers": 2, "data.pack": True, "mesh.data": 4, "mesh.fsdp": 4}),
        ("h100", "qwen3-30b-a3b", {"diloco.workers": 2, "mesh.data": 2}),
        ("h100", "moe-tiny", {"diloco.workers": 2, "model.mlp_width": 192, "reduce_precision": "bf16"}),
        ("b200", "llama3-8b", {"model.fp8": True, "data.pack": True, "deterministic": True}),
    ],
    ids=str,
)
def test_other_cards_and_settings_compile(card, name, changes):
    _, called = compiled_step(cut(name, changes), card)
    assert ("__cudnn$fmha" in called) == (card not in ("t4", "a100"))


def test_a_b200_has_block_scaled_matmuls_both_ways_on_a_mesh():
    config = cut("llama3-8b", {"model.fp8": "mx", "model.vocab_size": 512, "batch_size": 8, "seq_len": 512})
    devices = absent_gpus.gpus("b200", 1, 8)
    program = Program(config, devices)
    with absent_gpus.lowering_for(devices):
        lowered = program.lower()
    flops = audit(absent_gpus.compiled(lowered, program.options), program.mesh).work.matmul_flops
    matrices = program.network.active_parameters - 512 * 4096
    assert flops["f8e4m3fn"] == 6 * matrices * 512
    absent_gpus.compiled_check(program.kernels.checks["block-scaled fp8 matmul"], "b200", program.options)


class Absent(jax.ShapeDtypeStruct):
    """A result on an absent GPU, which the host reads as zeros."""

    def __array__(self, *_, **__):
        return np.zeros(self.shape, self.dtype)


@pytest.fixture
def inference_calls(monkeypatch):
    """Makes inference compile each function and run none. It has the targets of each one's custom calls."""
    called = {}

    def only_compile(passes, function, **how):
        devices = list(passes.network.mesh.devices.flat)

        def call(*arguments):
            with passes.network.tracing():
                traced = jax.jit(function, **how).trace(*arguments)
                with absent_gpus.lowering_for(devices):
                    lowered = traced.lower(lowering_platforms=("cuda",))
            executable = absent_gpus.compiled(lowered, passes.options)
            called[len(called)] = targets(executable)
            return jax.tree.map(
                lambda x, sharding: Absent(x.shape, x.dtype, sharding=sharding),
                executable.out_info,
                executable.output_shardings,
            )

        return call

    monkeypatch.setattr(Passes, "compile", only_compile)
    return called


@pytest.mark.parametrize(
    ("name", "card"),
    [
        ("gemma-tiny", "h100"),
        *(
            pytest.param(name, card, marks=pytest.mark.soak)
            for name, card in [("qwen3-30b-a3b", "h100"), ("deepseek-tiny", "b200"), ("tiny", "t4")]
        ),
    ],
)
def test_scoring_and_generation_compile(name, card, inference_calls):
    placement = Placement(cut(name, {"mesh": treadle.Config().to_dict()["mesh"]}), absent_gpus.gpus(card))
    network, options = placement.network, placement.options
    scorer = Scorer(Passes(network, 64, options), 256)
    pairs = [([1, 2, 3], [4, 5]), ([6] * 9, [7, 1]), ([6] * 9, [8, 1])]  # One alone, and a tree.
    assert len(scorer(network.abstract, pairs, lambda _: True, lambda *_: None)) == 3
    assert any("__cudnn$fmha" in each for each in inference_calls.values()) == (card != "t4")

    inference_calls.clear()
    generator = Generator(network, context=64, vocab_size=256, options=options)
    generator.cached = True  # `prepare` settles that by running the model.
    with network.tracing():
        unstacked = jax.eval_shape(generator._unstack, network.abstract)
    weights = jax.tree.map(lambda x: Absent(x.shape, x.dtype, sharding=placement.replicated), unstacked)
    draft = Continuation([1, 2, 3], np.zeros(2, np.uint32), 8, [0])
    generator.write(weights, [draft], Sampling(top_k=5))
    assert draft.finish == "end" and len(inference_calls) == 3  # A cache, the prompt, and the loop.
