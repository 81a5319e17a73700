"""Treadle trains language models in JAX. These names are the public API."""

from treadle.errors import Diverged, InputError, Preempted, TreadleError

__all__ = ["Diverged", "InputError", "Preempted", "TreadleError"]
