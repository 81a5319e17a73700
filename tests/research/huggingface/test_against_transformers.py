"""Import and export against transformers itself, which starts twice: to build models, and to read ours."""

import functools
import json
import os
import subprocess
from dataclasses import replace
from pathlib import Path

import jax
import models
import numpy as np
import pytest
from safetensors.numpy import load_file

import treadle
from treadle.data.tokenizer import load_tokenizer
from treadle.research.huggingface import export
from treadle.research.huggingface.families import family_of, from_settings, to_settings
from treadle.research.huggingface.table import FAMILIES
from treadle.research.huggingface.tensors import tensors_of
from treadle.research.huggingface.traits import facts_of
from treadle.research.inference.generation import Generator
from treadle.research.inference.prompts import encode_prompt
from treadle.research.inference.sampling import Sampling
from treadle.research.model.context import context_for
from treadle.research.model.runtime.network import Network

PYTHON = os.environ.get("TREADLE_REFERENCE_PYTHON")
pytestmark = [
    pytest.mark.slow,
    pytest.mark.timeout(1200),  # The first test waits for every model to be built.
    pytest.mark.skipif(not PYTHON, reason="TREADLE_REFERENCE_PYTHON names no Python with transformers"),
]

VARIANTS = {
    "gpt2": "GPT2LMHeadModel",
    "llama": "LlamaForCausalLM",
    "llama3": "LlamaForCausalLM",
    "llama-bias": "LlamaForCausalLM",
    "mistral": "MistralForCausalLM",
    "qwen2": "Qwen2ForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
    "mixtral": "MixtralForCausalLM",
}
NEWER = {
    name: f"{stem}ForCausalLM"
    for name, stem in {
        "qwen2-mixed": "Qwen2",
        "gemma2": "Gemma2",
        "gemma3": "Gemma3",
        "olmo2": "Olmo2",
        "olmo3": "Olmo3",
        "smollm3": "SmolLM3",
        "phi3": "Phi3",
        "gpt-neox": "GPTNeoX",
        "qwen2-moe": "Qwen2Moe",
        "qwen3-moe": "Qwen3Moe",
        "deepseek-v3": "DeepseekV3",
        "deepseek-lite": "DeepseekV3",
        "gpt-oss": "GptOss",
        "qwen3-next": "Qwen3Next",
        "qwen3.5": "Qwen3_5",
        "qwen3.5-moe": "Qwen3_5Moe",
    }.items()
}
VARIANTS |= NEWER
MECHANISMS = [
    "gemma2",
    "phi3",
    "gpt-neox",
    "deepseek-v3",
    "gpt-oss",
    "qwen3-next",
]  # Between them, nearly all.
# Each is a recipe, changes to it, and the family that then computes it.
TRAINED = {
    "tiny": ("tiny", {}, "Qwen3"),
    "moe-tiny": ("moe-tiny", {}, "Mixtral"),
    "tiny-experts": ("tiny", {"layers": 1, "experts": 4, "window": 9}, "Qwen3Moe"),
    "lone-gate": ("moe-tiny", {"layers": 1, "top_k": 1}, "Qwen2Moe"),
    "deepseek-tiny": ("deepseek-tiny", {"layers": 2, "shared": None}, "DeepseekV3"),
    "hybrid-tiny": ("hybrid-tiny", {"layers": 2, "pattern": [{"mixer": "delta"}, {}]}, "Qwen3_5"),
}
RUNS = {name: f"{stem}ForCausalLM" for name, (*_, stem) in TRAINED.items()}
LARGE = ["qwen3-30b-a3b", "qwen3-next-80b-a3b", "gpt-oss-20b", "deepseek-v3"]
PUBLISHED = ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M", "EleutherAI/pythia-70m"]
random = np.random.default_rng(0)
REQUEST = {
    "ids": random.integers(256, size=(2, 64)).tolist(),
    "starts": [random.integers(256, size=size).tolist() for size in (5, 16)],  # One outgrows LongRoPE's 20.
    "full_size": {kind: {"model_type": kind} for kind in FAMILIES}
    | {name: to_settings(treadle.recipe(name).model, 4096) for name in LARGE},
    "batches": random.integers(256, size=(10, 8, 17)).tolist(),
    "optimizer": {"lr": 1e-3, "betas": [0.9, 0.95], "eps": 1e-8, "weight_decay": 0.1},
    "published": PUBLISHED,
    "text": models.TEXT,
    "prompts": ["The weaver sat down at the loom, and", "Once"],
    "odd_text": " Cafe\u0301 café 2024 , isn't\t\x00\r\n\n  織 🧵 ",  # Normalizers would change this.
    "chat_model": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "chat": [
        {"role": "user", "content": "Hello"},
        {"role": "assistant", "content": "Hi."},
        {"role": "user", "content": "What is a loom?"},
    ],
}
SHARDED = {"mesh.tensor": 2, "mesh.fsdp": 2}


def run_reference(verb, folder):
    script = Path(models.__file__).with_name("reference_transformers.py")
    environment = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}
    done = subprocess.run(
        [PYTHON, "-P", script, verb, folder], capture_output=True, text=True, env=environment
    )
    assert done.returncode == 0, done.stderr


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    folder = tmp_path_factory.mktemp("reference")
    (folder / "request.json").write_text(json.dumps(REQUEST))
    run_reference("build", folder)
    return folder


@pytest.fixture(scope="module")
def imported(built):
    @functools.cache
    def load(name):
        # Of the newer families, those that fuse or stack weights cross a mesh.
        mesh = SHARDED if name not in NEWER or name in ("gpt-oss", "qwen3-next") else {}
        with models.devices(4 if mesh else 1):
            return treadle.load(built / name, mesh | {"data.tokenizer": "byte"})

    return load


@pytest.fixture(scope="module")
def exported(built, imported):
    """For each model, our logits and what transformers makes of its export."""
    logits = {name: np.load(built / f"{name}.npz")["logits"] for name in VARIANTS}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(export, "FILE_BYTES", 100_000)
        for name in VARIANTS:
            imported(name).export(built / "exports" / name)
    (built / "text.txt").write_text(models.TEXT)
    for name, (recipe, model, _) in TRAINED.items():
        changes = {"steps": 5, "batch_size": 8, "data": {"train": str(built / "text.txt"), "feed": "numpy"}}
        with treadle.Trainer(
            treadle.recipe(recipe).override(changes | {"model": model}), built / name
        ) as trainer:
            trainer.train()
        lm = treadle.load(built / name)
        lm.export(built / "exports" / name)
        logits[name] = lm.logits(REQUEST["ids"])
    run_reference("read", built)
    return {name: (ours, np.load(built / f"exported-{name}.npz")) for name, ours in logits.items()}


@pytest.mark.parametrize("name", [*VARIANTS, "fp8", "mxfp4", "gemma3-images", "qwen3_5-images"])
def test_an_imported_model_gives_transformers_logits(name, built, imported):
    expected = np.load(built / f"{name}.npz")["logits"]
    np.testing.assert_allclose(imported(name).logits(REQUEST["ids"]), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", VARIANTS | RUNS)
def test_transformers_gives_an_export_the_same_logits(name, exported):
    expected, found = exported[name]
    assert found["architecture"] == (VARIANTS | RUNS)[name]
    np.testing.assert_allclose(found["logits"], expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", VARIANTS | RUNS)
def test_transformers_gives_an_exported_byte_tokenizer_the_same_ids(name, exported):
    found = exported[name][1]
    assert found["tokens"].tolist() == list(REQUEST["odd_text"].encode())
    assert found["decoded"] == REQUEST["odd_text"]
    assert (found["ends"].tolist(), found["vocabulary"]) == ([256, 256], 257)


@pytest.mark.parametrize("name", [*MECHANISMS, "gemma3", "olmo3", "smollm3", "qwen3-moe"])
def test_gradients_match_pytorchs(name, built, imported):
    network, ids = imported(name)._network, np.array(REQUEST["ids"])

    def loss(weights):
        prediction = network(weights, ids, context_for(ids, network.compute))
        return replace(prediction, targets=np.roll(ids, -1, 1)).cross_entropy[:, :-1].mean()

    with network.tracing():
        found = jax.device_get(jax.jit(jax.grad(loss))(imported(name).weights))
    settings = json.loads((built / name / "config.json").read_text())
    expected = load_file(built / f"{name}-gradients" / "model.safetensors")
    for tensor in tensors_of(family_of(settings), network):
        if not tensor.exact:
            ours = tensor.join([found[weight][tensor.index] for weight in tensor.weights]) + tensor.offset
            np.testing.assert_allclose(ours, expected[tensor.name], atol=2e-6, rtol=1e-4, err_msg=tensor.name)


@pytest.mark.parametrize("name", MECHANISMS)
def test_generation_through_the_cache_writes_what_transformers_full_passes_do(name, built, imported):
    lm = imported(name)
    generator = Generator(lm._network, context=64, vocab_size=300)
    found = generator(lm.weights, REQUEST["starts"], max_tokens=8, sampling=Sampling(0), stops=(), seed=0)
    assert generator.cached and found == np.load(built / f"{name}.npz")["greedy"].tolist()


@pytest.mark.parametrize("name", REQUEST["full_size"])
def test_a_full_size_config_has_transformers_defaults_and_parameters(name, built, capsys):
    theirs = json.loads((built / "counts.json").read_text())[name]
    (ours, context), (filled, their_context) = map(
        from_settings, (REQUEST["full_size"][name], theirs["settings"])
    )
    assert [*map(facts_of, ours.each_layer), context] == [*map(facts_of, filled.each_layer), their_context]
    assert Network(ours, jax.sharding.Mesh(jax.devices(), ("data",))).parameters == theirs["parameters"]
    assert "Ignoring" not in capsys.readouterr().err


def test_longrope_goes_by_each_texts_own_length_and_not_by_its_padding_or_neighbours(built, imported):
    lm, ids = imported("phi3"), REQUEST["ids"][0]
    np.testing.assert_allclose(lm.logits([ids[:20]]), np.load(built / "phi3.npz")["early"], atol=1e-4, rtol=0)
    found = [score for score, _ in lm.score([(ids[:1], ids[1:end]) for end in (5, 21, 22)])]
    assert found == pytest.approx([-models.losses(lm, [ids[:end]]).sum() for end in (5, 21, 22)], abs=1e-3)


def test_llama_s_gradients_and_ten_adamw_steps_match_pytorch(built, imported):
    changes = {
        "init_from": str(built / "llama"),
        "optim.lr": 1e-3,
        "data": {"tokenizer": "byte", "train": str(built / "train.txt")},
        "steps": 10,
        "batch_size": 8,
        "seq_len": 16,
        "schedule": {"warmup": 0, "final": 1},
    }
    (built / "train.txt").write_text(models.TEXT)
    with (
        models.devices(4),
        treadle.Trainer(treadle.Config().override(changes | SHARDED), built / "run") as trainer,
    ):
        program, state = trainer.program, trainer.state
    batches = [
        jax.device_put({"inputs": rows[:, :-1], "targets": rows[:, 1:]}, program.batch_sharding)
        for rows in np.array(REQUEST["batches"], np.int32)
    ]
    for name, found in program.gradients(state["weights"], batches[0])[1].items():
        np.testing.assert_allclose(
            found, imported("gradients").weights[name], atol=1e-6, rtol=0, err_msg=name
        )
    for done, (batch, loss) in enumerate(zip(batches, np.load(built / "losses.npy"), strict=True)):
        state, metrics = program.step(state, batch, done)
        assert float(metrics["loss"]) == pytest.approx(loss, abs=1e-5)
    for name, found in state["weights"].items():  # Each has moved by up to 1e-2.
        np.testing.assert_allclose(found, imported("trained").weights[name], atol=1e-5, rtol=0, err_msg=name)


@pytest.mark.parametrize("name", PUBLISHED)
def test_a_published_model_gives_transformers_loss_and_greedy_text(name, built):
    expected = np.load(built / f"published-{name.split('/')[1]}.npz")
    rows = expected["rows"]
    np.save(built / "rows.npy", np.concatenate([rows[0], rows[1, 1:]]).astype(np.uint16))
    # SmolLM2 has three key and value heads, and Pythia eight.
    for count, mesh in ((6, {"mesh.tensor": 3, "mesh.fsdp": 2}), (1, {}))["pythia" in name :]:
        with models.devices(count):
            lm = treadle.load(f"hf:{name}", mesh)
            found = lm.evaluate(built / "rows.npy", seq_len=64)
        assert (found["tokens"], found["loss"]) == (128, pytest.approx(expected["loss"], abs=1e-4))
    assert lm.tokenizer.encode(models.TEXT)[:65] == rows[0].tolist()
    assert lm.generate(REQUEST["prompts"], max_tokens=12, temperature=0) == expected["greedy"].tolist()


def test_a_chat_is_prompted_with_the_tokens_of_transformers_template(built):
    tokenizer = load_tokenizer(REQUEST["chat_model"])
    ids, stops = encode_prompt(REQUEST["chat"], tokenizer)
    assert ids == np.load(built / "chat.npy").tolist()
    assert tokenizer.decode(stops) == "<|im_end|>"
