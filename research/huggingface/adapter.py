"""LoRA's factors as a folder that peft loads. I inputs, O outputs, R rank, E experts."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from treadle.data.tokenizer import Tokenizer
from treadle.errors import InputError
from treadle.research.huggingface.export import new_folder, save_tensors, write_tokenizer
from treadle.research.huggingface.families import family_of, to_settings
from treadle.research.huggingface.peft import CONFIG, TENSORS
from treadle.research.huggingface.table import FAMILIES, WITH_IMAGES
from treadle.research.huggingface.tensors import Tensor, tensors_of
from treadle.research.huggingface.vision import smolvlm_settings, smolvlm_tensors
from treadle.research.model.config import vision_of
from treadle.research.model.lora.adapted import AdaptedNetwork, factors
from treadle.storage import Location, write_json

_MERGE = "Export without --adapter, which merges it."


@dataclass(frozen=True)
class _Target:
    """One matrix of the model that transformers builds."""

    tensor: Tensor
    name: str
    """Its module's or, if it has none to itself, its own."""
    bare: bool
    """Whether it is a parameter that peft wraps: a router, or all of a layer's experts."""
    parts: int
    """How many of our adapters it holds. Their ranks add up."""


class Adapter:
    """It fits what `AutoModelForCausalLM` makes of a `model_type`. What peft cannot express is refused."""

    def __init__(self, network: AdaptedNetwork, context: int, model_type: str | None):
        self._network, self._context, self._wrapped = network, context, model_type in WITH_IMAGES
        if vision_of(network.model):
            settings, family = smolvlm_settings(network.model, context), FAMILIES["llama"]
            self._tensors = smolvlm_tensors(tensors_of(family, network.base), network.base)
        else:
            family = family_of(settings := to_settings(network.model, context, model_type))
            self._tensors = tensors_of(family, network.base, stacked=True)
        self.architecture: str = settings["architectures"][0]
        if model_type == "gemma3":  # It is loaded with its vision tower. Qwen3.5 is loaded without.
            self.architecture = "Gemma3ForConditionalGeneration"
            self._tensors = [
                replace(tensor, name=re.sub(r"^model\.", "model.language_model.", tensor.name))
                for tensor in self._tensors
            ]
        self._untransposed = "" in family.names.untransposed
        if "embed" in network.targets and "head" not in network.weights:
            raise InputError(
                f"The adapter on embed also acts on the tied output layer, and peft's would not. {_MERGE}"
            )
        self._targets = list(self._find())
        if not self._targets:
            raise InputError("All the adapters are on model.multi_token, which transformers does not have.")

    def write(
        self,
        out: Location,
        values: dict[str, np.ndarray],
        dtype: Any,
        base: str,
        tokenizer: Tokenizer | None,
        add: Callable[[Path, Callable[..., None]], None] | None = None,
    ) -> None:
        """`values` has the factors, and `base` names the model that they adapt, as `init_from` does.

        `add` may put more in the folder. It gets what `new_folder` gives.
        """
        arrays = {
            f"base_model.model.{name}": np.ascontiguousarray(value, dtype)
            for target in self._targets
            for name, value in self._arrays(target, values).items()
        }
        with new_folder(out) as (folder, on_disk):
            if add:
                add(folder, on_disk)
            on_disk(write_json, folder / CONFIG, self._settings(base))
            on_disk(save_tensors, arrays, folder / TENSORS, CONFIG)
            if tokenizer:
                on_disk(write_tokenizer, folder, tokenizer, None, self._context)

    def _find(self) -> Iterator[_Target]:
        for tensor in self._tensors:
            if adapted := [name for name in tensor.weights if name in self._network.targets]:
                weight = self._network.weights[adapted[0]]
                bare = weight.role == "router" or "experts" in weight.axes
                # transformers 5 renames these as it loads them.
                name = tensor.name.replace("block_sparse_moe", "mlp").replace("embed_out", "lm_head")
                yield _Target(tensor, name if bare else name.removesuffix(".weight"), bare, len(adapted))

    def _arrays(self, target: _Target, values: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        a_IxR, b_RxO = self._joined(target.tensor, values)
        role, module = self._network.weights[target.tensor.weights[0]].role, target.name
        if role == "table":
            return {f"{module}.lora_embedding_A": a_IxR.T, f"{module}.lora_embedding_B": b_RxO.T}
        if role == "head":  # Ours is stored as [outputs, inputs].
            a_IxR, b_RxO = b_RxO.T, a_IxR.T
        if target.bare:
            # peft wraps a module once for each parameter, so an earlier one lies inside the later ones.
            module, _, own = module.rpartition(".")
            inside = own == "gate_up_proj" and any(x.name == f"{module}.down_proj" for x in self._targets)
            if inside:
                module += ".base_layer"
        # For experts, these are [E × R, I] and [O, R × E].
        pair: list[np.ndarray] = [a_IxR.mT.reshape(-1, a_IxR.shape[-2]), b_RxO.T.reshape(b_RxO.shape[-1], -1)]
        if len(target.tensor.shape) == 4:  # An image's patches are a convolution there.
            pair = [pair[0].reshape(-1, *target.tensor.shape[1:]), pair[1][..., None, None]]
        return {f"{module}.lora_{side}.weight": factor for side, factor in zip("AB", pair, strict=True)}

    def _joined(self, tensor: Tensor, values: dict[str, np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
        """One pair for matrices that lie side by side: the As side by side, and the Bs on a diagonal."""
        adapted, rank = (
            [name for name in tensor.weights if name in self._network.targets],
            self._network.lora.rank,
        )
        a = np.concatenate([values[factors(name)[0]][tensor.index] for name in adapted], -1)
        leading = (*a.shape[:-2], a.shape[-1])
        blocks = {
            name: np.zeros((*leading, width), np.float32)
            for name, width in zip(tensor.weights, tensor.widths, strict=True)
        }
        for at, name in enumerate(adapted):
            blocks[name][..., at * rank : (at + 1) * rank, :] = values[factors(name)[1]][tensor.index]
        whole = replace(tensor, shape=(*leading, sum(tensor.widths)), transposed=False)
        return a, whole.join(list(blocks.values()))

    def _settings(self, base: str) -> dict[str, Any]:
        lora, names = self._network.lora, self._short_names()
        fused = {re.escape(names[target.name]): target.parts for target in self._targets if target.parts > 1}
        name, _, revision = (
            base.removeprefix("hf:").partition("@") if base.startswith("hf:") else (base, "", "")
        )
        return {
            "peft_type": "LORA",
            "task_type": "CAUSAL_LM",
            "base_model_name_or_path": name,
            "revision": revision or None,
            "r": lora.rank,
            "lora_alpha": lora.alpha,
            "rank_pattern": {key: parts * lora.rank for key, parts in fused.items()},
            "alpha_pattern": {key: parts * lora.alpha for key, parts in fused.items()},
            "target_modules": sorted({names[target.name] for target in self._targets if not target.bare}),
            "fan_in_fan_out": self._untransposed,
            "inference_mode": True,
        } | ({"target_parameters": bare} if (bare := [x.name for x in self._targets if x.bare]) else {})

    def _short_names(self) -> dict[str, str]:
        """`q_proj`, where that means just the same. With experts, peft reads more into some short names."""
        if self._wrapped:  # A vision tower has such layers too. And on the wrong class, peft then refuses.
            return {target.name: target.name for target in self._targets}

        def last(name: str) -> str:
            return name.removesuffix(".weight").rpartition(".")[2]

        parts = {target.tensor.name: target.parts for target in self._targets}
        kinds = {
            (last(tensor.name), parts.get(tensor.name)) for tensor in self._tensors if len(tensor.shape) > 1
        }
        dense = not any("experts" in weight.axes for weight in self._network.weights.values())
        return {
            target.name: last(target.name)
            if dense and sum(name == last(target.name) for name, _ in kinds) == 1
            else target.name
            for target in self._targets
        }
