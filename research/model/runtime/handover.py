"""Lets the stack of layers accumulate and send gradients during its backward pass.

The step calls the objective, which calls the model, so the step's requests reach the stack through a context.
The model's weights always have their true values and order, so code that ignores a handover is still right.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax

from treadle.research.model.weights import Weights


@dataclass
class Extra:
    """The step's requests for one stacked weight."""

    dealt: tuple[jax.Array, jax.Array] | None = None
    """For an interleaved pipeline, permuted: the values that it reads, and the array to differentiate by."""
    ready_layers: Sequence[jax.Array] | None = None
    """Each layer, gathered in the compute precision once for all the passes of a step."""
    ready_stack: jax.Array | None = None
    """The same in one array, for a scan."""
    in_place: bool = False
    """Whether a scan should add each layer's gradient straight to `earlier`."""
    earlier: jax.Array | None = None
    """The gradient of the earlier passes, until the stack takes it."""
    send: Callable[[jax.Array], jax.Array] | None = None
    """The identity on one layer, whose backward pass sends that layer's gradient to the other replicas."""
    used: bool = False

    @property
    def sums_in_place(self) -> bool:
        return self.in_place and self.earlier is not None

    def take_earlier(self) -> jax.Array | None:
        """Gives the earlier passes' gradient to a caller that adds it during the backward pass.

        The caller does so by appending `(earlier * weight).sum()` to `Handover.terms`: the gradient of that
        term by the weight is `earlier`.
        """
        earlier, self.earlier, self.used = self.earlier, None, True
        return earlier


class Readied(NamedTuple):
    """A layer's stored weight, which takes its gradient, and the value that the layer computes with."""

    weight: jax.Array
    value: jax.Array


@dataclass
class Handover:
    weights: Weights = field(default_factory=dict)
    """The very arrays that the model is given."""
    extras: dict[str, Extra] = field(default_factory=dict)
    terms: list[Any] = field(default_factory=list)
    """Added to what is differentiated. Their values mean nothing, and are never worked out."""

    def extra(self, weight: jax.Array) -> Extra:
        """Empty for any other array, such as another model's weight."""
        return next((extra for name, extra in self.extras.items() if self.weights[name] is weight), Extra())


_current: ContextVar[Handover | None] = ContextVar("handover", default=None)


def handover() -> Handover:
    return _current.get() or Handover()


@contextmanager
def handing_over(weights: Weights, extras: dict[str, Extra]) -> Iterator[Handover]:
    token = _current.set(given := Handover(weights, extras))
    try:
        yield given
    finally:
        _current.reset(token)
