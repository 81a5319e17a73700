"""The training step of a config, ready to run on some devices."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from treadle.data.feed import sharding_of
from treadle.data.source import Array
from treadle.parallel.cluster.config import ClusterConfig
from treadle.parallel.mesh import AXES
from treadle.parallel.sharding import BATCH, ISLAND
from treadle.research.config.run import Config
from treadle.research.model.config import arrays_of
from treadle.research.model.runtime.network import Network
from treadle.research.model.weights import Weights
from treadle.research.objectives.config import source_of, starting_models
from treadle.research.objectives.next_token import next_token
from treadle.research.objectives.objective import Batch, Objective, Occasion
from treadle.research.training import diagnostics, step
from treadle.research.training.flops import flops_per_token
from treadle.research.training.growth import check_growth
from treadle.research.training.optimizer import floats_of, is_ours
from treadle.research.training.placement import Placement
from treadle.research.training.state import OptimizerState, average_decay, kept_share, moved_average

State = dict[str, dict[str, Any]]  # Arrays by name, under "weights", "optimizer" and perhaps "average".


class Program(Placement):
    """`frozen` has the config of each model that the objective holds. Fill `self.frozen` before a step.

    The seed, the step's number, clipping and the optimizer's floats are arguments of the compiled step, so
    configs that differ only in those share it. `arrays` are a batch's, if the user's code makes its rows.
    """

    def __init__(
        self,
        config: Config,
        devices: Sequence[Any],
        *,
        frozen: Mapping[str, Any] = {},
        written_ids: int | None = None,
        frozen_steps: Mapping[str, int] = {},
        arrays: Mapping[str, Array] | None = None,
        **options: Any,
    ):
        super().__init__(config, devices, **options)
        self._written_ids, self.arrays = written_ids, arrays
        self.starting = () if self.network.fixed else starting_models(config.objective)
        """The frozen models that `initialize` fills with the first weights, unless those stay fixed."""
        models = dict.fromkeys(self.starting, config.model) | dict(frozen)
        self._frozen = {
            name: Network(model, self.mesh, self.network.compute) for name, model in models.items()
        }
        for name, done in frozen_steps.items():
            self._frozen[name].step = done
        self.frozen: dict[str, Any] = {name: network.abstract for name, network in self._frozen.items()}
        self.latest_step: jax.stages.Compiled | None = None
        """The compiled step that was started last."""
        self.moments = OptimizerState(self)
        self.abstract_state: State = {"weights": self.network.abstract, "optimizer": self.moments.abstract}
        if average_decay(config.optim) or self.moments.has_point:
            self.abstract_state["average"] = {
                name: jax.ShapeDtypeStruct(weight.shape, weight.dtype, sharding=weight.sharding)
                for name, weight in self.moments.trained.items()
            }
        self._shardings = jax.tree.map(lambda leaf: leaf.sharding, self.abstract_state)
        self._asked, self._phases = config, dict[int, Program]()
        options |= {"frozen": frozen, "kernels": self.kernels, "written_ids": written_ids, "whole": False}
        options |= {"frozen_steps": frozen_steps, "arrays": arrays}
        self._devices, self._given = devices, options
        for last in config.history or ():  # What an earlier config would refuse is refused now.
            self.at(last - 1)
        for last in config.growths:
            check_growth(self.at(last - 1), self.at(last), last, config.surgeries.get(last))

    def at(self, done: int) -> "Program":
        """The program of the update that follows `done` others: this one, unless the config changes."""
        phase = self._asked.at(done)
        if phase is self._asked:
            return self
        if id(phase) not in self._phases:
            self._phases[id(phase)] = self._sibling(phase)
        program = self._phases[id(phase)]
        program.frozen = self.frozen
        return program

    def saved_state(self, step: int) -> State:
        """As `abstract_state`, for the checkpoint of `step`. It has the model that took that step."""
        return self.at(max(step - 1, 0)).abstract_state if self._asked.growths else self.abstract_state

    def until_growth(self, done: int, **options: Any) -> "Program":
        """The program of `Config.until_growth`. `options` replace those that this one was made with."""
        config = self._asked.until_growth(done)
        if config is self._asked:
            return self
        program = self._sibling(config, **options)
        program.frozen = self.frozen
        return program

    def island(self, islands: int, rows: int, *, deterministic: bool = False) -> "Program":
        """The plain program of one of so many equal groups of the replicas, for batches of `rows`.

        Its mesh has all of them, along `ISLAND`. Unless it is mapped over that axis, each does the same work.
        """
        config, sizes = self.config, self.config.mesh.sizes()
        sizes["data"] //= islands
        grid = self.mesh.devices.reshape(sizes["stage"], islands, *list(sizes.values())[1:])
        options: dict[str, Any] = self._given | {"mesh": Mesh(grid, (AXES[0], ISLAND, *AXES[1:]))}
        if deterministic and not config.deterministic:
            config, options["kernels"] = replace(config, deterministic=True), None
        parts = math.gcd(self.microbatches, rows // math.prod(sizes[axis] for axis in BATCH[0]))
        mesh = replace(config.mesh, data=sizes["data"])
        config = replace(config, batch_size=rows, microbatches=parts, mesh=mesh, history=None)
        return Program(
            replace(config, diloco=None, cluster=ClusterConfig()), list(grid[:, 0].flat), **options
        )

    def remarks(self) -> list[str]:
        """Lines to add where a run announces its model."""
        return self.network.remarks()

    @cached_property
    def flops_per_token(self) -> int:
        return flops_per_token(self.objective, self.config, self.arrays)

    @cached_property
    def objective(self) -> Objective:
        config = self.config
        function = next_token(config.loss.build()) if config.objective is None else config.objective.build()
        bases = starting_models(config.objective) if self.network.fixed else ()
        return Objective(function, self.network, config.data.pack, self._frozen, bases, self._written_ids)

    def initialize(self, given: Weights | None = None) -> State:
        """The state before the first step, born sharded. `given` weights are used up."""

        def fresh(key: jax.Array, given: Weights) -> State:
            weights = self.network.initialize(key, given)
            state = {"weights": weights, "optimizer": self.moments.initialize(weights)}
            if "average" in self.abstract_state:
                state["average"] = {name: weights[name] for name in self.moments.trained}
            return state

        arguments = (self.key(0), given or {})
        state = self._compile(self.lowered(fresh, arguments, self._shardings, donate=1))(*arguments)
        if self.starting:
            self.frozen |= dict.fromkeys(self.starting, jax.tree.map(jnp.copy, state["weights"]))
        return state

    def averaged(self, state: State) -> Weights:
        """The weights to evaluate: the average of `optim.ema` or the optimizer's own point, if any."""
        places = self._shardings["weights"]
        return state["weights"] | {
            name: jax.device_put(x, places[name]) for name, x in state.get("average", {}).items()
        }

    def following(self, written: Weights) -> State:
        """What else in the state is replaced when a user writes these weights."""
        averaged = self.abstract_state.get("average", {})
        return {"average": {name: x for name, x in written.items() if name in averaged}} if averaged else {}

    def abstract_batch(self, arrays: Mapping[str, Any] | None = None, *, held_out: bool = False) -> Batch:
        """A global batch of `arrays`, by default those that the objective's source and the model declare."""
        if not (arrays := arrays or self.arrays):
            arrays = source_of(self.config.objective).arrays(self.config.seq_len, held_out=held_out)
            arrays = arrays | arrays_of(self.config.model)
        return {
            name: jax.ShapeDtypeStruct(
                (self.config.largest_batch, *array.shape),
                array.dtype,
                sharding=sharding_of(array, self.batch_sharding),
            )  # type: ignore[misc]
            for name, array in arrays.items()
        }

    def lower(self, batch: Batch | None = None, *, diagnosed: bool = False) -> jax.stages.Lowered:
        """The training step, ready for `.compile(program.options)`."""
        arguments = (self.abstract_state, self.frozen, batch or self.abstract_batch(), *self._settings(0))
        function = self._diagnosed_step if diagnosed else self._step
        return self.lowered(function, arguments, (self._shardings, self.replicated), donate=0)

    def occasional(self) -> list[tuple[jax.stages.Lowered, int]]:
        """Whatever else `step` runs on the devices, each with the steps from one run to the next."""
        return []

    def compile(self, batch: Batch) -> jax.stages.Compiled:
        """Compiles each form of the step that batches like this one need, and gives the usual one."""
        every = self.config.diagnostics_every
        if every > 1:
            self._compiled_step(batch, diagnosed=True)
        return self._compiled_step(batch, diagnosed=every == 1)

    def diagnoses(self, step: int) -> bool:
        return bool(self.config.diagnostics_every and step % self.config.diagnostics_every == 0)

    def step(
        self, state: State, batch: Batch, done: int, *, diagnosed: bool = False
    ) -> tuple[State, step.Metrics]:
        """Starts the update that follows `done` others, without waiting for it. `state` is used up."""
        program = self.at(done)
        compiled = program._compiled_step(batch, diagnosed=diagnosed or self.diagnoses(done + 1))
        self.latest_step = compiled
        return program._take(compiled, state, batch, done)

    def learning_rate(self, done: int) -> float:
        return self.config.learning_rate(done)

    def gradients(self, weights: Weights, batch: Batch, done: int = 0) -> tuple[jax.Array, Weights]:
        """The loss and the unclipped gradients that the update after `done` others would use."""
        if (program := self.at(done)) is not self:
            return program.gradients(weights, batch, done)
        arguments = (weights, self.frozen, batch, self._settings(done)[0])
        metrics, gradients = self.compiled(
            "gradients", batch, lambda: self.lowered(self._gradients, arguments)
        )(*arguments)
        return metrics["loss"], gradients

    def key(self, stream: int) -> np.ndarray:
        """A raw threefry key: stream 0 for the weights, and 1 for dropout."""
        return np.array([stream, self.config.at(0).seed], np.uint32)

    def _sibling(self, config: Config, **options: Any) -> "Program":
        rows = self.batch_sharding.shard_shape((config.largest_batch, config.seq_len))[0]
        parts = config.microbatches and math.gcd(config.microbatches, rows)
        return type(self)(replace(config, microbatches=parts), self._devices, **self._given | options)

    def _take(self, compiled: jax.stages.Compiled, state: State, batch: Batch, done: int) -> Any:
        return compiled(state, self.frozen, batch, *self._settings(done))

    def _compiled_step(self, batch: Batch, *, diagnosed: bool) -> jax.stages.Compiled:
        name = "diagnosed step" if diagnosed else "step"
        return self.compiled(name, batch, lambda: self.lower(batch, diagnosed=diagnosed))

    def _diagnosed_step(self, *arguments: Any) -> Any:
        state, metrics = self._step(*arguments, diagnosed=True)  # type: ignore[misc]
        return state, diagnostics.finished(metrics)

    def _step(
        self,
        state: State,
        frozen: Any,
        batch: Batch,
        numbers: jax.Array,
        floats: jax.Array,
        diagnosed: bool = False,
    ) -> Any:
        metrics, gradients = self._gradients(state["weights"], frozen, batch, numbers, diagnosed)
        for name, weight in self.moments.trained.items():
            gradients[name] = jax.lax.with_sharding_constraint(gradients[name], weight.sharding.spec)
        own_floats = floats[1 : 1 + len(self.moments.floats)]
        weights, moments, metrics = step.update(
            self.network,
            self.moments.optimizer(own_floats),
            state["weights"],
            self.moments.nested(state["optimizer"]),
            gradients,
            metrics=metrics,
            clip_norm=floats[0],
            cheap_moments=is_ours(self.config.optim),
            diagnosed=diagnosed,
        )
        after = {"weights": weights, "optimizer": self.moments.named(moments)}
        if "average" in state:
            kept = floats[-1] if average_decay(self.config.optim) else jnp.zeros(())
            point = self.moments.point(own_floats, moments, weights)
            after["average"] = moved_average(state["average"], point, kept, metrics["skipped"])
        return after, metrics

    def _gradients(
        self, weights: Weights, frozen: Any, batch: Batch, numbers: jax.Array, diagnosed: bool = False
    ) -> Any:
        key, rows = jax.random.fold_in(numbers[:2], numbers[2]), len(next(iter(batch.values())))
        objective: Any = partial(diagnostics.watching, self.objective, rows) if diagnosed else self.objective
        occasion = Occasion.of_update(numbers[2], key)

        def run(weights: Weights, part: Batch, rows_B: jax.Array) -> Any:
            return objective(weights, frozen, part, rows_B, numbers[3].astype(int), key, occasion)

        return step.gradients(self.network, run, weights, batch, self.schedule.passes)

    def _settings(self, done: int) -> tuple[np.ndarray, np.ndarray]:
        values = floats_of(self.config.optim) | {"lr": self.learning_rate(done)}
        floats = [self.config.clip_norm, *(values[name] for name in self.moments.floats)]
        if decay := average_decay(self.config.optim):
            floats.append(kept_share(decay, done))
        return np.array([*self.key(1), done, self.separator], np.uint32), np.array(floats, np.float32)
