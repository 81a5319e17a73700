"""The trained models that an objective holds beside the one that it trains."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from treadle.data.tokenizer import Tokenizer
from treadle.errors import InputError
from treadle.research.config import Config
from treadle.research.declared import DeclaredModel, DeclaredObjective
from treadle.research.inference.loading import open_source
from treadle.research.model.config import image_layout, vision_of
from treadle.research.objectives.config import BuiltIn, Distill, starting_models
from treadle.research.source import ModelSource
from treadle.research.training.layout import check_model

if TYPE_CHECKING:
    from treadle.research.model.weights import Weights
    from treadle.research.training.program import Program
    from treadle.storage import Location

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
