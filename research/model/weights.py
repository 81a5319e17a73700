"""What a weight is. The optimizer, muP, precision and sharding read its role."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any, Literal, get_args

import jax
from jax.sharding import NamedSharding

from treadle.errors import InputError, suggest
from treadle.parallel.sharding import Axes

Weights = dict[str, jax.Array]
Role = Literal["table", "head", "matrix", "router", "gain", "bias", "state"]
"""A table's rows are looked up, a head is the output layer, a matrix is hidden, and state is a statistic."""
MATRICES = ("table", "head", "matrix", "router")
ROUNDED = (
    "table",
    "head",
    "matrix",
)  # To the compute precision. A rounded router would choose other experts.


@dataclass(frozen=True)
class Weight:
    """What is known of a weight before it exists."""

    shape: tuple[int, ...]
    dtype: Any
    axes: Axes
    role: Role
    declared: bool
    """Whether the role is the weight's own word, and not the default for its axes."""
    parameter: bool
    """Whether it is an nnx.Param. Other variables are statistics or constants."""
    trained: bool
    sharding: NamedSharding
    compute_dtype: Any
    family: str
    """Its name in a stack whose layers are all alike."""
    layers: range | None
    """The layers along its first axis, if it is in the stack."""
    stack: str
    """The part of the model that it is in, where that has layers of its own. "" is the main one."""
    share: float
    """The part of it that one token is multiplied by."""
    rule: Callable[..., jax.Array] | None
    fixed: bool = False
    """Whether it is the same at every step of any run of this model, so that a run stores it once."""
    of_flax: bool = False
    """Whether the role comes from the layer of Flax's that holds it."""
    matrix_axes: tuple[int, int] = (1, 1)
    """Of a matrix's last axes, how many are its inputs and how many its outputs."""

    @property
    def guessed(self) -> bool:
        """Whether only its number of axes makes it a hidden matrix."""
        named = {*self.axes} - {None, "layers", "experts"}
        return self.role == "matrix" and not (self.declared or self.of_flax or named)

    @property
    def matrix(self) -> bool:
        """Whether it is a matrix or a stack of them, rather than a bias or a norm's scale."""
        return self.role in MATRICES

    @property
    def size(self) -> int:
        return math.prod(self.shape)


def role_of(name: str, axes: Axes, declared: Any) -> Role:
    """The role that a weight declares, or else the default for its axes (docs/guides/extending.md)."""
    flat = sum(axis not in ("layers", "experts") for axis in axes) < 2
    if declared is not None:
        if declared not in (roles := get_args(Role)[:-1]):
            raise InputError(f"The model's {name} has the role {declared!r}. {suggest(str(declared), roles)}")
        if flat and declared in MATRICES:
            raise InputError(f"The model's {name} has the role {declared}, but is no matrix. Use gain.")
        return declared
    if flat:
        return "bias"
    if "vocab" in axes or ("embed" in axes and not {"layers", "heads", "mlp"} & {*axes}):
        return "table" if name in ("embed", "positions") else "head"
    return "matrix"


def matching(patterns: Iterable[str], families: Mapping[str, str], key: str) -> set[str]:
    """The names that patterns pick, in their order. One that starts with ! takes names out again.

    A pattern matches a weight's name, its family, or a module above either.
    """
    picked: set[str] = set()
    for pattern in patterns:
        bare = pattern.removeprefix("!")
        matched = {
            name
            for name, family in families.items()
            if any(
                fnmatchcase(candidate, form) for candidate in (name, family) for form in (bare, f"{bare}.*")
            )
        }
        if not matched:
            raise InputError(
                f"In {key}, {pattern} matches no weight. {suggest(bare, sorted({*families.values()}))}"
            )
        if bare != pattern and not matched & picked:
            raise InputError(
                f'In {key}, {pattern} takes nothing out. Put it after a wider pattern, such as "*".'
            )
        picked = picked | matched if bare == pattern else picked - matched
    return picked
