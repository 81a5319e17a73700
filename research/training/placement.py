"""A config's model on some devices: its mesh, its kernels, and the way to compile functions of it."""

import hashlib
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from treadle.errors import InputError
from treadle.imports import while_importing
from treadle.parallel.cluster.gpus import AMPERE, generation_of
from treadle.parallel.compat import SPLITS_CONVOLUTIONS, hoisted_constants
from treadle.parallel.compiled.options import compiler_options
from treadle.parallel.mesh import build_mesh, network_axes
from treadle.parallel.sharding import BATCH
from treadle.research.config.run import Config
from treadle.research.kernels.cpu import CpuKernels
from treadle.research.kernels.gpu import GpuKernels
from treadle.research.kernels.plain import Kernels, naming_refusals
from treadle.research.model.config import own_classes
from treadle.research.model.context import Compute
from treadle.research.model.options import groups_of
from treadle.research.model.runtime.convolutions import WHOLE
from treadle.research.model.runtime.network import Network
from treadle.research.training import traces
from treadle.research.training.layout import fit_layout, schedule_of

DTYPES = {"fp32": jnp.float32, "bf16": jnp.bfloat16}

_executables: dict[Hashable, jax.stages.Compiled] = {}  # The last few, by their source, for sweeps to share.


class Placement:
    """`config.model.vocab_size` must be set. The devices may be compile-only ones.

    `hosts` names each process's node, and `separator` is the token that ends a document. A model that is not
    the `whole` job, since it is yet to grow, may leave axes of the mesh idle. A `mesh` overrules the usual
    order of the devices.
    """

    def __init__(
        self,
        config: Config,
        devices: Sequence[Any],
        *,
        hosts: Sequence[Hashable] | None = None,
        separator: int = 0,
        kernels: Kernels | None = None,
        whole: bool = True,
        mesh: Mesh | None = None,
    ):
        self.platform, self.separator = devices[0].platform, separator
        if config.precision == "auto" and _lacks_bf16(devices[0]):
            config = replace(config, precision="fp32")
        self.config = config = fit_layout(config, len(devices), self.platform, whole=whole)
        self.microbatches = config.microbatches or 1
        self.schedule = schedule_of(config)
        self.mesh = mesh or build_mesh(config.mesh, devices, hosts)
        self.batch_sharding = NamedSharding(self.mesh, BATCH)
        self.replicated = NamedSharding(self.mesh, PartitionSpec())
        self.options = compiler_options(
            self.platform,
            config.deterministic,
            # DALI breaks CUDA graphs, and a trace does not say which instruction a kernel in one is for.
            graphs=config.data.feed == "numpy" and not config.profile,
            interleaved=self.schedule.laps > 1,
        )
        dtype = DTYPES[config.precision]
        reduce_dtype = jnp.promote_types(dtype, DTYPES[config.reduce_precision])
        self.kernels = kernels or _kernels_for(devices[0], config)
        for options, _ in groups_of(config.model):
            if options.mixer != "delta":
                self.kernels.check_attention(options.attention, dtype, options.key_size)
        # With several passes the last is then compiled apart, which only a slow link repays.
        worth_it = self.microbatches == 1 or "data" in network_axes(self.mesh, hosts)
        compute = Compute(
            dtype,
            reduce_dtype,
            self.kernels,
            pipeline_microbatches=self.schedule.in_flight,
            reduce_early=worth_it and config.mesh.stage == 1 and self.mesh.shape["data"] > 1,
            interleave=config.mesh.interleave,
            shard_optimizer=config.mesh.shard_optimizer,
            keep_gathered=config.mesh.keep_gathered,
        )
        self.network = network_of(config, self.mesh, compute)
        if config.mesh.stage > 1 and not any(weight.layers for weight in self.network.weights.values()):
            raise InputError("mesh.stage needs Treadle's stack of layers. Use model.block, or mesh.stage=1.")
        self._ready: dict[Hashable, jax.stages.Compiled] = {}

    def lowered(
        self, function: Any, arguments: Any, outputs: Any = None, donate: Any = ()
    ) -> jax.stages.Lowered:
        """`function` on arguments like these. Those that are on no device are replicated."""

        def abstract(x: Any) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=getattr(x, "sharding", self.replicated))

        with self.network.tracing():
            jitted = jax.jit(function, out_shardings=outputs, donate_argnums=donate)
            traced = jitted.trace(*jax.tree.map(abstract, arguments))
            if not SPLITS_CONVOLUTIONS and own_classes(self.config.model):
                _refuse_split_convolutions(traced.jaxpr, self.mesh)
            return traced.lower(lowering_platforms=("cuda" if self.platform == "gpu" else self.platform,))

    def compiled(self, name: str, batch: Any, lower: Callable[[], jax.stages.Lowered]) -> jax.stages.Compiled:
        """What `lower` gives, compiled once for each `name` and each shape of `batch`."""
        key = (name, *((array, x.shape, x.dtype) for array, x in batch.items()))
        if key not in self._ready:
            try:
                lowered = lower()
            except Exception:
                self.kernels.verify(self.options)  # If a fused kernel is the cause, this names its key.
                raise
            self._ready[key] = self._compile(lowered)
        return self._ready[key]

    def _compile(self, lowered: jax.stages.Lowered) -> jax.stages.Compiled:
        self.kernels.verify(self.options)
        text = lowered.as_text()
        digest = hashlib.sha256(text.encode())
        for constant in hoisted_constants(lowered):
            digest.update(np.asarray(constant).tobytes())
        # The text names a Python callback only by its place in a list, so equal texts may differ in effect.
        source = object() if "callback" in text else digest.digest()
        # Nor does it have the arguments that nothing reads.
        types = tuple((argument.shape, argument.dtype) for argument in jax.tree.leaves(lowered.args_info))
        key = (source, types, lowered.in_tree, lowered.out_tree, self.mesh, *self.options.items())
        known = _executables.pop(key, None)
        with naming_refusals():
            _executables[key] = known or while_importing(lambda: lowered.compile(self.options))
        if len(_executables) > 12:
            del _executables[next(iter(_executables))]
        return _executables[key]


def network_of(config: Config, mesh: Mesh, compute: Compute | None = None) -> Network:
    build = config.wrapper.wrap if config.wrapper else Network
    return build(config.model, mesh, compute, config.freeze)


def _refuse_split_convolutions(jaxpr: Any, mesh: Mesh) -> None:
    """Those of `nnx.Conv` are kept whole. XLA alone knows whether it would split any other."""
    if (
        mesh.shape["context"] * mesh.shape["tensor"] == 1
        or sum(size > 1 for size in mesh.shape.values()) == 1
    ):
        return
    for equation in traces.operations(jaxpr):
        if equation.primitive.name == "conv_general_dilated" and WHOLE not in str(
            equation.source_info.name_stack
        ):
            raise InputError(
                f"On this mesh, JAX {jax.__version__} may give a convolution a wrong gradient. Use nnx.Conv "
                "for it, JAX 0.12.1 or later, or mesh.context=1 and mesh.tensor=1."
            )


def _lacks_bf16(device: Any) -> bool:
    return device.platform == "gpu" and generation_of(device.compute_capability) < AMPERE


def _kernels_for(device: Any, config: Config) -> Kernels:
    if device.platform == "gpu":
        return GpuKernels(
            generation=generation_of(device.compute_capability), deterministic=config.deterministic
        )
    return CpuKernels() if (device.platform, config.precision) == ("cpu", "fp32") else Kernels()
