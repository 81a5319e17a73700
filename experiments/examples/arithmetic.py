"""GRPO teaches a small model to show its work, on problems such as 3*7+8*2=. It takes about two minutes.

The starting model is trained here, on right answers only. Most give the result at once, which so small a
model cannot work out. One in four writes the products first. The reward looks only at the result.
"""

import itertools
import json
import random
import sys
from pathlib import Path

import treadle

FOLDER = Path("runs/arithmetic")
SHARED = {"seq_len": 20, "data.validation": FOLDER / "held-out.jsonl", "data.feed": "numpy"}


def correct(completion: str, record: dict[str, str]) -> bool:
    return completion.rpartition("=")[2] == record["answer"]


def write_problems() -> None:
    """A problem is held out with all that differ from it only in order, and neither stage trains on any."""
    draw, families = random.Random(0), dict[str, list[dict[str, str]]]()
    for a, b, c, d in itertools.product(range(10), repeat=4):
        answer, work = str(a * b + c * d), f"({a * b:02}+{c * d:02})="
        record = {"prompt": f"{a}*{b}+{c}*{d}=", "completion": work * (draw.random() < 0.25) + answer}
        family = str(sorted([sorted([a, b]), sorted([c, d])]))
        families.setdefault(family, []).append(record | {"answer": answer})
    order = draw.sample(list(families.values()), len(families))
    FOLDER.mkdir(parents=True, exist_ok=True)
    for name, part in (("held-out", order[:150]), ("train", order[150:])):
        lines = (json.dumps(record) + "\n" for family in part for record in family)
        (FOLDER / f"{name}.jsonl").write_text("".join(lines))


def base() -> treadle.Config:
    size = {"model.layers": 2, "model.width": 64, "steps": 600, "batch_size": 64, "eval.every": 0}
    return treadle.recipe("tiny").override(SHARED | size | {"data.train": FOLDER / "train.jsonl"})


def grpo() -> treadle.Config:
    return treadle.recipe("grpo").override(
        SHARED
        | {"init_from": FOLDER / "base", "data.train": FOLDER / "train.jsonl", "objective.rewards": correct}
        | {"steps": 100, "batch_size": 128, "objective.max_tokens": 12, "optim.lr": 5e-4, "eval.every": 25}
        | {"model": {"scan": False, "remat": "none"}}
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
