"""Writes a folder that transformers loads."""

from __future__ import annotations

import json
import math
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import save_file

from treadle.data.chat.encode import STOPS, turn_ends
from treadle.data.chat.options import VARIABLES
from treadle.data.tokenizer import Tokenizer
from treadle.errors import InputError, TreadleError
from treadle.parallel.cluster import group
from treadle.research.huggingface import side_files
from treadle.research.huggingface.checkpoint import INDEX, SINGLE
from treadle.research.huggingface.families import family_of, to_settings
from treadle.research.huggingface.tensors import Tensor, tensors_of
from treadle.research.huggingface.traits import Settings
from treadle.research.model.config import vision_of
from treadle.research.source import GENERATION, ModelSource
from treadle.storage import Location, read_json, storage_of, write_json, write_whole
from treadle.storage.outputs import check_outside_checkpoints

if TYPE_CHECKING:
    from treadle.research.model.runtime.network import Network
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
            on_disk(
                save_tensors, {tensor.name: take(weights, tensor, dtype) for tensor in own}, partial / name
            )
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


_QWEN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?LETTER+|\p{N}| ?[^\sMARKS\p{N}]+[\r\n]*|\s*[\r\n]+"
    r"|\s+(?!\S)|\s+"
)
# For these model types, transformers 5 splits text by Qwen's pattern, whatever the tokenizer's files say.
_IMPOSED = {
    "qwen2": _QWEN.replace("LETTER", r"\p{L}").replace("MARKS", r"\p{L}"),
    "qwen3_5_moe_text": _QWEN.replace("LETTER", r"[\p{L}\p{M}]").replace("MARKS", r"\p{L}\p{M}"),
}
_PLAIN_CLASS = '''"""tokenizer.json as it is. It loads the same without `trust_remote_code`."""

from transformers import PreTrainedTokenizerFast


class PlainTokenizer(PreTrainedTokenizerFast):
    pass
'''


def write_tokenizer(folder: Path, tokenizer: Tokenizer, model_type: str | None, context: int) -> None:
    """`model_type` is that of the config.json beside it, if there is one."""
    tokenizer.save(folder)
    definition = read_json(folder / "tokenizer.json")
    settings = {key: value for key, value in tokenizer.settings.items() if key != "auto_map"}
    # A family's own class would take only the vocabulary from tokenizer.json, and bring its own rules.
    settings["tokenizer_class"] = "PreTrainedTokenizerFast"
    settings.setdefault("model_input_names", ["input_ids", "attention_mask"])
    settings["model_max_length"] = max(context, settings.get("model_max_length", 0))
    if model_type in _IMPOSED and not _follows_qwen(definition, _IMPOSED[model_type]):
        # A tokenizer that names code is spared, and is then loaded by its class without that code.
        settings["auto_map"] = {"AutoTokenizer": [None, "tokenization_plain.PlainTokenizer"]}
        write_whole(folder / "tokenization_plain.py", _PLAIN_CLASS)
    if tokenizer.bos_id is not None and _add_start(definition, tokenizer):
        write_json(folder / "tokenizer.json", definition)

    variables = settings.get(VARIABLES, {})
    templates = {name: _with_defaults(text, variables) for name, text in tokenizer.chat_templates.items()}
    if list(templates) == ["default"]:
        settings["chat_template"] = templates["default"]
        write_whole(folder / "chat_template.jinja", templates["default"])
    elif templates:
        settings["chat_template"] = [{"name": name, "template": text} for name, text in templates.items()]
    write_json(folder / "tokenizer_config.json", settings)
    if (older := folder / "special_tokens_map.json").is_file():  # transformers may prefer it to the settings.
        write_json(older, {key: settings.get(key, value) for key, value in read_json(older).items()})


def _follows_qwen(definition: dict[str, Any], pattern: str) -> bool:
    steps = (definition.get("pre_tokenizer") or {}).get("pretokenizers", [])
    return (
        definition.get("normalizer") == {"type": "NFC"}
        and not definition["model"].get("ignore_merges")
        and [step["type"] for step in steps] == ["Split", "ByteLevel"]
        and steps[0]["pattern"] == {"Regex": pattern}
        and not (steps[1].get("use_regex", True) or steps[1].get("add_prefix_space"))
    )


def _add_start(definition: dict[str, Any], tokenizer: Tokenizer) -> bool:
    """Has tokenizer.json put the start token first, and says whether it did not before.

    transformers 5 does not read `add_bos_token`.
    """
    token, earlier = tokenizer.settings.get("bos_token"), definition.get("post_processor")
    if not tokenizer.settings.get("add_bos_token") or not token or json.dumps(token) in json.dumps(earlier):
        return False
    start = {"SpecialToken": {"id": token, "type_id": 0}}
    first, second = ({"Sequence": {"id": name, "type_id": 0}} for name in "AB")
    template = {
        "type": "TemplateProcessing",
        "single": [start, first],
        "pair": [start, first, start, second],
        "special_tokens": {token: {"id": token, "ids": [tokenizer.bos_id], "tokens": [token]}},
    }
    definition["post_processor"] = (
        {"type": "Sequence", "processors": [earlier, template]} if earlier else template
    )
    return True


def _with_defaults(template: str, variables: dict[str, Any]) -> str:
    """transformers stores no variables, so the template gives each its value unless the caller does."""
    lines = [
        f"{{% if {name} is not defined %}}{{% set {name} = {value!r} %}}{{% endif %}}\n"
        for name, value in variables.items()
    ]
    return "".join(lines) + template.removeprefix("".join(lines))
