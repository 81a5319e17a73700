"""`init_from`: a run takes its architecture, tokenizer and first weights from a trained model."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

from treadle.data.tokenizer import Tokenizer
from treadle.errors import InputError
from treadle.keys import RUNNING, marked
from treadle.research.config import RATE, Config
from treadle.research.inference.loading import open_source
from treadle.research.model.config import own_classes, vision_of
from treadle.research.runs.source import Run
from treadle.research.source import ModelSource
from treadle.storage import Location
from treadle.terminal import say

if TYPE_CHECKING:
    from treadle.research.model.network import Network
    from treadle.research.model.weights import Weights

PRETRAINING_RATE = 1e-3
"""From this rate up, a few steps can undo what a model has learned."""


@dataclass(frozen=True)
class Origin:
    """What a run starts from."""

    config: Config
    """With the source's architecture, the recipe's way of running it, and the user's overrides of both."""
    tokenizer: Tokenizer
    source: ModelSource

    @cached_property
    def added(self) -> list[str]:
        """The weights that the source lacks. Asking refuses a model that the source cannot fill."""
        added = self.source.check_fits(self.config.model, may_add=True)
        if added and self.config.lora:
            raise InputError(
                f"{self.source.name} lacks {added[0]}, and lora would freeze it untrained. Train the new "
                "weights first, in a run without lora, and start from that."
            )
        return added

    def check_fits(self) -> None:
        _ = self.added

    def weights(self, network: Network, key: Any) -> Weights:
        """`key` makes the weights that the source lacks."""
        say(f"Starting from {self.source.name}, which brings its architecture and tokenizer.")
        if added := self.added:
            say(f"These weights are not in {self.source.name}, and start anew: {', '.join(added)}.")
        return self.source.read_fitted(network, key)


def inherit(config: Config, begun: Location | None = None) -> Origin:
    """Reads no weights. A run that has a checkpoint is given as `begun`, and stands in for its source."""
    assert config.init_from
    source = Run(config.init_from, begun) if begun else open_origin(config)
    model = inherited_model(config, source)
    named = "data.tokenizer" in config.init_overrides
    tokenizer = source.choose_tokenizer(config.data.tokenizer if named and not begun else None)
    if tokenizer is None:
        raise source.no_tokenizer()
    # It is saved with the run, for `load` and export.
    tokenizer.settings["model_max_length"] = source.context
    if not begun:
        _check_rate(config, source)
    data = config.data if named else replace(config.data, tokenizer=config.init_from)
    return Origin(replace(config, model=model, data=data), tokenizer, source)


def _check_rate(config: Config, source: ModelSource) -> None:
    """Refuses a recipe's rate for random weights, unless the source is a run that trained at that rate."""
    rate = config.optim.lr
    if rate < PRETRAINING_RATE or RATE in config.init_overrides or config.lora:
        return
    if isinstance(source, Run) and not source.wrapper and rate <= source.stored.get("optim", {}).get("lr", 0):
        return
    raise InputError(
        f"optim.lr={rate:g} suits random weights, and would undo what {source.name} has learned. Use the "
        "`finetune` recipe, or set optim.lr yourself: in Python, by an `override` with init_from or after it."
    )


def open_origin(config: Config) -> ModelSource:
    assert config.init_from
    source = open_source(config.init_from)
    if not config.encoder_from:
        return source
    from treadle.research.huggingface.encoder import WithEncoder

    return WithEncoder(source, config.encoder_from, vision_of(config.model))


def inherited_model(config: Config, source: ModelSource) -> Any:
    """The source's architecture, run as the recipe says, with the user's overrides."""
    keys = [key for key in config.init_overrides if key.split(".")[0] == "model"]
    model: Any = source.config.model
    if "model" in own_classes(config.model):
        model = config.model
    elif "model" not in own_classes(model):
        model = replace(model, **{key: getattr(config.model, key) for key in marked(type(model), RUNNING)})
        mine = {key: getattr(config.model, key) for key in ("block", "pattern", "prefix")}
        model = replace(model, **{key: value for key, value in mine.items() if value})
        # Training cuts no image into tiles, so the model that it gives should not either.
        model = replace(
            model, vision=replace(model.vision, tile_edge=None) if model.vision else config.model.vision
        )
    changes = {key: _value(config, key) for key in keys if _value(config, key.rpartition(".")[0]) is not None}
    model = replace(config, model=model).override(changes).model
    return replace(model, vocab_size=model.vocab_size or source.config.model.vocab_size)


def _value(section: Any, key: str) -> Any:
    for name in filter(None, key.split(".")):
        section = getattr(section, name, None)
    return section
