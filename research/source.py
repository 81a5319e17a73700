"""Trained models at rest. Opening one reads its config, and leaves the weights where they are."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from treadle.data.tokenizer import Tokenizer, load_tokenizer
from treadle.errors import InputError
from treadle.research import sections
from treadle.research.config import Config
from treadle.research.model.config import ModelConfig

if TYPE_CHECKING:
    from treadle.research.model.network import Network, Weights

# The keys of ModelConfig that say how a model is trained or run. The rest are its architecture.
RUNNING = ("dropout", "init_std", "capacity_factor", "balance_loss", "fp8", "remat", "scan", "attention")
STOPS = "stop_token_ids"  # Among a tokenizer's settings: the ids other than its own that end a model's text.
GENERATION = "source_generation_config"  # And the generation_config.json that came with it.


class Source(ABC):
    """What a MODEL argument names."""

    name: str
    config: Config
    """Its model, its precision and a `seq_len` to evaluate at. The other keys have their defaults."""
    context: int
    """The longest sequence that it was trained on."""

    @property
    @abstractmethod
    def tokenizer(self) -> Tokenizer | None:
        """The tokenizer that came with it, if one did."""

    def fetch(self) -> list[Path]:
        """Downloads what `read` will need, and returns the files of a download."""
        return []

    @abstractmethod
    def _read(self, network: Network) -> Weights: ...

    def read(self, network: Network) -> Weights:
        """The weights, laid out as `network` stores them."""
        self.check_fits(network.model)
        return self._read(network)

    def check_fits(self, model: Any) -> None:
        """Refuses a config of the model that these weights cannot fill."""
        before, now = (sections.flatten(sections.to_tree(each)) for each in (self.config.model, model))
        changed = [key for key in now if before.get(key) != now[key] and key not in RUNNING]
        if not changed:
            return
        have, need = _shapes(self.config.model), _shapes(model)
        if wrong := sorted(name for name in have | need if have.get(name) != need.get(name)):
            keys = ", ".join(f"model.{key}" for key in changed)
            raise InputError(
                f"The weights of {self.name} do not fit the change to {keys}: {wrong[0]} is "
                f"{have.get(wrong[0], 'absent')} there, and would be {need.get(wrong[0], 'absent')}. "
                "Leave that override out."
            )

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
            chosen = given
        if chosen and chosen.vocab_size > (self.config.model.vocab_size or 0):
            raise InputError(
                f"The tokenizer has {chosen.vocab_size:,} tokens, but {self.name} has embeddings for "
                f"{self.config.model.vocab_size:,}. Use the tokenizer that it was trained with."
            )
        return chosen

    def no_tokenizer(self) -> InputError:
        return InputError(f"{self.name} has no tokenizer.json. Add one, or name one with data.tokenizer.")


def for_inference(config: Config) -> Config:
    """Without the settings that served training. A scanned stack compiles ten times faster at 30 layers."""
    if not isinstance(config.model, ModelConfig):
        return config
    model = replace(config.model, remat="none", attention="auto", capacity_factor=None, scan=True)
    return replace(config, model=model)


def _shapes(model: Any) -> dict[str, tuple[int, ...]]:
    import jax
    from flax import nnx

    state = nnx.state(jax.eval_shape(lambda: model.build(nnx.Rngs(0))))
    return {".".join(map(str, path)): each.get_value().shape for path, each in nnx.to_flat_state(state)}
