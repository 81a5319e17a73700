"""How much prose should a model of code see, and does it matter when? Both texts come with Python."""

import asyncio
import pydoc_data.topics
import sys
from pathlib import Path

import treadle

SMALL = {"steps": 200, "model.layers": 2, "model.width": 64, "data.holdout": 0.05, "eval.every": 50}


def main(changes: dict[str, str]) -> None:
    manual = Path("runs/python-manual.txt")
    manual.parent.mkdir(exist_ok=True)
    manual.write_text("\n".join(dict.fromkeys(pydoc_data.topics.topics.values())), encoding="utf-8")
    sources = {
        "code": {"path": f"{Path(asyncio.__file__).parent}/*.py", "weight": 9},
        "prose": {"path": str(manual), "weight": 1},
    }
    config = treadle.recipe("tiny").override(SMALL | {"data.train": sources}).override(changes)
    variants: dict[str, dict[str, object]] = {
        "half-prose": {"data.train.prose.weight": 9},
        "prose-first": {"data.train.prose.weight": {0: 81, config.steps // 2: 1}},  # Half of it all, too.
    }
    runs = treadle.sweep(config, variants=variants, out="runs/mixture")
    # Some of each source is held out, whatever its weight, so all variants are scored on the same text.
    for source in sources:
        result = treadle.compare(runs, metric=f"eval_loss/{source}")
        print(result, end="\n\n")
        result.save(f"runs/mixture/{source}.html")


if __name__ == "__main__":
    main(dict(argument.split("=", 1) for argument in sys.argv[1:]))
