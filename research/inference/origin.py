"""The trained models that a run names: `init_from`, and those that an objective holds frozen."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

from treadle.data.config import OwnPart
from treadle.data.tokenizer import Tokenizer
from treadle.errors import InputError
from treadle.keys import RUNNING, marked
from treadle.research.config.declared import DeclaredModel, DeclaredObjective
from treadle.research.config.run import RATE, Config
from treadle.research.inference.loading import open_source
from treadle.research.model.config import image_layout, own_classes, vision_of
from treadle.research.objectives.config import BuiltIn, Distill, starting_models
from treadle.research.runs.source import Run
from treadle.research.source import ModelSource
from treadle.research.training.layout import check_model
from treadle.storage import Location
from treadle.terminal import say

if TYPE_CHECKING:
    from treadle.research.model.runtime.network import Network
    from treadle.research.model.weights import Weights
    from treadle.research.training.program import Program
    from treadle.storage import Location


PRETRAINING_RATE = 1e-3
"""From this rate up, a few steps can undo what a model has learned."""


@dataclass(frozen=True)
class Origin:
    """What a run starts from."""

    config: Config
    """With the source's architecture, the recipe's way of running it, and the user's overrides of both."""
    tokenizer: Tokenizer | None
    source: ModelSource
    begun: bool = False
    """Whether the run itself stands in for its source."""

    @cached_property
    def added(self) -> list[str]:
        """The weights that the source lacks. Asking refuses a model that the source cannot fill."""
        if self.begun and self.config.growths:  # Its own program checks each growth.
            return []
        added = self.source.check_fits(self.config.at(0).model, may_add=True)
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
        at = f" at step {self.source.step:,}" if self.source.step else ""
        say(f"Starting from {self.source.name}{at}, which brings its architecture and tokenizer.")
        if added := self.added:
            say(f"These weights are not in {self.source.name}, and start anew: {', '.join(added)}.")
        return self.source.read_fitted(network, key)


def inherit(config: Config, begun: Location | None = None, copy: str | None = None) -> Origin:
    """Reads no weights. A run that has a checkpoint is given as `begun`, and stands in for its source."""
    assert config.init_from
    source = Run(config.init_from, begun, grown=True) if begun else open_origin(config, copy)
    model = inherited_model(config, source)
    named = "data.tokenizer" in config.init_overrides
    first = config.at(0).data.tokenizer
    tokenizer = source.choose_tokenizer(first if named and not begun and first != config.init_from else None)
    if tokenizer:  # It is saved with the run, for `load` and export.
        tokenizer.settings["model_max_length"] = source.context
    elif not all(isinstance(part, OwnPart) for part in config.data.sources.values()):
        raise source.no_tokenizer()
    if not begun:
        _check_rate(config, source)
    data = config.data if named or not tokenizer else replace(config.data, tokenizer=config.init_from)
    return Origin(replace(config, model=model, data=data), tokenizer, source, bool(begun))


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


def open_origin(config: Config, copy: str | None = None) -> ModelSource:
    """A `copy` is read in place of `init_from`."""
    assert config.init_from
    source = open_source(copy or config.init_from)
    if copy:
        source.name = config.init_from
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
    if not DeclaredModel(model).takes_tokens:
        return model
    return replace(model, vocab_size=model.vocab_size or source.config.model.vocab_size)


def _value(section: Any, key: str) -> Any:
    for name in filter(None, key.split(".")):
        section = getattr(section, name, None)
    return section


STARTING = "starting model"
"""In place of the fingerprint of a frozen model that the run keeps itself."""


def open_frozen(config: Config, tokenizer: Tokenizer | None = None) -> dict[str, ModelSource]:
    """What the objective's `models()` names, other than the starting model. Reads no weights."""
    named = DeclaredObjective(config.objective).models()
    sources = {name: open_source(path) for name, path in named.items() if path is not None}
    for name, source in sources.items():
        model: Any = source.config.model
        try:
            check_model(model, config.mesh, config.seq_len, whole=False)
            if config.seq_len > (rows := DeclaredModel(model).learned_positions or config.seq_len):
                raise InputError(f"it has {rows} learned positions, too few for seq_len={config.seq_len}.")
            if tokenizer and not source.tokenizer and isinstance(config.objective, BuiltIn):
                raise InputError("it has no tokenizer.json to check against this run's. Add its own.")
            if tokenizer and source.tokenizer:
                _check_ids(tokenizer, source.tokenizer, config, source.name)
            sees = isinstance(config.objective, Distill) and vision_of(config.model)
            if sees and tokenizer and image_layout(config.model, tokenizer) != image_layout(model, tokenizer):
                raise InputError("it does not take images as the student does. Match model.vision.")
        except InputError as error:
            raise InputError(f"For the objective's {name}, {source.name}: {error}") from None
    return sources


def _check_ids(ours: Tokenizer, theirs: Tokenizer, config: Config, name: str) -> None:
    """A frozen model reads the run's tokens, so each id must mean the same. Which one ends a text is free."""
    differing = ours._ids.items() ^ theirs._ids.items()
    if not differing:
        return
    first = min(index for _, index in differing)
    advice = f"Name a model with the ids of {config.init_from}." if config.init_from else ""
    raise InputError(
        f"its tokenizer is not this run's, and gives the id {first} another meaning. "
        + (advice or f"Set data.tokenizer={name}.")
    )


def read_starting(program: Program, run: Location) -> None:
    """Gives a program that goes on from a checkpoint the run's own copy of the model that it started from."""
    from treadle.research.runs.checkpoints import read_base

    if program.starting and not starting_models(program.config.at(0).objective):
        raise InputError(
            f"The run began without objective.{program.starting[0]}, so it kept no starting model. "
            "Set that key to a run or a model."
        )
    if program.starting:
        program.frozen |= dict.fromkeys(program.starting, read_base(run, program.network.abstract))


def fingerprints(program: Program) -> dict[str, str]:
    """Of the frozen models that were read. The starting one lies in the run, under its own checksums."""
    own = dict.fromkeys(starting_models(program.config.objective), STARTING)
    return {name: fingerprint(weights) for name, weights in program.frozen.items() if name not in own} | own


def fingerprint(weights: Weights) -> str:
    """It follows the weights' bits, whatever their layout. Every process must call this."""
    import hashlib

    import jax
    import jax.numpy as jnp

    def sums(weights: Weights) -> list[jax.Array]:
        bits = (jax.lax.bitcast_convert_type(x.astype(jnp.float32), jnp.uint32) for x in weights.values())
        return [x.sum(dtype=jnp.uint32) for x in bits]

    return hashlib.sha256(repr([int(x) for x in jax.jit(sums)(weights)]).encode()).hexdigest()[:16]
