"""Reads what JAX has traced, to measure the user's own code where it would otherwise be assumed."""

from collections.abc import Iterator
from typing import Any

from jax.extend.core import ClosedJaxpr, Jaxpr, Literal


def called_by(equation: Any) -> list[Any]:
    """The jaxprs inside an equation, such as a loop's body or a condition's branches."""
    values = (
        item for value in equation.params.values() for item in (value if type(value) is tuple else [value])
    )
    return [
        value.jaxpr if isinstance(value, ClosedJaxpr) else value
        for value in values
        if isinstance(value, Jaxpr | ClosedJaxpr)
    ]


def operations(jaxpr: Any) -> Iterator[Any]:
    """Every equation that calls no other, at any depth."""
    for equation in jaxpr.eqns:
        if not (inner := called_by(equation)):
            yield equation
        for called in inner:
            yield from operations(called)


def outline(jaxpr: Any) -> list[tuple[str, list[str]]]:
    """The operations and their constants, whatever the shapes that they work on."""
    return [
        (equation.primitive.name, [str(x.val) for x in equation.invars if isinstance(x, Literal)])
        for equation in operations(jaxpr)
    ]


def is_used(jaxpr: Any, argument: int) -> bool:
    """Whether any result depends on that argument."""
    needed = {x for x in jaxpr.outvars if not isinstance(x, Literal)}
    for equation in reversed(jaxpr.eqns):
        if needed.intersection(equation.outvars):
            needed.update(x for x in equation.invars if not isinstance(x, Literal))
    return jaxpr.invars[argument] in needed
