"""The smallest real run, runs written by hand, and the Python examples in the docs."""

import json
import re
from pathlib import Path

import treadle

ROOT = Path(__file__).parents[2]
SETTINGS = {
    "steps": 12,
    "batch_size": 8,
    "seq_len": 16,
    "log_every": 2,
    "model.layers": 1,
    "model.width": 32,
    "optim.name": "adamw",
    "data.feed": "numpy",
}


def text_in(folder):
    path = folder / "text.txt"
    path.write_text("".join(f"{n} times {n % 7} is {n * (n % 7)}.\n" for n in range(200)))
    return path


def small_config(folder, changes=None):
    return treadle.recipe("tiny").override(SETTINGS | {"data.train": text_in(folder)}).override(changes or {})


def small_arguments(folder, without=()):
    settings = [f"{key}={value}" for key, value in SETTINGS.items() if key not in without]
    return [*settings, "--data", text_in(folder)]


def written_run(path, value, seed=0, changes=None, *, data=None, parameters=1000, stop=10):
    """A run of 10 steps whose final eval_loss is `value`."""
    config = treadle.Config().override({"steps": 10, "seed": seed} | (changes or {}))
    hashes = {"tokenizer": "t", "train": {"": "a"}, "validation": {"": "v"}} | (data or {})
    facts = {"format": 1, "data": hashes, "parameters": parameters, "flops_per_token": 6 * parameters}
    rows = [
        {"step": step, "loss": 5 - step / 4 + seed / 10, "seconds": step / 2, "mfu": value, "skipped": False}
        for step in range(1, stop + 1)
    ]
    rows += [{"step": stop, "eval_loss": value}]
    path.mkdir(parents=True)
    (path / "config.json").write_text(json.dumps({"format": 1} | config.to_dict()))
    (path / "facts.json").write_text(json.dumps(facts))
    (path / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def example(page, heading):
    """The first block of Python under a heading of a page in docs/guides/."""
    text = (ROOT / "docs/guides" / page).read_text().partition(f"# {heading}\n")[2]
    return re.search(r"```python\n(.*?)```", text, re.DOTALL)[1]
