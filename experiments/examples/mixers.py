"""Attention, latent attention or a hybrid with DeltaNet? The MLPs are resized to make FLOPs equal."""

import sys

import jax

import treadle
from treadle.research.model.runtime.network import Network

SMALL = {"steps": 200, "model.layers": 2, "model.width": 64, "data.holdout": 0.005, "eval.every": 50}
MIXERS: dict[str, dict[str, object]] = {
    "latent": {"model.mixer": "latent"},
    "hybrid": {"model.pattern": [{"mixer": "delta"}, {}], "model.attention_gate": True},
}


def flops(config: treadle.Config) -> int:
    """For each token. Every variant has the same vocabulary, so any size serves to compare them."""
    model = config.override({"model.vocab_size": config.model.vocab_size or 257}).model
    return Network(model, jax.sharding.AbstractMesh((), ())).flops_per_token(config.seq_len)  # type: ignore[arg-type]


def at_equal_flops(config: treadle.Config, changes: dict[str, object]) -> dict[str, object]:
    variant, width = config.override(changes), config.model.mlp_size
    per_unit = flops(variant.override({"model.mlp_width": width + 1})) - flops(variant)
    return changes | {"model.mlp_width": width + round((flops(config) - flops(variant)) / per_unit)}


def main(changes: dict[str, str]) -> None:
    config = treadle.recipe("tiny").override(SMALL).override(changes)
    variants = {name: at_equal_flops(config, mixer) for name, mixer in MIXERS.items()}
    result = treadle.compare(treadle.sweep(config, variants=variants, out="runs/mixers"))
    for name, variant in variants.items():
        print(f"{name} has {flops(config.override(variant)) / flops(config):.3f} times the baseline's FLOPs.")
    print(result)
    result.save("runs/mixers/report.html")


if __name__ == "__main__":
    main(dict(argument.split("=", 1) for argument in sys.argv[1:]))
