"""Finding, refusing and using peft's adapters. Their logits are in lora/test_against_peft.py."""

import json
import shutil

import huggingface_hub.constants
import models
import numpy as np
import pytest
import runs
from safetensors.numpy import load_file, save_file

import treadle
from treadle.research.huggingface import checkpoint, peft
from treadle.research.inference.loading import open_source

UP = "model.layers.1.mlp.up_proj"
A, B = (np.random.default_rng(0).normal(size=shape).astype(np.float32) for shape in ((2, 32), (48, 2)))


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return models.write_model(tmp_path_factory.mktemp("base"))


@pytest.fixture
def adapter(base, tmp_path):
    def write(tensors=None, **settings):
        folder = tmp_path / "adapter"
        folder.mkdir(exist_ok=True)
        plain = {"peft_type": "LORA", "base_model_name_or_path": str(base), "r": 2, "lora_alpha": 3}
        (folder / peft.CONFIG).write_text(json.dumps(plain | settings))
        tensors = {f"{UP}.lora_A.weight": A, f"{UP}.lora_B.weight": B} | (tensors or {})
        save_file(
            {f"base_model.model.{key}": x for key, x in tensors.items() if x is not None},
            folder / peft.TENSORS,
        )
        return folder

    return write


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ({"use_dora": True}, r"uses DoRA \(use_dora\)"),
        ({"peft_type": "IA3"}, "has the peft_type 'IA3'"),
        ({"init_lora_weights": "pissa_niter_4"}, "init_lora_weights=pissa_niter_4"),
        ({"layer_replication": [[0, 2]]}, "repeated layers .layer_replication"),
        ({"trainable_token_indices": [0]}, "trainable tokens .trainable_token_indices"),
        ({"use_something_newer": True}, "sets use_something_newer"),
        ({"task_type": "SEQ_CLS"}, "the task SEQ_CLS"),
        ({"target_modules": ["q_proj"]}, "up_proj, which target_modules .* leaves out"),
        ({"r": 0}, "malformed .r:"),
        ({"alpha_pattern": {"(": 1}}, "malformed .alpha_pattern:"),
        ({"base_model_name_or_path": None}, r"names none.*BASE\+"),
        ({"base_model_name_or_path": "/no/such/model"}, r"no config\.json.*BASE\+"),
        ({"base_model_name_or_path": "s3://bucket/model"}, "only if you name it"),
    ],
)
def test_what_is_not_computed_is_refused_by_name_before_any_weights_are_read(adapter, settings, said):
    with pytest.raises(treadle.InputError, match=said):
        open_source(adapter(**settings))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("tensors", "said"),
    [
        ({f"{UP}.lora_B.weight": None}, "only one factor"),
        ({f"{UP}.lora_B.weight": B[:40]}, r"give \[40, 32\], not \[48, 32\]"),
        ({f"{UP}.lora_A.weight": A[:1]}, "calls for rank 2"),
        ({f"{UP}.lora_magnitude_vector": A[0]}, "lora_magnitude_vector, which that model lacks"),
        ({"model.norm.weight": A[0, :9]}, r"norm.weight has shape \[9\]"),
    ],
)
def test_tensors_that_do_not_fit_are_refused(adapter, tensors, said):
    with pytest.raises(treadle.InputError, match=said):
        treadle.load(adapter(tensors))


def test_a_pickle_is_never_opened(adapter):
    folder = adapter()
    (folder / peft.TENSORS).rename(folder / "adapter_model.bin")
    with pytest.raises(treadle.InputError, match="is a pickle"):
        open_source(folder)


def test_a_base_on_the_hub_is_downloaded_only_if_the_user_names_the_hub(adapter, base, tmp_path, monkeypatch):
    folder, asked = adapter(base_model_name_or_path="loom/base", revision="v1"), []

    def download(name, patterns):
        asked.append(name)
        return base if "base" in name else folder

    monkeypatch.setattr(checkpoint, "download", download)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    with pytest.raises(treadle.InputError, match=f"To download it, give hf:loom/base@v1\\+{folder}"):
        open_source(folder)
    cached = tmp_path / "hub/models--loom--base"
    shutil.copytree(base, cached / "snapshots/abc")
    (cached / "refs").mkdir()
    (cached / "refs/v1").write_text("abc")
    fingerprint = open_source(folder).fingerprint()
    assert open_source(f"{base}+{folder}").fingerprint() == fingerprint and not asked
    assert open_source(f"hf:loom/base@v2+{folder}").fingerprint() == fingerprint
    assert open_source("hf:loom/adapter").fingerprint() == fingerprint
    assert asked == ["hf:loom/base@v2", "hf:loom/adapter", "hf:loom/base@v1"]
    assert open_source(f"{base}+{adapter(lora_alpha=4)}").fingerprint() != fingerprint


def test_an_adapter_brings_its_own_chat_template(adapter, base):
    folder = adapter()
    assert open_source(folder).tokenizer.chat_template is None
    (folder / "chat_template.jinja").write_text("{{ messages }}")
    assert open_source(folder).tokenizer.chat_template == "{{ messages }}"
    (folder / "added_tokens.json").write_text('{"<tool>": 257}')
    with pytest.raises(treadle.InputError, match="adds the token '<tool>'"):
        _ = open_source(folder).tokenizer


@pytest.mark.slow
def test_an_adapter_is_merged_on_a_mesh_and_exported(adapter, base, tmp_path):
    with models.devices(4):
        treadle.load(adapter(), {"mesh": {"fsdp": 2, "tensor": 2}}).export(tmp_path / "merged")
    expected, merged = (load_file(folder / "model.safetensors") for folder in (base, tmp_path / "merged"))
    expected[f"{UP}.weight"] += 1.5 * B @ A
    assert merged.keys() == expected.keys()
    for name, x in expected.items():
        np.testing.assert_allclose(merged[name], x, atol=1e-6, err_msg=name)


@pytest.mark.soak
@pytest.mark.parametrize("plus", [False, True])
def test_a_run_trains_on_from_an_adapter_and_its_own_adapter_loads_again(adapter, base, plus, tmp_path):
    name, ids = f"{base}+{adapter()}" if plus else str(adapter()), [list(range(60, 76))]
    keys = {"init_from": name, "steps": 2, "batch_size": 4, "seq_len": 16, "optim.lr": 1e-2, "lora.rank": 2}
    keys["data"] = {"train": str(runs.write_text(tmp_path / "text.txt")), "feed": "numpy", "holdout": 0}
    with treadle.Trainer(treadle.recipe("lora").override(keys), tmp_path / "run") as trainer:
        start = trainer.lm.logits(ids)
        np.testing.assert_allclose(start, treadle.load(name).logits(ids), atol=1e-5)
        trainer.train()
        trainer.lm.export(tmp_path / "again", adapter=True)
        end = trainer.lm.logits(ids)
    assert np.abs(end - start).max() > 0.01
    np.testing.assert_allclose(treadle.load(tmp_path / "again").logits(ids), end, atol=1e-4)
