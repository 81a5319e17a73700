"""Writes a folder that transformers loads."""

from __future__ import annotations

import math
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import save_file

from treadle.data.chat.encode import turn_ends
from treadle.data.tokenizer import Tokenizer
from treadle.errors import InputError, TreadleError
from treadle.parallel.cluster import group
from treadle.research.huggingface import side_files
from treadle.research.huggingface.checkpoint import INDEX, SINGLE
from treadle.research.huggingface.families import family_of, to_settings
from treadle.research.huggingface.tensors import Tensor, tensors_of
from treadle.research.huggingface.tokenizer_files import write_tokenizer
from treadle.research.huggingface.traits import Settings
from treadle.research.model.config import vision_of
from treadle.research.source import GENERATION, STOPS, ModelSource
from treadle.storage import Location, storage_of, write_json
from treadle.storage.outputs import check_outside_checkpoints

if TYPE_CHECKING:
    from treadle.research.model.network import Network
    from treadle.research.model.weights import Weights

FILE_BYTES = 4 * 10**9  # A file's tensors are in host memory together.


def check_destination(out: Location) -> None:
    check_outside_checkpoints(out)
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise InputError(f"{out} exists and is not an empty folder. Choose another --out, or remove it.")


def write(
    out: Location,
    network: Network,
    weights: Weights,
    dtype: np.dtype,
    *,
    source: ModelSource,
    tokenizer: Tokenizer | None,
    context: int,
) -> str:
    """Gives the name of the model's class. Every process must call this, and the first one writes."""
    from treadle.research.huggingface.transfer import take
    from treadle.research.huggingface.vision import as_smolvlm

    if sees := vision_of(network.model):
        settings, tensors, beside = as_smolvlm(network, context, tokenizer)
    else:
        settings = to_settings(network.model, context, source.model_type)
        tensors, beside = tensors_of(family_of(settings), network), {}
    files = _files(tensors, dtype.itemsize)
    with new_folder(out) as (partial, on_disk):
        on_disk(lambda: side_files.copy(source.side_files(), partial, processor=not sees))
        if tokenizer:
            on_disk(write_tokenizer, partial, tokenizer, settings["model_type"], context)
        on_disk(_describe, partial, settings | {"torch_dtype": dtype.name}, tokenizer)
        for name, content in beside.items():
            on_disk(write_json, partial / name, content)
        for name, own in files.items():
            on_disk(save_tensors, {each.name: take(weights, each, dtype) for each in own}, partial / name)
        if len(files) > 1:
            size = sum(math.prod(tensor.shape) * tensor.dtype(dtype).itemsize for tensor in tensors)
            places = {tensor.name: name for name, own in files.items() for tensor in own}
            on_disk(write_json, partial / INDEX, {"metadata": {"total_size": size}, "weight_map": places})
    return settings["architectures"][0]


@contextmanager
def new_folder(out: Location) -> Iterator[tuple[Path, Callable[..., None]]]:
    """`out` appears whole or not at all. Gives a folder to fill, and a way to call what writes there."""
    group.once(lambda: check_destination(out.expanduser()))
    out = out.expanduser().resolve()
    partial = storage_of(out).staging(out)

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
        on_disk(check_destination, out)  # Writing takes a while, and a bucket would replace what came since.
        on_disk(storage_of(out).publish, partial, out)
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
