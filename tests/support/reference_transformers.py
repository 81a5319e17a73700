"""What transformers computes. It runs under $TREADLE_REFERENCE_PYTHON, and exchanges files with the tests.

build FOLDER    makes a random model of each variant, and runs those and the published models
read FOLDER     loads each export in FOLDER/exports
"""

import json
import sys
from pathlib import Path

import numpy as np
import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

SIZES = {
    "vocab_size": 300,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 64,
}
LLAMA3 = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 48,  # Wavelengths fall on both sides of the ramp, and on it.
}
WINDOW = {"use_sliding_window": True, "sliding_window": 7, "max_window_layers": 0}
VARIANTS = {
    "gpt2": ("gpt2", {"vocab_size": 300, "n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": 64}),
    "llama": ("llama", SIZES),
    "llama3": ("llama", SIZES | {"rope_parameters": LLAMA3, "tie_word_embeddings": True, "head_dim": 16}),
    "llama-bias": ("llama", SIZES | {"attention_bias": True, "mlp_bias": True}),
    "mistral": ("mistral", SIZES | {"sliding_window": 7}),
    "qwen2": ("qwen2", SIZES),
    "qwen3": ("qwen3", SIZES | WINDOW | {"head_dim": 16}),
    "mixtral": ("mixtral", SIZES | {"num_local_experts": 4}),
}
STORED = {"mistral": torch.bfloat16, "qwen2": torch.float16}


def load(path):
    model, report = AutoModelForCausalLM.from_pretrained(path, dtype=torch.float32, output_loading_info=True)
    assert not any(report.values()), report
    return model.eval()


def greedy(model, ids, count):
    written = model.generate(ids, attention_mask=torch.ones_like(ids), do_sample=False, max_new_tokens=count)
    return written[:, ids.shape[1] :].numpy()


def build(folder, request):
    ids = torch.tensor(request["ids"])
    for name, (kind, options) in VARIANTS.items():
        torch.manual_seed(0)
        config = AutoConfig.for_model(kind, bos_token_id=None, eos_token_id=256, **options)
        model = AutoModelForCausalLM.from_config(config)
        for weight in model.parameters():  # Biases of 0 and scales of 1 would hide a wrong mapping.
            weight.data += 0.2 * torch.randn_like(weight)
        model.to(STORED.get(name, torch.float32)).save_pretrained(
            folder / name, max_shard_size="50KB" if name == "mixtral" else "1GB"
        )
        np.savez(folder / f"{name}.npz", logits=load(folder / name)(ids).logits.detach())
    train(folder, torch.tensor(request["batches"]), request["optimizer"])
    for name in request["published"]:
        model, tokenizer = load(name), AutoTokenizer.from_pretrained(name)
        tokens = tokenizer(request["text"], add_special_tokens=False).input_ids
        rows = torch.tensor([*tokens, tokenizer.eos_token_id]).unfold(0, 65, 64)[:2]
        prompts = [tokenizer(prompt, return_tensors="pt").input_ids for prompt in request["prompts"]]
        with torch.no_grad():
            np.savez(
                folder / f"published-{name.split('/')[1]}.npz",
                rows=rows,
                loss=model(rows, labels=rows).loss,
                greedy=[tokenizer.decode(greedy(model, prompt, 12)[0]) for prompt in prompts],
            )
    chat = AutoTokenizer.from_pretrained(request["chat_model"])
    rendered = chat.apply_chat_template(request["chat"], add_generation_prompt=True, return_dict=True)
    np.save(folder / "chat.npy", rendered["input_ids"])


def train(folder, batches, settings):
    """The first gradients and the last weights are saved as models, so that Treadle can read them."""
    model = load(folder / "llama")
    groups = [
        {"params": [each for each in model.parameters() if each.ndim > 1]},
        {"params": [each for each in model.parameters() if each.ndim == 1], "weight_decay": 0},
    ]
    optimizer, losses = torch.optim.AdamW(groups, **settings), []
    for batch in batches:
        optimizer.zero_grad()
        loss = model(batch, labels=batch).loss
        loss.backward()
        if not losses:
            gradients = {name: each.grad.clone() for name, each in model.named_parameters()}
            model.save_pretrained(folder / "gradients", state_dict=gradients)
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        losses.append(loss.item())
    model.save_pretrained(folder / "trained")
    np.save(folder / "losses.npy", losses)


def read(folder, request):
    for path in (folder / "exports").iterdir():
        # As the export's warning advises: AutoTokenizer overrules the tokenizer of every Qwen2.
        kind = transformers.PreTrainedTokenizerFast if path.name == "qwen2" else AutoTokenizer
        model, tokenizer = load(path), kind.from_pretrained(path)
        tokens = tokenizer(request["odd_text"]).input_ids
        np.savez(
            folder / f"exported-{path.name}.npz",
            logits=model(torch.tensor(request["ids"])).logits.detach(),
            tokens=tokens,
            decoded=tokenizer.decode(tokens),
            ends=[tokenizer.eos_token_id, model.generation_config.eos_token_id],
            vocabulary=len(tokenizer),
            architecture=type(model).__name__,
        )


if __name__ == "__main__":
    transformers.logging.disable_progress_bar()
    folder = Path(sys.argv[2])
    {"build": build, "read": read}[sys.argv[1]](folder, json.loads((folder / "request.json").read_text()))
