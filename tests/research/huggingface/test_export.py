import ml_dtypes
import models
import numpy as np
import pytest
from safetensors.numpy import load_file

import treadle
from treadle.research.huggingface import export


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


def test_a_qwen2_whose_tokenizer_transformers_would_overrule_gets_a_warning(tmp_path, capsys):
    qwen = models.write_model(tmp_path / "qwen", models.LLAMA | {"model_type": "qwen2"})
    treadle.load(qwen).export(tmp_path / "out")
    assert "PreTrainedTokenizerFast" in capsys.readouterr().err
