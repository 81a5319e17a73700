"""GRPO teaches a small model to show its work. The problem is the last digit of a sum, such as 3+7+8+2+5.

The starting model is trained here, on right answers only. Most come at once, as in `=5`, which so small a
model can only guess. Four in ten give the running totals first, as in `,0,8,0=5`. The reward looks only at
the result.
"""

import itertools
import json
import random
import sys
from pathlib import Path

import treadle

FOLDER = Path("runs/arithmetic")
SHARED = {"seq_len": 18, "data.train": FOLDER / "train.jsonl", "data.validation": FOLDER / "held-out.jsonl"}


def correct(completion: str, record: dict[str, str]) -> bool:
    return completion.endswith(f"={record['answer']}")


def write_problems() -> None:
    """A tenth of the sets of digits are held out. Neither stage trains on any of those, in any order."""
    draw, every = random.Random(0), list(itertools.product(range(10), repeat=5))
    held = set(draw.sample(list(itertools.combinations_with_replacement(range(10), 5)), 200))
    FOLDER.mkdir(parents=True, exist_ok=True)
    for name, count in (("train", 30_000), ("held-out", 1000)):
        own = [digits for digits in every if (tuple(sorted(digits)) in held) == (name == "held-out")]
        with (FOLDER / f"{name}.jsonl").open("w") as file:
            for digits in draw.sample(own, count):
                _, *totals, answer = (str(total % 10) for total in itertools.accumulate(digits))
                work = "".join(f",{total}" for total in totals) if draw.random() < 0.4 else ""
                record = {"prompt": "+".join(map(str, digits)), "completion": f"{work}={answer}"}
                print(json.dumps(record | {"answer": answer}), file=file)


def base() -> treadle.Config:
    size = {"model.layers": 2, "model.width": 64, "steps": 800, "batch_size": 64, "eval.every": 0}
    return treadle.recipe("tiny").override(SHARED | size)


def grpo() -> treadle.Config:
    return treadle.recipe("grpo").override(
        SHARED
        | {"init_from": FOLDER / "base", "objective.rewards": correct, "objective.max_tokens": 10}
        | {"steps": 60, "batch_size": 128, "optim.lr": 2e-4, "eval.every": 20}
        | {"model.scan": False, "model.remat": "none"}
    )


def main(changes: dict[str, str]) -> None:
    write_problems()
    with treadle.Trainer(base(), FOLDER / "base") as trainer:
        trainer.train()
    with treadle.Trainer(grpo().override(changes), FOLDER / "grpo") as trainer:
        first, before = trainer.step, trainer.evaluate()["eval_reward"]
        *_, after = trainer.train()["eval_reward"].values()
    print(f"Held-out accuracy: {before:.1%} at step {first}, and {after:.1%} at step {trainer.step}.")


if __name__ == "__main__":
    main(dict(argument.split("=", 1) for argument in sys.argv[1:]))
