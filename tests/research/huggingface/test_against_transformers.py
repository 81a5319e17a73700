"""Import and export against transformers itself, which starts twice: to build models, and to read ours."""

import functools
import json
import os
import subprocess
from pathlib import Path

import jax
import models
import numpy as np
import pytest

import treadle
from treadle.data.tokenizer import load_tokenizer
from treadle.research.huggingface import export
from treadle.research.inference.prompts import encode_prompt

PYTHON = os.environ.get("TREADLE_REFERENCE_PYTHON")
pytestmark = [
    pytest.mark.slow,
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
RUNS = {"tiny": "Qwen3ForCausalLM", "moe-tiny": "MixtralForCausalLM"}
PUBLISHED = ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M"]
random = np.random.default_rng(0)
REQUEST = {
    "ids": random.integers(256, size=(2, 48)).tolist(),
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
        with models.devices(4):
            return treadle.load(built / name, SHARDED | {"data.tokenizer": "byte"})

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
    for name in RUNS:
        changes = {"steps": 5, "batch_size": 8, "data": {"train": str(built / "text.txt"), "feed": "numpy"}}
        with treadle.Trainer(treadle.recipe(name).override(changes), built / name) as trainer:
            trainer.train()
        lm = treadle.load(built / name)
        lm.export(built / "exports" / name)
        logits[name] = lm.logits(REQUEST["ids"])
    run_reference("read", built)
    return {name: (ours, np.load(built / f"exported-{name}.npz")) for name, ours in logits.items()}


@pytest.mark.parametrize("name", VARIANTS)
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


def test_llama_s_gradients_and_ten_adamw_steps_match_pytorch(built, imported):
    changes = {
        "init_from": str(built / "llama"),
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
    # SmolLM2 has three key and value heads.
    for count, mesh in ((6, {"mesh.tensor": 3, "mesh.fsdp": 2}), (1, {})):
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
