"""The step of a run with DiLoCo. W worker.

The state's "weights" are the joined model, which is what is evaluated and loaded. "workers" has each worker's
copy of the weights that change, "optimizer" each one's own state, and "outer" the outer optimizer's momentum.
"""

import math
from collections.abc import Hashable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from treadle.errors import InputError
from treadle.parallel.mesh import build_mesh
from treadle.parallel.sharding import BATCH, ISLAND, relabelled
from treadle.research.config.run import Config
from treadle.research.model.weights import Weights
from treadle.research.objectives.config import source_of
from treadle.research.objectives.objective import Batch
from treadle.research.training.diloco.outer import Part, divide, outer_step
from treadle.research.training.program import Program, State
from treadle.research.training.step import Metrics

_STREAMS = 256  # Between the random streams of two workers. The first has those of a plain run.


def program_for(config: Config, devices: Sequence[Any], **options: Any) -> Program:
    return (DilocoProgram if config.diloco else Program)(config, devices, **options)


class DilocoProgram(Program):
    """The replicas form as many islands as both they and the workers can be divided into.

    So a worker may have many nodes, and a device many workers.
    """

    def __init__(self, config: Config, devices: Sequence[Any], **options: Any):
        assert config.diloco
        self._diloco, workers = config.diloco, config.diloco.workers
        islands = math.gcd(workers, config.mesh.fit(len(devices)).data or 1)
        options["mesh"] = _islands_outermost(config, devices, options.get("hosts"), islands)
        super().__init__(config, devices, **options)
        self._refuse_others()
        self._worker = self.island(islands, self.config.largest_batch // workers)
        self._own = {
            name: weight
            for name, weight in self.network.weights.items()
            if (weight.trained or weight.role == "state") and not weight.fixed
        }
        self._parts = divide(self._own, self._diloco.parts)

        def for_each_worker(x: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
            sharding = NamedSharding(self._worker.mesh, PartitionSpec(ISLAND, *x.sharding.spec))
            return jax.ShapeDtypeStruct((workers, *x.shape), x.dtype, sharding=sharding)

        weights = self._worker.network.abstract
        self.abstract_state = {
            "weights": self.network.abstract,
            "workers": {name: for_each_worker(weights[name]) for name in self._own},
            "optimizer": jax.tree.map(for_each_worker, self._worker.moments.abstract),
            "outer": {name: weights[name] for name in self.moments.trained},
        }

    def remarks(self) -> list[str]:
        diloco, islands = self._diloco, self._worker.mesh.shape[ISLAND]
        line = f"Workers  {diloco.workers}, joined every {diloco.every:,} steps"
        if islands < diloco.workers and self.mesh.shape["data"] > islands:
            line += ". They share replicas, so those meet at each step: make mesh.data a multiple of them"
        return [*super().remarks(), line]

    def initialize(self, given: Weights | None = None) -> State:
        weights = super().initialize(given)["weights"]

        def others(weights: Weights) -> State:
            first = {"workers": {name: weights[name] for name in self._own}}
            first["optimizer"] = self._worker.moments.initialize(weights)
            copies = jax.tree.map(lambda x: jnp.broadcast_to(x, (self._diloco.workers, *x.shape)), first)
            return copies | {"outer": {name: jnp.zeros_like(weights[name]) for name in self.moments.trained}}

        outputs = self._places("workers", "optimizer", "outer")
        lowered = self._worker.lowered(others, (self._worker.network.abstract,), outputs)
        return {"weights": weights} | self._compile(lowered)(weights)

    def following(self, written: Weights) -> State:
        copies = {name: x for name, x in written.items() if name in self._own}
        return {"workers": {name: jnp.stack([x] * self._diloco.workers) for name, x in copies.items()}}

    def lower(self, batch: Batch | None = None, *, diagnosed: bool = False) -> jax.stages.Lowered:
        worker = self._worker

        def on_islands(x: Any) -> jax.ShapeDtypeStruct:
            layout = PartitionSpec((ISLAND, *BATCH[0]), *x.sharding.spec[1:])
            return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=NamedSharding(worker.mesh, layout))

        own, shared = self._split(self.abstract_state | {"weights": worker.network.abstract})
        rows = jax.tree.map(on_islands, batch or self.abstract_batch())
        return worker.lowered(
            partial(self._inner_step, diagnosed=diagnosed),
            (own, shared, worker.frozen, rows, *self._settings(0)),
            (self._places("workers", "optimizer"), worker.replicated),
            donate=0,
        )

    def occasional(self) -> list[tuple[jax.stages.Lowered, int]]:
        return [(self._lower_outer(part), self._diloco.every) for part in self._parts if part]

    def compile(self, batch: Batch) -> jax.stages.Compiled:
        for number in range(len(self._parts)):
            self._compiled_outer(number)
        return super().compile(batch)

    def _take(
        self, compiled: jax.stages.Compiled, state: State, batch: Batch, done: int
    ) -> tuple[State, Metrics]:
        own, metrics = compiled(*self._split(state), self.frozen, batch, *self._settings(done))
        state = state | own
        floats = np.array([self._diloco.lr, self._diloco.momentum], np.float32)
        for number in self._diloco.parts_due(done + 1, self.config.steps):
            joined = self._compiled_outer(number)(_of_part(state, self._parts[number]), floats)
            # The rest of Treadle knows the weights by the mesh without islands.
            weights = joined["weights"]
            joined["weights"] = relabelled(weights, {name: self.network.weights[name] for name in weights})
            state = {kind: arrays | joined.get(kind, {}) for kind, arrays in state.items()}
        return state, metrics

    def _inner_step(
        self,
        own: State,
        shared: Weights,
        frozen: Any,
        batch: Batch,
        numbers: jax.Array,
        floats: jax.Array,
        *,
        diagnosed: bool,
    ) -> tuple[State, Metrics]:
        step = self._worker._diagnosed_step if diagnosed else self._worker._step
        workers = self._diloco.workers

        def one(own: State, rows: Batch, number: jax.Array) -> tuple[State, Metrics]:
            state = {"weights": shared | own["workers"], "optimizer": own["optimizer"]}
            state, metrics = step(state, frozen, rows, numbers.at[0].add(_STREAMS * number), floats)
            weights = {name: state["weights"][name] for name in own["workers"]}
            return {"workers": weights, "optimizer": state["optimizer"]}, metrics

        def by_worker(x: jax.Array) -> jax.Array:
            layout = PartitionSpec(ISLAND, BATCH[0], *[PartitionSpec.UNCONSTRAINED] * (x.ndim - 1))
            return jax.lax.with_sharding_constraint(x.reshape(workers, -1, *x.shape[1:]), layout)

        own, metrics_W = jax.vmap(one, spmd_axis_name=ISLAND)(
            own, jax.tree.map(by_worker, batch), jnp.arange(workers, dtype=numbers.dtype)
        )
        # As one vector, the metrics cross the slow link in one message.
        metrics_W = jax.tree.map(lambda x: x.astype(jnp.float32), metrics_W)
        _, unravel = ravel_pytree(jax.tree.map(lambda x: x[0], metrics_W))
        metrics = unravel(jax.vmap(lambda own: ravel_pytree(own)[0])(metrics_W).mean(0))
        return own, metrics | {"skipped": metrics["skipped"] > 0}

    def _compiled_outer(self, number: int) -> jax.stages.Compiled:
        return self.compiled(f"outer step {number}", {}, lambda: self._lower_outer(self._parts[number]))

    def _lower_outer(self, part: Part) -> jax.stages.Lowered:
        like = _of_part(self.abstract_state | {"weights": self._worker.network.abstract}, part)
        function = partial(outer_step, part=part, described=self._own, precision=self._diloco.precision)
        outputs = jax.tree.map(lambda x: x.sharding, like)
        return self._worker.lowered(function, (like, np.zeros(2, np.float32)), outputs, donate=0)

    def _split(self, state: State) -> tuple[State, Weights]:
        """What a worker's step changes, and the weights that it only reads."""
        shared = {name: x for name, x in state["weights"].items() if name not in self._own}
        return {"workers": state["workers"], "optimizer": state["optimizer"]}, shared

    def _places(self, *kinds: str) -> State:
        return {kind: jax.tree.map(lambda x: x.sharding, self.abstract_state[kind]) for kind in kinds}

    def _refuse_others(self) -> None:
        config = self.config
        reshaped = (
            self.at(last - 1).network.abstract != self.at(last).network.abstract for last in config.growths
        )
        others = {
            "optim.ema, or an optimizer that is evaluated at a point of its own": "average"
            in self.abstract_state,
            "an objective whose model writes its own batches": source_of(config.objective).cache_tokens,
            "a model that grows, or a surgery": config.surgeries or any(reshaped),
        }
        for name, is_used in others.items():
            if is_used:
                raise InputError(f"diloco does not work with {name}. Leave one of them out.")


def _of_part(state: State, part: Part) -> State:
    return {
        kind: {name: x for name, x in state[kind].items() if name in part}
        for kind in ("weights", "workers", "outer")
    }


def _islands_outermost(
    config: Config, devices: Sequence[Any], hosts: Sequence[Hashable] | None, islands: int
) -> Mesh:
    """Each island gets neighbouring nodes for all of its stages."""
    mesh = build_mesh(config.mesh, devices, hosts)
    by_island = mesh.devices.reshape(islands, mesh.shape["stage"], -1)
    return Mesh(by_island.swapaxes(0, 1).reshape(mesh.devices.shape), mesh.axis_names)
