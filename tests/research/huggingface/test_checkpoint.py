import json
import os

import ml_dtypes
import models
import numpy as np
import pytest

import treadle

DOWN = "model.layers.1.mlp.down_proj.weight"


def refusal(folder):
    with pytest.raises(treadle.InputError) as caught:
        treadle.load(folder)
    return str(caught.value)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda tensors: tensors.pop(DOWN), f"lacks the tensor {DOWN}"),
        (lambda tensors: tensors.update({DOWN: tensors[DOWN].reshape(48, 32)}), f"{DOWN} has shape [48, 32]"),
        (lambda tensors: tensors.update({DOWN: tensors[DOWN].astype(np.int8)}), f"{DOWN} is I8"),
        (
            lambda tensors: tensors.update({"score.weight": tensors[DOWN]}),
            "score.weight that its model would not",
        ),
    ],
)
def test_a_tensor_that_does_not_fit_is_refused_by_name(edit, message, tmp_path):
    assert message in refusal(models.write_model(tmp_path, edit=edit))


def test_a_tied_model_with_another_output_layer_is_refused(tmp_path):
    models.write_model(tmp_path)
    (tmp_path / "config.json").write_text(json.dumps(models.LLAMA | {"tie_word_embeddings": True}))
    assert "lm_head.weight differs" in refusal(tmp_path)


def test_quantization_that_is_not_read_is_refused_by_name(tmp_path):
    settings = models.LLAMA | {"quantization_config": {"quant_method": "awq", "bits": 4}}
    assert "quantization_config is {'quant_method': 'awq'" in refusal(models.write_model(tmp_path, settings))


def test_fp8_blocks_may_be_cut_short_at_the_edge_and_must_have_their_scales(tmp_path):
    settings = models.LLAMA | {"quantization_config": {"quant_method": "fp8", "weight_block_size": [20, 32]}}

    def quantized(scales):
        ones = np.ones((32, 48), ml_dtypes.float8_e4m3fn)
        more = {DOWN: ones, f"{DOWN}_scale_inv": np.float32(scales), "mtp.fc.weight": np.ones(1)}
        return models.write_model(tmp_path, settings, edit=lambda tensors: tensors.update(more))

    found = treadle.load(quantized([[1, 2], [3, 4]])).weights["layers.mlp.down.kernel"][1].T
    np.testing.assert_array_equal(found, np.kron([[1, 2], [3, 4]], np.ones((20, 32)))[:32, :48])
    assert f"{DOWN}_scale_inv is F32 [1, 2], which does not fit" in refusal(quantized([[1, 2]]))


@pytest.mark.parametrize("name", ["adapter_config.json", "hf_quant_config.json", "quantize_config.json"])
def test_a_file_by_which_others_would_change_the_model_is_refused(name, tmp_path):
    (models.write_model(tmp_path) / name).write_text("{}")
    assert f"has the file {name}" in refusal(tmp_path)


def test_a_token_that_only_another_file_adds_is_refused(tmp_path):
    (models.write_model(tmp_path) / "added_tokens.json").write_text('{"<|endoftext|>": 256, "<tool>": 257}')
    assert "added_tokens.json adds the token '<tool>'" in refusal(tmp_path)


def test_the_weights_that_the_config_names_and_a_processors_template_are_used(tmp_path):
    models.write_model(tmp_path, edit=lambda tensors: tensors[DOWN].fill(2))
    (tmp_path / "model.safetensors").rename(tmp_path / "tuned.safetensors")
    models.write_model(tmp_path, models.LLAMA | {"transformers_weights": "tuned.safetensors"})
    (tmp_path / "chat_template.json").write_text('{"chat_template": "{{ messages }}"}')
    lm = treadle.load(tmp_path)
    assert (lm.weights["layers.mlp.down.kernel"][1] == 2).all()
    assert lm.tokenizer.chat_template == "{{ messages }}"


def test_yarn_extends_the_context_from_the_config_or_as_an_override(tmp_path):
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}
    stretched = models.write_model(tmp_path / "stretched", models.LLAMA | {"rope_scaling": yarn})
    overrides = {"model.yarn": {"factor": 4.0, "original_length": 32}}
    assert treadle.load(stretched).context == 128
    assert treadle.load(models.write_model(tmp_path / "plain"), overrides).context == 128


def test_pickled_weights_are_refused(tmp_path):
    (models.write_model(tmp_path) / "model.safetensors").rename(tmp_path / "pytorch_model.bin")
    assert "pickled weights only (pytorch_model.bin)" in refusal(tmp_path)


def test_a_file_that_is_cut_short_or_absent_is_named(tmp_path):
    file = models.write_model(tmp_path) / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-4])
    assert f"Cannot read {file}" in refusal(tmp_path)
    file.unlink()
    (tmp_path / "model.safetensors.index.json").write_text(
        json.dumps({"weight_map": {DOWN: "part.safetensors"}})
    )
    assert "lacks part.safetensors" in refusal(tmp_path)


def test_old_spellings_of_a_checkpoint_give_the_same_weights(tmp_path):
    def age(tensors):
        for name in list(tensors):
            tensors[name.removeprefix("transformer.")] = tensors.pop(name)
        tensors |= {"h.0.attn.bias": np.ones((1, 1, 32, 32), bool), "lm_head.weight": tensors["wte.weight"]}

    new = treadle.load(models.write_model(tmp_path / "new", models.GPT2)).weights
    old = treadle.load(models.write_model(tmp_path / "old", models.GPT2, edit=age)).weights
    assert all(np.array_equal(old[name], new[name]) and new[name].any() for name in new)


def test_no_network_and_no_cached_copy_gives_a_short_message(cli, tmp_path):
    offline = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path)}
    said = cli("sample", "hf:openai-community/gpt2", status=2, env=offline).stderr
    assert "no copy is cached" in said and len(said.splitlines()) == 1
