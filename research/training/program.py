"""A config made concrete for some devices: its mesh, the layout of its state, and its compiled functions."""

import hashlib
import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from treadle.errors import InputError
from treadle.imports import while_importing
from treadle.parallel.compiled.options import compiler_options
from treadle.parallel.mesh import build_mesh
from treadle.parallel.regions.attention import Kernel
from treadle.parallel.sharding import BATCH, STORAGE, spec
from treadle.research.config import Config
from treadle.research.model.config import ModelConfig
from treadle.research.model.context import Compute
from treadle.research.model.kernels import cudnn_attention, xla_attention
from treadle.research.model.network import Network, Weights
from treadle.research.training import step
from treadle.research.training.layout import resolve
from treadle.research.training.loss import LossConfig
from treadle.research.training.optimizer import OptimConfig
from treadle.research.training.step import Batch

State = dict[str, dict[str, Any]]  # {"weights": {name: array}, "optimizer": {name: array}}
DTYPES = {"fp32": jnp.float32, "bf16": jnp.bfloat16}

_executables: dict[Hashable, jax.stages.Compiled] = {}  # The last few, by their source, for sweeps to share.


class Program:
    """`config.model.vocab_size` must be set. The devices may be compile-only ones.

    The seed, the step's number, clipping and the optimizer's floats are arguments of the compiled step, so
    configs that differ only in those share it. `hosts` names each process's node, and `fused_kernel` stands
    in for cuDNN's attention.
    """

    def __init__(
        self,
        config: Config,
        devices: Sequence[Any],
        *,
        hosts: Sequence[Hashable] | None = None,
        separator: int = 0,
        fused_kernel: Kernel = cudnn_attention,
    ):
        self.platform, self.separator = devices[0].platform, separator
        self.config = config = resolve(config, len(devices), self.platform)
        self.microbatches = config.microbatches or 1
        self.mesh = build_mesh(config.mesh, devices, hosts)
        self.batch_sharding = NamedSharding(self.mesh, BATCH)
        self._replicated = NamedSharding(self.mesh, PartitionSpec())
        dtype = DTYPES[config.precision]
        reduce_dtype = jnp.promote_types(dtype, DTYPES[config.reduce_precision])
        self.fused = _use_fused(config, self.platform)
        kernel = fused_kernel if self.fused else xla_attention
        one_pass = self.microbatches == config.mesh.stage == 1 and not config.mesh.shard_optimizer
        compute = Compute(dtype, reduce_dtype, kernel, self.microbatches, reduce_early=one_pass)
        self.network = Network(config.model, self.mesh, compute)
        if config.mesh.stage > 1 and not any("layers" in each.axes for each in self.network.weights.values()):
            raise InputError("mesh.stage needs Treadle's stack of layers. Use model.block, or mesh.stage=1.")

        spread = (*STORAGE, "data") if config.mesh.shard_optimizer else STORAGE
        with self.network.tracing():
            self._trained = {  # As the optimizer sees them.
                name: replace(
                    weight, sharding=NamedSharding(self.mesh, spec(weight.axes, weight.shape, spread))
                )
                for name, weight in self.network.weights.items()
                if weight.trained
            }
            self._floats, moments = self._trace_optimizer()
        leaves, self._moments_tree = jax.tree.flatten_with_path(moments)
        optimizer = {_name(path): self._place_moment(path, leaf) for path, leaf in leaves}
        self._moment_names = list(optimizer)
        self.abstract_state: State = {"weights": self.network.abstract, "optimizer": optimizer}
        self._shardings = jax.tree.map(lambda leaf: leaf.sharding, self.abstract_state)
        self._ready: dict[Hashable, Callable[..., Any]] = {}

    @cached_property
    def active_parameters(self) -> int:
        """Entries of the matrices that each token is multiplied by."""
        model, weights = self.config.model, self.network.weights
        tables = ("positions", "embed") if "head" in weights else ("positions",)
        share = model.top_k / (model.experts or 1) if isinstance(model, ModelConfig) else 1
        matrices = [each for name, each in self._trained.items() if each.matrix and name not in tables]
        return round(
            sum(math.prod(each.shape) * (share if "experts" in each.axes else 1) for each in matrices)
        )

    @property
    def flops_per_token(self) -> int:
        """Forward and backward, with causal attention counted as half, and nothing for recomputation."""
        model, length = self.config.model, self.config.seq_len
        attention = (
            model.layers * model.heads * model.head_size * length if isinstance(model, ModelConfig) else 0
        )
        return 6 * (self.active_parameters + attention)

    def initialize(self, weights: Weights | None = None) -> State:
        """The state before the first step, born sharded. Given `weights` are used up."""

        def fresh(key: jax.Array, weights: Weights | None) -> State:
            weights = weights or self.network.initialize(key)
            moments = self.config.optim.build(self._trained).init(
                {name: weights[name] for name in self._trained}
            )
            return self._state(weights, moments)

        arguments = (self._key(0), weights)
        return self._compile(self._lower(fresh, arguments, self._shardings, donate=1))(*arguments)

    def lower(self, *, masked: bool = False) -> jax.stages.Lowered:
        """The training step, ready for `.compile(program.options)`. `masked` batches have weights."""
        shape = (self.config.batch_size, self.config.seq_len)
        tokens = jax.ShapeDtypeStruct(shape, jnp.int32, sharding=self.batch_sharding)
        batch = dict.fromkeys(("inputs", "targets", "weights")[: 2 + masked], tokens)
        return self._lower_step(self.abstract_state, batch)

    @property
    def options(self) -> dict[str, Any]:
        return compiler_options(
            self.platform, self.config.deterministic, dali=self.config.data.feed != "numpy"
        )

    def compile(self, batch: Batch) -> jax.stages.Compiled:
        """The training step for batches like this one."""
        key = ("step", *batch)
        if key not in self._ready:
            self._ready[key] = self._compile(self._lower_step(self.abstract_state, batch))
        return self._ready[key]  # type: ignore[return-value]

    def step(self, state: State, batch: Batch, done: int) -> tuple[State, dict[str, jax.Array]]:
        """Starts the update that follows `done` others, without waiting for it. `state` is used up."""
        return self.compile(batch)(state, batch, *self._settings(done))

    def learning_rate(self, done: int) -> float:
        return self.config.optim.lr * self.config.schedule.factor(done, self.config.steps)

    def gradients(self, weights: Weights, batch: Batch, done: int = 0) -> tuple[jax.Array, Weights]:
        """The loss and the unclipped gradients that the update after `done` others would use."""
        return self._call(self._gradients, weights, batch, self._settings(done)[0])

    def evaluate(self, weights: Weights, batch: Batch, byte_lengths: np.ndarray) -> tuple[jax.Array, ...]:
        """The batch's summed cross-entropy in nats, and how many tokens and bytes it covers."""
        numbers = self._settings(0)[0]
        return self._call(self._evaluate, weights, batch, byte_lengths, numbers, outputs=self._replicated)

    def _step(self, state: State, batch: Batch, numbers: jax.Array, floats: jax.Array) -> tuple[State, Any]:
        loss, found = self._gradients(state["weights"], batch, numbers)
        for name, weight in self._trained.items():
            found[name] = jax.lax.with_sharding_constraint(found[name], weight.sharding.spec)
        optimizer = self._optimizer(self._floats, floats[1:])
        moments = jax.tree.unflatten(
            self._moments_tree, [state["optimizer"][name] for name in self._moment_names]
        )
        weights, moments, metrics = step.update(
            self.network,
            optimizer,
            state["weights"],
            moments,
            found,
            loss=loss,
            clip_norm=floats[0],
            cheap_moments=type(self.config.optim) is OptimConfig,
        )
        return self._state(weights, moments), metrics

    def _gradients(self, weights: Weights, batch: Batch, numbers: jax.Array) -> tuple[jax.Array, Weights]:
        return step.gradients(
            self.network,
            self.config.loss.build(),
            weights,
            batch,
            key=jax.random.fold_in(numbers[:2], numbers[2]),
            microbatches=self.microbatches,
            separator=numbers[3] if self.config.data.pack else None,
            tokenwise=type(self.config.loss) is LossConfig,
        )

    def _evaluate(self, weights: Weights, batch: Batch, byte_lengths: jax.Array, numbers: jax.Array) -> Any:
        separator = numbers[3] if self.config.data.pack else None
        return step.evaluate(
            self.network, weights, batch, byte_lengths, microbatches=self.microbatches, separator=separator
        )

    def _key(self, stream: int) -> np.ndarray:
        """A raw threefry key: stream 0 for the weights, and 1 for dropout."""
        return np.array([stream, self.config.seed], np.uint32)

    def _settings(self, done: int) -> tuple[np.ndarray, np.ndarray]:
        values = vars(self.config.optim) | {"lr": self.learning_rate(done)}
        floats = [self.config.clip_norm, *(values[name] for name in self._floats)]
        return np.array([*self._key(1), done, self.separator], np.uint32), np.array(floats, np.float32)

    def _optimizer(self, names: list[str], floats: jax.Array) -> Any:
        return replace(self.config.optim, **dict(zip(names, floats, strict=True))).build(self._trained)

    def _trace_optimizer(self) -> tuple[list[str], Any]:
        """Which of the optimizer's floats can be arguments of the step, and the shape of its state."""
        trained = {name: jax.ShapeDtypeStruct(each.shape, each.dtype) for name, each in self._trained.items()}
        floats = sorted(
            {"lr", *(name for name, value in vars(self.config.optim).items() if type(value) is float)}
        )

        def state(names: list[str]) -> Any:
            values = jax.ShapeDtypeStruct((len(names),), jnp.float32)
            return jax.eval_shape(lambda x, tree: self._optimizer(names, x).init(tree), values, trained)

        try:
            return floats, state(floats)
        except jax.errors.ConcretizationTypeError:  # A user's `build` branches on one of them.
            return ["lr"], state(["lr"])

    def _place_moment(self, path: Any, leaf: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
        """State that mirrors a weight is sharded as the optimizer sees it. The rest is replicated."""
        twins = (self._trained.get(getattr(part, "key", "")) for part in path)
        sharding = next(
            (each.sharding for each in twins if each and each.shape == leaf.shape), self._replicated
        )
        return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding)

    def _state(self, weights: Weights, moments: Any) -> State:
        return {
            "weights": weights,
            "optimizer": dict(zip(self._moment_names, jax.tree.leaves(moments), strict=True)),
        }

    def _lower_step(self, state: State, batch: Any) -> jax.stages.Lowered:
        arguments = (state, batch, *self._settings(0))
        return self._lower(self._step, arguments, (self._shardings, self._replicated), donate=0)

    def _call(self, function: Any, weights: Weights, batch: Batch, *rest: Any, outputs: Any = None) -> Any:
        key = (function.__name__, *batch)
        if key not in self._ready:
            self._ready[key] = self._compile(self._lower(function, (weights, batch, *rest), outputs))
        return self._ready[key](weights, batch, *rest)

    def _lower(self, function: Any, arguments: Any, outputs: Any, donate: Any = ()) -> jax.stages.Lowered:
        def abstract(x: Any) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=getattr(x, "sharding", self._replicated))

        with self.network.tracing():
            traced = jax.jit(function, out_shardings=outputs, donate_argnums=donate).trace(
                *jax.tree.map(abstract, arguments)
            )
            return traced.lower(lowering_platforms=("cuda" if self.platform == "gpu" else self.platform,))

    def _compile(self, lowered: jax.stages.Lowered) -> jax.stages.Compiled:
        source = hashlib.sha256(lowered.as_text().encode()).digest()
        key = (source, lowered.in_tree, lowered.out_tree, self.mesh, *self.options.items())
        known = _executables.pop(key, None)
        _executables[key] = known or while_importing(lambda: lowered.compile(self.options))
        if len(_executables) > 12:
            del _executables[next(iter(_executables))]
        return _executables[key]


def _use_fused(config: Config, platform: str) -> bool:
    asked, size = getattr(config.model, "attention", "auto"), getattr(config.model, "head_size", 64)
    possible = platform == "gpu" and config.precision == "bf16" and size % 8 == 0 and size <= 128
    if asked == "cudnn" and not possible:
        raise InputError(
            "model.attention=cudnn needs a GPU, precision=bf16 and a head width that is a multiple of 8, "
            "up to 128. Use model.attention=auto."
        )
    return possible and asked != "xla"


def _name(path: Any) -> str:
    return jax.tree_util.keystr(path, simple=True, separator=".")
