"""What a user writes into `trainer.state` between steps. It is saved before the run goes on, or refused."""

from typing import Any

import jax

from treadle.errors import InputError
from treadle.research.loop.opening import Attempt
from treadle.research.runs.folder import RunFolder
from treadle.research.training.growth import placed
from treadle.research.training.program import State

BY_HAND = "the state, by hand"
_SURGERY = "give `treadle.branch` a `surgery` (docs/guides/growth.md)"


class Writes:
    """Knows the arrays that were last saved or restored. An array never changes, so a write is another."""

    def __init__(self, state: State) -> None:
        self._saved = {part: dict(arrays) for part, arrays in state.items()}

    @property
    def before(self) -> State:
        return {part: dict(arrays) for part, arrays in self._saved.items()}

    def found_in(self, state: Any) -> bool:
        now, saved = ({path: id(x) for path, x in jax.tree.leaves_with_path(y)} for y in (state, self._saved))
        return now != saved

    def checked(self, state: Any, attempt: Attempt, step: int) -> State:
        """`state` as the step takes it. A weight that was written replaces its other copies too."""
        like, fixed = attempt.program.abstract_state, attempt.program.network.fixed
        if attempt.is_newly_grown(step):
            raise InputError(
                f"The checkpoint of step {step:,} has the model from before it grew, so the write into "
                f"trainer.state is undone. Train a step first, or {_SURGERY}."
            )
        if not isinstance(state, dict) or state.keys() != like.keys():
            raise InputError(f"trainer.state needs just {', '.join(like)}, so the write is undone.")
        written = {
            part: {name: x for name, x in state[part].items() if x is not self._saved[part].get(name)}
            for part in like
        }
        for name in written["weights"].keys() & fixed.keys():
            raise InputError(
                f"lora stores {name} once for the whole run, so the write is undone. Write to its adapters."
            )
        for part, arrays in attempt.program.following(written["weights"]).items():
            written[part] = arrays | written[part]
        after = self.before
        for part, arrays in written.items():
            wanted = {name: x for name, x in like[part].items() if name in arrays or name not in state[part]}
            try:
                after[part] |= placed(arrays, wanted, f"The write into trainer.state[{part!r}]")
            except InputError as error:
                raise InputError(f"{error} It is undone. To change the model, {_SURGERY}.") from None
        return after


def record_write(folder: RunFolder, step: int) -> None:
    """Adds it to the run's `changes`, for `compare` to tell of."""
    changes, change = (folder.stored_facts() or {}).get("changes", []), {"step": step, "what": [BY_HAND]}
    if change not in changes:
        folder.amend({"changes": [*changes, change]}, "facts.json")
