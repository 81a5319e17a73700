"""LoRA with other features. These compile too much for CI; docs/guides/lora.md has the command."""

from dataclasses import replace

import adapters
import jax
import models
import numpy as np
import small
from gpu_library import EMULATED

import treadle
from treadle.parallel.compiled.clusters import CLUSTERS
from treadle.research.inference.generation import Continuation, Generator
from treadle.research.inference.sampling import Sampling
from treadle.research.kernels.gpu import GpuKernels
from treadle.research.kernels.grouped import WIDTH_UNIT, GroupedKernels
from treadle.research.model.context import context_for

EXPERTS = {"lora.rank": 3, "model": {"layers": 1, "experts": 4, "attention": "xla"}}


class Grouping(GpuKernels):
    def grouped(self, *_):
        def product(a, b, sizes, formula):
            assert a.shape[-1] % WIDTH_UNIT == b.shape[-1] % WIDTH_UNIT == 0
            return EMULATED.grouped_matmul(a, b, sizes, formula)

        return lambda sizes: GroupedKernels(product, sizes)


def test_the_grouped_matmul_gives_experts_adapters_the_same_gradients():
    program = small.program(EXPERTS | {"lora.targets": "layers.mlp"})
    grouped = small.Program(program.config, jax.devices()[:1], kernels=Grouping())
    weights, batch = adapters.stirred(program.network.weights), small.batch(program.config)
    found, expected = (each.gradients(weights, batch) for each in (grouped, program))
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-6), found, expected)


def test_latent_attention_and_experts_generate_from_a_cache_with_their_adapters():
    network = small.program(EXPERTS | {"model.mixer": "latent", "lora.base_precision": "bf16"}).network
    weights = jax.device_put(adapters.stirred(network.weights))
    generator, draft = (
        Generator(network, context=16, vocab_size=small.VOCAB),
        Continuation([3, 1, 4], np.zeros(2, np.uint32), 4, []),
    )
    generator.write(generator.prepare(weights), [draft], Sampling(0))
    tokens = np.array([draft.prompt + draft.tokens])
    with network.tracing():
        logits = jax.jit(lambda x: network(x, tokens, context_for(tokens, network.compute)).logits)(weights)
    assert generator.cached
    np.testing.assert_allclose(
        draft.log_probabilities, jax.nn.log_softmax(logits[0, 2:-1]).max(-1), atol=1e-4
    )


def test_a_sweep_of_branches_and_a_replay_need_no_source(lora_run, tmp_path):
    with models.devices(1):
        treadle.sweep(lora_run.path / "checkpoints/8", {"optim.lr": [1e-2]}, out=tmp_path, seeds=1)
        spike = treadle.replay(lora_run.path, 11)
    [trial] = tmp_path.glob("*/seed-0")
    assert treadle.Metrics(trial)["loss"] == treadle.Metrics(lora_run.path)["loss"]
    assert spike.checkpoint == 8
    np.testing.assert_allclose(*([row[key] for row in spike.steps] for key in ("loss", "logged_loss")), 1e-5)


def test_llama_3_8b_fits_one_h100():
    changes = {"lora.rank": 16, "mesh.fsdp": 1, "batch_size": 16, "seq_len": 4096, "microbatch_tokens": 4096}
    cluster = replace(CLUSTERS["dgx-h100"], gpus_per_node=1)
    plan = treadle.plan(treadle.recipe("llama3-8b").override(changes), cluster)
    assert plan.fits and plan.weight_bytes < 17e9 and plan.optimizer_bytes < 0.4e9
