"""Holds the published SmolVLM and SigLIP to transformers. It downloads 1.3 GB, and is too slow for CI.

TREADLE_REFERENCE_PYTHON=.venv-reference/bin/python python tests/research/huggingface/published.py PICTURE
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import jax
import numpy as np

import treadle
from treadle.research.inference.origin import inherit
from treadle.research.model.context import context_for
from treadle.research.training.placement import Placement

SMOLVLM, SIGLIP = "HuggingFaceTB/SmolVLM-256M-Instruct", "google/siglip-base-patch16-224"
QUESTION, TOKENS = "Describe this picture.", 40
THEIRS = f"""
import sys, numpy, torch, transformers
from PIL import Image
torch.set_grad_enabled(False)
picture, out, export = Image.open(sys.argv[1]), *sys.argv[2:]
def inputs_of(name):
    processor = transformers.AutoProcessor.from_pretrained(name)
    chat = [dict(role="user", content=[dict(type="image"), dict(type="text", text={QUESTION!r})])]
    text = processor.apply_chat_template(chat, add_generation_prompt=True)
    return processor(text=text, images=[picture], return_tensors="pt")
load = lambda name: transformers.AutoModelForImageTextToText.from_pretrained(name, dtype=torch.float32)
model, inputs = load({SMOLVLM!r}), inputs_of({SMOLVLM!r})
torch.testing.assert_close(load(export).state_dict(), model.state_dict(), rtol=0, atol=0)
torch.testing.assert_close(dict(inputs_of(export)), dict(inputs), rtol=0, atol=0)
square = torch.nn.functional.interpolate(inputs["pixel_values"][0, -1:], 224)
numpy.savez(
    out,
    ids=inputs["input_ids"],
    pixels=inputs["pixel_values"].permute(0, 1, 3, 4, 2),
    logits=model(**inputs).logits,
    reply=model.generate(**inputs, max_new_tokens={TOKENS}, do_sample=False)[0],
    square=square.permute(0, 2, 3, 1),
    patches=transformers.SiglipVisionModel.from_pretrained({SIGLIP!r})(square).last_hidden_state,
)
"""


def patches_of(pixels):
    origin = inherit(treadle.recipe("vision-join"))
    network = Placement(origin.config, jax.devices()).network
    weights, context = (
        origin.weights(network, np.zeros(2, np.uint32)),
        context_for(pixels[:, 0, 0], network.compute),
    )
    return jax.jit(lambda weights: network.bind(weights).module.vision(pixels, context))(weights)


def main(picture):
    lm = treadle.load(f"hf:{SMOLVLM}", {"precision": "fp32"})
    with tempfile.TemporaryDirectory() as folder:
        out, export = Path(folder, "theirs.npz"), Path(folder, "export")
        lm.export(export, dtype="bf16")  # As it is published.
        subprocess.run(
            [os.environ["TREADLE_REFERENCE_PYTHON"], "-c", THEIRS, picture, out, export], check=True
        )
        theirs = dict(np.load(out))
    print("The export has the original's weights, and its processor gives the original's inputs.")
    gap = np.abs(lm.logits(theirs["ids"], images=theirs["pixels"]) - theirs["logits"]).max()
    print(
        f"With {theirs['pixels'].shape[1]} views in {theirs['ids'].size} tokens, logits are within {gap:.1e}."
    )
    chat = [{"role": "user", "content": QUESTION}]
    sample = lm.sample(chat, images=picture, temperature=0, max_tokens=TOKENS)
    same = sample.prompt_tokens + sample.tokens == theirs["reply"].tolist()
    print(f"The reply is {'the same' if same else 'another'}, over {len(sample.tokens)} tokens:{sample.text}")
    del lm
    encoder_gap = np.abs(patches_of(theirs["square"]) - theirs["patches"]).max()
    print(f"SigLIP's patches are within {encoder_gap:.1e}.")
    return same and max(gap, encoder_gap) < 1e-3


if __name__ == "__main__":
    sys.exit(not main(*sys.argv[1:]))
