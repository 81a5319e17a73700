"""peft loads our adapters, and gives our logits, loss and gradients. We load peft's, and give its logits."""

import json
import os
import shutil
from pathlib import Path

import adapters
import jax
import models
import numpy as np
import optax
import pytest
import small
from safetensors.numpy import load_file
from soaks import in_ci

import treadle
from treadle.experiments.benchmarks.harness import answering
from treadle.research.huggingface.adapter import TENSORS, Adapter
from treadle.research.inference.loading import open_source
from treadle.research.model.context import context_for
from treadle.research.training.placement import Placement

PYTHON = os.environ.get("TREADLE_REFERENCE_PYTHON")
pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not PYTHON, reason="TREADLE_REFERENCE_PYTHON names no Python with peft"),
]
IDS = np.random.default_rng(0).integers(256, size=(2, 13))
TARGETS = {
    "gpt2": "layers.attention.q,layers.attention.v,layers.mlp",  # Two parts of a fused layer.
    "deepseek-lite": "*,layers.mlp.router,head,embed",
    "gemma3-images": "layers.attention",  # Its vision tower has layers of the same names.
}
if adapters.SOAK:
    others = "llama llama3 qwen2 qwen3 gemma2 gemma3 olmo2 olmo3 smollm3 phi3 gpt-neox qwen2-moe qwen3.5"
    TARGETS |= dict.fromkeys([*others.split(), "deepseek-v3", "qwen3-next", "qwen3.5-moe"], "*")
    TARGETS |= dict.fromkeys(["mixtral", "gpt-oss"], "*,layers.mlp.router")
    TARGETS |= {"qwen3_5-images": "*"}
    TARGETS |= {"mistral": "layers.mlp.up", "gpt-neox": "*,head"}
    TARGETS |= {"qwen3-moe": "layers.mlp.experts.up,layers.0.attention"}


@pytest.fixture(scope="module")
def peft():
    with answering([PYTHON, str(Path(adapters.__file__).with_name("reference_peft.py"))]) as ask:
        yield lambda *words: ask(json.dumps(words, default=str))


def exported(peft, name, targets, folder):
    """A random model of transformers', with random adapters that are written to `folder`/adapter."""
    peft("build", name, folder / "base")
    source = open_source(folder / "base")
    config = source.config.override({"lora": {"rank": 3, "alpha": 5}, "lora.targets": targets})
    network = Placement(config, jax.devices()[:1]).network
    values = adapters.stirred({name: each for name, each in network.weights.items() if each.trained})
    adapter = Adapter(network, source.context, source.model_type)
    adapter.write(folder / "adapter", values, np.float32, "base", None)
    return network, source.read(network), values, adapter


@pytest.mark.parametrize("name", TARGETS)
def test_logits_loss_and_gradients_are_pefts(peft, name, tmp_path):
    network, base, values, adapter = exported(peft, name, TARGETS[name], tmp_path)
    peft("run", tmp_path / "base", tmp_path / "adapter", IDS.tolist())
    expected = np.load(tmp_path / "adapter.npz")

    def loss(values, base):
        logits = network(base | values, IDS[:, :-1], context_for(IDS[:, :-1], network.compute)).logits
        return optax.softmax_cross_entropy_with_integer_labels(logits, IDS[:, 1:]).mean(), logits

    with network.tracing():
        (found, logits), gradients = jax.jit(jax.value_and_grad(loss, has_aux=True))(values, base)
    np.testing.assert_allclose(logits, expected["logits"], rtol=0, atol=1e-4)
    assert abs(found - expected["loss"]) < 1e-4
    adapter.write(tmp_path / "gradients", jax.device_get(gradients), np.float32, "base", None)
    held = load_file(tmp_path / "adapter" / TENSORS)  # A fused layer's B has zeros that peft would train.
    for key, ours in load_file(tmp_path / "gradients" / TENSORS).items():
        assert small.relative_error(ours, expected[key] * (held[key] != 0)) < 1e-4, key


ALL = {"target_modules": "all-linear"}
EXPERTS = {"target_parameters": ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]}
PATTERNS = {"rank_pattern": {"v_proj": 5, r"1\.mlp\.up_proj": 2}, "alpha_pattern": {"down_proj": 11}}
WRITTEN = [
    ("llama", ALL | PATTERNS | {"use_rslora": True, "lora_dropout": 0.1}),
    ("gpt2", {"target_modules": ["c_attn", "c_proj", "wte"], "bias": "all", "fan_in_fan_out": True}),
    ("qwen3-moe", EXPERTS | {"target_modules": ["q_proj"], "alpha_pattern": {"experts.down_proj": 9}}),
    ("gemma3", ALL | {"modules_to_save": ["embed_tokens", "lm_head", "model.norm"]}),
    ("gemma2", {"target_modules": ["embed_tokens", "lm_head", "q_proj"]}),
    ("gemma2", {"target_modules": ["embed_tokens", "q_proj"], "ensure_weight_tying": True}),
    ("gemma2", {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
    ("gemma2", {"modules_to_save": ["lm_head"]}),
    ("gemma2", {"modules_to_save": ["embed_tokens"]}),
    ("gemma2", {"vocab_size": 310}),
    ("llama", {"vocab_size": 310, "target_modules": ["k_proj"], "layers_to_transform": [1]}),
    ("llama-bias", ALL | {"bias": "lora_only", "init_lora_weights": "gaussian", "task_type": "CAUSAL_LM"}),
    ("gpt-neox", {"target_modules": ["query_key_value", "dense", "embed_in", "lm_head"]}),
    ("mixtral", {"target_modules": ["q_proj", "w1", "w2", "w3", "gate"]}),
    ("mixtral", {"target_modules": [], "target_parameters": ["mlp.experts.down_proj", "mlp.gate.weight"]}),
    ("gpt-oss", EXPERTS | {"target_modules": ["v_proj"]}),
    *((name, ALL) for name in ("qwen2", "qwen3", "mistral", "phi3", "olmo2", "smollm3", "qwen2-moe")),
    *((name, ALL) for name in ("deepseek-v3", "qwen3-next", "qwen3.5", "gemma3-images", "smolvlm")),
]


@pytest.mark.parametrize(("name", "options"), in_ci(WRITTEN, 0, 1, 2))
def test_an_adapter_that_peft_wrote_gives_its_logits(peft, name, options, tmp_path):
    ids = np.where(IDS == 9, 0, IDS)  # SmolVLM's image.
    peft("build", name, tmp_path / "base")
    peft("write", tmp_path / "base", tmp_path / "adapter", options, ids.tolist())
    expected = np.load(tmp_path / "adapter.npz")["logits"]
    with models.devices(1):
        logits = treadle.load(tmp_path / "adapter").logits(ids)
    np.testing.assert_allclose(logits, expected, rtol=0, atol=1e-4)


@pytest.mark.soak
def test_peft_merges_a_vision_models_adapters_as_we_do(peft, tmp_path):
    network, base, values, _ = exported(peft, "smolvlm", "*", tmp_path)
    peft("merge", tmp_path / "base", tmp_path / "adapter", tmp_path / "merged")
    expected = open_source(tmp_path / "merged").read(network)
    assert {"vision.patches.kernel", "projector.out.kernel", "layers.mlp.up.kernel"} < {*network.targets}
    for name, ours in network.merged(base | values).items():
        np.testing.assert_allclose(ours, expected[name], rtol=0, atol=1e-6, err_msg=name)


def test_a_runs_adapter_fits_the_family_that_its_base_came_in(peft, lora_run, tmp_path):
    with models.devices(1):
        lm = treadle.load(lora_run.path)
        assert lm.export(tmp_path / "adapter", adapter=True) == "Phi3ForCausalLM"
        logits = lm.logits(IDS[:, :-1])
    peft("run", lora_run.base, tmp_path / "adapter", IDS.tolist())
    np.testing.assert_allclose(logits, np.load(tmp_path / "adapter.npz")["logits"], rtol=0, atol=1e-4)


@pytest.mark.soak
def test_an_adapter_on_another_run_brings_the_base_that_it_began_from(peft, lora_run, tmp_path):
    trunk = shutil.copytree(lora_run.path, tmp_path / "trunk")
    config = lora_run.config.override({"init_from": str(trunk), "steps": 2})
    with models.devices(1):
        with treadle.Trainer(config, tmp_path / "run") as trainer:
            trainer.train()
        shutil.rmtree(trunk)
        lm = treadle.load(tmp_path / "run")
        lm.export(tmp_path / "adapter", adapter=True)
        logits = lm.logits(IDS[:, :-1])
    base = json.loads((tmp_path / "adapter/adapter_config.json").read_text())["base_model_name_or_path"]
    assert base == str(tmp_path / "adapter/base")
    peft("run", base, tmp_path / "adapter", IDS.tolist())
    np.testing.assert_allclose(logits, np.load(tmp_path / "adapter.npz")["logits"], rtol=0, atol=1e-4)
