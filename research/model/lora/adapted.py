"""Any model with LoRA's adapters on its matrices."""

import zlib
from collections.abc import Iterable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import Mesh

from treadle.errors import InputError
from treadle.research.model.context import Compute
from treadle.research.model.layers import Linear
from treadle.research.model.low_rank import LowRank, LowRankLinear, merged
from treadle.research.model.runtime.binding import name_of, variables
from treadle.research.model.runtime.network import Network
from treadle.research.model.weights import ROUNDED, Weights, matching
from treadle.terminal import count

if TYPE_CHECKING:
    from treadle.research.model.lora.config import LoraConfig


class AdaptedNetwork(Network):
    """Its weights are the base's, under their own names, and each target's two `factors`."""

    def __init__(
        self,
        model: Any,
        mesh: Mesh,
        compute: Compute | None,
        freeze: Iterable[str] = (),
        *,
        lora: "LoraConfig",
    ):
        self.lora, self._base = lora, Network(model, mesh, compute, ["*"])
        held = {"fp32": jnp.float32, "bf16": jnp.bfloat16}.get(lora.base_precision, self._base.compute.dtype)
        for name, weight in self._base.weights.items():
            dtype = jnp.dtype(held) if weight.parameter and weight.role in ROUNDED else weight.dtype
            self._base.weights[name] = replace(weight, dtype=dtype, fixed=weight.role != "state")
        self.targets = _targets(self._base, lora.targets)
        super().__init__(model, mesh, compute, freeze)
        self.weights |= self._base.weights

    @property
    def base(self) -> Network:
        return self._base

    def remarks(self) -> list[str]:
        trained = count(sum(weight.size for weight in self.weights.values() if weight.trained))
        return [
            f"LoRA     {trained} parameters train, at rank {self.lora.rank} and alpha {self.lora.alpha:g}"
        ]

    def like(self, *, model: Any = None, compute: Compute | None = None, mesh: Any = None) -> Network:
        mesh = self.mesh if mesh is None else mesh
        return AdaptedNetwork(model or self.model, mesh, compute or self.compute, lora=self.lora)

    def merged(self, weights: Weights, *, use_up: bool = False) -> Weights:
        """The sums are in fp32. With `use_up`, each takes its matrix's type and memory instead."""

        def merge(matrix: jax.Array, a: jax.Array, b: jax.Array) -> jax.Array:
            with jax.default_matmul_precision("highest"):
                return merged(matrix if use_up else matrix.astype(jnp.float32), a, b, self.lora.scale)

        plain = {name: weights[name] for name in self._base.weights}
        for name in self.targets:
            jitted = jax.jit(
                merge, donate_argnums=(0,) if use_up else (), out_shardings=self.weights[name].sharding
            )
            plain[name] = jitted(plain[name], *(weights[factor] for factor in factors(name)))
        return plain

    def initialize(self, key: jax.Array, given: Weights | None = None) -> Weights:
        """One factor of each pair starts at zero, so the model starts as its base."""
        weights = dict(given or self._base.initialize(key))
        for target in self.targets:
            drawn, zero = factors(target)
            if self.weights[target].role in ("table", "head"):  # Their rows are the vocabulary.
                drawn, zero = zero, drawn
            bound = self.weights[target].shape[-2 if drawn == factors(target)[0] else -1] ** -0.5
            fresh = {drawn: self._uniform(key, drawn, bound), zero: jnp.zeros(self.weights[zero].shape)}
            weights = fresh | weights
        return {name: weights[name].astype(weight.dtype) for name, weight in self.weights.items()}

    def _uniform(self, key: jax.Array, name: str, bound: float) -> jax.Array:
        """By family and layer, so that no other target or pattern of layers changes what it starts as."""
        weight = self.weights[name]
        key = jax.random.fold_in(key, zlib.crc32(weight.family.encode()))

        def draw(layer: jax.Array) -> jax.Array:
            shape = weight.shape[bool(weight.layers) :]
            return jax.random.uniform(jax.random.fold_in(key, layer), shape, minval=-bound, maxval=bound)

        return jax.vmap(draw)(jnp.array(weight.layers or [0])).reshape(weight.shape)

    def _build(self) -> nnx.Module:
        module = super()._build()
        by_name = variables(module)
        adapted = {id(by_name[name]): self._low_rank(name, by_name[name]) for name in self.targets}
        for _, owner in list(nnx.iter_modules(module)):
            for attribute, value in list(vars(owner).items()):
                if id(value) in adapted:
                    setattr(owner, attribute, adapted[id(value)])
                    if type(owner) is nnx.Linear:
                        object.__setattr__(owner, "__class__", LowRankLinear)
        names = variables(module)
        for name in (name for name in self.targets if factors(name)[0] not in names):
            raise InputError(f"lora.targets names {name}, which is in a container. Make it an attribute.")
        return module

    def _low_rank(self, name: str, matrix: Any) -> LowRank:
        weight, about, rank = self._base.weights[name], matrix.get_metadata(), self.lora.rank
        (*stacked, rows, columns), (*leading, of_rows, of_columns) = weight.shape, weight.axes
        if set(leading) - {"layers", "experts"}:
            raise InputError(f"lora.targets names {name}, of shape {weight.shape}. Name matrices only.")

        def factor(own: str, shape: tuple[int, int], axes: tuple[str | None, str | None]) -> nnx.Param:
            role = "router" if weight.role == "router" else "matrix"
            more: dict[str, Any] = {"role": role, "share": weight.share, "stack": weight.stack}
            if "in_stack" in about:
                more["in_stack"] = (weight.layers, about["in_stack"][1] + own.removeprefix(name))
            return nnx.Param(jnp.zeros((*stacked, *shape)), axes=(*leading, *axes), **more)

        a, b = factors(name)
        pair = factor(a, (rows, rank), (of_rows, None)), factor(b, (rank, columns), (None, of_columns))
        return LowRank(matrix, *pair, self.lora.scale)


def factors(target: str) -> tuple[str, str]:
    """The names of A, [..., rows, rank], and of B, [..., rank, columns]."""
    return f"{target}.lora_a", f"{target}.lora_b"


def _targets(base: Network, patterns: tuple[str, ...]) -> list[str]:
    """A wide pattern picks linear layers alone, and so leaves out tables and routers."""
    with base.tracing():
        modules = nnx.iter_modules(base.module(base.abstract))  # type: ignore[arg-type]
    kernels = {
        name_of((*path, "kernel")) for path, inner in modules if isinstance(inner, Linear | nnx.Linear)
    }
    families = {
        name: weight.family
        for name, weight in base.weights.items()
        if weight.parameter and weight.matrix and (name in kernels or {name, weight.family} & {*patterns})
    }
    if not (picked := matching(patterns, families, "lora.targets (linear layers only)")):
        raise InputError('lora.targets picks no layer. Name some, such as "layers.attention", or "*".')
    return sorted(picked)
