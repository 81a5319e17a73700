"""The ways to run a config on some devices. None of them changes the experiment."""

import contextlib
import itertools
import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from typing import Any

from treadle.errors import InputError
from treadle.experiments.plan.figures import Change, Figures, layout_of
from treadle.experiments.plan.formula import Sizes, guess, keeps_gathered
from treadle.parallel.mesh import AXES, MeshConfig, divisors
from treadle.research.config.run import Config
from treadle.research.model.options import groups_of
from treadle.research.model.weights import Weight
from treadle.research.training.layout import fit_layout, schedule_of

FEWEST_TOKENS = 1024  # On a device at once. Smaller microbatches save little memory, and starve the matmuls.
_POLICIES = ("none", "light", "mlp", "full")  # The estimate has no price for `offload`.


def layouts(
    config: Config,
    weights: dict[str, Weight],
    devices: int,
    keep: Collection[str] = (),
    moved: int = len(AXES),
) -> Iterator[Config]:
    """Every valid way to run `config` on that many devices, as a resolved config. Keys in `keep` stay.

    At most `moved` axes, apart from `data`, change their size.
    """
    groups = groups_of(config.model)
    named = {axis for weight in weights.values() for axis in weight.axes}
    useful = {
        "stage": "layers" in named,
        "expert": "experts" in named,
        "context": bool(groups),
        "tensor": bool(named & {"heads", "mlp", "vocab"}),
    }
    given = layout_of(config)

    def choices(key: str, every: Sequence[Any]) -> Sequence[Any]:
        return [given[key]] if key in keep and given.get(key) is not None else every

    def pipelines(base: Config) -> Iterator[Config]:
        """GPipe, and the two shortest runs of layers, each with one lane and with two."""
        stages, seen = base.mesh.stage, set()
        runs = divisors(max((len(group.layers) for group in groups), default=stages) // stages)
        for laps in choices("mesh.interleave", sorted({1, *runs[-2:]}) if stages > 1 else [1]):
            for in_flight in choices("mesh.in_flight", [None, 2 * stages] if laps > 1 else [None]):
                candidate = replace(base, mesh=replace(base.mesh, interleave=laps, in_flight=in_flight))
                if (schedule := schedule_of(candidate)) not in seen:
                    seen.add(schedule)
                    yield candidate

    small = [ways for ways in divisors(devices) if ways <= 16]
    axes = {axis: choices(f"mesh.{axis}", small if use else [1]) for axis, use in useful.items()}
    axes["fsdp"] = choices("mesh.fsdp", divisors(devices))
    axes["data"] = choices("mesh.data", [None])
    axes["shard_optimizer"] = choices("mesh.shard_optimizer", [False, True])
    axes["keep_gathered"] = choices("mesh.keep_gathered", [False, True] if groups else [False])
    models = (
        [replace(config.model, remat=choice) for choice in choices("model.remat", _POLICIES)]
        if groups
        else [config.model]
    )
    for values in itertools.product(*axes.values()):
        mesh = MeshConfig(**dict(zip(axes, values, strict=True)))
        used = math.prod(mesh.sizes().values())
        changed = sum(getattr(mesh, axis) != getattr(config.mesh, axis) for axis in AXES if axis != "data")
        idle_key = (
            mesh.shard_optimizer and used == devices and not mesh.data and "mesh.shard_optimizer" not in keep
        )
        if devices % used or changed > moved or idle_key:
            continue
        with contextlib.suppress(InputError):
            base = fit_layout(replace(config, mesh=mesh, microbatches=None), devices, "gpu")
            rows = config.largest_batch // ((base.mesh.data or 1) * mesh.fsdp * mesh.expert)
            most = max(1, rows * config.seq_len // (mesh.context * mesh.tensor * FEWEST_TOKENS))
            for parts in choices("microbatches", [divisor for divisor in divisors(rows) if divisor <= most]):
                for candidate in pipelines(replace(base, microbatches=parts)) if rows % parts == 0 else ():
                    if (
                        mesh.keep_gathered
                        and not keeps_gathered(candidate)
                        and "mesh.keep_gathered" not in keep
                    ):
                        continue
                    # An interleaved pipeline takes `none` as `light`.
                    alike = candidate.mesh.interleave > 1 and len(models) > 1
                    yield from (replace(candidate, model=model) for model in models[alike:])


LEAST_GAIN = 1.05  # The formula cannot be trusted with less.
FEW_KEYS = 2
HEADROOM = 0.95  # Of the limit, since a peak is a guess too.


def advise(plan: Figures, weights: dict[str, Weight]) -> list[Change]:
    """Two at most: the best change of a few keys, and a larger one if that is clearly better.

    The formula gives only ratios to the plan's own layout, whose time and memory are the compiled step's.
    """
    sizes, layout = Sizes.of(plan.config, weights), plan.layout
    now = guess(sizes, plan.config, plan.cluster)
    state = (plan.weight_bytes + plan.optimizer_bytes) / now.state_bytes
    # The compiler's excess over the formula may be in any part, so a smaller one is not counted on.
    temporaries = max(1.0, plan.temporary_bytes / now.temporary_bytes)
    changes = []
    for config in layouts(plan.config, weights, plan.gpus, moved=FEW_KEYS):
        then = guess(sizes, config, plan.cluster)
        peak = state * then.state_bytes + temporaries * then.temporary_bytes
        keys = {key: value for key, value in layout_of(config).items() if value != layout[key]}
        if keys and peak <= HEADROOM * plan.limit_bytes:
            changes.append(Change(keys, now.seconds / then.seconds, round(peak)))

    chosen, to_beat = [], LEAST_GAIN if plan.fits else 0.0
    for among in ([change for change in changes if _size(change.overrides) <= FEW_KEYS], changes):
        # Each further key must earn its place.
        best = max(among, key=lambda advice: advice.speedup * 0.99 ** _size(advice.overrides), default=None)
        if best and best.speedup >= to_beat:
            chosen.append(best)
            to_beat = LEAST_GAIN * best.speedup
    return chosen[::-1]


def _size(overrides: dict[str, Any]) -> int:
    return len(overrides.keys() - {"mesh.data"})  # It follows from the other axes.
