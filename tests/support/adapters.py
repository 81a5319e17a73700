"""Shared by the tests of LoRA. TREADLE_LORA_SOAK=1 adds every family, and more meshes."""

import os

import numpy as np

SOAK = bool(os.environ.get("TREADLE_LORA_SOAK"))


def stirred(weights):
    """Values for described weights. With a B of zeros, a wrong A would not show."""
    random = np.random.default_rng(0)
    return {
        name: random.normal(each.role == "gain", 0.15, each.shape).astype(each.dtype)
        for name, each in weights.items()
    }
