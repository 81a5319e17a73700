"""The `data` section of a config."""

import math
from dataclasses import dataclass, is_dataclass
from typing import Annotated, Any, ClassVar, Literal, Protocol, runtime_checkable

from pydantic import BeforeValidator, Field

from treadle.data.chat.options import ChatConfig
from treadle.data.rules import Rules
from treadle.errors import InputError
from treadle.keys import FREE, INFERENCE


@runtime_checkable
class OwnPart(Protocol):
    """A dataclass of the user's: a source of rows, or a transform."""

    def build(self) -> Any: ...


def _no_bare_object(value: Any) -> Any:
    """A run stores its config, and so cannot hold the rows or the function itself."""
    if not (value is None or isinstance(value, str | dict) or is_dataclass(type(value))):
        raise ValueError("give an instance of a dataclass whose build() returns it, or for text a path")
    return value


_STORED = BeforeValidator(_no_bare_object)


@dataclass(frozen=True)
class MixtureEntry:
    """One part of a mixture."""

    holds: ClassVar[str] = "path"

    path: Annotated[Annotated[str, FREE] | OwnPart, _STORED]
    """Raw text (a file, folder or glob), a prepared dataset, token files, or a source of your own."""
    weight: float | dict[int, float] = 1.0
    """Its share of the sequences, against the others' weights. `{0: 1, 500: 3}` is 3 after 500 steps."""

    def weights(self) -> dict[int, float]:
        """Each weight, by the number of steps after which it holds."""
        if isinstance(self.weight, dict):
            return dict(sorted((int(step), float(weight)) for step, weight in self.weight.items()))
        return {0: float(self.weight)}


@dataclass(frozen=True)
class ImagesConfig:
    """How images are read and augmented. The model says at what size."""

    field: Annotated[str | None, FREE, INFERENCE] = None
    """The field of each record that holds or names its images. None finds it where it is plain."""
    crop: Annotated[float, Field(gt=0, le=1)] = 1.0
    """Training sees a random part of each image, of at least this share of its area. 1 is the whole."""
    flip: Annotated[float, Field(ge=0, le=1)] = 0.0
    """The chance that training sees an image mirrored."""


@dataclass(frozen=True)
class DataConfig:
    """What to train and validate on. Paths are FREE because a resume compares the tokens that they give."""

    train: Annotated[Annotated[str, FREE] | dict[str, MixtureEntry] | OwnPart | None, _STORED] = None
    """A path (`--data`), [your own rows](../guides/own-data.md), or a named mixture. None is the running
    Python's standard library."""
    validation: Annotated[str | dict[str, str | OwnPart] | OwnPart | None, FREE, _STORED] = None
    """A path (`--val-data`), your own rows, or sets by name: `data.validation.news=PATH`. None holds out
    training data."""
    holdout: Annotated[float, Field(ge=0, le=0.5)] = 0.1
    """The fraction held out when no validation data is given, up to 4M tokens or 50,000 rows a source."""
    tokenizer: Annotated[str, FREE, INFERENCE] = "byte"
    """`byte`, a tokenizer.json, a folder or a Hugging Face name. A prepared dataset brings its own."""
    text_field: Annotated[str | None, FREE, INFERENCE] = None
    """The field of each record to train on, or `PROMPT,COMPLETION`. None finds it where it is plain."""
    skip_bad: Annotated[bool, FREE, INFERENCE] = False
    """Skip and count broken records of raw text, where the default is to stop."""
    ignore_fields: Annotated[tuple[str, ...], FREE, INFERENCE] = ()
    """Fields to pass over, though their names say that they belong to the prompt or mark a reply as bad."""
    strict: Annotated[bool, FREE, INFERENCE] = True
    """Refuse data that may not be read as it was meant. False takes it as it stands, with a warning."""
    pack: Annotated[bool, INFERENCE] = False
    """Keep attention and positions inside each document."""
    feed: Annotated[Literal["auto", "dali", "numpy"], FREE] = "auto"
    """What carries batches to the devices. `auto` is DALI wherever it is installed and has work to do."""
    chat: Annotated[ChatConfig | None, FREE, INFERENCE] = None
    """The chat template and its variables. None is the tokenizer's own."""
    special_tokens: Annotated[bool, FREE, INFERENCE] = False
    """Read text that spells a special token as that token."""
    images: ImagesConfig | None = None
    """For a model with a vision encoder. None reads whole images, with no augmentation."""
    max_lost: Annotated[float, Field(ge=0, le=1), FREE, INFERENCE] = 0.05
    """The largest share of a source's records, or of its replies, that may be cut or left out to fit rows."""
    score_leaked: bool = False
    """Score validation documents that the training data holds too. The default leaves them out."""
    transform: Annotated[OwnPart | None, _STORED] = None
    """[Changes each training row](../guides/own-data.md#transforms): `build()` gives `f(row, rng)`."""
    readers: Annotated[int, Field(ge=1, le=1024), FREE] = 64
    """The most threads that read your own rows, or transform rows, at once."""

    @property
    def sources(self) -> dict[str, str | OwnPart | None]:
        """Those of `train`, in the order of their names. A lone one has the name ""."""
        if isinstance(self.train, dict):
            return {name: self.train[name].path for name in sorted(self.train)}
        return {"": self.train}

    @property
    def validation_sets(self) -> dict[str, str | OwnPart]:
        if isinstance(self.validation, dict):
            return self.validation
        return {} if self.validation is None else {"": self.validation}

    @property
    def has_own_parts(self) -> bool:
        """Whether the user's code makes or changes any rows."""
        parts = (*self.sources.values(), *self.validation_sets.values(), self.transform)
        return any(isinstance(part, OwnPart) for part in parts)

    @property
    def rules(self) -> Rules:
        return Rules(self.strict, tuple(self.ignore_fields))

    def check(self) -> None:
        if not isinstance(self.train, dict):
            return
        for name, source in self.train.items():
            weights = source.weights()
            if not all(step >= 0 and math.isfinite(w) and w >= 0 for step, w in weights.items()):
                raise InputError(f"data.train.{name}.weight is {source.weight}. Use numbers of 0 or more.")
            if 0 not in weights:
                raise InputError(
                    f"data.train.{name}.weight gives no weight for step 0. Add one; it may be 0."
                )
        for step, weights_now in self.phases().items():
            if not any(weights_now):
                raise InputError(
                    f"No source in data.train has any weight from step {step}. Give one a weight."
                )

    def phases(self) -> dict[int, list[float]]:
        """The weights of the sources, in the order of their names, from each step at which one changes."""
        if not isinstance(self.train, dict):
            return {0: [1.0]}
        schedules = [self.train[name].weights() for name in sorted(self.train)]
        steps = sorted({0}.union(*schedules))
        return {step: [w[max(s for s in w if s <= step)] for w in schedules] for step in steps}
