"""A Hugging Face model in a folder or on the Hub. Only safetensors are opened: a pickle can run code."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from treadle.data.download import download
from treadle.data.tokenizer import FILES, Tokenizer, load_tokenizer
from treadle.errors import InputError
from treadle.files import read_json
from treadle.research.config import Config
from treadle.research.huggingface.families import from_settings
from treadle.research.huggingface.tensors import Tensor, tensors_of
from treadle.research.source import GENERATION, STOPS, Source, for_inference

if TYPE_CHECKING:
    from treadle.research.model.network import Network
    from treadle.research.model.weights import Weights

SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"
EVALUATION_LENGTH = 2048  # Papers' usual window. A model's full length is often far too much for memory.
_SMALL_FILES = ["config.json", "generation_config.json", INDEX, *FILES]
# Older versions saved these.
_BUFFERS = re.compile(r".*\.(rotary_emb\.inv_freq|attn\.bias|attn\.masked_bias)")
_FLOATS = ("F64", "F32", "F16", "BF16")


class Checkpoint(Source):
    """`folder` is None for a name on the Hub, whose weights are downloaded only when they are needed."""

    def __init__(self, name: str, folder: Path | None):
        self.name, self._remote = name, folder is None
        self._folder = folder or download(name, _SMALL_FILES)
        if not (self._folder / "config.json").is_file():
            raise InputError(f"{name} has no config.json, or none is cached. Check the name and the network.")
        self._settings = read_json(self._folder / "config.json")
        try:
            model, self.context = from_settings(self._settings)
        except InputError as error:
            raise InputError(f"Cannot load {name}. {error}") from None
        except (TypeError, ValueError, AttributeError) as error:
            raise InputError(f"The config.json of {name} is malformed ({error}). Restore it.") from None
        self.config = for_inference(Config(seq_len=min(self.context, EVALUATION_LENGTH), model=model))

    @cached_property
    def tokenizer(self) -> Tokenizer | None:
        if not (self._folder / "tokenizer.json").is_file():
            return None
        tokenizer, generation = load_tokenizer(self._folder), self._folder / "generation_config.json"
        if self._remote:
            tokenizer.name = self.name.removeprefix("hf:")
        if generation.is_file():
            tokenizer.settings[GENERATION] = read_json(generation)
        ends = (self._settings | tokenizer.settings.get(GENERATION, {})).get("eos_token_id")
        if others := sorted({*(ends if isinstance(ends, list) else [ends])} - {None, tokenizer.eos_id}):
            tokenizer.settings[STOPS] = others
        return tokenizer

    def fetch(self) -> list[Path]:
        """The files of weights, downloaded if need be."""
        folder, names = self._folder, [SINGLE]
        if (folder / INDEX).is_file() and not (folder / SINGLE).is_file():
            places = read_json(folder / INDEX).get("weight_map")
            names = sorted(set(map(str, places.values()))) if isinstance(places, dict) else []
            if not names or any(Path(name).name != name for name in names):
                raise InputError(f"The weight_map of {folder / INDEX} must name files beside it. Restore it.")
        if self._remote and not all((folder / name).is_file() for name in names):
            download(f"{self.name.partition('@')[0]}@{folder.name}", names)  # The config's own commit.
        for name in names:
            if not (folder / name).is_file():
                raise self._absent(name)
        return [folder / name for name in names]

    def _absent(self, name: str) -> InputError:
        pickles = sorted(
            path.name for path in self._folder.iterdir() if path.suffix in (".bin", ".pt", ".pth")
        )
        convert = (
            "Pickles can run code, so Treadle never opens them. Save the model again with transformers 5."
        )
        if name == SINGLE and pickles:
            return InputError(f"{self.name} has pickled weights only ({pickles[0]}). {convert}")
        if name == SINGLE and self._remote:
            return InputError(
                f"Cannot get {SINGLE} of {self.name}: the network is down, or it has pickled weights only. "
                + convert
            )
        return InputError(f"{self.name} lacks {name}. Download or copy it again.")

    def _read(self, network: Network) -> Weights:
        from treadle.research.huggingface.transfer import Assembly

        files = self.fetch()
        stored = {}
        for file in files:
            with _opened(file) as content:
                for key in content.keys():  # noqa: SIM118
                    header = content.get_slice(key)
                    # A bare model, such as GPT-2's own checkpoint, saves its names without the prefix.
                    stored[_bare(key)] = (file, key, tuple(header.get_shape()), header.get_dtype())

        def read(name: str) -> np.ndarray:
            with _opened(stored[_bare(name)][0]) as content:  # Opened each time, so no pages stay mapped.
                return content.get_tensor(stored[_bare(name)][1])

        tensors = list(
            tensors_of({name: each.shape for name, each in network.weights.items() if each.parameter})
        )
        if "head" not in network.weights and "lm_head.weight" in stored:
            table = tensors[0].name
            if _bare(table) in stored and not np.array_equal(read(table), read("lm_head.weight")):
                raise InputError(
                    f"In {self.name}, tie_word_embeddings is true, but lm_head.weight differs from {table}. "
                    "Set it to false in config.json to use both."
                )
            stored.setdefault(_bare(table), stored.pop("lm_head.weight"))
        self._check(tensors, stored)
        assembly = Assembly(network)
        for tensor in tensors:
            assembly.add(tensor, read(tensor.name))
        return assembly.weights

    def _check(self, tensors: list[Tensor], stored: dict[str, Any]) -> None:
        fix = "Check that config.json and the weights belong together."
        for tensor in tensors:
            if _bare(tensor.name) not in stored:
                raise InputError(f"{self.name} lacks the tensor {tensor.name}. {fix}")
            _, key, shape, dtype = stored[_bare(tensor.name)]
            if dtype not in _FLOATS:
                raise InputError(f"In {self.name}, {key} is {dtype}. Use weights that are not quantized.")
            if shape != tensor.shape:
                raise InputError(
                    f"In {self.name}, {key} has shape {list(shape)}, where config.json calls for "
                    f"{list(tensor.shape)}. {fix}"
                )
        for name in sorted(stored.keys() - {_bare(tensor.name) for tensor in tensors}):
            if not _BUFFERS.fullmatch(stored[name][1]):
                raise InputError(
                    f"{self.name} has a tensor {stored[name][1]} that its model would not use. {fix}"
                )


def _bare(name: str) -> str:
    return name.removeprefix("model.").removeprefix("transformer.")


@contextmanager
def _opened(file: Path) -> Iterator[Any]:
    import safetensors

    try:
        with safetensors.safe_open(file, "numpy") as content:
            yield content
    except (safetensors.SafetensorError, OSError) as error:
        raise InputError(
            f"Cannot read {file} ({error}). It may be cut short, or a Git LFS pointer. Download it again."
        ) from None
