"""Does the best learning rate hold as the model widens? Three widths, with muP and without."""

import math
import statistics
import sys

import treadle
from treadle.research.display.figures import Figure

SMALL = {
    "steps": 150,
    "batch_size": 16,
    "seq_len": 32,
    "model": {"layers": 2, "head_width": 16, "qk_norm": False},
    "optim": {"name": "adamw", "weight_decay": 0},
    "schedule.warmup": 0.1,
    "data.holdout": 0.002,
    "eval.every": 0,
}
WIDTHS = [64, 128, 256]
RATES = [1e-3, 3e-3, 1e-2, 3e-2, 1e-1]
SEEDS = 2


def main(changes: dict[str, str]) -> None:
    config = treadle.recipe("tiny").override(SMALL).override(changes)
    figure = Figure(9, 4)
    panels = figure.subplots(1, 2, sharey=True)
    for axes, name, tuned_at in zip(panels, ("muP", "standard"), (WIDTHS[0], None), strict=True):
        for width in WIDTHS:
            sizes = {"model.width": width, "model.heads": width // 16}
            # At the first width muP changes nothing, so those runs serve both panels.
            plain = tuned_at in (None, width)
            wide = config.override(sizes | {"optim.mup_width": None if plain else tuned_at})
            out = f"runs/mup/{'standard' if plain else name}-{width}"
            trials = treadle.sweep(wide, {"optim.lr": RATES}, seeds=SEEDS, out=out)
            finals = [trial.metrics["eval_loss"].get(config.steps) or math.inf for trial in trials]
            losses = [statistics.fmean(finals[at : at + SEEDS]) for at in range(0, len(finals), SEEDS)]
            best = losses.index(min(losses))
            cells = "  ".join(f"{loss:.3f}" for loss in losses)
            print(f"{name:>8}, width {width:>3}: {cells}  best rate {RATES[best]:g}")
            (line,) = axes.plot(RATES, losses, ".-", label=f"width {width}")
            axes.plot(RATES[best], losses[best], "*", color=line.get_color(), markersize=14)
        axes.set(xscale="log", xlabel="optim.lr", title=name)
        axes.grid(alpha=0.3)
    panels[0].set_ylabel("validation loss")
    panels[0].legend()
    figure.savefig("runs/mup/rates.png", dpi=120)


if __name__ == "__main__":
    main(dict(argument.split("=", 1) for argument in sys.argv[1:]))
