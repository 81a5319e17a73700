"""Reads a run's config.json and facts.json, which may have been edited, without building their classes."""

from types import NoneType
from typing import Any

from treadle.errors import InputError
from treadle.migrations import upgraded
from treadle.storage import Location, read_json

FORMAT = 2
"""Since 2, optimizer state has names of ours, and `model.normalize_gates` is stored."""

Shape = dict[str, Any]
"""For each key that is read without a config's own validation: its type, or its section's shape."""

CONFIG: Shape = {
    **dict.fromkeys(("steps", "seed"), (int, float)),
    **dict.fromkeys(("batch_size", "seq_len"), (int, float, dict)),
    **dict.fromkeys(("history", "skip_batches", "rewind"), (dict, NoneType)),
    "rewinds": list,
    "init_overrides": list,
    "max_skips": int,
    "precision": str,
    "derived": (list, NoneType),
    "model": dict,
    "data": {"tokenizer": str},
    "schedule": {"warmup": (int, float), "warmup_steps": (int, NoneType)},
}
FACTS: Shape = {
    "model": dict,
    "data": {"train": dict, "validation": dict},
    **dict.fromkeys(("code", "tasks", "start"), dict),
    "changes": list,
    "parameters": (int, float),
    "flops_per_token": (int, float),
}


def read_record(path: Location, shape: Shape) -> dict[str, Any]:
    """The file's content, less its format number, and upgraded. A key of `shape` may be absent."""
    record = read_json(path, newest_format=FORMAT)
    del record["format"]

    def check(section: dict[str, Any], shape: Shape, prefix: str) -> None:
        for key in shape.keys() & section.keys():
            kind, value = shape[key], section[key]
            if not isinstance(value, dict if isinstance(kind, dict) else kind):
                raise InputError(
                    f"In {path}, {prefix}{key} cannot be {value!r:.80}. Fix or restore the file."
                )
            if isinstance(kind, dict):
                check(value, kind, f"{prefix}{key}.")

    check(record, shape, "")
    if shape.get("config") is CONFIG and "config" in record:
        record["config"] = upgraded(record["config"])
    return upgraded(record) if shape is CONFIG else record
