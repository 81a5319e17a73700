"""Names for the parts of a step, which survive compilation in each instruction's metadata."""

import re
from typing import Any

OTHER = "other"
_PREFIX = "part."


def part(name: str) -> Any:
    """A context, or a decorator, whose work `plan` and `profile` list under `name`. Parts nest."""
    import jax  # Reading names back needs no JAX.

    return jax.named_scope(_PREFIX + name)


def part_of(scopes: str) -> str:
    """The dotted name of the part that an instruction's `op_name` lies in, or nothing."""
    # A backward pass, or work done again, repeats the scopes of the forward pass.
    names = re.findall(rf"(?<![\w.]){re.escape(_PREFIX)}(\w+)", scopes.partition(";")[0])
    return ".".join(dict.fromkeys(names))
