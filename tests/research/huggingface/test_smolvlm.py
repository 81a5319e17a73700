"""SmolVLM and SigLIP against transformers, which starts once: it reads our export, and saves it again."""

import json
import os
import subprocess
from pathlib import Path

import jax
import models
import numpy as np
import pytest
from PIL import Image
from safetensors.numpy import save_file
from typer.testing import CliRunner

import treadle
from treadle.cli import application
from treadle.data.tokenizer import added_token, load_tokenizer
from treadle.research.huggingface import vision
from treadle.research.huggingface.checkpoint import architecture
from treadle.research.inference.origin import inherit
from treadle.research.inference.sight import tiles_of
from treadle.research.model.config import image_layout
from treadle.research.model.context import context_for
from treadle.research.training.placement import Placement

SPECIAL = [vision.IMAGE, vision.EDGE, vision.WHOLE, "<end_of_utterance>"]
SPECIAL += [f"<row_{row}_col_{column}>" for row in (1, 2, 3) for column in (1, 2, 3)]
SETTINGS = {
    "model_type": "idefics3",
    "image_token_id": 257,
    "scale_factor": 3,
    "text_config": models.LLAMA | {"vocab_size": 257 + len(SPECIAL), "max_position_embeddings": 256},
    "vision_config": {
        "image_size": 12,
        "patch_size": 2,
        "hidden_size": 16,
        "intermediate_size": 24,
        "num_hidden_layers": 3,
        "num_attention_heads": 2,
    },
}
PROCESSOR = {
    "size": {"longest_edge": 36},
    "max_image_size": {"longest_edge": 12},
    "image_mean": [0.4, 0.5, 0.6],
}
TEMPLATE = (
    "{% for one in messages %}[{{ one.role }}]{% if one.content is string %} {{ one.content }}{% else %}"
    "{% for part in one.content %}{{ part.text if part.type == 'text' else '<image>' }}{% endfor %}"
    "{% endif %}{{ eos_token }}{% endfor %}{{ '[assistant]' if add_generation_prompt }}"
)
SHAPES = [(50, 77), (41, 13), (9, 9), (25, 36)]
CHAT = [{"role": "user", "content": "Describe it."}]


def describe(folder, settings=SETTINGS, processor=PROCESSOR):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(settings))
    (folder / "preprocessor_config.json").write_text(json.dumps(processor))
    return folder


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A SmolVLM with random weights in `ours`, and some pictures."""
    root, random = tmp_path_factory.mktemp("smolvlm"), np.random.default_rng(0)
    ours = describe(root / "ours")
    config = treadle.Config(model=architecture(str(ours / "config.json"))[0])
    tensors = vision.as_smolvlm(Placement(config, jax.devices()).network, 256, None)[1]
    values = {
        each.name: random.normal(models._is_scale(each), 0.3, each.shape).astype("f") for each in tensors
    }
    save_file(values, ours / "model.safetensors")
    tokenizer = load_tokenizer("byte")
    tokenizer.settings["chat_template"] = TEMPLATE
    tokenizer.save(ours)
    definition = json.loads((ours / "tokenizer.json").read_text())
    definition["added_tokens"] += [added_token(text, index) for index, text in enumerate(SPECIAL, 257)]
    (ours / "tokenizer.json").write_text(json.dumps(definition))
    for number, shape in enumerate(SHAPES):
        Image.fromarray(random.integers(256, size=(*shape, 3), dtype=np.uint8)).save(root / f"{number}.png")
    return root


@pytest.fixture(scope="module")
def theirs(folder):
    python = os.environ.get("TREADLE_REFERENCE_PYTHON") or pytest.skip("needs TREADLE_REFERENCE_PYTHON")
    assert treadle.load(folder / "ours").export(folder / "export") == "Idefics3ForConditionalGeneration"
    script = Path(models.__file__).with_name("reference_vision.py")
    command = [python, script, folder / "export", *sorted(folder.glob("*.png"))]
    done = subprocess.run(command, capture_output=True, text=True, timeout=400)
    assert done.returncode == 0, done.stderr
    return np.load(folder / "found.npz")


@pytest.fixture(scope="module")
def lm(folder, theirs):
    return treadle.load(folder / "again")


@pytest.mark.slow
def test_the_same_pixels_give_transformers_logits(folder, lm, theirs):
    assert lm.config.model.vision == treadle.recipe(folder / "ours").model.vision
    found = lm.logits([theirs["ids0"]], images=theirs["pixels0"][None])
    np.testing.assert_allclose(found[0], theirs["logits0"], atol=1e-4)
    newer = treadle.load(folder / "newer")  # Of the type smolvlm, which gave the same logits there.
    jax.tree.map(np.testing.assert_array_equal, newer.weights, lm.weights)


@pytest.mark.slow
@pytest.mark.parametrize("number", range(len(SHAPES)))
def test_tiles_are_the_processors(folder, lm, theirs, number):
    layout = image_layout(lm.config.model, lm.tokenizer)
    pixels, _ = tiles_of(Image.open(folder / f"{number}.png"), 36, layout, lm.tokenizer)
    np.testing.assert_allclose(pixels, theirs[f"pixels{number}"], atol=1e-6)


@pytest.mark.slow
def test_a_batch_of_files_is_described_as_transformers_describes_each(folder, lm, theirs):
    files = sorted(folder.glob("*.png"))
    images = [str(files[0]), files[1].read_bytes(), Image.open(files[2]), np.asarray(Image.open(files[3]))]
    named = [{"role": "user", "content": [{"type": "image", "path": files[0]}, "Describe it."]}]
    *found, again, text = lm.sample(
        [CHAT] * 4 + [named, CHAT], images=[*images, None, None], temperature=0, max_tokens=12
    )
    for number, sample in enumerate(found):
        assert sample.prompt_tokens == theirs[f"ids{number}"].tolist()
        assert sample.tokens == theirs[f"reply{number}"].tolist()
    assert len({tuple(each.tokens) for each in found}) > 1
    assert again.tokens == found[0].tokens and 257 not in text.prompt_tokens


@pytest.mark.slow
def test_the_command_gives_the_reply_too(folder, lm, theirs, monkeypatch):
    monkeypatch.setattr("treadle.cli.sample.load_model", lambda *_: lm)  # It has compiled already.
    words = ["sample", "MODEL", "--image", str(folder / "0.png"), "--prompt", "Describe it.", "--chat"]
    words += ["--temperature=0", "--max-tokens=12", "--samples=6", "--json", "--logprobs"]
    said = CliRunner().invoke(application(), words, catch_exceptions=False)
    assert [each["tokens"] for each in json.loads(said.stdout)["samples"]] == [theirs["reply0"].tolist()] * 6


@pytest.mark.slow
@pytest.mark.parametrize(
    ("prompts", "images", "message"),
    [
        (["a", "b"], ["0.png"], "an entry for each of the 2 prompts"),
        ("<image><image>", "0.png", "2 places for 1 image"),
        ("<image>", None, "<image> and no image"),
        ("a", "absent.png", "Cannot read the image absent.png"),
        ("a", np.zeros((4, 4, 3)), "uint8 array"),
        ([[1, 2]], ["0.png"], "text or a chat's messages"),
        ("a" * 250, "0.png", "the model's context is 256"),
    ],
    ids=range(7),
)
def test_a_prompt_that_does_not_fit_its_images_is_refused(folder, lm, monkeypatch, prompts, images, message):
    monkeypatch.chdir(folder)
    with pytest.raises(treadle.InputError, match=message):
        lm.generate(prompts, images=images)


@pytest.mark.slow
def test_siglips_encoder_joins_a_language_model_and_gives_transformers_patches(folder, theirs):
    text = models.write_model(folder / "text")
    changes = {"init_from": text, "encoder_from": folder / "siglip", "seq_len": 32}
    origin = inherit(treadle.recipe("vision-join").override(changes))
    assert origin.added == ["projector.out.kernel"] and origin.config.model.vision.tokens == 9
    network = Placement(origin.config, jax.devices()).network
    weights = origin.weights(network, np.zeros(2, np.uint32))
    context = context_for(np.zeros((1, 1)), network.compute)
    found = jax.jit(lambda weights: network.bind(weights).module.vision(theirs["pixels"], context))(weights)
    np.testing.assert_allclose(found, theirs["patches"], atol=1e-4)
    alone = treadle.load(text)
    for name, expected in alone.weights.items():
        np.testing.assert_array_equal(weights[name], expected)
    with pytest.raises(treadle.InputError, match="reads no images"):
        alone.generate("a", images=folder / "0.png")
    with pytest.raises(treadle.InputError, match=r"do not fit the change to .*model\.vision\.layers"):
        _ = inherit(treadle.recipe("vision-join").override(changes | {"model.vision.layers": 2})).added


@pytest.mark.parametrize(
    ("settings", "processor", "message"),
    [
        ({"vision_config": {"hidden_act": "relu"}}, {}, "hidden_act"),
        ({"text_config": {"model_type": "qwen2"}}, {}, "text_config.model_type"),
        ({"scale_factor": 4}, {}, "merge=4 does not divide"),
        ({}, {"resample": 0}, "resample"),
        ({}, {"max_image_size": {"longest_edge": 8}}, "max_image_size"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(tmp_path, settings, processor, message):
    with pytest.raises(treadle.InputError, match=message):
        treadle.recipe(describe(tmp_path, SETTINGS | settings, PROCESSOR | processor))


def test_a_run_from_smolvlm_keeps_its_encoder_and_cuts_no_tiles(folder):
    changes = {"init_from": folder / "ours", "model.vision.per_row": 2}
    found = inherit(treadle.recipe("finetune").override(changes)).config.model.vision
    assert (found.size, found.tokens, found.per_row, found.tile_edge) == (12, 4, 2, None)
    with pytest.raises(treadle.InputError, match="has one already"):
        inherit(treadle.recipe("vision-join").override(changes))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({}, "is a Qwen3"),
        ({"qk_norm": False, "vision.projector": "mlp"}, "no model.vision.projector=mlp"),
        ({"qk_norm": False}, "Add model.vision.token=ID"),
    ],
)
def test_a_model_that_smolvlm_cannot_hold_is_not_exported(changes, message):
    model = treadle.recipe("vision-tiny").override({"model": changes | {"vocab_size": 257}}).model
    with pytest.raises(treadle.InputError, match=message):
        vision.smolvlm_settings(model, 64)
