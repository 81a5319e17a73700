"""A model's named activations and attention maps, for `look`."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np

from treadle.errors import InputError, suggest
from treadle.research.display.table import DisplayTable
from treadle.research.model.recording import Recorder, laid_open
from treadle.research.training.placement import Placement

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Names = str | Iterable[str]
MOST_LABELS = 64


class Activations(dict[str, np.ndarray]):
    """NumPy arrays by name, in the order of the forward pass. Each has the batch as its first axis."""

    tokens: Sequence[str] = ()
    """For a text, that of each position."""

    def plot(self, name: str, row: int = 0) -> Figure:
        """Draws each head of an attention map, with a line for each query and a column for each key."""
        from matplotlib.figure import Figure

        if not name.partition("~")[0].endswith("map") or name not in self:
            maps = [known for known in self if known.partition("~")[0].endswith("map")]
            raise InputError(f"{name} is not one of these attention maps. {suggest(name, maps or ['none'])}")
        heads = self[name][row]
        columns = min(len(heads), 4)
        figure = Figure(figsize=(4 * columns, 4 * -(-len(heads) // columns)), layout="constrained")
        labels = [repr(token)[1:-1] for token in self.tokens] if len(self.tokens) == heads.shape[1] else []
        for head, shares in enumerate(heads):
            axes = figure.add_subplot(-(-len(heads) // columns), columns, head + 1, title=f"head {head}")
            axes.imshow(shares, vmin=0, vmax=1, cmap="Blues")
            if 0 < len(labels) <= MOST_LABELS:
                axes.set_xticks(range(len(labels)), labels, rotation=90, size=7, parse_math=False)
                axes.set_yticks(range(len(labels)), labels, size=7, parse_math=False)
        figure.suptitle(name)
        return figure

    def __repr__(self) -> str:
        return str(self._table())

    def _repr_html_(self) -> str:
        return self._table()._repr_html_()

    def _table(self) -> DisplayTable:
        return DisplayTable(
            ("name", "shape"), [(name, " × ".join(map(str, x.shape))) for name, x in self.items()]
        )


def look(placement: Placement, forward: Callable[..., Any], arguments: Any, names: Names) -> Activations:
    """What `forward(network, *arguments)` shows under the patterns `names`. XLA drops the rest."""
    network, patterns = laid_open(placement.network), [names] if isinstance(names, str) else list(names)
    chosen: list[str] = []

    def recorded(*arguments: Any) -> list[jax.Array]:
        recorder = Recorder(network)
        with recorder.recording():
            forward(recorder, *arguments)
        for pattern in patterns:
            if not any(fnmatchcase(name, pattern) for name in recorder.seen):
                raise InputError(f"The model has no activation {pattern}. {suggest(pattern, recorder.seen)}")
        chosen[:] = (name for name in recorder.seen if any(fnmatchcase(name, form) for form in patterns))
        arrays = (recorder.seen[name] for name in chosen)
        return [x.astype(jnp.float32) if jnp.issubdtype(x.dtype, jnp.floating) else x for x in arrays]

    with network.tracing():
        jitted = jax.jit(recorded, out_shardings=placement.replicated, compiler_options=placement.options)
        arrays = jitted(*arguments)
    return Activations(zip(chosen, map(np.array, arrays), strict=True))
