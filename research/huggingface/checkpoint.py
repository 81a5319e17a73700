"""A Hugging Face model in a folder or on the Hub. Only safetensors are opened: a pickle can run code."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from treadle.code.digests import digest
from treadle.data.chat.encode import STOPS
from treadle.data.download import download
from treadle.data.tokenizer import FILES, Tokenizer, load_tokenizer, read_settings
from treadle.errors import InputError
from treadle.research.config.run import Config
from treadle.research.huggingface import side_files
from treadle.research.huggingface.families import family_of, from_settings, kind_of, text_settings
from treadle.research.huggingface.stored import StoredTensors, bare, check_quantization
from treadle.research.huggingface.table import SMOLVLM, WITH_IMAGES
from treadle.research.huggingface.tensors import Tensor, tensors_of
from treadle.research.huggingface.traits import Settings
from treadle.research.model.config import ModelConfig
from treadle.research.source import GENERATION, ModelSource, for_inference
from treadle.storage import Location, locate, read_json
from treadle.terminal import say

if TYPE_CHECKING:
    from treadle.research.model.runtime.network import Network
    from treadle.research.model.weights import Weights

SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"
EVALUATION_LENGTH = 2048  # Papers' usual window. A model's full length is often far too much for memory.
_SETTINGS = ["config.json", "preprocessor_config.json", "processor_config.json"]
_TEMPLATE = "chat_template.json"  # Where a processor keeps it.
_OF_CHATS = ("chat_template", "added_tokens_decoder")
_QUANTIZED = "it describes a quantization that Treadle does not read. Use the model as it was before that."
# Files by which other programs change the model, and what to say of each.
_REFUSED = {
    "adapter_config.json": "it holds both a whole model and a peft adapter, which may be merged in already. "
    "Move the adapter's files to a folder of their own, and name the one that you mean.",
    "hf_quant_config.json": _QUANTIZED,
    "quantize_config.json": _QUANTIZED,
    "quant_config.json": _QUANTIZED,
}
_SMALL_FILES = [*_SETTINGS, "generation_config.json", INDEX, *FILES, *_REFUSED]
# Older versions saved these.
_BUFFERS = re.compile(r".*\.(rotary_emb\.inv_freq|(attn|attention)\.(masked_)?bias)")
HEAD = "lm_head.weight"
NOT_TEXT = {
    "multi-token prediction": r"mtp\..*",
    "vision": r"(visual|vision_tower|multi_modal_projector)\..*",
}
"""The tensors of parts that the logits of text do not depend on."""
_MISMATCH = "Check that config.json and the weights belong together."


def architecture(name: str) -> tuple[ModelConfig, int]:
    """The model of a config.json or of hf:NAME, and its context. No weights are needed, of any type."""
    path = download(name, _SETTINGS) / "config.json" if name.startswith("hf:") else locate(name)
    settings = read_json(path)
    with reading(name):
        return _model_of(settings, path.parent)


def _model_of(settings: Settings, folder: Location) -> tuple[ModelConfig, int]:
    model, context = from_settings(settings)
    if kind_of(settings) in SMOLVLM:
        from treadle.research.huggingface.vision import read_smolvlm

        model = replace(model, vision=read_smolvlm(settings, folder))
        model.check_stack()
    return model, context


def download_settings(name: str) -> Path:
    """All but the weights."""
    try:
        return download(name, [*_SMALL_FILES, _TEMPLATE, *side_files.PATTERNS])
    except InputError:  # With no network, a cache may hold all that the model needs, and not its licence.
        return download(name, _SMALL_FILES)


def cached_folder(name: str) -> Path | None:
    """Of `hf:NAME[@REVISION]`, without asking the Hub."""
    from huggingface_hub import try_to_load_from_cache

    repository, _, revision = name.removeprefix("hf:").partition("@")
    cached = try_to_load_from_cache(repository, "config.json", revision=revision or None)
    return Path(cached).parent if isinstance(cached, str) else None


def version_of(file: Location) -> list[Any]:
    if isinstance(file, Path):
        stat = file.stat()
        return [file.name, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns]
    return [file.name, file.stat().st_size, file.stat().version]


@contextmanager
def reading(name: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"Cannot load {name}. {error}") from None
    except (TypeError, ValueError, AttributeError, ArithmeticError) as error:
        raise InputError(f"The config.json of {name} is malformed ({error}). Restore it.") from None


class Repository:
    """A model on the Hub is `remote`, or has no `folder` yet. Its weights are downloaded late."""

    def __init__(self, name: str, folder: Location | None, *, remote: bool = False):
        self.name, self._remote = name, remote or folder is None
        self.folder = folder or download_settings(name)
        for file, reason in _REFUSED.items():
            if (self.folder / file).is_file():
                raise InputError(f"Cannot load {name}, which has the file {file}: {reason}")
        if not (self.folder / "config.json").is_file():
            raise InputError(f"{name} has no config.json, or none is cached. Check the name and the network.")
        self.given = read_json(self.folder / "config.json")
        self.checksums: dict[str, int] = {}
        """Of the tensors that have been read."""

    def stamp(self) -> str:
        return digest([version_of(file) for file in self.fetch()])

    def fingerprint(self) -> str:
        return digest(StoredTensors(self.fetch(), {}, self.checksums).all_checksums())

    def fetch(self) -> list[Location]:
        """The files of weights, downloaded if need be."""
        folder = self.folder
        sharded = (folder / INDEX).is_file() and not (folder / SINGLE).is_file()
        first = str(self.given.get("transformers_weights") or (INDEX if sharded else SINGLE))
        if Path(first).name != first or not first.endswith((".safetensors", ".safetensors.index.json")):
            raise InputError(
                f"In {self.name}, transformers_weights must name safetensors beside config.json."
            )
        if first.endswith(".safetensors"):
            return self._files([first])
        [index] = self._files([first])
        places = read_json(index).get("weight_map")
        names = sorted(set(map(str, places.values()))) if isinstance(places, dict) else []
        if not names or any(Path(name).name != name for name in names):
            raise InputError(f"The weight_map of {index} must name files beside it. Restore it.")
        return self._files(names)

    def _files(self, names: list[str]) -> list[Location]:
        folder = self.folder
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

    def claim(self, tensors: list[Tensor], stored: StoredTensors, unused: dict[str, str]) -> None:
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


class Checkpoint(Repository, ModelSource):
    """A language model."""

    def __init__(self, name: str, folder: Location | None, *, remote: bool = False):
        super().__init__(name, folder, remote=remote)
        with reading(name):
            self._settings = text_settings(self.given)
            model, self.context = _model_of(self.given, self.folder)
            check_quantization(self._settings)
        kind = kind_of(self.given)
        self.model_type = kind if kind in WITH_IMAGES else self._settings["model_type"]
        self.config = for_inference(Config(seq_len=min(self.context, EVALUATION_LENGTH), model=model))

    @cached_property
    def tokenizer(self) -> Tokenizer | None:
        return self.tokenizer_in(self.folder)

    def tokenizer_in(self, other: Location) -> Tokenizer | None:
        """That of the `other` folder, such as an adapter's. What that folder lacks is the model's own."""
        folder = other if (other / "tokenizer.json").is_file() else self.folder
        if not (folder / "tokenizer.json").is_file():
            return None
        tokenizer, generation = load_tokenizer(folder), self.folder / "generation_config.json"
        if self._remote and folder == self.folder:
            tokenizer.name = self.name.removeprefix("hf:")
        if folder != other:  # Older versions saved a tokenizer without a tokenizer.json.
            theirs = read_settings(other)
            tokenizer.settings |= {key: theirs[key] for key in _OF_CHATS if key in theirs}
        self._check_added_tokens(tokenizer, other)
        if not tokenizer.chat_templates and (self.folder / _TEMPLATE).is_file():
            tokenizer.settings["chat_template"] = read_json(self.folder / _TEMPLATE).get("chat_template")
        if generation.is_file():
            tokenizer.settings[GENERATION] = read_json(generation)
        ends = (self._settings | tokenizer.settings.get(GENERATION, {})).get("eos_token_id")
        if others := sorted({*(ends if isinstance(ends, list) else [ends])} - {None, tokenizer.eos_id}):
            tokenizer.settings[STOPS] = others
        return tokenizer

    def side_files(self) -> dict[str, Location]:
        return side_files.in_folder(self.folder)

    def _check_added_tokens(self, tokenizer: Tokenizer, folder: Location) -> None:
        """transformers adds to tokenizer.json the tokens that its settings list, or else an older file."""
        listed = tokenizer.settings.get("added_tokens_decoder")
        file = folder / ("added_tokens.json" if listed is None else "tokenizer_config.json")
        if listed is None:
            tokens = list(read_json(file)) if file.is_file() else []
        else:
            tokens = [token["content"] for token in listed.values()]
        for token in (token for token in tokens if token not in tokenizer._ids):
            raise InputError(
                f"{file} adds the token {token!r}, which tokenizer.json lacks. Load the tokenizer with "
                "transformers and save it again, which puts it there."
            )

    def tensors(self, network: Network, *, stacked: bool) -> list[Tensor]:
        """Where the weights of `network` lie in this family. `stacked` experts share tensors."""
        tensors = tensors_of(family_of(self._settings), network, stacked=stacked)
        if not self.config.model.vision:
            return tensors
        from treadle.research.huggingface.vision import smolvlm_tensors

        return smolvlm_tensors(tensors, network)

    def _read(self, network: Network) -> Weights:
        from treadle.research.huggingface.transfer import Assembly

        stored = StoredTensors(self.fetch(), self._settings, self.checksums)
        unused = stored.keys
        tensors = self.tensors(network, stacked=any(name.endswith("experts.gate_up_proj") for name in unused))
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
        further = rf"|layers\.{self.config.model.layers}\..*" if self.model_type == "deepseek_v3" else ""
        parts = NOT_TEXT | {"multi-token prediction": NOT_TEXT["multi-token prediction"] + further}
        left_out = set()
        for name, key in sorted(unused.items()):
            left_out |= (passed := {part for part, names in parts.items() if re.fullmatch(names, name)})
            if not passed and not _BUFFERS.fullmatch(key):
                raise self.surplus(key)
        if left_out:
            say(f"Leaving out the weights for {' and '.join(sorted(left_out))} in {self.name}.")
