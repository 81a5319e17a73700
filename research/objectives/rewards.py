"""Calls the user's reward functions. A completion reaches them as text, and Treadle never runs it."""

import copy
import math
from collections.abc import Callable, Mapping, Sequence
from numbers import Real
from typing import Any

import numpy as np

from treadle.data.prompts import Prompt
from treadle.data.sampling.live import Halted
from treadle.parallel.cluster import group
from treadle.research.user_code import explain

Reward = Callable[[str, dict[str, Any]], Any]
LARGEST = float(np.finfo(np.float32).max)


def rewards_of(
    functions: Mapping[str, Reward], prompts: Sequence[Prompt], texts: Sequence[str]
) -> np.ndarray:
    """float64[completion, function]. The ranks share the work, and all get the same numbers or error."""
    size, found, fault = group.size(), [], None
    for at in range(group.rank(), len(texts), size):
        try:
            found.append([_call(*named, texts[at], prompts[at]) for named in functions.items()])
        except Halted as error:
            fault = (at, str(error))
            break
    shares, faults = zip(*group.gather((found, fault)), strict=True)
    if any(faults):
        raise Halted(min(filter(None, faults))[1])
    return np.array([shares[at % size][at // size] for at in range(len(texts))])


def _call(name: str, function: Reward, text: str, prompt: Prompt) -> float:
    try:
        value = function(text, copy.deepcopy(prompt.record))
        number = value.item() if getattr(value, "shape", None) == () else value
        if isinstance(number, Real) and math.fabs(number) <= LARGEST:
            return float(number)
        fault = f"returned {value!r:.60}, not a finite number,"
    except (Exception, SystemExit) as error:
        fault = f"raised {explain(error)}"
    shown = repr(text[:200]) + "..." * (len(text) > 200)
    raise Halted(
        f"The reward {name} {fault} for the record at {prompt.place}, and the completion {shown}. "
        "Fix the function, and repeat the command."
    )
