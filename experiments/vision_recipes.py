"""The built-in recipes that read images."""

from treadle.research.config import Config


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
