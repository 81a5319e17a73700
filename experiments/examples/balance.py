"""Does a bias on the choice of experts even out their loads, and what does that cost in loss?"""

import sys

import treadle

SMALL = {"steps": 200, "model.layers": 2, "model.width": 64, "data.holdout": 0.005, "eval.every": 50}
UNBALANCED = {"experts": 8, "mlp_width": 64, "router.score": "sigmoid", "balance_loss": 0}


def main(changes: dict[str, str]) -> None:
    config = treadle.recipe("tiny").override(SMALL | {"model": UNBALANCED}).override(changes)
    trials = treadle.sweep(config, variants={"bias": {"model.router.balance_rate": 0.01}}, out="runs/balance")
    print(treadle.compare(trials, metric="expert_load_max"))  # The busiest expert's load. 1 is an even share.
    result = treadle.compare(trials)
    print(result)
    result.save("runs/balance/report.html")


if __name__ == "__main__":
    main(dict(argument.split("=", 1) for argument in sys.argv[1:]))
