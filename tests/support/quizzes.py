"""Small benchmarks, as files of choices and as the harness's YAML files."""

import json
import random

WORDS = ["the", "cat", "sat", "on", "a", "mat", "é"]


def items(count=12, seed=0):
    draw = random.Random(seed)
    return [
        {
            "context": " ".join(draw.choices(WORDS, k=2)) + f" {n}",
            "choices": [f" {word}" for word in draw.sample(WORDS, 2 + n % 2)],
            "answer": draw.randrange(2),
        }
        for n in range(count)
    ]


def write_lines(path, records):
    path.write_text("".join(json.dumps(each) + "\n" for each in records), "utf-8")
    return path


def write_quiz(folder, count=12):
    return write_lines(folder / "quiz.jsonl", items(count))


def write_task(folder, name, records, **keys):
    """JSON is YAML."""
    data = write_lines(folder / f"{name}.jsonl", records)
    task = {"task": name, "dataset_path": "json", "dataset_kwargs": {"data_files": {"test": str(data)}}}
    (folder / f"{name}.yaml").write_text(json.dumps(task | {"test_split": "test"} | keys))
    return str(folder / f"{name}.yaml")
