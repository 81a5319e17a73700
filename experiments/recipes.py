"""The built-in recipes. A recipe is a function that returns a config."""

from collections.abc import Callable
from pathlib import Path

from treadle.errors import InputError, suggest
from treadle.research.config import Config, load_config
from treadle.research.user_code import import_file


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
    """Llama 3 8B on 168B tokens: FSDP inside each node, and replicas across nodes."""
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
    """Llama 3 70B: tensor parallelism inside each node, and a pipeline over four of them."""
    return llama3_8b().override(
        {
            "microbatch_tokens": 1024,
            "model.layers": 80,
            "model.width": 8192,
            "model.heads": 64,
            "model.mlp_width": 28_672,
            "model.remat": "full",
            "optim.lr": 1.5e-4,
            "mesh": {"stage": 4, "fsdp": 1, "tensor": 8, "shard_optimizer": True},
        }
    )


def mixtral_8x7b() -> Config:
    """Mixtral 8x7B: an expert on each GPU of a node, and weights split over four nodes or more."""
    return llama3_8b().override(
        {
            "batch_size": 1024,
            "seq_len": 4096,
            "data.tokenizer": "mistralai/Mixtral-8x7B-v0.1",
            "model.vocab_size": 32_000,
            "model.rope_theta": 1_000_000,
            "model.experts": 8,
            "model.capacity_factor": 1.25,
            "model.remat": "mlp",
            "mesh": {"fsdp": 4, "expert": 8, "shard_optimizer": True},
        }
    )


def qwen3_30b_a3b() -> Config:
    """Qwen3-30B-A3B's shape, dropless: sixteen experts on each GPU of a node, and replicas across nodes."""
    return llama3_8b().override(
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


RECIPES: dict[str, Callable[[], Config]] = {
    function.__name__.replace("_", "-"): function
    for function in (
        tiny,
        speedrun_cpu,
        moe_tiny,
        finetune,
        gpt2_124m,
        llama3_8b,
        llama3_70b,
        mixtral_8x7b,
        qwen3_30b_a3b,
    )
}


def recipe(name: str | Path = "tiny") -> Config:
    """The config of a built-in recipe, of `file.py:function`, or of a run's config.json."""
    name = str(name)
    file, _, function = name.rpartition(":")
    if name in RECIPES:
        return RECIPES[name]()
    if name.endswith(".json"):
        return load_config(name)
    if not file.endswith(".py"):
        raise InputError(
            f"There is no recipe {name!r}. {suggest(name, RECIPES)} "
            "A recipe can also be file.py:function, or a run's config.json."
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
