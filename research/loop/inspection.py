"""A trainer's insides. B batch, T position, D width. In a job of several ranks, every rank must ask."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np

from treadle.data.corpus import Corpus
from treadle.errors import InputError
from treadle.parallel.compiled.collectives import collectives
from treadle.research.config.declared import DeclaredModel
from treadle.research.display.table import DisplayTable, escape_html
from treadle.research.inference.language_model import LanguageModel
from treadle.research.inference.looking import Activations, Names, look
from treadle.research.inference.prompts import Ids, Prompt
from treadle.research.loop.opening import Attempt
from treadle.research.model.context import context_for
from treadle.research.model.weights import Weights
from treadle.research.objectives.objective import Batch, Occasion
from treadle.research.training.program import Program, State
from treadle.terminal import count

if TYPE_CHECKING:
    from treadle.parallel.compiled.collectives import Collective
    from treadle.research.model.weights import Weight


class Inspectable:
    """The part of `Trainer` that only looks. Nothing here changes the run."""

    corpus: Corpus
    program: Program
    state: State
    step: int
    attempt: Attempt
    _lm: LanguageModel | None = None

    @property
    def lm(self) -> LanguageModel:
        """Scores and generates with the weights of the step at hand, where they lie. It changes nothing."""
        steps = self.attempt.steps

        def weights() -> Weights:
            if self.attempt.steps != steps:
                raise InputError("The run has grown since this model was made. Ask for trainer.lm again.")
            return self.state["weights"]

        self._lm = self._lm or self.attempt.language_model(
            weights,
            busy=lambda: self.attempt.watchdog.patient("inference"),
            step=lambda: self.step,
        )
        return self._lm

    @property
    def model(self) -> Any:
        """The NNX module, around a copy of the weights: the next step reuses the memory of the originals."""
        return self.program.network.module(jax.tree.map(jnp.copy, self.state["weights"]))

    @property
    def shardings(self) -> DisplayTable:
        """Each weight's shape, the mesh axes that split it, and what one device holds."""
        return sharding_table(self.program.network.weights)

    @property
    def collectives(self) -> DisplayTable:
        """What the devices exchange in a step, read from the compiled code, most traffic first."""
        code = self.program.at(self.step).compile(self._place(None)).as_text() or ""
        return collective_table(collectives(code, self.program.mesh))

    def batch(self, step: int | None = None) -> dict[str, np.ndarray]:
        """The global batch of update `step`, by default the next: "inputs" and "targets", each [B, T]."""
        if step is not None and step < 1:
            raise InputError(f"There is no step {step}. Steps count from 1.")
        index = self.step if step is None else step - 1
        if (corpus := self.attempt.course.corpus(index)) is not self.corpus:
            return corpus.readable.host_batch(index)
        return self.attempt.supply.host_batch(index, self.step, self.state["weights"])

    def gradients(self, batch: dict[str, np.ndarray] | None = None) -> Weights:
        """Each trained weight's unclipped gradient by name, on `batch` or else the next one."""
        _, gradients = self.program.gradients(self.state["weights"], self._place(batch), self.step)
        return {name: x for name, x in gradients.items() if self.program.network.weights[name].trained}

    def activations(self, batch: dict[str, np.ndarray] | None = None) -> list[jax.Array]:
        """The residual stream after each block, [B, T, D] and without dropout, on `batch` or the next one."""
        program, network = self.program, self.program.network
        if isinstance(batch, str) or not DeclaredModel(network.model).takes_tokens:
            raise InputError(
                "activations takes a batch of tokens. For text or other rows, call trainer.look."
            )

        def capture(weights: Weights, rows: Batch) -> list[jax.Array]:
            separator = jnp.int32(program.separator) if program.config.data.pack else None
            context = context_for(rows["inputs"], network.compute, separator)
            context.activations, context.arrays, context.step = [], rows, jnp.asarray(self.step)
            network(weights, rows["inputs"], context)
            return context.activations

        rows = self._place(batch)
        if "inputs" not in rows:
            raise InputError("This batch has no tokens as `inputs`. To see inside the model, call look().")
        with network.tracing():
            return jax.jit(capture)(self.state["weights"], rows)

    def look(
        self, given: Prompt | Ids | dict[str, np.ndarray] | None = None, names: Names = "*"
    ) -> Activations:
        """The activations and attention maps whose names fit the patterns `names`, without dropout.

        `given` is a prompt, as for `lm.look`, or a batch for the objective to run on: by default the next.
        """
        if given is not None and not isinstance(given, dict):
            return self.lm.look(given, names)
        program = self.program.at(self.step)

        def forward(network: Any, weights: Weights, frozen: Any, batch: Batch) -> None:
            rows_B = jnp.arange(len(next(iter(batch.values()))))
            objective = replace(program.objective, network=network)
            objective(weights, frozen, batch, rows_B, program.separator, None, Occasion(self.step))

        return look(program, forward, (self.state["weights"], program.frozen, self._place(given)), names)

    def _place(self, batch: dict[str, np.ndarray] | None) -> Batch:
        arrays = {name: np.asarray(x) for name, x in (batch or self.batch()).items()}
        shards = math.prod(self.program.mesh.shape[axis] for axis in self.program.batch_sharding.spec[0])
        if len(rows := {len(x) for x in arrays.values()}) > 1 or min(rows) % shards:
            raise InputError(
                f"The batch's arrays have {sorted(rows)} rows. Give each the same multiple of {shards}."
            )
        return {
            name: jax.make_array_from_callback(x.shape, self.program.batch_sharding, x.__getitem__)
            for name, x in arrays.items()
        }


MOST_DEVICES_DRAWN = 16


def sharding_table(weights: dict[str, Weight]) -> DisplayTable:
    rows = []
    for name, weight in weights.items():
        shard = weight.sharding.shard_shape(weight.shape)
        dimensions = (
            f"{axis or ''} {size}".strip() for axis, size in zip(weight.axes, weight.shape, strict=True)
        )
        splits = (
            f"{axis or f'dimension {index}'} over {over if isinstance(over, str) else ' × '.join(over)}"
            for index, (axis, over) in enumerate(zip(weight.axes, weight.sharding.spec, strict=False))
            if over
        )
        held = f"{' × '.join(map(str, shard))}, {count(math.prod(shard) * weight.dtype.itemsize)}B"
        role = weight.role + (", frozen" if weight.parameter and not weight.trained else "")
        rows.append(
            (name, " × ".join(dimensions), ", ".join(splits) or "replicated", held, _Tiles(weight), role)
        )
    return DisplayTable(("weight", "shape", "split", "on each device", "", "role"), rows)


def collective_table(sent_all: list[Collective]) -> DisplayTable:
    totals: dict[tuple[str, str], tuple[float, float]] = {}
    for collective in (
        sent for sent in sent_all if sent.axes
    ):  # XLA leaves some in whose groups are one device.
        runs, sent = totals.get(key := (collective.op, " × ".join(collective.axes)), (0, 0))
        totals[key] = runs + collective.count, sent + collective.sent_bytes
    ordered = sorted(totals.items(), key=lambda item: -item[1][1])
    rows = [(*key, runs, f"{count(sent)}B") for key, (runs, sent) in ordered]
    return DisplayTable(("collective", "over", "times a step", "sent by each device"), rows)


@dataclass
class _Tiles:
    """A picture of which devices hold each piece of a weight's last two dimensions."""

    weight: Weight

    def __str__(self) -> str:
        return ""

    def _repr_html_(self) -> str:
        sharding = self.weight.sharding
        if sharding.is_fully_replicated or sharding.num_devices > MOST_DEVICES_DRAWN:
            return ""
        holders: dict[tuple[int, ...], list[int]] = {}
        for number, index in enumerate(sharding.devices_indices_map(self.weight.shape).values()):
            holders.setdefault(tuple(part.start or 0 for part in index[-2:]), []).append(number)
        tiles = "".join(
            f'<span style="background:hsl({360 * numbers[0] // sharding.num_devices},60%,82%);color:#000;'
            f'padding:0 .6em;text-align:center">{escape_html(",".join(map(str, numbers)))}</span>'
            for _, numbers in sorted(holders.items())
        )
        columns = len({corner[-1] for corner in holders})
        return f'<div style="display:grid;gap:1px;grid-template-columns:repeat({columns},1fr)">{tiles}</div>'
