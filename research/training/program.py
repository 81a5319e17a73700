"""The training step of a config, ready to run on some devices."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import jax
import numpy as np

from treadle.data.sampling.batches import token_arrays
from treadle.research.config import Config
from treadle.research.model.network import Network
from treadle.research.model.weights import Weights
from treadle.research.objectives.next_token import next_token
from treadle.research.objectives.objective import Batch, Objective
from treadle.research.training import average, step
from treadle.research.training.moments import Moments
from treadle.research.training.optimizer import floats_of
from treadle.research.training.placement import Placement

State = dict[str, dict[str, Any]]  # Arrays by name, under "weights", "optimizer" and perhaps "average".


class Program(Placement):
    """`frozen` has the config of each model that the objective holds. Fill `self.frozen` before a step.

    The seed, the step's number, clipping and the optimizer's floats are arguments of the compiled step, so
    configs that differ only in those share it.
    """

    def __init__(
        self, config: Config, devices: Sequence[Any], *, frozen: Mapping[str, Any] = {}, **options: Any
    ):
        super().__init__(config, devices, **options)
        self._frozen = {
            name: Network(model, self.mesh, self.network.compute) for name, model in frozen.items()
        }
        self.frozen: dict[str, Any] = {name: each.abstract for name, each in self._frozen.items()}
        self.moments = Moments(self)
        self.abstract_state: State = {"weights": self.network.abstract, "optimizer": self.moments.abstract}
        if average.decay_of(config.optim):
            self.abstract_state["average"] = {
                name: jax.ShapeDtypeStruct(each.shape, each.dtype, sharding=each.sharding)
                for name, each in self.moments.trained.items()
            }
        self.flops_per_token = self.network.flops_per_token(config.seq_len)
        self._shardings = jax.tree.map(lambda leaf: leaf.sharding, self.abstract_state)

    @cached_property
    def objective(self) -> Objective:
        config = self.config
        function = next_token(config.loss.build()) if config.objective is None else config.objective.build()
        return Objective(function, self.network, config.data.pack, self._frozen)

    def initialize(self, given: Weights | None = None) -> State:
        """The state before the first step, born sharded. `given` weights are used up."""

        def fresh(key: jax.Array, given: Weights) -> State:
            weights = given or self.network.initialize(key)
            state = {"weights": weights, "optimizer": self.moments.initialize(weights)}
            if "average" in self.abstract_state:
                state["average"] = {name: weights[name] for name in self.moments.trained}
            return state

        arguments = (self.key(0), given or {})
        return self._compile(self.lowered(fresh, arguments, self._shardings, donate=1))(*arguments)

    def averaged(self, state: State) -> Weights:
        """The weights to evaluate: with `optim.ema`, the average in place of each one that is trained."""
        places = self._shardings["weights"]
        return state["weights"] | {
            name: jax.device_put(x, places[name]) for name, x in state.get("average", {}).items()
        }

    def abstract_batch(self, arrays: Mapping[str, Any] | None = None) -> Batch:
        """A global batch of the `arrays` that a source declares, by default those of plain text."""
        return {
            name: jax.ShapeDtypeStruct(
                (self.config.batch_size, *each.shape), each.dtype, sharding=self.batch_sharding
            )  # type: ignore[misc]
            for name, each in (arrays or token_arrays(self.config.seq_len)).items()
        }

    def lower(self, batch: Batch | None = None) -> jax.stages.Lowered:
        """The training step, ready for `.compile(program.options)`."""
        arguments = (self.abstract_state, self.frozen, batch or self.abstract_batch(), *self._settings(0))
        return self.lowered(self._step, arguments, (self._shardings, self.replicated), donate=0)

    def compile(self, batch: Batch) -> jax.stages.Compiled:
        """The training step for batches like this one."""
        return self.compiled("step", batch, lambda: self.lower(batch))

    def step(self, state: State, batch: Batch, done: int) -> tuple[State, step.Metrics]:
        """Starts the update that follows `done` others, without waiting for it. `state` is used up."""
        return self.compile(batch)(state, self.frozen, batch, *self._settings(done))

    def learning_rate(self, done: int) -> float:
        return self.config.optim.lr * self.config.schedule.factor(done, self.config.steps)

    def gradients(self, weights: Weights, batch: Batch, done: int = 0) -> tuple[jax.Array, Weights]:
        """The loss and the unclipped gradients that the update after `done` others would use."""
        arguments = (weights, self.frozen, batch, self._settings(done)[0])
        metrics, found = self.compiled("gradients", batch, lambda: self.lowered(self._gradients, arguments))(
            *arguments
        )
        return metrics["loss"], found

    def key(self, stream: int) -> np.ndarray:
        """A raw threefry key: stream 0 for the weights, and 1 for dropout."""
        return np.array([stream, self.config.seed], np.uint32)

    def _step(self, state: State, frozen: Any, batch: Batch, numbers: jax.Array, floats: jax.Array) -> Any:
        metrics, found = self._gradients(state["weights"], frozen, batch, numbers)
        for name, weight in self.moments.trained.items():
            found[name] = jax.lax.with_sharding_constraint(found[name], weight.sharding.spec)
        weights, moments, metrics = step.update(
            self.network,
            self.moments.optimizer(floats[1 : 1 + len(self.moments.floats)]),
            state["weights"],
            self.moments.nested(state["optimizer"]),
            found,
            metrics=metrics,
            clip_norm=floats[0],
            cheap_moments=hasattr(self.config.optim.build, "cheap_moments"),
        )
        after = {"weights": weights, "optimizer": self.moments.named(moments)}
        if "average" in state:
            after["average"] = average.moved(state["average"], weights, floats[-1], metrics["skipped"])
        return after, metrics

    def _gradients(self, weights: Weights, frozen: Any, batch: Batch, numbers: jax.Array) -> Any:
        key = jax.random.fold_in(numbers[:2], numbers[2])

        def run(weights: Weights, part: Batch, rows_B: jax.Array) -> Any:
            return self.objective(weights, frozen, part, rows_B, numbers[3].astype(int), key)

        return step.gradients(self.network, run, weights, batch, self.microbatches)

    def _settings(self, done: int) -> tuple[np.ndarray, np.ndarray]:
        values = floats_of(self.config.optim) | {"lr": self.learning_rate(done)}
        floats = [self.config.clip_norm, *(values[name] for name in self.moments.floats)]
        if decay := average.decay_of(self.config.optim):
            floats.append(average.kept_share(decay, done))
        return np.array([*self.key(1), done, self.separator], np.uint32), np.array(floats, np.float32)
