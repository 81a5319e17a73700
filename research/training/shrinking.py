"""The layout with which a run goes on when its job has lost hosts. The batches stay as they were."""

import contextlib
import itertools
import math
import os
from dataclasses import replace

from treadle.errors import InputError
from treadle.parallel.cluster import group, notes
from treadle.parallel.mesh import MeshConfig, divisors
from treadle.research.config.run import Config
from treadle.research.model.options import groups_of
from treadle.research.training.layout import check_model, fit_layout
from treadle.terminal import plural, say, warn


def for_hosts_left(config: Config, devices: int) -> Config:
    """`config`, laid out anew if `launch --min-hosts` lets this job shrink.

    It tells the launcher on how many hosts the run has a layout, and raises if these hosts are not so many.
    """
    fewest, hosts, most = map(int, os.environ.get(notes.HOSTS, "1,1,1").split(","))
    if fewest == most:
        return config
    width = devices // hosts
    layouts = {count: shrunk(config, count * width, most * width) for count in range(fewest, most + 1)}
    fits = [count for count, layout in layouts.items() if layout]
    if not fits:
        return config  # `fit_layout` will say what is wrong with it.
    if group.rank() == 0:
        notes.tell(fits=fits)
    if not (layout := layouts[hosts]):
        raise InputError(f"No layout of this batch and this model fits {plural(hosts, 'host')}.")
    if fits == [most]:
        warn(
            f"This run cannot shrink: no layout of its batch and its model fits fewer than {most} hosts, "
            f"down to {fewest}. Give it --spares."
        )
    else:
        say(f"Hosts    {hosts} of {most}. The run has a layout for {', '.join(map(str, fits))}.")
    return layout


def shrunk(config: Config, devices: int, planned: int) -> Config | None:
    """The layout on `devices` that is nearest to `config`'s on the `planned` ones, or None if none fits.

    No microbatch is larger than was planned, so that only the weights' share can take more memory.
    """
    full = _fitted(config, planned)
    if full and devices == planned:
        return config
    for mesh in _meshes(config, devices):
        if layout := _fitted(replace(config, mesh=mesh, microbatches=None), devices):
            rows = _rows(layout)
            limit = _tokens(full, full.microbatches or 1) if full else math.inf
            least = max(layout.microbatches or 1, config.microbatches or 1)
            enough = (n for n in divisors(rows) if n >= least and _tokens(layout, n) <= limit)
            return replace(config, mesh=mesh, microbatches=next(enough, rows))
    return None


def _meshes(config: Config, devices: int) -> list[MeshConfig]:
    """The best first: those that keep the model's own axes, and then split the weights as far as before."""
    asked = config.mesh
    choices = {
        "stage": range(asked.stage, 0, -1),
        "expert": range(asked.expert, 0, -1),
        "context": divisors(asked.context)[::-1],
        "tensor": divisors(asked.tensor)[::-1],
    }
    widths = [layers.options.width for layers in groups_of(config.model)]

    def split(mesh: MeshConfig) -> int:
        # An axis that does not divide a weight leaves it whole.
        divides = asked.fsdp % mesh.fsdp == 0 or not any(width % mesh.fsdp for width in widths)
        return math.prod(getattr(mesh, axis) for axis in choices) * (mesh.fsdp if divides else 1)

    def distance(mesh: MeshConfig) -> tuple[int, int, int]:
        changed = sum(getattr(mesh, axis) != getattr(asked, axis) for axis in choices)
        return changed, max(0, split(asked) - split(mesh)), mesh.fsdp

    meshes = [
        replace(asked, data=None, fsdp=fsdp, stage=stage, expert=expert, context=context, tensor=tensor)
        for stage, expert, context, tensor in itertools.product(*choices.values())
        if devices % (used := stage * expert * context * tensor) == 0
        for fsdp in divisors(devices // used)
    ]
    return sorted(meshes, key=distance)


def _fitted(config: Config, devices: int) -> Config | None:
    with contextlib.suppress(InputError):
        layout = fit_layout(config, devices, "cpu")
        for era in config.eras.values():  # A model may have been smaller before it grew.
            check_model(era.model, layout.mesh, era.seq_len, whole=False)
        return layout
    return None


def _rows(layout: Config) -> int:
    mesh = layout.mesh
    return layout.largest_batch // ((mesh.data or 1) * mesh.fsdp * mesh.expert)


def _tokens(layout: Config, microbatches: int) -> float:
    """On a device at once."""
    return _rows(layout) // microbatches * layout.seq_len / (layout.mesh.context * layout.mesh.tensor)
