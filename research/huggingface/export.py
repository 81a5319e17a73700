"""Writes a folder that transformers loads."""

import math
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import save_file

from treadle.data.chat.encode import turn_ends
from treadle.data.tokenizer import Tokenizer
from treadle.errors import InputError, TreadleError
from treadle.files import Location, write_json
from treadle.folders import publish, staging
from treadle.parallel.cluster import group
from treadle.research.huggingface.checkpoint import INDEX, SINGLE
from treadle.research.huggingface.tensors import Tensor
from treadle.research.huggingface.traits import Settings
from treadle.research.source import GENERATION, STOPS
from treadle.terminal import warn

FILE_BYTES = 4 * 10**9  # A file's tensors are in host memory together.


def check_destination(out: Location) -> None:
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise InputError(f"{out} exists and is not an empty folder. Choose another --out, or remove it.")


def write(
    out: Location,
    settings: Settings,
    tokenizer: Tokenizer | None,
    tensors: list[Tensor],
    take: Callable[[Tensor], np.ndarray],
    dtype: np.dtype,
    beside: Mapping[str, Settings] = {},
) -> None:
    """Every process calls `take`, and the first one writes."""
    files = _files(tensors, dtype.itemsize)
    with new_folder(out) as (partial, on_disk):
        on_disk(_describe, partial, settings | {"torch_dtype": dtype.name}, tokenizer)
        for name, content in beside.items():
            on_disk(write_json, partial / name, content)
        for name, own in files.items():
            on_disk(save_tensors, {tensor.name: take(tensor) for tensor in own}, partial / name)
        if len(files) > 1:
            size = sum(math.prod(tensor.shape) * tensor.dtype(dtype).itemsize for tensor in tensors)
            places = {tensor.name: name for name, own in files.items() for tensor in own}
            on_disk(write_json, partial / INDEX, {"metadata": {"total_size": size}, "weight_map": places})


@contextmanager
def new_folder(out: Location) -> Iterator[tuple[Path, Callable[..., None]]]:
    """`out` appears whole or not at all. Gives a folder to fill, and a way to call what writes there."""
    out = out.expanduser().resolve()
    group.once(lambda: check_destination(out))
    partial = staging(out)

    def on_disk(action: Callable[..., Any], *arguments: Any) -> None:
        def attempt() -> None:
            try:
                action(*arguments)
            except (OSError, SafetensorError) as error:
                raise TreadleError(
                    f"Cannot write {out}: {error}. Make room, or choose another --out."
                ) from None

        group.once(attempt)

    try:
        on_disk(lambda: partial.mkdir(parents=True))
        yield partial, on_disk
        on_disk(publish, partial, out)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def _files(tensors: list[Tensor], itemsize: int) -> dict[str, list[Tensor]]:
    files: list[list[Tensor]] = []
    room = 0
    for tensor in tensors:
        size = math.prod(tensor.shape) * itemsize
        if size > room or not files:
            files.append([])
            room = FILE_BYTES
        files[-1].append(tensor)
        room -= size
    if len(files) == 1:
        return {SINGLE: tensors}
    return {f"model-{at:05d}-of-{len(files):05d}.safetensors": own for at, own in enumerate(files, 1)}


def save_tensors(values: dict[str, np.ndarray], path: Path, beside: str = "config.json") -> None:
    save_file(values, path, metadata={"format": "pt"})
    # safetensors leaves its files private to their owner.
    shutil.copymode(path.with_name(beside), path)


def _describe(folder: Path, settings: Settings, tokenizer: Tokenizer | None) -> None:
    # Or transformers assumes its family's.
    ids: dict[str, Any] = {
        "bos_token_id": None,
        "eos_token_id": None,
    }
    if tokenizer:
        tokenizer.save(folder)
        overruled = {"qwen2": "Qwen2", "qwen3_5_moe_text": "Qwen3.5-MoE"}.get(settings["model_type"])
        if overruled and "Qwen" not in tokenizer.settings["tokenizer_class"]:
            warn(
                f"For any {overruled} model, AutoTokenizer in transformers 5 applies Qwen's own rules for "
                "text. Load this tokenizer with PreTrainedTokenizerFast.from_pretrained."
            )
        ends = list(
            dict.fromkeys(
                [tokenizer.eos_id, *tokenizer.settings.get(STOPS, []), *sorted(turn_ends(tokenizer))]
            )
        )
        ids = {"bos_token_id": tokenizer.bos_id, "eos_token_id": ends if ends[1:] else ends[0]}
        source = tokenizer.settings.get(GENERATION, {})
        # With `_from_model_config`, transformers may take these settings for leftovers and overrule them.
        kept = {key: source[key] for key in source if key not in ("_from_model_config", "eos_token_id")}
        write_json(folder / "generation_config.json", ids | {"pad_token_id": ends[0]} | kept)
    write_json(folder / "config.json", settings | ids | {"pad_token_id": None})
