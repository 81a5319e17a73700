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
