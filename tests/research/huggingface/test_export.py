import json
import shutil

import chats
import ml_dtypes
import models
import numpy as np
import pytest
import reference
import runs
from safetensors.numpy import load_file

import treadle
from treadle.data.tokenizer import load_tokenizer
from treadle.research.huggingface import export
from treadle.research.huggingface.export import write_tokenizer
from treadle.research.inference.prompts import encode_prompt


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return models.write_model(tmp_path_factory.mktemp("model"), models.GPT2)


@pytest.fixture(scope="module")
def lm(folder):
    with models.devices(8):
        return treadle.load(folder, {"mesh.stage": 2, "mesh.fsdp": 2, "mesh.tensor": 2})


def test_tensors_cross_a_mesh_into_many_files_unchanged(lm, folder, tmp_path, monkeypatch):
    monkeypatch.setattr(export, "FILE_BYTES", 20_000)
    assert lm.export(tmp_path, dtype="bf16") == "GPT2LMHeadModel"
    files = list(tmp_path.glob("*.safetensors"))
    found = {name: x for file in files for name, x in load_file(file).items()}
    expected = load_file(folder / "model.safetensors")
    assert len(files) > 2 and found.keys() == expected.keys()
    assert all(np.array_equal(found[name], x.astype(ml_dtypes.bfloat16)) for name, x in expected.items())
    again = treadle.load(tmp_path)
    assert again.tokenizer.identity == lm.tokenizer.identity
    assert all(
        np.array_equal(again.weights[name], np.asarray(x).astype(ml_dtypes.bfloat16))
        for name, x in lm.weights.items()
    )


def test_a_folder_with_files_is_left_alone(lm, folder):
    before = (folder / "model.safetensors").read_bytes()
    with pytest.raises(treadle.InputError, match="not an empty folder"):
        lm.export(folder, dtype="bf16")
    assert (folder / "model.safetensors").read_bytes() == before


def test_a_failed_export_leaves_nothing(lm, tmp_path, monkeypatch):
    def full(*arguments, **options):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(export, "save_file", full)
    with pytest.raises(treadle.TreadleError, match="No space left"):
        lm.export(tmp_path / "out", dtype="bf16")
    assert not list(tmp_path.iterdir())


def test_a_file_that_appears_during_an_export_is_left_alone(lm, tmp_path, monkeypatch):
    def meanwhile(*arguments):
        (tmp_path / "out").mkdir(exist_ok=True)
        (tmp_path / "out/config.json").write_text("mine")

    monkeypatch.setattr(export, "save_tensors", meanwhile)
    with pytest.raises(treadle.InputError, match="not an empty folder"):
        lm.export(tmp_path / "out", dtype="bf16")
    assert runs.contents(tmp_path) == {tmp_path / "out/config.json": b"mine"}


@pytest.mark.slow
def test_a_trainer_and_its_run_export_the_same_with_the_side_files_of_a_source_that_is_gone(tmp_path):
    source = models.write_model(tmp_path / "source", models.LLAMA | {"num_hidden_layers": 1})
    kept = {name: name.encode() for name in ("LICENSE.txt", "NOTICE", "tokenizer.model", "merges.txt")}
    for name, content in (kept | {".env": b"secret", "pytorch_model.bin": b"stale"}).items():
        (source / name).write_bytes(content)
    changes = {"init_from": str(source), "steps": 1, "seq_len": 16, "batch_size": 2}
    changes["data"] = {"train": str(runs.write_text(tmp_path / "text.txt")), "feed": "numpy", "holdout": 0}
    with treadle.Trainer(treadle.recipe("finetune").override(changes), tmp_path / "run") as trainer:
        shutil.rmtree(source)
        trainer.train()
        trainer.lm.export(tmp_path / "live")
    treadle.load(tmp_path / "run").export(tmp_path / "saved")
    live, saved = (
        {file.name: content for file, content in runs.contents(tmp_path / name).items()}
        for name in ("live", "saved")
    )
    assert live == saved and json.loads(live["config.json"])["max_position_embeddings"] == 32
    assert kept.items() <= live.items() and not {".env", "pytorch_model.bin", "base.json"} & live.keys()


def test_only_a_qwen2_with_other_rules_than_qwens_names_a_class_of_its_own(tmp_path):
    pattern = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    split = {"type": "Split", "pattern": {"Regex": pattern + r"|\s*[\r\n]+|\s+(?!\S)|\s+"}}
    load_tokenizer("byte").save(tmp_path)
    definition = json.loads((tmp_path / "tokenizer.json").read_text())
    steps = [split | {"behavior": "Isolated", "invert": False}, definition["pre_tokenizer"]]
    definition |= {
        "normalizer": {"type": "NFC"},
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": steps},
    }
    (tmp_path / "tokenizer.json").write_text(json.dumps(definition))
    write_tokenizer(tmp_path / "qwen", load_tokenizer(tmp_path), "qwen2", 32)
    write_tokenizer(tmp_path / "other", load_tokenizer("byte"), "qwen2", 32)
    assert [file.parent.name for file in tmp_path.glob("*/*.py")] == ["other"]


@pytest.mark.slow
def test_autotokenizer_gives_our_ids_whatever_class_the_source_or_the_family_names(tmp_path):
    text, chat = "Cafe\u0301 in 2024  the\n\n an", [chats.user("in the")]
    template = "\n {% if mood %}{{ mood }}{% endif %}" + chats.SIMPLE
    cases = {
        "qwen2": {},
        "qwen3": {"tokenizer_class": "Qwen2Tokenizer"},
        "llama": {"tokenizer_class": "GemmaTokenizer", "bos_token": "<open>", "add_bos_token": True},
    }
    expected = []
    for kind, settings in cases.items():
        own = {"model_type": kind, "vocab_size": 300, "num_hidden_layers": 1}
        source = models.write_model(tmp_path / kind, models.LLAMA | own, tokenizer=False)
        load_tokenizer(chats.tokenizer_with(tmp_path, template, **settings)).save(source)
        lm = treadle.load(source, {"data.chat.variables": {"mood": 'it\'s "calm"'}})
        lm.export(tmp_path / f"{kind}-out")
        expected += [[encode_prompt(each, lm.tokenizer)[0] for each in (text, chat)]] * 2
        assert encode_prompt(chat, load_tokenizer(tmp_path / f"{kind}-out"))[0] == expected[-1][1]
    code = f"""
import os
os.environ["HF_MODULES_CACHE"] = {str(tmp_path / "modules")!r}
from transformers import AutoTokenizer
loaded = [
    AutoTokenizer.from_pretrained(path, **options)
    for path in sys.argv[1:]
    for options in ({{}}, {{"trust_remote_code": True}})
]
print(json.dumps([
    [each({text!r}).input_ids, each.apply_chat_template({chat!r}, add_generation_prompt=True).input_ids]
    for each in loaded
]))
"""
    assert reference.reference(code, *(tmp_path / f"{kind}-out" for kind in cases)) == expected
