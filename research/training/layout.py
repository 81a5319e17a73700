"""Fits a config to a number of devices, or says which nearby sizes would fit."""

import math
from dataclasses import replace
from typing import Any

from treadle.errors import InputError
from treadle.parallel.mesh import MeshConfig, divisors, nearest
from treadle.parallel.schedule import Schedule, schedule
from treadle.research.config.run import Config
from treadle.research.model.options import EXPERT_GROUP, ModelOptions, groups_of
from treadle.terminal import plural


def fit_layout(config: Config, devices: int, platform: str, *, whole: bool = True) -> Config:
    """`config` with its mesh, microbatches and precision filled in, for its largest batch."""
    check_model(config.model, config.mesh, config.seq_len, whole=whole)
    mesh = config.mesh.fit(devices)
    shards = math.prod(mesh.sizes()[axis] for axis in ("data", "fsdp", "expert"))
    _require_batch(config, shards, f"{shards} devices (data × fsdp × expert)")
    if config.diloco:
        workers = config.diloco.workers
        shares = shards * workers // math.gcd(workers, mesh.data or 1)
        _require_batch(config, shares, f"diloco.workers={workers} on {plural(shards, 'device')}")
    if config.cluster.replay_every and mesh.data == 1:
        raise InputError(
            "cluster.replay_every has replicas check one another, and this mesh has one. Use mesh.data=2 or "
            "more, or cluster.replay_every=0."
        )
    rows = config.largest_batch // shards
    if config.microbatches and rows % config.microbatches:
        raise InputError(
            f"microbatches={config.microbatches} does not divide a device's {rows} rows of the batch. "
            f"Use {_either('microbatches', nearest(config.microbatches, divisors(rows)))}."
        )
    tokens = rows * config.seq_len / (mesh.context * mesh.tensor)
    fewest = next((n for n in divisors(rows) if tokens / n <= config.microbatch_tokens), rows)
    precision = config.precision if config.precision != "auto" else "bf16" if platform == "gpu" else "fp32"
    return replace(config, mesh=mesh, microbatches=config.microbatches or fewest, precision=precision)


def schedule_of(config: Config) -> Schedule:
    """How the microbatches of a resolved config pass through its stages."""
    repeats = max((len(group.layers) for group in groups_of(config.model)), default=1)
    return schedule(config.mesh, config.microbatches or 1, repeats)


def check_model(model: Any, mesh: MeshConfig, length: int, *, whole: bool = True) -> None:
    """Refuses a mesh that does not divide the model. One that is not the `whole` job may leave axes idle."""
    if mesh.context > 1:
        _require("context", mesh.context, {f"half of seq_len={length}": 1 if length % 2 else length // 2})
    if not (groups := groups_of(model)):
        return
    model.check_stack()
    if whole and mesh.expert > 1 and not any(group.options.experts for group in groups):
        raise InputError(
            f"mesh.expert={mesh.expert} needs a model with experts. Use mesh.expert=1, and mesh.fsdp."
        )
    repeats = max(len(group.layers) for group in groups)
    name = f"model.layers={repeats}" if len(groups) == 1 else f"the {repeats} whole repeats of model.pattern"
    _require("stage", mesh.stage, {name: repeats} if whole else {})
    for group in groups:
        _check_layer(group.options, mesh, length)


def _check_layer(model: ModelOptions, mesh: MeshConfig, length: int) -> None:
    _require("expert", mesh.expert, {f"model.experts={model.experts}": model.experts})
    if model.fp8 == "mx" and mesh.context * mesh.tensor > 1:
        raise InputError("model.fp8=mx does not work with mesh.context or mesh.tensor. Use model.fp8=true.")
    # With a capacity factor, a device must hold whole groups of tokens.
    pieces, unit = length, "positions"
    if model.experts and model.capacity_factor:
        group = math.gcd(length, EXPERT_GROUP)
        pieces, unit = length // group, f"expert groups of {group} tokens"
        _require("context", mesh.context, {f"a sequence's {pieces} {unit}": pieces})
    split_by_tensor = {
        f"the {model.key_heads} key and value heads": model.key_heads,
        f"the MLP's width of {model.mlp_size}": model.mlp_size,
        f"a device's {pieces // mesh.context} {unit} (see seq_len)": pieces // mesh.context,
    }
    _require("tensor", mesh.tensor, split_by_tensor)


def _require_batch(config: Config, shares: int, among: str) -> None:
    for batch in config.batch_sizes.values():
        rows, rest = divmod(batch, shares)
        if rest:
            sizes = _either("batch_size", [size for size in (rows * shares, (rows + 1) * shares) if size])
            raise InputError(f"batch_size={batch} does not divide among {among}. Use {sizes}.")


def _require(axis: str, size: int, wholes: dict[str, int]) -> None:
    for name, whole in wholes.items():
        if whole % size:
            sizes = _either(f"mesh.{axis}", nearest(size, divisors(math.gcd(*wholes.values()))))
            raise InputError(f"mesh.{axis}={size} does not divide {name}. Use {sizes}.")


def _either(key: str, sizes: list[int]) -> str:
    return " or ".join(f"{key}={size}" for size in sizes)
