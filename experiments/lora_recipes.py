"""Recipes that train LoRA's adapters on the model that `init_from` names."""

from treadle.research.config import Config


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
