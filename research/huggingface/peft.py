"""A LoRA adapter that peft wrote, read as its base with the adapter merged in. E experts, R rank."""

from __future__ import annotations

import math
import re
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Annotated, Any

import numpy as np
import pydantic

from treadle.code.digests import digest
from treadle.data.download import download
from treadle.data.tokenizer import Tokenizer
from treadle.errors import InputError
from treadle.research.huggingface import side_files
from treadle.research.huggingface.checkpoint import HEAD, NOT_TEXT, Checkpoint, version_of
from treadle.research.huggingface.stored import StoredTensors, bare
from treadle.research.huggingface.tensors import Tensor
from treadle.research.source import ModelSource
from treadle.storage import Location, locate, read_json
from treadle.terminal import say

if TYPE_CHECKING:
    from treadle.research.model.runtime.network import Network
    from treadle.research.model.weights import Weights

CONFIG, TENSORS = "adapter_config.json", "adapter_model.safetensors"
_MERGE = "Merge it into its base with peft's merge_and_unload, and load that."
_FACTOR = re.compile(r"(.*)\.lora_(?:([AB])\.weight|embedding_([AB]))")
_TABLES = ("embed_tokens.weight", "wte.weight", "embed_in.weight")
# Keys that only bear on training, or that say which tensors the file has. Any other that is set is refused.
_PASSED_OVER = {
    *("auto_mapping", "inference_mode", "peft_version", "runtime_config", "megatron_core", "lora_dropout"),
    *("target_modules", "target_parameters", "exclude_modules", "layers_to_transform", "layers_pattern"),
    *("modules_to_save", "bias", "ensure_weight_tying", "fan_in_fan_out", "qalora_group_size"),
    *("eva_config", "loftq_config", "corda_config", "astra_config", "lora_ga_config"),  # For initializing.
    "unsloth_fixed",
}
_VARIANTS = {
    "use_dora": "DoRA",
    "use_qalora": "QA-LoRA",
    "alora_invocation_tokens": "Activated LoRA",
    "lora_bias": "a bias on B",
    "layer_replication": "repeated layers",
    "trainable_token_indices": "trainable tokens",
}
_PLAIN_STARTS = (True, False, None, "gaussian", "eva", "orthogonal", "mica", "nora")
"""The others, such as PiSSA's, take a part out of the base, which the adapter does not hold."""
_Rank = Annotated[int, pydantic.Field(gt=0)]


class AdapterSettings(pydantic.BaseModel, extra="allow", allow_inf_nan=False):
    """adapter_config.json, with peft's defaults."""

    peft_type: str
    task_type: str | None = None
    base_model_name_or_path: str | None = None
    revision: str | None = None
    r: _Rank = 8
    lora_alpha: float = 8
    rank_pattern: dict[re.Pattern[str], _Rank] | None = None
    alpha_pattern: dict[re.Pattern[str], float] | None = None
    use_rslora: bool | None = False
    init_lora_weights: bool | str | None = True

    @classmethod
    def of(cls, name: str, folder: Location) -> AdapterSettings:
        """It refuses what Treadle does not compute."""
        try:
            settings = cls.model_validate(read_json(folder / CONFIG))
        except pydantic.ValidationError as error:
            fault = error.errors()[0]
            raise InputError(
                f"{name} is a peft adapter whose {CONFIG} is malformed ({fault['loc'][0]}: {fault['msg']}). "
                "Restore it."
            ) from None
        if settings.peft_type != "LORA":
            raise InputError(
                f"{name} has the peft_type {settings.peft_type!r}, and Treadle reads only 'LORA'. {_MERGE}"
            )
        if settings.task_type not in (None, "CAUSAL_LM"):
            raise InputError(f"{name} is for the task {settings.task_type}. Give an adapter for CAUSAL_LM.")
        if settings.init_lora_weights not in _PLAIN_STARTS:
            raise InputError(
                f"{name} has init_lora_weights={settings.init_lora_weights}, so it fits only a base that "
                f"peft has altered. {_MERGE}"
            )
        for key, value in (settings.model_extra or {}).items():
            if not value or key in _PASSED_OVER:
                continue
            if key in _VARIANTS:
                raise InputError(
                    f"{name} uses {_VARIANTS[key]} ({key}), which Treadle does not compute. {_MERGE}"
                )
            raise InputError(
                f"{name} sets {key}, which Treadle does not know. If it is only a note, take it out of "
                f"{CONFIG}. If not: {_MERGE}"
            )
        return settings

    def targets(self, module: str) -> bool:
        """Whether a list of `target_modules` could mean it. peft renames experts and adds tied layers."""
        listed, own = (self.model_extra or {}).get("target_modules"), _plain(module)
        if not isinstance(listed, list) or (self.model_extra or {}).get("target_parameters"):
            return True
        is_implied = f"{own}.weight" in (*_TABLES, HEAD) or own.endswith((".experts", ".gate"))
        return is_implied or own.rpartition(".")[2] in {str(name).rpartition(".")[2] for name in listed}

    def rank_and_scale(self, *names: str) -> tuple[int, float]:
        """For a matrix that peft knows by one of these names. The first pattern that fits counts."""

        def chosen(patterns: dict[re.Pattern[str], Any] | None, default: Any) -> Any:
            for pattern, value in (patterns or {}).items():
                if any(re.fullmatch(rf"(.*\.)?({pattern.pattern})", name) for name in names):
                    return value
            return default

        rank = chosen(self.rank_pattern, self.r)
        return rank, chosen(self.alpha_pattern, self.lora_alpha) / (
            math.sqrt(rank) if self.use_rslora else rank
        )


class PeftAdapter(ModelSource):
    """Tensors that the adapter holds whole, such as `modules_to_save`, replace the base's."""

    def __init__(self, name: str, folder: Location, settings: AdapterSettings, base: Checkpoint):
        self.name, self._folder, self._settings, self._base = name, folder, settings, base
        self.context, self.model_type = base.context, base.model_type
        self._stored = StoredTensors([folder / TENSORS], {})
        self._whole: dict[str, str] = {}
        """The keys of tensors that replace the base's, by those tensors' plain names."""
        self._factors: dict[str, dict[str, str]] = {}
        """The keys of each module's "A" and "B", by its name in the file."""
        for key in self._stored.keys.values():
            if match := _FACTOR.fullmatch(key):
                self._factors.setdefault(match[1], {})[match[2] or match[3]] = key
            elif ".original_module." not in key:  # Older versions saved that beside the trained copy.
                self._whole[_plain(key.replace(".modules_to_save.", "."))] = key
        if not self._factors:
            raise InputError(f"{folder / TENSORS} has no lora_A or lora_B. Save the adapter again with peft.")
        for module in (module for module in self._factors if not settings.targets(module)):
            raise InputError(
                f"{name} has factors for {module}, which target_modules in its {CONFIG} leaves out. "
                "Check that the two files belong together."
            )
        self.config = replace(base.config, model=self._model())

    @cached_property
    def tokenizer(self) -> Tokenizer | None:
        """Its own, if it came with one."""
        return self._base.tokenizer_in(self._folder)

    def side_files(self) -> dict[str, Location]:
        """The base's config.json is left out if it no longer describes the model."""
        own, theirs = side_files.in_folder(self._folder), self._base.side_files()
        if (self._folder / "tokenizer.json").is_file():
            theirs = side_files.without_tokenizer(theirs)
        files = own | theirs
        if self.config != self._base.config:
            del files[side_files.CONFIG]
        return files

    def fetch(self) -> list[Location]:
        return [*self._base.fetch(), self._folder / TENSORS]

    def stamp(self) -> str:
        return digest([self._base.stamp(), *(version_of(self._folder / name) for name in (CONFIG, TENSORS))])

    def fingerprint(self) -> str:
        scales = [self._settings.rank_and_scale(*_names_in_peft(module)) for module in sorted(self._factors)]
        return digest([self._base.fingerprint(), self._stored.all_checksums(), scales])

    def _model(self) -> Any:
        """The base's, with the adapter's vocabulary. Tied layers come apart if it treats them differently."""
        model, whole = self._base.config.model, self._whole
        table, head = next((whole[name] for name in _TABLES if name in whole), None), whole.get(HEAD)
        if table and (size := self._stored.shape(table)[0]) != model.vocab_size:
            model = replace(model, vocab_size=size)
        if any(f"{_plain(module)}.weight" in (*_TABLES, HEAD) for module in self._factors):
            return replace(model, tie_embeddings=False)
        if model.tie_embeddings and (table or head):
            alike = table and head and np.array_equal(self._stored.read(table), self._stored.read(head))
            return replace(model, tie_embeddings=bool(alike))
        return model

    def _read(self, network: Network) -> Weights:
        from treadle.research.huggingface.transfer import Assembly, take
        from treadle.research.model.runtime.network import Network

        own = self._base.config.model
        is_same = not self._base._changes(network.model)
        sizes = {"vocab_size": own.vocab_size, "tie_embeddings": own.tie_embeddings}
        base = self._base._read(
            network if is_same else Network(replace(network.model, **sizes), network.mesh)
        )
        tensors = {
            _plain(x.name): x for apart in (0, 1) for x in self._base.tensors(network, stacked=not apart)
        }
        changes = self._changes_to(tensors)
        if is_same:
            assembly = Assembly(network, base)
        else:
            base.setdefault("head", base["embed"])
            assembly = Assembly(network)
            for name in network.weights.keys() - {"embed", "head"}:
                assembly.weights[name] = base.pop(name).astype(network.weights[name].dtype)
            changes = {name: [] for name in (*_TABLES, HEAD) if name in tensors} | changes
        for name, modules in changes.items():
            tensor = tensors[name]
            if name in self._whole:
                value = self._stored.read(self._whole[name]).astype(np.float32)
            elif is_same or tensor.weights[0] not in base:
                value = take(assembly.weights, tensor, np.float32)
            else:
                value = take(base, replace(tensor, shape=base["embed"].shape), np.float32)
            if value.shape != tensor.shape:
                raise self._misfit(
                    f"{tensor.name} has shape {list(value.shape)}, and not {list(tensor.shape)}"
                )
            assembly.add(tensor, value + sum(self._product(module, tensor) for module in modules))
        return assembly.weights

    def _changes_to(self, tensors: dict[str, Tensor]) -> dict[str, list[str]]:
        """The tensors that it changes, each with the modules whose factors are added to it."""
        changes: dict[str, list[str]] = {name: [] for name in self._whole}
        for module, keys in sorted(self._factors.items()):
            if len(keys) < 2:
                raise InputError(f"{self.name} has only one factor for {module}. Save it again with peft.")
            name = f"{_plain(module)}.weight"
            if module.removesuffix(".base_layer").endswith(".experts"):  # Only the shapes tell its two apart.
                sides = {self._stored.shape(keys["A"])[-1], self._stored.shape(keys["B"])[0]}
                both = (f"{_plain(module)}.{part}_proj" for part in ("gate_up", "down"))
                fits = [x for x in both if x in tensors and {*tensors[x].shape[1:]} == sides]
                name = self._named_parameter(module, fits) if fits else name
            changes.setdefault(name, []).append(module)
        if HEAD not in tensors:  # It is the table of embeddings again.
            changes.pop(HEAD, None)
        unknown = sorted(changes.keys() - tensors.keys())
        for name in (name for name in unknown if not re.fullmatch(NOT_TEXT["vision"], name)):
            raise self._misfit(f"it has a tensor for {name}, which that model lacks")
        if unknown:
            say(f"Leaving out what {self.name} has for vision.")
        return {name: modules for name, modules in changes.items() if name in tensors}

    def _named_parameter(self, module: str, fits: list[str]) -> str:
        """Of gate_up_proj and down_proj. With both adapted, peft wraps the first in the second."""
        if len(fits) == 1 or module.endswith(".base_layer"):
            return fits[0]
        has_inner = f"{module}.base_layer" in self._factors
        return fits[
            has_inner or "down_proj" in str((self._settings.model_extra or {}).get("target_parameters"))
        ]

    def _product(self, module: str, tensor: Tensor) -> np.ndarray:
        """What a module's factors add to its tensor."""
        keys = self._factors[module]
        a, b = (self._stored.read(keys[side]).astype(np.float32) for side in "AB")
        name = _names_in_peft(module)[0]
        rank, scale = self._settings.rank_and_scale(name, f"{name}.{tensor.name.rpartition('.')[2]}")
        experts = tensor.shape[0] if len(tensor.shape) == 3 else 1
        if min(a.ndim, b.ndim) < 2 or not len(a) == b.shape[1] == experts * rank:
            raise InputError(
                f"In {self.name}, {keys['A']} has shape {list(a.shape)}, where {CONFIG} calls for rank "
                f"{rank}. Check that the two files belong together."
            )
        # They are stored as [E × R, inputs] and [outputs, R × E].
        product = scale * b.reshape(len(b), rank, experts).transpose(2, 0, 1) @ a.reshape(experts, rank, -1)
        if not (tensor.transposed or tensor.weights == ("head",)):  # As GPT-2's layers, or a table.
            product = product.swapaxes(1, 2)
        wanted = (
            tensor.shape[-2:] if len(tensor.shape) < 4 else (tensor.shape[0], math.prod(tensor.shape[1:]))
        )
        if product.shape[1:] != wanted:
            raise self._misfit(
                f"its factors for {tensor.name} give {list(product.shape[1:])}, not {list(wanted)}"
            )
        return product.reshape(tensor.shape)

    def _misfit(self, how: str) -> InputError:
        return InputError(
            f"{self.name} does not fit {self._base.name}: {how}. Name the model that it was trained on, as "
            "in BASE+ADAPTER."
        )


def base_and_adapter(name: str) -> tuple[str, str] | None:
    """The two parts of `BASE+ADAPTER`. A plus that no adapter follows is part of a path."""
    for at in (at for at, letter in enumerate(name) if letter == "+"):
        base, adapter = name[:at], name[at + 1 :]
        is_adapter = (
            adapter.startswith("hf:") or base.startswith("hf:") or (locate(adapter) / CONFIG).is_file()
        )
        if is_adapter and (name.startswith("hf:") or not locate(name).is_dir()):
            return base, adapter
    return None


def fetch_tensors(name: str, folder: Location) -> None:
    """Downloads them if `name` is on the Hub, and refuses a folder that lacks them."""
    if name.startswith("hf:") and not (folder / TENSORS).is_file():
        download(f"{name.partition('@')[0]}@{folder.name}", [TENSORS])
    if not (folder / TENSORS).is_file():
        raise InputError(
            f"{name} has no {TENSORS}. If it has adapter_model.bin, that is a pickle, which can run code and "
            "which Treadle never opens. Save the adapter again with peft."
        )


def _names_in_peft(module: str) -> list[str]:
    """Those by which a pattern may mean a module of the file, or one of its parameters."""
    name = module.removeprefix("base_model.model.").replace(".base_layer", "")
    return [name, *(f"{name}.{own}" for own in ("weight", "gate_up_proj", "down_proj"))]


def _plain(name: str) -> str:
    """A name without what peft, a wrapping model or a version of transformers adds to it."""
    name = name.removeprefix("base_model.model.").replace(".base_layer", "")
    return bare(name).replace("block_sparse_moe", "mlp")
