"""The built-in recipes. A recipe is a function that returns a config."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from treadle.errors import InputError, suggest
from treadle.keys import RUNNING, marked
from treadle.research.config.run import Config, load_config
from treadle.research.config.sections import flatten
from treadle.research.config.user_code import import_file
from treadle.storage import is_url, locate, read_json


def lora() -> Config:
    """`finetune` with adapters on every linear layer, and the higher rate that they need."""
    return Config().override(
        {
            "steps": 200,
            "seq_len": 512,
            "microbatch_tokens": 4096,
            "model": {"scan": True, "remat": "light"},
            "lora": {"rank": 16},
            "optim": {"lr": 5e-4, "weight_decay": 0},
            "eval.every": 100,
        }
    )


def lora_cpu() -> Config:
    """SmolLM2-135M-Instruct, for a few minutes on a laptop."""
    return lora().override(
        {
            "init_from": "hf:HuggingFaceTB/SmolLM2-135M-Instruct",
            "steps": 30,
            "batch_size": 4,
            "seq_len": 128,
            "log_every": 5,
            "lora.base_precision": "bf16",
            "optim.lr": 1e-3,
            "data.holdout": 0.004,
            "eval.every": 10,
        }
    )


def vision_tiny() -> Config:
    """Short captions of small pictures, on bytes, in about a minute on a laptop."""
    return Config().override(
        {
            "steps": 400,
            "batch_size": 32,
            "seq_len": 64,
            "model": {
                "layers": 2,
                "width": 96,
                "qk_norm": True,
                "vision": {"size": 32, "patch": 8, "merge": 2, "layers": 2, "width": 96},
            },
            "optim": {"name": "muon", "lr": 1e-2},
            "schedule": {"kind": "wsd", "decay": 0.8},
            "eval.every": 200,
        }
    )


def vision_join() -> Config:
    """SigLIP's encoder, frozen, and SmolLM2-135M-Instruct, joined by a new projector."""
    return Config().override(
        {
            "steps": 2000,
            "batch_size": 64,
            "seq_len": 256,
            "microbatch_tokens": 4096,
            "init_from": "hf:HuggingFaceTB/SmolLM2-135M-Instruct",
            "encoder_from": "hf:google/siglip-base-patch16-224",
            "freeze": ["vision"],
            "model": {"scan": True, "remat": "light", "vision.merge": 2},
            "optim": {"lr": 5e-5, "weight_decay": 0, "groups.projector.lr_scale": 20},
            "eval.every": 500,
        }
    )


def tiny() -> Config:
    """0.8M parameters on bytes, in about a minute on a laptop."""
    return Config().override(
        {
            "steps": 240,
            "batch_size": 24,
            "seq_len": 64,
            "model.qk_norm": True,
            "optim.name": "muon",
            "optim.lr": 1e-2,
            "schedule.kind": "wsd",
            "schedule.decay": 0.8,
            "eval.every": 120,
        }
    )


def speedrun_cpu() -> Config:
    """nanoGPT's CPU loss on Tiny Shakespeare, as soon as two cores can reach it."""
    return tiny().override(
        {
            "steps": 150,
            "seq_len": 64,
            "model.layers": 2,
            "model.mlp_width": 256,
            "optim.lr": 4e-2,
            "optim.beta1": 0.8,
            "schedule.decay": 0.6,
            "eval.every": 0,
        }
    )


def moe_tiny() -> Config:
    """`tiny` as a Mixtral: four experts, of which each token visits two."""
    return tiny().override({"model.qk_norm": False, "model.experts": 4, "model.mlp_width": 176})


def gemma_tiny() -> Config:
    """`tiny` as a Gemma 2: norms before and after, GeGLU, soft caps, and a window in every other layer."""
    model = {"qk_norm": False, "norm_place": "both", "activation": "geglu", "score_cap": 50, "logit_cap": 30}
    model |= {"tie_embeddings": True, "scale_embeddings": True, "pattern": [{"window": 16}, {}]}
    return tiny().override({"model": model})


def olmo_tiny() -> Config:
    """`tiny` as an OLMo 2: norms after attention and the MLP, and over all heads' queries and keys."""
    return tiny().override({"model": {"norm_place": "after", "qk_norm": "whole"}})


def neox_tiny() -> Config:
    """`tiny` as a GPT-NeoX: attention beside the MLP, and RoPE on a quarter of each head."""
    model = {"qk_norm": False, "norm": "layer", "bias": "all", "activation": "gelu_exact"}
    return tiny().override({"model": model | {"parallel": True, "rope_share": 0.25}})


def gpt_oss_tiny() -> Config:
    """`moe-tiny` as a gpt-oss: sinks, clamped SwiGLU, biases, and a window in every other layer."""
    model = {"sinks": True, "clamp": {}, "bias": "all", "router.bias": True, "pattern": [{"window": 16}, {}]}
    return moe_tiny().override({"model": model})


def deepseek_tiny() -> Config:
    """`tiny` as a DeepSeek-V3: latent attention, experts balanced by a bias, and multi-token prediction."""
    return tiny().override(
        {
            "model": {
                "mixer": "latent",
                "experts": 8,
                "mlp_width": 112,
                "shared": {},
                "router": {"score": "sigmoid", "groups": 4, "top_groups": 2, "balance_rate": 0.01},
                "balance_loss": 0,
                "prefix": [{"experts": 0, "mlp_width": 352}],
                "multi_token": {},
            }
        }
    )


def hybrid_tiny() -> Config:
    """`tiny` as a Qwen3.5: three layers of gated DeltaNet to one of gated attention."""
    return tiny().override({"model": {"attention_gate": True, "pattern": [{"mixer": "delta"}] * 3 + [{}]}})


def gpt2_124m() -> Config:
    """GPT-2 small on 10B tokens, with GPT-3's settings for that size."""
    return Config().override(
        {
            "steps": 19_073,
            "batch_size": 512,
            "seq_len": 1024,
            "reduce_precision": "bf16",
            "data.tokenizer": "openai-community/gpt2",
            "model": {
                "vocab_size": 50_257,
                "layers": 12,
                "width": 768,
                "heads": 12,
                "activation": "gelu",
                "norm": "layer",
                "bias": "all",
                "learned_positions": 1024,
                "tie_embeddings": True,
                "init_std": 0.02,
                "remat": "light",
            },
            "optim.lr": 6e-4,
            "schedule": {"warmup": 0.0375, "final": 0.1},
        }
    )


def llama3_8b() -> Config:
    """Llama 3 8B on 168B tokens: FSDP inside each node, and replicas across nodes.

    With model.scan=true mesh.keep_gathered=false it compiles sooner, and needs less memory, but is slower.
    """
    return _llama_scanned().override({"model.scan": False, "mesh.keep_gathered": True})


def _llama_scanned() -> Config:
    """The settings that the large recipes share."""
    return Config().override(
        {
            "steps": 40_000,
            "batch_size": 512,
            "seq_len": 8192,
            "microbatch_tokens": 8192,
            "reduce_precision": "bf16",
            "data.tokenizer": "meta-llama/Meta-Llama-3-8B",
            "model": {
                "vocab_size": 128_256,
                "layers": 32,
                "width": 4096,
                "heads": 32,
                "kv_heads": 8,
                "mlp_width": 14_336,
                "rope_theta": 500_000,
                "init_std": 0.02,
                "remat": "light",
                "scan": True,
            },
            "optim.lr": 3e-4,
            "schedule.final": 0.1,
            "mesh.fsdp": 8,
        }
    )


def llama3_70b() -> Config:
    """Llama 3 70B: FSDP over 16 nodes, and replicas of those.

    On 4 or 8 nodes, or more than 64, add the keys of a pipeline over four: mesh.stage=4 mesh.fsdp=1
    mesh.tensor=8 mesh.shard_optimizer=true microbatch_tokens=1024 model.remat=full.
    """
    return _llama_scanned().override(
        {
            "model.layers": 80,
            "model.width": 8192,
            "model.heads": 64,
            "model.mlp_width": 28_672,
            "model.remat": "mlp",
            "optim.lr": 1.5e-4,
            "mesh.fsdp": 128,
        }
    )


def mixtral_8x7b() -> Config:
    """Mixtral 8x7B: an expert on each GPU of a node, and weights split over eight nodes.

    On four nodes, add mesh.fsdp=4 model.remat=mlp.
    """
    return _llama_scanned().override(
        {
            "batch_size": 1024,
            "seq_len": 4096,
            "data.tokenizer": "mistralai/Mixtral-8x7B-v0.1",
            "model.vocab_size": 32_000,
            "model.rope_theta": 1_000_000,
            "model.experts": 8,
            "model.capacity_factor": 1.25,
            "model.remat": "light",
            "mesh": {"fsdp": 8, "expert": 8, "shard_optimizer": True},
        }
    )


def qwen3_30b_a3b() -> Config:
    """Qwen3-30B-A3B's shape, dropless: sixteen experts on each GPU of a node, and replicas across nodes."""
    return _experts_in_a_node().override({"microbatch_tokens": 8192, "mesh.keep_gathered": True})


def _experts_in_a_node() -> Config:
    """Qwen3-30B-A3B with the settings that the dropless recipes share."""
    return _llama_scanned().override(
        {
            "batch_size": 1024,
            "seq_len": 4096,
            "microbatch_tokens": 4096,
            "data.tokenizer": "Qwen/Qwen3-30B-A3B",
            "model": {
                "vocab_size": 151_936,
                "layers": 48,
                "width": 2048,
                "kv_heads": 4,
                "head_width": 128,
                "qk_norm": True,
                "norm_eps": 1e-6,
                "rope_theta": 1_000_000,
                "experts": 128,
                "top_k": 8,
                "mlp_width": 768,
                "remat": "mlp",
            },
            "mesh": {"fsdp": 1, "expert": 8, "shard_optimizer": True},
        }
    )


def qwen3_next_80b_a3b() -> Config:
    """Qwen3-Next-80B-A3B's shape: a hybrid of gated DeltaNet and gated attention, with 512 experts."""
    return _experts_in_a_node().override(
        {
            "microbatch_tokens": 16_384,  # Each microbatch gathers the experts across the network.
            "data.tokenizer": "Qwen/Qwen3-Next-80B-A3B-Instruct",
            "model": {
                "heads": 16,
                "kv_heads": 2,
                "head_width": 256,
                "attention_gate": True,
                "rope_theta": 10_000_000,
                "rope_share": 0.25,
                "pattern": [{"mixer": "delta"}] * 3 + [{}],
                "delta": {"heads": 32, "key_heads": 16, "key_width": 128, "value_width": 128},
                "experts": 512,
                "top_k": 10,
                "mlp_width": 512,
                "shared.gate": True,
                "remat": "full",
            },
            "mesh.fsdp": 8,
        }
    )


def gpt_oss_20b() -> Config:
    """gpt-oss-20b's shape, dropless: four experts on each GPU of a node, and replicas across nodes."""
    return _experts_in_a_node().override(
        {
            "data.tokenizer": "openai/gpt-oss-20b",
            "model": {
                "vocab_size": 201_088,
                "layers": 24,
                "width": 2880,
                "heads": 64,
                "kv_heads": 8,
                "head_width": 64,
                "qk_norm": False,
                "norm_eps": 1e-5,
                "bias": "all",
                "sinks": True,
                "pattern": [{"window": 128}, {}],
                "rope_theta": 150_000,
                "yarn": {"factor": 32, "truncate": False},
                "experts": 32,
                "top_k": 4,
                "mlp_width": 2880,
                "clamp": {},
                "router.bias": True,
            },
        }
    )


def deepseek_v3() -> Config:
    """DeepSeek-V3's shape, dropless: experts split inside each node, and weights over 128 nodes."""
    return _experts_in_a_node().override(
        {
            "batch_size": 8192,
            "microbatch_tokens": 16_384,
            "data.tokenizer": "deepseek-ai/DeepSeek-V3",
            "model": {
                "vocab_size": 129_280,
                "layers": 61,
                "width": 7168,
                "heads": 128,
                "kv_heads": None,
                "qk_norm": False,
                "mixer": "latent",
                "latent": {"rank": 512, "query_rank": 1536},
                "rope_theta": 10_000,
                "experts": 256,
                "mlp_width": 2048,
                "shared": {},
                "router": {
                    "score": "sigmoid",
                    "scale": 2.5,
                    "groups": 8,
                    "top_groups": 4,
                    "balance_rate": 1e-3,
                },
                "balance_loss": 1e-4,
                "prefix": [{"experts": 0, "mlp_width": 18_432}] * 3,
                "init_std": 0.006,
                "remat": "full",
            },
            "optim.lr": 2.2e-4,
            "mesh": {"fsdp": 128, "expert": 8, "shard_optimizer": False},
        }
    )


def finetune() -> Config:
    """Gentle AdamW for a model given by `init_from`, which brings its own architecture and tokenizer."""
    return Config().override(
        {
            "steps": 200,
            "seq_len": 512,
            "microbatch_tokens": 4096,
            "model": {"scan": True, "remat": "light"},
            "optim": {"lr": 5e-5, "weight_decay": 0},
            "eval.every": 100,
        }
    )


def grpo() -> Config:
    """`finetune` by rewards. It needs `init_from`, prompts as the data, and `objective.rewards`."""
    changes = {"objective.name": "grpo", "batch_size": 64, "optim.lr": 1e-6, "schedule.kind": "constant"}
    return finetune().override(changes)


def dpo() -> Config:
    """DPO of the model given by `init_from`, on pairs of replies."""
    return finetune().override(
        {"objective.name": "dpo", "batch_size": 32, "optim.lr": 1e-6, "schedule.warmup": 0.1}
    )


def dpo_tiny() -> Config:
    """DPO of a small run, on lines of Python against their words in another order."""
    optim = {"name": "adamw", "lr": 1e-3, "weight_decay": 0}
    changes = {"objective.name": "dpo", "steps": 100, "batch_size": 16, "optim": optim, "eval.every": 50}
    return speedrun_cpu().override(changes)


def distill_tiny() -> Config:
    """A student of one narrow layer, for the small run that `objective.teacher` names."""
    model = {"layers": 1, "width": 64, "mlp_width": 176}
    return speedrun_cpu().override(
        {"objective.name": "distill", "steps": 200, "batch_size": 4, "model": model}
    )


def llama3_8b_dpo() -> Config:
    """DPO of every weight of Llama 3 8B, with its reference, on one node."""
    optim = {"lr": 5e-7, "weight_decay": 0}
    shape = {"steps": 500, "batch_size": 128, "seq_len": 2048, "microbatch_tokens": 2048}
    return _llama_scanned().override(
        shape | {"objective.name": "dpo", "optim": optim, "schedule": {"warmup": 0.1, "final": 0}}
    )


RECIPES: dict[str, Callable[[], Config]] = {
    function.__name__.replace("_", "-"): function
    for function in (
        tiny,
        speedrun_cpu,
        moe_tiny,
        gemma_tiny,
        olmo_tiny,
        neox_tiny,
        gpt_oss_tiny,
        deepseek_tiny,
        hybrid_tiny,
        finetune,
        dpo,
        dpo_tiny,
        distill_tiny,
        lora,
        lora_cpu,
        vision_tiny,
        vision_join,
        grpo,
        gpt2_124m,
        llama3_8b,
        llama3_8b_dpo,
        llama3_70b,
        mixtral_8x7b,
        qwen3_30b_a3b,
        qwen3_next_80b_a3b,
        gpt_oss_20b,
        deepseek_v3,
    )
}


def default_recipe(changes: Mapping[str, Any]) -> str:
    """The recipe for overrides that come with none: `tiny`, or one that suits a trained model."""
    given = {
        key: value for key, value in flatten(changes).items() if str(value).lower() not in ("none", "null")
    }
    if "init_from" not in given:
        return "tiny"
    if given.get("objective.name") in ("dpo", "grpo"):
        return str(given["objective.name"])
    return "lora" if any(key.split(".")[0] == "lora" for key in given) else "finetune"


def _like(name: str, tokenizer: str) -> Config:
    """A Hugging Face model's architecture, trained as `llama3-8b` is, on shorter sequences."""
    from treadle.research.huggingface.checkpoint import architecture

    (model, context), base = architecture(name), _llama_scanned()
    running = {key: getattr(base.model, key) for key in marked(type(model), RUNNING)}
    config = replace(base, model=replace(model, **running), seq_len=min(context, 4096))
    return config.override({"batch_size": 1024, "data.tokenizer": tokenizer})


def recipe(name: str | Path = "tiny") -> Config:
    """The config of a built-in recipe, `file.py:function`, a run's config.json or a Hugging Face model.

    The last is its config.json, its folder or `hf:NAME`, and gives that architecture with new weights.
    """
    name = str(name)
    file, _, function = name.rpartition(":")
    if name in RECIPES:
        return RECIPES[name]()
    place = locate(name) if is_url(name) else Path(name)
    settings = place if name.endswith(".json") else place / "config.json"
    if name.startswith("hf:"):
        return _like(name, name.removeprefix("hf:"))
    if settings.is_file() and "model_type" in read_json(settings):
        return _like(str(settings), str(settings.absolute().parent))
    if name.endswith(".json"):
        return load_config(name)
    if not file.endswith(".py"):
        raise InputError(
            f"There is no recipe {name!r}. {suggest(name, RECIPES)} "
            "A recipe can also be file.py:function, a config.json or hf:NAME."
        )
    names = {key: value for key, value in vars(import_file(file)).items() if callable(value)}
    if function not in names:
        raise InputError(f"{file} has no function {function!r}. {suggest(function, names)}")
    config = names[function]()
    if not isinstance(config, Config):
        raise InputError(
            f"{name} returned {type(config).__name__}. Return a config, such as treadle.recipe()."
        )
    return config.override({})
