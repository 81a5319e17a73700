"""GRPO teaches a small model to use a calculator, for products such as 347*82.

The starting model is trained here, on right answers only. Four in five come at once, which so small a model
can only guess, so that is what it does. The others follow a call, as in `[347*82]`, which teaches it the
syntax. The reward looks only at the last reply, and nothing in it names the tool.
"""

import json
import random
import re
import sys
from pathlib import Path
from typing import Any

import treadle

FOLDER = Path("runs/calculator")
TEMPLATE = (
    "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}"
    "{{ eos_token if m.role == 'assistant' else '\\n' }}"
    "{% endfor %}{% if add_generation_prompt %}a:{% endif %}"
)


def calculator(messages: list[dict[str, str]], record: dict[str, str]) -> list[dict[str, str]] | None:
    """The environment. It answers one call, and any other reply ends the episode."""
    call = re.fullmatch(r"\[([0-9]+)\*([0-9]+)\]", messages[-1]["content"])
    if not call or len(messages) > 2:
        return None
    return [{"role": "tool", "content": str(int(call[1]) * int(call[2]))}]


def correct(completion: str, record: dict[str, str]) -> bool:
    return completion == record["answer"]


def write_problems() -> None:
    """Each pair of numbers is in one file alone."""
    pairs = random.Random(0).sample([(a, b) for a in range(100, 1000) for b in range(10, 100)], 51_000)
    problems = [{"prompt": f"{a}*{b}", "answer": str(a * b)} for a, b in pairs]
    chats = [_chat(problem, calls=number % 5 == 0) for number, problem in enumerate(problems[:40_000])]
    FOLDER.mkdir(parents=True, exist_ok=True)
    (FOLDER / "template.jinja").write_text(TEMPLATE)
    files: dict[str, list[Any]] = {
        "chats": chats,
        "train": problems[40_000:-1000],
        "held-out": problems[-1000:],
    }
    for name, records in files.items():
        (FOLDER / f"{name}.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))


def _chat(problem: dict[str, str], *, calls: bool) -> dict[str, Any]:
    question, answer = problem["prompt"], problem["answer"]
    turns = [("user", question)]
    if calls:
        turns += [("assistant", f"[{question}]"), ("tool", answer)]
    return {"messages": [{"role": role, "content": text} for role, text in [*turns, ("assistant", answer)]]}


def base() -> treadle.Config:
    data = {"train": FOLDER / "chats.jsonl", "chat.template": FOLDER / "template.jinja"}
    size = {"model.layers": 2, "model.width": 64, "steps": 600, "batch_size": 32, "seq_len": 36}
    return treadle.recipe("tiny").override(size | {"data": data, "eval.every": 0})


def grpo() -> treadle.Config:
    objective = {"environment": calculator, "rewards": correct, "chat": True, "max_tokens": 9}
    return treadle.recipe("grpo").override(
        {"init_from": FOLDER / "base", "objective": objective}
        | {"data.train": FOLDER / "train.jsonl", "data.validation": FOLDER / "held-out.jsonl"}
        | {"steps": 40, "batch_size": 64, "seq_len": 36, "optim.lr": 2e-4, "eval.every": 20}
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
