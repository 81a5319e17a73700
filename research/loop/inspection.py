"""A trainer's insides. B batch, T position, D width. In a job of several ranks, every rank must ask."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from treadle.data.corpus import Corpus
from treadle.errors import InputError
from treadle.parallel.compiled.collectives import collectives
from treadle.research.display.table import Table
from treadle.research.loop.opening import Attempt
from treadle.research.loop.tables import collective_table, sharding_table
from treadle.research.model.context import context_for
from treadle.research.model.weights import Weights
from treadle.research.objectives.objective import Batch
from treadle.research.training.program import Program, State


class Inspectable:
    """The part of `Trainer` that only looks. Nothing here changes the run."""

    corpus: Corpus
    program: Program
    state: State
    step: int
    attempt: Attempt

    @property
    def model(self) -> Any:
        """The NNX module, around a copy of the weights: the next step reuses the memory of the originals."""
        return self.program.network.module(jax.tree.map(jnp.copy, self.state["weights"]))

    @property
    def shardings(self) -> Table:
        """Each weight's shape, the mesh axes that split it, and what one device holds."""
        return sharding_table(self.program.network.weights)

    @property
    def collectives(self) -> Table:
        """What the devices exchange in a step, read from the compiled code, most traffic first."""
        code = self.program.at(self.step).compile(self._place(None)).as_text() or ""
        return collective_table(collectives(code, self.program.mesh))

    def batch(self, step: int | None = None) -> dict[str, np.ndarray]:
        """The global batch of update `step`, by default the next: "inputs" and "targets", each [B, T]."""
        if step is not None and step < 1:
            raise InputError(f"There is no step {step}. Steps count from 1.")
        return self.attempt.supply.host_batch(
            self.step if step is None else step - 1, self.step, self.state["weights"]
        )

    def gradients(self, batch: dict[str, np.ndarray] | None = None) -> Weights:
        """Each trained weight's unclipped gradient by name, on `batch` or else the next one."""
        _, found = self.program.gradients(self.state["weights"], self._place(batch), self.step)
        return {name: x for name, x in found.items() if self.program.network.weights[name].trained}

    def activations(self, batch: dict[str, np.ndarray] | None = None) -> list[jax.Array]:
        """The residual stream after each block, [B, T, D] and without dropout, on `batch` or the next one."""
        program, network = self.program, self.program.network

        def capture(weights: Weights, rows: Batch) -> list[jax.Array]:
            separator = jnp.int32(program.separator) if program.config.data.pack else None
            context = context_for(rows["inputs"], network.compute, separator)
            context.activations, context.arrays = [], rows
            network(weights, rows["inputs"], context)
            return context.activations

        rows = self._place(batch)
        with network.tracing():
            return jax.jit(capture)(self.state["weights"], rows)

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
