"""What do SwiGLU and rotary positions each buy? Both are taken away in turn, at about the same size."""

import sys

import treadle

SMALL = {"steps": 200, "model.layers": 2, "model.width": 64, "data.holdout": 0.005, "eval.every": 50}


def main(changes: dict[str, str]) -> None:
    config = treadle.recipe("tiny").override(SMALL).override(changes)
    variants: dict[str, dict[str, object]] = {
        # SwiGLU has three matrices and GELU two, so GELU is made half as wide again.
        "gelu": {"model.activation": "gelu", "model.mlp_width": config.model.mlp_size * 3 // 2},
        "learned-positions": {"model.learned_positions": config.seq_len},
    }
    result = treadle.compare(treadle.sweep(config, variants=variants, out="runs/architecture"))
    print(result)
    result.save("runs/architecture/report.html")


if __name__ == "__main__":
    main(dict(argument.split("=", 1) for argument in sys.argv[1:]))
