"""Does Muon beat AdamW? Each gets the same three learning rates, since an untuned baseline proves nothing."""

import math
import sys

import treadle

SMALL = {"steps": 200, "model.layers": 2, "model.width": 64, "data.holdout": 0.005, "eval.every": 50}
RATES = [5e-3, 1.5e-2, 4.5e-2]


def main(changes: dict[str, str]) -> None:
    config = treadle.recipe("tiny").override(SMALL).override(changes)
    grid = {"optim.name": ["adamw", "muon"], "optim.lr": RATES}
    tuning = treadle.compare(treadle.sweep(config, grid, seeds=[100], out="runs/optimizer-tuning"))

    # The verdict comes from fresh seeds: the seed that picked a winner would flatter it.
    def tuned(name: str) -> dict[str, object]:
        best = min(RATES, key=lambda lr: tuning[f"optim.name={name} optim.lr={lr}"].mean or math.inf)
        return {"optim.name": name, "optim.lr": best}

    adamw = config.override(tuned("adamw"))
    runs = treadle.sweep(adamw, variants={"adamw": {}, "muon": tuned("muon")}, out="runs/optimizer")
    result = treadle.compare(runs)
    print(result)
    result.save("runs/optimizer/report.html")


if __name__ == "__main__":
    main(dict(argument.split("=", 1) for argument in sys.argv[1:]))
