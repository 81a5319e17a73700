"""What transformers computes. It runs under $TREADLE_REFERENCE_PYTHON, and exchanges files with the tests.

build FOLDER    makes a random model of each variant, and runs those and the published models
read FOLDER     loads each export in FOLDER/exports
"""

import copy
import json
import sys
from pathlib import Path

import numpy as np
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, AutoTokenizer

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
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 200, "beta_fast": 8.0}
LONGROPE = {
    "partial_rotary_factor": 0.75,
    "rope_scaling": {"type": "longrope", "short_factor": [1.0, 1.2, 1.5], "long_factor": [1.5, 3.0, 7.0]},
}
MIXED = {"sliding_window": 7, "layer_types": ["sliding_attention", "full_attention"]}
GEMMA = SIZES | {"head_dim": 16, "query_pre_attn_scalar": 11, "sliding_window": 7}
GEMMA3 = GEMMA | {
    "num_hidden_layers": 3,
    "sliding_window_pattern": 2,
    "rope_local_base_freq": 100.0,
    "rope_scaling": {"rope_type": "linear", "factor": 8.0},
}
EXPERTS = {"num_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 16}
DEEPSEEK = SIZES | {
    "num_key_value_heads": 4,
    "q_lora_rank": 24,
    "kv_lora_rank": 16,
    "qk_nope_head_dim": 10,
    "qk_rope_head_dim": 8,
    "v_head_dim": 12,
    "first_k_dense_replace": 1,
    "n_routed_experts": 12,
    "n_shared_experts": 2,
    "n_group": 4,
    "topk_group": 2,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 16,
    "rms_norm_eps": 1e-2,  # The latents' norms do not take it.
}
LITE = {
    "num_hidden_layers": 1,
    "first_k_dense_replace": 0,
    "q_lora_rank": None,
    "rope_interleave": False,
    "attention_bias": True,
    "norm_topk_prob": False,
    "n_group": 1,
    "topk_group": 1,
}
GPT_OSS = {
    "intermediate_size": 64,
    "head_dim": 16,
    "num_local_experts": 6,
    "sliding_window": 7,
    "swiglu_limit": 1.5,
}
HYBRID = SIZES | {
    "head_dim": 16,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 6,
}
VARIANTS = {
    "gpt2": ("gpt2", {"vocab_size": 300, "n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": 64}),
    "llama": ("llama", SIZES),
    "llama3": ("llama", SIZES | {"rope_parameters": LLAMA3, "tie_word_embeddings": True, "head_dim": 16}),
    "llama-bias": ("llama", SIZES | {"attention_bias": True, "mlp_bias": True}),
    "mistral": ("mistral", SIZES | {"sliding_window": 7}),
    "qwen2": ("qwen2", SIZES),
    "qwen3": ("qwen3", SIZES | WINDOW | {"head_dim": 16}),
    "mixtral": ("mixtral", SIZES | {"num_local_experts": 4}),
    "qwen2-mixed": ("qwen2", SIZES | WINDOW | {"max_window_layers": 1, "rope_parameters": YARN}),
    "gemma2": ("gemma2", GEMMA | {"attn_logit_softcapping": 1.5, "final_logit_softcapping": 3.0}),
    "gemma3": ("gemma3_text", GEMMA3),
    "olmo2": ("olmo2", SIZES | {"attention_bias": True}),
    "olmo3": ("olmo3", SIZES | MIXED | {"rope_scaling": YARN | {"attention_factor": 1.3}}),
    "smollm3": ("smollm3", SIZES | WINDOW | {"no_rope_layer_interval": 2, "mlp_bias": True}),
    "phi3": ("phi3", SIZES | {"sliding_window": 7, "original_max_position_embeddings": 20} | LONGROPE),
    "gpt-neox": (
        "gpt_neox",
        {key: SIZES[key] for key in SIZES if "key_value" not in key} | {"rotary_pct": 0.5},
    ),
    "qwen2-moe": ("qwen2_moe", SIZES | EXPERTS | {"shared_expert_intermediate_size": 24}),
    "qwen3-moe": ("qwen3_moe", SIZES | EXPERTS | {"norm_topk_prob": True, "decoder_sparse_step": 2}),
    "deepseek-v3": (
        "deepseek_v3",
        DEEPSEEK | {"rope_scaling": YARN | {"mscale": 0.7, "mscale_all_dim": 1.2}},
    ),
    "deepseek-lite": ("deepseek_v3", DEEPSEEK | LITE),
    "gpt-oss": ("gpt_oss", SIZES | GPT_OSS | {"rope_scaling": YARN | {"truncate": False}}),
    "qwen3-next": ("qwen3_next", HYBRID | EXPERTS | {"shared_expert_intermediate_size": 24}),
    "qwen3.5": ("qwen3_5_text", HYBRID | {"attention_bias": True}),
    "qwen3.5-moe": ("qwen3_5_moe_text", HYBRID | EXPERTS | {"shared_expert_intermediate_size": 24}),
}
SEEING = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
WITH_IMAGES = {
    "gemma3": {"text_config": GEMMA3, "vision_config": SEEING},
    "qwen3_5": {"text_config": HYBRID, "vision_config": SEEING | {"out_hidden_size": 32}},
}
STORED = {"mistral": torch.bfloat16, "qwen2": torch.float16}


def load(path):
    # Of transformers' kinds of attention, only the plain one applies soft caps.
    model, report = AutoModelForCausalLM.from_pretrained(
        path, dtype=torch.float32, output_loading_info=True, attn_implementation="eager"
    )
    assert not any(report.values()), report
    return model.eval()


def greedy(model, ids, count):
    written = model.generate(ids, attention_mask=torch.ones_like(ids), do_sample=False, max_new_tokens=count)
    return written[:, ids.shape[1] :].numpy()


def stirred(maker, kind, options):
    """Biases of 0 and scales of 1 would hide a wrong mapping."""
    torch.manual_seed(0)
    model = maker.from_config(AutoConfig.for_model(kind, **copy.deepcopy(options)))
    for name, weight in [*model.named_parameters(), *model.named_buffers()]:
        if "inv_freq" not in name and "embed_scale" not in name and weight.is_floating_point():
            weight.data += 0.2 * torch.randn_like(weight)
        if name.endswith("A_log"):  # Or the state would fade within a token or two.
            weight.data -= 4
    return model.eval()


def run(folder, name, ids, prompts):
    """Saves the logits, greedy tokens by full passes, and the gradients as a model of their own."""
    model, rows = load(folder / name), copy.deepcopy(prompts)
    for row in rows * 8:
        row.append(model(torch.tensor([row]), use_cache=False).logits[0, -1].argmax().item())
    logits = model(ids).logits
    torch.nn.functional.cross_entropy(logits[:, :-1].flatten(0, 1), ids[:, 1:].flatten()).backward()
    early = model(ids[:1, :20]).logits.detach()
    np.savez(folder / f"{name}.npz", logits=logits.detach(), early=early, greedy=[row[-8:] for row in rows])
    for weight in model.parameters():
        weight.data = weight.grad
    model.save_pretrained(folder / f"{name}-gradients")


def quantize(folder, ids):
    """Copies of two variants in the released formats, and the logits of what transformers widens them to."""
    fp8, mxfp4 = (load_file(folder / name / "model.safetensors") for name in ("deepseek-v3", "gpt-oss"))
    for name in [name for name in fp8 if "mlp" in name and name.endswith("proj.weight")]:
        scales = 0.001 + 0.01 * torch.rand(fp8[name].shape[0] // 8, fp8[name].shape[1] // 16)
        fp8 |= {name: (50 * fp8[name]).to(torch.float8_e4m3fn), f"{name}_scale_inv": scales}
    for name in [name for name in mxfp4 if name.endswith(("gate_up_proj", "down_proj"))]:
        experts, inputs, outputs = mxfp4.pop(name).shape
        shape = (experts, outputs, inputs // 32)
        mxfp4[f"{name}_blocks"] = torch.randint(256, (*shape, 16), dtype=torch.uint8)
        mxfp4[f"{name}_scales"] = torch.randint(121, 125, shape, dtype=torch.uint8)
    for method, source, tensors, more in (
        ("fp8", "deepseek-v3", fp8, {"weight_block_size": [8, 16], "activation_scheme": "dynamic"}),
        ("mxfp4", "gpt-oss", mxfp4, {}),
    ):
        (folder / method).mkdir()
        save_file(tensors, folder / method / "model.safetensors")
        settings = json.loads((folder / source / "config.json").read_text())
        settings["quantization_config"] = {"quant_method": method, "dequantize": True} | more
        (folder / method / "config.json").write_text(json.dumps(settings))
        np.savez(folder / f"{method}.npz", logits=load(folder / method).float()(ids).logits.detach())


def count(folder, configs):
    """Each full-size config with transformers' defaults filled in, and its parameters."""
    found = {}
    for name, settings in configs.items():
        config = AutoConfig.for_model(**settings)
        with torch.device("meta"):
            model = AutoModelForCausalLM.from_config(config)
        found[name] = {"settings": json.loads(config.to_json_string()), "parameters": model.num_parameters()}
    (folder / "counts.json").write_text(json.dumps(found))


def build(folder, request):
    ids, special = (
        torch.tensor(request["ids"]),
        {"bos_token_id": None, "eos_token_id": 256, "pad_token_id": None},
    )
    for name, (kind, options) in VARIANTS.items():
        stirred(AutoModelForCausalLM, kind, special | options).to(
            STORED.get(name, torch.float32)
        ).save_pretrained(
            folder / name,
            max_shard_size="50KB" if name == "mixtral" else "1GB",
            save_original_format=name
            != "qwen3.5-moe",  # Its experts are then stacked, as they were released.
        )
        run(folder, name, ids, request["starts"])
    for kind, options in WITH_IMAGES.items():
        model = stirred(AutoModelForImageTextToText, kind, options)
        model.save_pretrained(folder / f"{kind}-images")
        np.savez(folder / f"{kind}-images.npz", logits=model(ids).logits.detach())
    quantize(folder, ids)
    count(folder, request["full_size"])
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
        model, tokenizer = load(path), AutoTokenizer.from_pretrained(path)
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
