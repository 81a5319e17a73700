"""What peft computes. It runs under $TREADLE_REFERENCE_PYTHON, and answers a line of JSON with another."""

import json
import sys
import warnings
from pathlib import Path

import numpy as np
import reference_transformers as variants
import torch
from peft import LoraConfig, PeftModel, get_peft_model, get_peft_model_state_dict
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

SEEING = variants.SEEING | {"image_size": 8, "patch_size": 2}
SMOLVLM = {
    "text_config": variants.SIZES | {"pad_token_id": None},
    "vision_config": SEEING,
    "image_token_id": 9,
}


def build(name, folder):
    if name == "smolvlm":
        model = variants.stirred(AutoModelForImageTextToText, "idefics3", SMOLVLM)
    elif name.endswith("-images"):
        kind = name.removesuffix("-images")
        model = variants.stirred(AutoModelForImageTextToText, kind, variants.WITH_IMAGES[kind])
    else:
        kind, options = variants.VARIANTS[name]
        special = {"bos_token_id": None, "eos_token_id": 256, "pad_token_id": None}
        model = variants.stirred(AutoModelForCausalLM, kind, special | options)
    model.save_pretrained(folder)


def adapted(base, adapter):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*(adapter keys|Unexpected keyword)")
        return PeftModel.from_pretrained(base, adapter, is_trainable=True).eval()


def run(base, adapter, ids):
    """Saves the logits, the loss, and each gradient under its tensor's name."""
    model, ids = adapted(variants.load(base), adapter), torch.tensor(ids)
    logits = model(ids[:, :-1], use_cache=False).logits
    loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), ids[:, 1:].flatten())
    loss.backward()
    for weight in model.parameters():
        weight.data = weight.grad if weight.requires_grad else weight.data
    found = get_peft_model_state_dict(model, save_embedding_layers=False)
    assert found.keys() == load_file(f"{adapter}/adapter_model.safetensors").keys()
    np.savez(f"{adapter}.npz", logits=logits.detach(), loss=loss.detach(), **found)


def write(base, adapter, options, ids):
    """Saves an adapter in which all that trains has moved, and its logits once it is loaded again."""

    def load():
        if "idefics3" in (Path(base) / "config.json").read_text():
            return AutoModelForImageTextToText.from_pretrained(base)
        model = variants.load(base)
        if size:
            model.resize_token_embeddings(size, mean_resizing=False)
        return model

    size = options.pop("vocab_size", None)
    model = get_peft_model(load(), LoraConfig(**{"r": 3, "lora_alpha": 5} | options))
    for weight in model.parameters():
        if weight.requires_grad:
            weight.data += 0.1 * torch.randn_like(weight)
    model.save_pretrained(adapter)
    model = PeftModel.from_pretrained(load(), adapter).eval()
    np.savez(f"{adapter}.npz", logits=model(torch.tensor(ids), use_cache=False).logits.detach())


def merge(base, adapter, out):
    adapted(AutoModelForImageTextToText.from_pretrained(base), adapter).merge_and_unload().save_pretrained(
        out
    )


if __name__ == "__main__":
    answers, sys.stdout = sys.stdout, sys.stderr
    for line in sys.stdin:
        verb, *arguments = json.loads(line)
        print(json.dumps(globals()[verb](*arguments)), file=answers, flush=True)
