"""What the core may ask of a config's parts, and the answer where a part says nothing.

A user's own part subclasses nothing: it is a dataclass with `build()`, and any of these members. So the core
asks through an adapter, as in `DeclaredModel(config.model).learned_positions`.
"""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from treadle.data.corpus import BatchSource
    from treadle.research.model.weights import Weight


class Declared:
    """A subclass declares members with defaults. A member of the part replaces its namesake here."""

    def __init__(self, part: Any) -> None:
        for name, default in vars(type(self)).items():
            if name.startswith("_") or not hasattr(part, name):
                continue
            own = getattr(part, name)
            if callable(own) or not callable(default):  # A field may share a method's name.
                setattr(self, name, own)


class DeclaredModel(Declared):
    vocab_size: int | None = None
    takes_tokens = True
    """False for one that has no `vocab_size`, or says so."""
    learned_positions: int | None = None
    """The most positions that it can take."""
    tie_embeddings = False
    init_std: float | None = None
    remat: str | None = None
    """None for a model that has no such key."""
    capacity_factor: float | None = None
    multi_token: Any = None

    def __init__(self, part: Any) -> None:
        super().__init__(part)
        self.takes_tokens = self.takes_tokens and hasattr(part, "vocab_size")

    def check_stack(self) -> None:
        """Refuses layers that do not fit together."""

    def attention_flops(self, seq_len: int) -> float:
        """For each token, in the forward pass, beside the weights' matmuls."""
        return 0

    def other_flops(self, weights: Mapping[str, "Weight"]) -> float:
        """What a row costs beside its tokens, forward and backward."""
        return 0


class DeclaredPart(Declared):
    """Any section of the user's own class."""

    bidirectional = False
    """Whether a token is meant to see later ones."""
    scaled: Any = None
    """For a ladder: from the ratios of the width and of the steps to the section at that size."""


class DeclaredOptimizer(Declared):
    name = ""
    mup_width: int | None = None
    ema: float | None = None
    evaluation_point: Any = None
    """From optax's state and the weights to those that are evaluated, loaded and exported."""


class DeclaredObjective(Declared):
    """An objective. The part is None for next-token prediction, which has all the defaults."""

    exact_policy = True
    """For one whose model writes its batches: whether it scores them as they were written."""
    sides = 1
    """The sequences of `seq_len` tokens that the model reads for each row of the batch."""

    def models(self) -> Mapping[str, str | None]:
        """Its frozen models by name. Each is a path, or None for the one that the run starts from."""
        return {}

    def source(self) -> "BatchSource":
        """What makes its batches."""
        from treadle.data.corpus import BatchSource

        return BatchSource()

    def functions(self) -> tuple[Any, ...]:
        """The user's functions that it names, which opening the config may then import."""
        return ()
