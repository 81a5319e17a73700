"""A Hugging Face model in a folder or on the Hub. Only safetensors are opened: a pickle can run code."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from treadle.data.download import download
from treadle.data.tokenizer import FILES, Tokenizer, load_tokenizer
from treadle.errors import InputError
from treadle.files import Location, locate, read_json
from treadle.research.config import Config
from treadle.research.huggingface.families import family_of, from_settings, text_settings
from treadle.research.huggingface.stored import Stored, bare, check_quantization
from treadle.research.huggingface.table import SMOLVLM
from treadle.research.huggingface.tensors import Tensor, tensors_of
from treadle.research.huggingface.traits import Settings
from treadle.research.model.config import ModelConfig
from treadle.research.source import GENERATION, STOPS, Source, for_inference
from treadle.terminal import say

if TYPE_CHECKING:
    from treadle.research.model.network import Network
    from treadle.research.model.weights import Weights

SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"
EVALUATION_LENGTH = 2048  # Papers' usual window. A model's full length is often far too much for memory.
_SETTINGS = ["config.json", "preprocessor_config.json", "processor_config.json"]
_SMALL_FILES = [*_SETTINGS, "generation_config.json", INDEX, *FILES]
# Older versions saved these.
_BUFFERS = re.compile(r".*\.(rotary_emb\.inv_freq|(attn|attention)\.(masked_)?bias)")
HEAD = "lm_head.weight"
_MISMATCH = "Check that config.json and the weights belong together."


def architecture(name: str) -> tuple[ModelConfig, int]:
    """The model of a config.json or of hf:NAME, and its context. No weights are needed, of any type."""
    path = download(name, _SETTINGS) / "config.json" if name.startswith("hf:") else locate(name)
    settings = read_json(path)
    with reading(name):
        return _model_of(settings, path.parent)


def _model_of(settings: Settings, folder: Location) -> tuple[ModelConfig, int]:
    model, context = from_settings(settings)
    if settings.get("model_type") in SMOLVLM:
        from treadle.research.huggingface.vision import read_smolvlm

        model = replace(model, vision=read_smolvlm(settings, folder))
        model.check_stack()
    return model, context


@contextmanager
def reading(name: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"Cannot load {name}. {error}") from None
    except (TypeError, ValueError, AttributeError, ArithmeticError) as error:
        raise InputError(f"The config.json of {name} is malformed ({error}). Restore it.") from None


class Repository:
    """`folder` is None for a name on the Hub, whose weights are downloaded only when they are needed."""

    def __init__(self, name: str, folder: Location | None):
        self.name, self._remote = name, folder is None
        self.folder = folder or download(name, _SMALL_FILES)
        if not (self.folder / "config.json").is_file():
            raise InputError(f"{name} has no config.json, or none is cached. Check the name and the network.")
        self.given = read_json(self.folder / "config.json")

    def fetch(self) -> list[Location]:
        """The files of weights, downloaded if need be."""
        folder, names = self.folder, [SINGLE]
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
            path.name for path in self.folder.iterdir() if path.suffix in (".bin", ".pt", ".pth")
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

    def claim(self, tensors: list[Tensor], stored: Stored, unused: dict[str, str]) -> None:
        """Takes `tensors` out of `unused`, and refuses any that is absent or has another shape."""
        for tensor in tensors:
            if not (key := unused.pop(bare(tensor.name), None)):
                raise InputError(f"{self.name} lacks the tensor {tensor.name}. {_MISMATCH}")
            if (shape := stored.shape(tensor.name)) != tensor.shape:
                raise InputError(
                    f"In {self.name}, {key} has shape {list(shape)}, where config.json calls for "
                    f"{list(tensor.shape)}. {_MISMATCH}"
                )

    def surplus(self, key: str) -> InputError:
        return InputError(f"{self.name} has a tensor {key} that its model would not use. {_MISMATCH}")


class Checkpoint(Repository, Source):
    """A language model."""

    def __init__(self, name: str, folder: Location | None):
        super().__init__(name, folder)
        with reading(name):
            self._settings = text_settings(self.given)
            model, self.context = _model_of(self.given, self.folder)
            check_quantization(self._settings)
        self.model_type = self._settings["model_type"]
        self.config = for_inference(Config(seq_len=min(self.context, EVALUATION_LENGTH), model=model))

    @cached_property
    def tokenizer(self) -> Tokenizer | None:
        if not (self.folder / "tokenizer.json").is_file():
            return None
        tokenizer, generation = load_tokenizer(self.folder), self.folder / "generation_config.json"
        if self._remote:
            tokenizer.name = self.name.removeprefix("hf:")
        if generation.is_file():
            tokenizer.settings[GENERATION] = read_json(generation)
        ends = (self._settings | tokenizer.settings.get(GENERATION, {})).get("eos_token_id")
        if others := sorted({*(ends if isinstance(ends, list) else [ends])} - {None, tokenizer.eos_id}):
            tokenizer.settings[STOPS] = others
        return tokenizer

    def _read(self, network: Network) -> Weights:
        from treadle.research.huggingface.transfer import Assembly

        stored, family = Stored(self.fetch(), self._settings), family_of(self._settings)
        unused = stored.keys
        tensors = tensors_of(
            family, network, stacked=any(name.endswith("experts.gate_up_proj") for name in unused)
        )
        if self.config.model.vision:
            from treadle.research.huggingface.vision import smolvlm_tensors

            tensors = smolvlm_tensors(tensors, network)
        if "head" not in network.weights and unused.pop(HEAD, ""):
            table = tensors[0].name
            if bare(table) not in unused:
                tensors[0], unused[HEAD] = replace(tensors[0], name=HEAD), HEAD
            elif stored.shape(HEAD) != stored.shape(table) or not np.array_equal(
                stored.read(table), stored.read(HEAD)
            ):
                raise InputError(
                    f"In {self.name}, tie_word_embeddings is true, but {HEAD} differs from {table}. "
                    "Set it to false in config.json to use both."
                )
        self.claim(tensors, stored, unused)
        self._pass_over(unused)
        if stored.quantized:
            say(f"Widening the quantized weights of {self.name}. Activations are not quantized.")
        assembly = Assembly(network)
        for tensor in tensors:
            assembly.add(tensor, stored.read(tensor.name))
        return assembly.weights

    def _pass_over(self, unused: dict[str, str]) -> None:
        """Refuses any tensor that is left over, but for parts that the logits of text do not depend on."""
        further = rf"|layers\.{self.config.model.layers}\..*" * (self.model_type == "deepseek_v3")
        parts = {
            "multi-token prediction": r"mtp\..*" + further,
            "vision": r"(visual|vision_tower|multi_modal_projector)\..*",
        }
        left_out = set()
        for name, key in sorted(unused.items()):
            left_out |= (found := {part for part, names in parts.items() if re.fullmatch(names, name)})
            if not found and not _BUFFERS.fullmatch(key):
                raise self.surplus(key)
        if left_out:
            say(f"Leaving out the weights for {' and '.join(sorted(left_out))} in {self.name}.")
