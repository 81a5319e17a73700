"""Names for the parts of a step, which survive compilation in each instruction's metadata."""

import re
from typing import Any

OTHER = "other"
_PREFIX = "part."


def part(name: str) -> Any:
    """A context, or a decorator, whose work `plan` and `profile` list under `name`. The innermost counts."""
    import jax  # Reading names back needs no JAX.

    return jax.named_scope(_PREFIX + name)


def part_of(scopes: str) -> str:
    """The part that an instruction's `op_name` lies in, or nothing."""
    names = re.findall(rf"(?<![\w.]){re.escape(_PREFIX)}([\w.]+)", scopes.partition(";")[0])
    return names[-1] if names else ""
