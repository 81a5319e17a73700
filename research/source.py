"""Trained models at rest. Opening one reads its config, and leaves the weights where they are."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, Any

from treadle.data.chat.encode import STOPS
from treadle.data.tokenizer import Tokenizer, load_tokenizer
from treadle.errors import InputError
from treadle.keys import RUNNING, marked
from treadle.research.config import sections
from treadle.research.config.run import Config
from treadle.research.model.config import ModelConfig
from treadle.research.model.options import groups_of
from treadle.storage import Location

if TYPE_CHECKING:
    from treadle.research.model.runtime.network import Network
    from treadle.research.model.weights import Weights

GENERATION = "source_generation_config"  # Among a tokenizer's settings: its model's generation_config.json.
SIDE_FOLDER = "tokenizer/source"  # In a run: the side files of the model that it started from.


class ModelSource(ABC):
    """What a MODEL argument names."""

    name: str
    config: Config
    """Its model, its precision and a `seq_len` to evaluate at. The other keys have their defaults."""
    context: int
    """The longest sequence that it was trained on."""
    model_type: str | None = None
    """Its family in transformers, if it came from there."""

    @property
    @abstractmethod
    def tokenizer(self) -> Tokenizer | None:
        """The tokenizer that came with it, if one did."""

    def fetch(self) -> list[Location]:
        """Downloads what `read` will need, and returns the files of a download."""
        return []

    def side_files(self) -> dict[str, Location]:
        """By name: the licence and other files that came with it, and that an export should have too."""
        return {}

    @property
    def step(self) -> int | None:
        """The checkpoint that is read, if it is a run."""
        return None

    @abstractmethod
    def stamp(self) -> str:
        """It changes whenever the weights may have, and reads none of them."""

    def fingerprint(self) -> str:
        """It changes with the weights, and not with their place. After `read`, it reads no more of them."""
        return self.stamp()

    def progress(self) -> dict[str, Any]:
        """For a run: the checkpoint's `step`, and the `mark` that `has_passed` takes."""
        return {}

    def has_passed(self, step: int, mark: list[float] | None) -> bool:
        """Whether it is a later checkpoint of the run that gave this `progress`."""
        return False

    @abstractmethod
    def _read(self, network: Network) -> Weights: ...

    def read(self, network: Network, key: Any = None) -> Weights:
        """The weights, laid out as `network` stores them. Given a random `key`, those it adds start anew."""
        self.check_fits(network.model, may_add=key is not None)
        return self.read_fitted(network, key)

    def read_fitted(self, network: Network, key: Any = None) -> Weights:
        """`read`, for a caller that has been through `check_fits`."""
        from treadle.research.model.runtime.network import Network
        from treadle.research.model.runtime.regrouping import regroup

        network = network.base
        if not self._changes(network.model):
            return self._read(network)
        own = Network(self.config.model, network.mesh)
        return regroup(self._read(own), own, network, key)

    def check_fits(self, model: Any, *, may_add: bool = False) -> list[str]:
        """Refuses a config of the model that these weights cannot fill, or gives the weights that it adds."""
        if not (changed := self._changes(model)):
            return []
        from treadle.research.model.runtime.regrouping import shapes

        have, need = shapes(self.config.model), shapes(model)
        layers = {(_stack(name), layer) for name, layer in have}
        stacks = {stack for stack, _ in layers}
        added = [
            (name, layer)
            for name, layer in need
            if may_add and (name, layer) not in have
            if (_stack(name), layer) in layers or _stack(name) not in stacks
        ]
        for name, layer in (name for name in have | need if name not in added):
            if (was := have.get((name, layer), "absent")) != (now := need.get((name, layer), "absent")):
                raise InputError(
                    f"The weights of {self.name} do not fit the change to {', '.join(changed)}: {name}"
                    f"{'' if layer is None else f' of layer {layer}'} is {was} there, and would be {now}. "
                    "Leave that override out."
                )
        return list(dict.fromkeys(name for name, _ in added))

    def _changes(self, model: Any) -> list[str]:
        """The keys in which `model` has another architecture."""
        before, now = (
            sections.flatten(sections.to_tree(side, ModelConfig)) for side in (self.config.model, model)
        )
        return [
            f"model.{key}"
            for key in now | before
            if before.get(key) != now.get(key) and key not in marked(type(model), RUNNING)
        ]

    def choose_tokenizer(self, asked: str | None) -> Tokenizer | None:
        """Its own tokenizer. The one `asked` for must be the same, unless it came with none."""
        chosen = self.tokenizer
        if asked is not None:
            given = load_tokenizer(asked)
            if chosen and given.identity != chosen.identity:
                raise InputError(
                    f"data.tokenizer={asked} is not the tokenizer of {self.name}, whose weights know no "
                    "other. Leave data.tokenizer out."
                )
            own = chosen.settings if chosen else {}
            given.settings = {key: own[key] for key in (STOPS, GENERATION) if key in own} | given.settings
            chosen = given
        if chosen and chosen.vocab_size > (self.config.model.vocab_size or 0):
            raise InputError(
                f"The tokenizer has {chosen.vocab_size:,} tokens, but {self.name} has embeddings for "
                f"{self.config.model.vocab_size:,}. Use the tokenizer that it was trained with."
            )
        return chosen

    def no_tokenizer(self) -> InputError:
        return InputError(f"{self.name} has no tokenizer.json. Add one, or name one with data.tokenizer.")


def _stack(name: str) -> bool:
    """Which of two a weight belongs to. A whole encoder may be added, but no layer to either."""
    return name.startswith("vision.")


def for_inference(config: Config) -> Config:
    """Without the settings that served training. A scanned stack compiles ten times faster at 30 layers."""
    if not groups_of(model := config.model):
        return config
    plain: dict[str, Any] = {"remat": "none", "attention": "auto", "capacity_factor": None}
    lists = {
        name: [
            {key: value for key, value in entry.items() if key not in plain} for entry in getattr(model, name)
        ]
        for name in ("prefix", "pattern")
    }
    return config.override({"model": plain | lists | {"scan": True}})
