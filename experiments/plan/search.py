"""Ranks layouts by formula, compiles the best few, and keeps the fastest that is seen to fit."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

from treadle.errors import InputError
from treadle.experiments.plan.figures import layout_of, memory_limit
from treadle.experiments.plan.forecast import Plan, forecast
from treadle.experiments.plan.formula import Sizes, guess
from treadle.experiments.plan.layouts import layouts
from treadle.experiments.plan.report import brief
from treadle.parallel.compiled.clusters import Cluster
from treadle.parallel.mesh import MeshConfig, build_mesh
from treadle.research.config.run import Config
from treadle.research.model.context import Compute
from treadle.research.training.layout import fit_layout
from treadle.research.training.placement import DTYPES, network_of
from treadle.terminal import say

ENOUGH_FITTING = 3
MOST_COMPILED = 6


def search(config: Config, cluster: Cluster, devices: Sequence[Any], keep: Collection[str]) -> Plan:
    """The best plan, or the smallest if none fits, with all in `tried`. Keys in `keep` stay as they are."""
    compute = Compute(DTYPES.get(config.precision, DTYPES["bf16"]))
    weights = network_of(config, build_mesh(MeshConfig(), devices[:1]), compute).weights
    sizes, limit = Sizes.of(config, weights), memory_limit(config, cluster)
    left = [
        (layout, guess(sizes, layout, cluster)) for layout in layouts(config, weights, len(devices), keep)
    ]
    if not left:
        fit_layout(config, len(devices), "gpu")  # It names the sizes that would do.
        raise InputError(f"No layout of {len(devices)} GPUs keeps {', '.join(keep)} as given. Leave one out.")
    say(f"Ranked {len(left):,} layouts by formula.")
    tried: list[Plan] = []
    caution = 0.95  # The formula's temporaries are scaled by this, which a layout that does not fit raises.
    while left and len(tried) < MOST_COMPILED and sum(plan.fits for plan in tried) < ENOUGH_FITTING:
        peaks = [guessed.state_bytes + caution * guessed.temporary_bytes for _, guessed in left]
        hopeful = [pair for pair, peak in zip(left, peaks, strict=True) if peak <= limit]
        if not hopeful and any(plan.fits for plan in tried):
            break
        # The last try is the surest one, unless something has fitted already.
        desperate = not hopeful or (len(tried) == MOST_COMPILED - 1 and not any(plan.fits for plan in tried))
        choice, guessed = (
            left[peaks.index(min(peaks))] if desperate else min(hopeful, key=lambda pair: pair[1].seconds)
        )
        say(f"Compiling {brief(layout_of(choice))} ...")
        tried.append(plan := forecast(choice, cluster, devices))
        if plan.fits:  # Its neighbours would teach little, so other kinds of mesh come next.
            left = [pair for pair in left if _kind(pair[0].mesh, cluster) != _kind(choice.mesh, cluster)]
        elif desperate:
            break
        else:
            caution = max(caution, (plan.peak_bytes - guessed.state_bytes) / guessed.temporary_bytes)
    tried.sort(key=lambda plan: (not plan.fits, plan.step_seconds if plan.fits else plan.peak_bytes))
    return replace(tried[0], tried=list(tried))


def _kind(mesh: MeshConfig, cluster: Cluster) -> tuple[int, ...]:
    """Of how `data` and `fsdp` share their GPUs, what matters most is whether weights cross the network."""
    crosses = mesh.fsdp * mesh.expert * mesh.context * mesh.tensor > cluster.gpus_per_node
    return mesh.stage, mesh.expert, mesh.context, mesh.tensor, crosses
