"""`encoder_from`: a language model, joined to the encoder of images in a Hugging Face model."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, Any

from treadle.code.digests import digest
from treadle.data.tokenizer import Tokenizer
from treadle.errors import InputError
from treadle.research.huggingface.checkpoint import Repository, reading
from treadle.research.huggingface.stored import StoredTensors
from treadle.research.huggingface.table import SMOLVLM
from treadle.research.huggingface.vision import encoder_tensors, read_encoder
from treadle.research.model.config import ModelConfig
from treadle.research.model.parts import Vision
from treadle.research.source import ModelSource
from treadle.storage import Location, locate
from treadle.terminal import say

if TYPE_CHECKING:
    from treadle.research.model.runtime.network import Network
    from treadle.research.model.weights import Weights


class WithEncoder(ModelSource):
    """`text`, and the encoder of `name`. The projector, which neither has, is as `asked` describes it."""

    def __init__(self, text: ModelSource, name: str, asked: Vision | None):
        model = text.config.model
        if type(model) is not ModelConfig or model.vision:
            raise InputError(
                f"encoder_from adds an encoder to Treadle's decoder, and {text.name} has one already, or is "
                "your own model. Set encoder_from=none."
            )
        self._encoder = Repository(name, None if name.startswith("hf:") else locate(name))
        if (kind := self._encoder.given.get("model_type")) not in ("siglip", "siglip_vision_model", *SMOLVLM):
            raise InputError(f"encoder_from={name} has the model_type {kind}. Name a SigLIP or a SmolVLM.")
        with reading(name):
            vision = replace(asked or Vision(), **read_encoder(self._encoder.given, self._encoder.folder))
        self._text, self.name, self.context = text, f"{text.name} with {name}", text.context
        self.config = replace(text.config, model=replace(model, vision=vision))

    @property
    def tokenizer(self) -> Tokenizer | None:
        return self._text.tokenizer

    def side_files(self) -> dict[str, Location]:
        return self._text.side_files()

    def fetch(self) -> list[Location]:
        return self._text.fetch() + self._encoder.fetch()

    @property
    def step(self) -> int | None:
        return self._text.step

    def stamp(self) -> str:
        return digest([self._text.stamp(), self._encoder.stamp()])

    def fingerprint(self) -> str:
        return digest([self._text.fingerprint(), self._encoder.fingerprint()])

    def progress(self) -> dict[str, Any]:
        return self._text.progress()

    def has_passed(self, step: int, mark: list[float] | None) -> bool:
        return self._text.has_passed(step, mark)

    def check_fits(self, model: Any, *, may_add: bool = False) -> list[str]:
        model.check_stack()
        super().check_fits(model, may_add=may_add)
        return [
            name for name in self._text.check_fits(model, may_add=may_add) if not name.startswith("vision.")
        ]

    def read_fitted(self, network: Network, key: Any = None) -> Weights:
        from treadle.research.huggingface.transfer import Assembly

        stored = StoredTensors(self._encoder.fetch(), {}, self._encoder.checksums)
        unused = stored.keys
        prefix = "vision_model." if any(name.startswith("vision_model.") for name in unused) else ""
        tensors = encoder_tensors(network, prefix)
        self._encoder.claim(tensors, stored, unused)
        for name in sorted(name for name in unused if name.startswith(f"{prefix}encoder.")):
            raise self._encoder.surplus(unused[name])
        if unused:
            say(f"Of {self._encoder.name}, only the encoder of images is used.")
        assembly = Assembly(network, self._text.read_fitted(network, key))
        for tensor in tensors:
            assembly.add(tensor, stored.read(tensor.name))
        return assembly.weights

    def _read(self, network: Network) -> Weights:
        return self.read_fitted(network)
